"""The real drafters change no result, draft what pays, and keep to their scope.

A stand-in clock says what each step costs, so no test depends on the machine.
"""

import math
import pickle
import random

import numpy as np
import pytest
import specs
from hypothesis import given, settings
from hypothesis import strategies as st
from ngram.reference import zipf_lines
from toy import END, Clock, arbitrary_logits, ordinary_ids, tracked

import nextok
from nextok.decoding import speculation
from nextok.decoding.request import Scope
from nextok.decoding.scheduler import Job
from nextok.decoding.speculation import Speculator, StepCosts
from nextok.engines.protocol import Logits
from nextok.errors import ModelFault
from nextok.model import Model

PIECES = ["a", "b ", "ab", b"\xe4\xba", b"\xac", "c"]
SIZE = len(PIECES) + 1
CYCLE = [1, 2, 3, 4, 5, 6]
OPTIONS = {
    "temperature": st.sampled_from([0, 0.5, 1.5]),
    "top_k": st.just(3),
    "top_p": st.just(0.8),
    "min_p": st.just(0.1),
    "min_new_tokens": st.integers(0, 20),
    "stop": st.sampled_from(["ab a", "京"]),
    "bad_words": st.just("ab"),
    "logit_bias": st.just({1: -1.0, 2: 0.5}),
    "repetition_penalty": st.just(1.2),
    "repetition_window": st.just(4),
    "frequency_penalty": st.just(0.1),
    "no_repeat_ngram_size": st.just(5),
}


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def exactly(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


def cycling(tokens):
    return 9.0 * (np.arange(SIZE) == tokens[-1] % 6 + 1)


def habitual(salt):
    """Mostly decided by the last token, so that guesses are often right and often wrong."""
    habit, whim = arbitrary_logits(SIZE, salt), arbitrary_logits(SIZE, salt + 1)
    return lambda tokens: habit(tokens[-1:]) + 0.4 * whim(tokens)


def speculating(clock, logits=cycling, draft=None, **kinds):
    """A toy runtime, and the rows of each of its steps."""
    runtime = tracked(PIECES, logits, **kinds)
    runtime.scheduler.speculator = Speculator()
    if draft:
        runtime.use_draft(draft)
    return runtime, clock.time(runtime.engine)


def test_no_result_changes_under_any_options_drafter_or_kind_of_state(clock):
    totals = np.zeros(2, int)

    @settings(max_examples=60)
    @given(
        salt=st.integers(0, 10**6),
        options=st.fixed_dictionaries({"max_new_tokens": st.integers(20, 30)}, optional=OPTIONS),
        samples=st.sampled_from([1, 3]),
        kind=st.sampled_from(["decoder", "encoder-decoder"]),
        kv_cache=st.booleans(),
        context=st.sampled_from([20, 1000]),
        draft=st.none() | st.tuples(st.booleans(), st.sampled_from([1, 12, 1000])),
    )
    def check(salt, options, samples, kind, kv_cache, context, draft):
        if draft:
            small = tracked(PIECES, lambda ids: habitual(salt)(ids[-2:]), kv_cache=draft[0])
            small.engine.context_length = draft[1]
        runtime, _ = speculating(
            clock, habitual(salt), draft and small, kind=kind, kv_cache=kv_cache
        )
        runtime.engine.context_length = context
        model, prompts = Model(runtime), [[1, 2, 1, 3], [2, 2]]
        several = {"num_return_sequences": samples, "temperature": 0.7} if samples > 1 else {}

        def run(speculate):
            chosen = options | {"seed": salt, "speculate": speculate}
            results = model.generate(prompts, **chosen | several)
            explanation = model.explain(prompts[0], **chosen).to_dict()
            return results, explanation, "".join(p.text for p in model.stream([3], **chosen))

        expected, stats = run(False), runtime.scheduler.stats
        assert stats.drafted_tokens == 0
        assert run(True) == expected
        totals[:] += stats.accepted_tokens, stats.drafted_tokens - stats.accepted_tokens
        runtime.scheduler.prefix_cache.evict(0)
        assert runtime.engine.held == []
        if draft:
            runtime.scheduler.speculator.draft_model.prefix_cache.evict(0)
            assert small.engine.held == []

    check()
    assert min(totals) > 300  # tokens that were accepted, and that were rejected


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bart", "lstm"])
@pytest.mark.parametrize("drafts", [False, True])
def test_real_engines_give_the_same_bits(name, drafts, clock, tiny_folder, tmp_path):
    if name == "lstm":
        specs.save(tmp_path, specs.recurrent())
    folder = tmp_path if name == "lstm" else tiny_folder(name)
    model = nextok.load(folder, threads=1)
    runtime = model._runtime
    if drafts:
        runtime.use_draft(nextok.load(folder, precision="int8", threads=1)._runtime)
    clock.time(runtime.engine)
    prompts = [[token % 20 + 6 for token in ordinary_ids(13, seed)] for seed in range(2)]
    for options in {}, {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}:
        options |= {"seed": 1, "num_beams": 1, **exactly(40)}
        expected = model.generate(prompts, speculate=False, **options)
        assert model.generate(prompts, **options) == expected
        assert model.generate(prompts[0], **options) == expected[0]
    stats = runtime.scheduler.stats
    assert 0 < stats.accepted_tokens <= stats.drafted_tokens


def test_an_ngram_model_drafts_nothing(clock, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(zipf_lines(100)))
    model = nextok.train(corpus, arch="ngram", order=2, out=tmp_path / "model")
    steps = clock.time(model._runtime.engine)
    model.generate([5, 6] * 9, **exactly(20))
    assert steps[1:] == [1] * 19


@pytest.mark.parametrize("kv_cache", [True, False])
@pytest.mark.parametrize(
    ("options", "context", "tokens", "reason"),
    [
        ({"max_new_tokens": 4}, 1000, [1, 2, 3, 4], "length"),
        ({}, 28, [1, 2, 3, 4], "length"),
        ({"stop": "b ab"}, 1000, [1, 2, 3], "stop"),
        ({"logit_bias": {4: -20, END: 1}}, 1000, [1, 2, 3, END], "stop"),
    ],
)
def test_an_ending_inside_a_draft(options, context, tokens, reason, kv_cache, clock):
    runtime, steps = speculating(clock, kv_cache=kv_cache)
    runtime.engine.context_length = context
    result = Model(runtime).generate(CYCLE * 4, **options)
    assert (result.token_ids, result.finish_reason, len(steps)) == (tokens, reason, 2)
    assert result == Model(runtime).generate(CYCLE * 4, speculate=False, **options)


@pytest.mark.parametrize("kv_cache", [True, False])
def test_plain_steps_follow_a_partly_accepted_draft(kv_cache, clock, monkeypatch):
    def logits(tokens):
        return cycling(tokens) if len(tokens) < 27 else 20 * arbitrary_logits(SIZE)(tokens)

    runtime, steps = speculating(clock, logits, kv_cache=kv_cache)
    expected = Model(runtime).generate(CYCLE * 4, speculate=False, **exactly(12))
    stream = Model(runtime).stream(CYCLE * 4, **exactly(12))
    pieces = [next(stream), next(stream)]
    assert 2 < len(pieces[1].token_ids) < steps[-1]
    monkeypatch.setattr(speculation, "MIN_STEP_SECONDS", math.inf)
    pieces += stream
    assert steps[-5:] == [1] * 5
    assert [logprob for piece in pieces for logprob in piece.logprobs] == expected.logprobs


def test_a_logits_processor_sees_the_same_calls_in_the_same_order(clock):
    def calls(speculate):
        seen = []
        Model(speculating(clock)[0]).generate(
            [CYCLE * 3, [3]],
            logits_processor=lambda ids, logits: seen.append(ids) or logits,
            speculate=speculate,
            **exactly(9),
        )
        return seen

    assert calls(True) == calls(False)


def test_the_source_is_looked_up(clock):
    runtime, steps = speculating(clock, kind="encoder-decoder")
    assert Model(runtime).generate(CYCLE, **exactly(6)).token_ids == CYCLE
    assert len(steps) <= 3


@pytest.mark.parametrize(
    ("seconds", "batch", "most"),
    [
        (lambda rows: 0.01, 16, 0),
        (lambda rows: 1e-5, 1, 16),  # until a step has been timed
        (lambda rows: 0.01 * rows, 1, 60),  # until the rows' cost has been learnt
    ],
    ids=["full batch", "quick steps", "dear rows"],
)
def test_next_to_nothing_is_drafted_where_it_cannot_pay(seconds, batch, most, clock):
    runtime = tracked(PIECES, habitual(3))
    runtime.scheduler.speculator = Speculator()
    clock.time(runtime.engine, seconds)
    Model(runtime).generate([CYCLE] * batch, temperature=1, seed=0, **exactly(400 // batch))
    assert runtime.scheduler.stats.drafted_tokens <= most


def test_evidence_that_keeps_failing_is_no_longer_trusted(clock):
    runtime, steps = speculating(clock, lambda _: np.zeros(SIZE))
    runtime.scheduler.speculator.costs.record = lambda *_: None
    runtime.scheduler.speculator.costs.growth = [0.18] * 16
    Model(runtime).generate([1], temperature=1, seed=0, **exactly(900))
    early, late = np.mean(steps[10:60]) - 1, np.mean(steps[-300:]) - 1
    assert late < 0.2 < early


@pytest.mark.parametrize("slope", [0.02, 0.2])
def test_row_costs_are_learnt_through_noise_outliers_and_drift(slope):
    costs, chance = StepCosts(), random.Random(0)
    for step in range(1500):
        rows = chance.choice([1, 1, 2, 3, 4, 5, 6, 7, 8])
        noise = chance.lognormvariate(0, 0.1) * (10 if chance.random() < 0.03 else 1)
        costs.record(1, rows, (1 + step / 500) * noise * (1 + slope * (rows - 1) + (rows > 6) / 2))
    times = np.exp(np.cumsum(costs.growth[1:8]))
    assert times == pytest.approx([1 + slope * n + (n > 5) / 2 for n in range(1, 8)], rel=0.1)


def test_a_row_that_seemed_dear_is_tried_again():
    costs = StepCosts()
    costs.growth[1] = 1.0
    for _ in range(500):
        costs.record(1, 1, 0.01)
    assert next(costs.prices(1, 1)) < 0.3


def test_a_draft_models_time_is_not_taken_for_the_cost_of_rows(clock):
    small = tracked(PIECES, logits := habitual(2))
    runtime, _ = speculating(clock, logits, small)
    calls = clock.time(small.engine, lambda _: 0.001)
    Model(runtime).generate([1], temperature=1, seed=0, **exactly(300))
    assert len(calls) > 100
    assert sum(runtime.scheduler.speculator.costs.growth[1:5]) < 0.15  # 0.04 by the clock


def test_the_row_after_a_rejected_token_is_recycled_too(clock):
    runtime, steps = speculating(clock)
    assert Model(runtime).generate([1, 2, 5, 1], **exactly(3)).token_ids == [2, 3, 4]
    assert runtime.engine.steps[1] == [[2, 5]]
    steps.clear()
    assert Model(runtime).generate([4], **exactly(3)).token_ids == [5, 6, 1]
    assert steps == [1, 2]


def steps_of(runtime, steps, *scopes):
    steps.clear()
    list(runtime.generate([runtime.request([1], exactly(6), scope=each) for each in scopes]))
    return steps.copy()


def test_an_earlier_answer_helps_only_its_own_scope(clock):
    runtime, steps = speculating(clock)
    cold = steps_of(runtime, steps, Scope("ann"))
    assert len(steps_of(runtime, steps, Scope("ann"))) < len(cold) == 6
    for scope in Scope("bob"), Scope("proxy", True), Scope("proxy", True):
        assert steps_of(runtime, steps, scope) == cold
    assert len(steps_of(runtime, steps, scope)) < 6  # another prompt of the same request
    for owner in range(speculation.MAX_MEMORIES):
        steps_of(runtime, steps, Scope(owner))
    assert steps_of(runtime, steps, Scope("ann")) == cold


def test_a_step_that_serves_two_scopes_has_no_drafts(clock):
    runtime, steps = speculating(clock)
    steps_of(runtime, steps, Scope("ann"))
    assert steps_of(runtime, steps, Scope("ann"), Scope("bob")) == [2] * 6
    assert len(steps_of(runtime, steps, Scope("ann"), Scope("ann"))) < 6


@pytest.mark.parametrize("kv_cache", [True, False])
@pytest.mark.parametrize("options", [{}, {"temperature": 2, "top_k": 4, "logit_bias": {1: 3}}])
def test_a_draft_model_samples_as_the_target_will(options, kv_cache, clock):
    logits = arbitrary_logits(SIZE)
    runtime, steps = speculating(clock, logits, tracked(PIECES, logits, kv_cache=kv_cache))
    runtime.scheduler.speculator.costs.growth = [0.005] * 16
    Model(runtime).generate([1, 2], seed=1, **options, **exactly(200))
    assert len(steps) < 40


@pytest.mark.parametrize("kv_cache", [True, False])
def test_a_draft_model_is_fed_the_text_as_it_turned_out(kv_cache, clock):
    logits, asked = habitual(1), []
    small = tracked(PIECES, lambda ids: asked.append(ids) or logits(ids[-1:]), kv_cache=kv_cache)
    small.engine.step_tokens = 20
    runtime, _ = speculating(clock, logits, small)
    text, firsts = ordinary_ids(50), 0
    text = [token % 6 + 1 for token in text]
    for piece in Model(runtime).stream(text.copy(), temperature=1, seed=0, **exactly(80)):
        assert all(ids[: len(text)] == text for ids in asked)
        firsts += bool(asked)
        text += piece.token_ids
        asked.clear()
    stats = runtime.scheduler.stats
    assert firsts > 15 and 0 < stats.accepted_tokens < stats.drafted_tokens
    assert max(len(tokens) for (tokens,) in small.engine.steps) <= 20


@pytest.mark.parametrize(
    ("prompts", "options", "fed"),
    [(1, {}, 30), (1, {"max_new_tokens": 1}, 0), (1, {"speculate": False}, 0), (2, {}, 0)],
)
def test_a_draft_model_is_prefilled_with_a_prompt_that_runs_alone(prompts, options, fed, clock):
    small = tracked(PIECES, cycling)
    runtime, _ = speculating(clock, draft=small)
    jobs = [Job(runtime.request(CYCLE * 5, options)) for _ in range(prompts)]
    for job in jobs:
        runtime.scheduler.add(job)
    runtime.scheduler.step()
    assert sum(len(tokens) for (tokens,) in small.engine.steps) == fed


def test_a_draft_model_keeps_each_scopes_prompts_apart(clock):
    small = tracked(PIECES, cycling)
    runtime, _ = speculating(clock, draft=small)

    def prefilled(owner):
        small.engine.steps.clear()
        runtime.run(runtime.request(CYCLE * 5, exactly(4), scope=Scope(owner)))
        return len(small.engine.steps[0][0])

    assert [prefilled(owner) for owner in ("ann", "ann", "bob")] == [30, 1, 30]


@pytest.mark.parametrize("change", ["reordered", "padded", "short context"])
def test_a_draft_model_may_differ_in_ids_padding_and_context(change, clock):
    def logits(tokens):
        return 5 * arbitrary_logits(SIZE)(tokens[-4:])

    ids = [0, *range(SIZE - 1, 0, -1)]
    if change == "reordered":
        small = tracked(PIECES[::-1], lambda tokens: logits([ids[each] for each in tokens])[ids])
    else:
        small = tracked(PIECES, lambda tokens: [*logits(tokens), *[99] * (change == "padded")])
        small.engine.vocab_size += change == "padded"
        small.engine.context_length = 40 if change == "short context" else 1000
    runtime, steps = speculating(clock, logits, small)
    Model(runtime).generate(CYCLE * 9, temperature=5, seed=0, **exactly(150))
    assert len(steps) < 60


def test_a_draft_model_never_guesses_a_token_that_it_lacks():
    pieces = [f"w{number}" for number in range(200)]
    runtime = tracked([*pieces, "added"], None)
    runtime.scheduler.speculator = Speculator()
    runtime.use_draft(tracked(pieces, None))
    row = Logits(np.ones(201, np.float32), 0.0)
    values = runtime.scheduler.speculator.draft_model.for_target(row).values
    assert values.tolist() == [1] * 201 + [-math.inf]


@pytest.mark.parametrize("fault", ["slow", "wrong"])
def test_a_draft_model_that_does_not_pay_is_hardly_run(fault, clock):
    small = tracked(PIECES, arbitrary_logits(SIZE, salt=fault == "wrong"))
    runtime, _ = speculating(clock, arbitrary_logits(SIZE, salt=False), small)
    calls = clock.time(small.engine, lambda _: 0.01 if fault == "slow" else 0.002)
    Model(runtime).generate([1], **exactly(300))
    calls.clear()
    Model(runtime).generate([2], **exactly(300))
    assert len(calls) < 40


def test_a_draft_model_whose_prefill_fails_costs_only_speed(clock, caplog):
    def step(_):
        raise ModelFault("Out of memory.")

    small = tracked(PIECES, cycling)
    small.engine.step = step
    model = Model(speculating(clock, draft=small)[0])
    assert model.generate([6], **exactly(12)).token_ids == CYCLE * 2
    assert caplog.text.count("without the draft model") == 1 and small.engine.held == []


def test_a_draft_model_that_fails_costs_only_speed(clock, caplog):
    logits = arbitrary_logits(SIZE)
    small = tracked(PIECES, lambda ids: logits(ids) * (math.nan if ids[6:] else 1), kv_cache=False)
    model = Model(speculating(clock, logits, small)[0])
    with np.errstate(invalid="ignore"):
        result = model.generate([1], **exactly(30))
    assert result == model.generate([1], speculate=False, **exactly(30))
    assert caplog.text.count("without the draft model") == 1 and small.engine.held == []


def test_a_model_with_a_draft_model_pickles(clock, tiny_folder, monkeypatch):
    monkeypatch.chdir(tiny_folder("llama").parent)
    model = nextok.load(tiny_folder("llama"), draft=tiny_folder("llama").name, threads=1)
    monkeypatch.chdir("/")
    twin = pickle.loads(pickle.dumps(model))
    clock.time(twin._runtime.engine)
    options = {"temperature": 1.5, "seed": 0, **exactly(60)}
    pieces = list(twin.stream([7, 8], **options))
    assert "".join(piece.text for piece in pieces) == model.generate([7, 8], **options).text
    assert len(pieces) < 40


@pytest.mark.parametrize(
    ("name", "draft", "message"),
    [
        ("llama", 3, "draft must be"),
        ("llama", "lstm", "The draft model has another tokenizer"),
        ("llama", "t5", "an encoder-decoder model, which cannot draft for a decoder"),
        ("llama", "bert", "a masked model, which cannot draft"),
        ("bert", "bert", "does not generate; leave draft out"),
    ],
)
def test_an_unfit_draft_model_is_refused(name, draft, message, tiny_folder, tmp_path):
    if draft == "lstm":
        specs.save(draft := tmp_path, specs.recurrent())
    elif isinstance(draft, str):
        draft = tiny_folder(draft)
    with pytest.raises(nextok.NextokError, match=message) as refusal:
        nextok.load(tiny_folder(name), draft=draft, threads=1)
    assert refusal.value.options[0] == "draft"


def test_an_ngram_model_drafts_under_its_own_ids_and_across_lines(clock, tmp_path):
    text = "abc\ndefg\n"
    (corpus := tmp_path / "corpus.txt").write_text(text * 5 + "abc\n")
    ngrams = nextok.train(corpus, arch="ngram", order=3, tokenizer="char", out=tmp_path / "model")
    pieces = sorted(set(text), reverse=True)
    ids = [pieces.index(character) + 1 for character in text]
    runtime = tracked(pieces, lambda tokens: 9 * np.eye(9)[ids[(len(tokens)) % len(ids)]])
    runtime.scheduler.speculator = Speculator()
    runtime.use_draft(ngrams._runtime)
    runtime.scheduler.speculator.costs.growth = [0.005] * 16
    stream = Model(runtime).stream(ids[:1], **exactly(8))
    clock.time(runtime.engine)
    assert [piece.text for piece in stream] == ["b", "c\nd", "efg\n"]

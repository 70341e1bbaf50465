"""Verifying drafts: right, wrong and partly right guesses all give the result of none."""

import math
from dataclasses import replace

import numpy as np
import pytest
import specs
from hypothesis import given, settings
from hypothesis import strategies as st
from ngram.reference import zipf_lines
from toy import END, Guessing, arbitrary_logits, ordinary_ids, tracked

import nextok
from nextok.decoding import scheduler as module
from nextok.decoding.search import Observer
from nextok.decoding.task import Task
from nextok.engines.sampler import Edit
from nextok.model import Model

PIECES = ["a", "b ", "ab", b"\xe4\xba", b"\xac"]
SIZE = len(PIECES) + 1
OPTIONS = {
    "temperature": st.sampled_from([0, 1.5]),
    "top_p": st.just(0.8),
    "min_new_tokens": st.integers(0, 12),
    "stop": st.sampled_from(["ab a", "京"]),
    "bad_words": st.just("ab"),
    "repetition_penalty": st.just(1.5),
    "frequency_penalty": st.just(0.3),
    "no_repeat_ngram_size": st.integers(1, 2),
}


def proposer(results, right, size=SIZE):
    """Knows the answers, and guesses four tokens of one, of which the first `right` are right."""
    answers = [each.token_ids for result in results for each in result.hypotheses]

    def propose(sequence):
        output = sequence.token_ids[:]
        answer = next(each for each in answers if each[: len(output)] == output)
        guesses = [*answer[len(output) :], 1, 1, 1, 1][:4]  # on past the end, and past the limit
        return guesses[:right] + [(token + 1) % size for token in guesses[right:]]

    return Guessing(propose)


def exactly(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


@settings(max_examples=120)
@given(
    salt=st.integers(0, 10**6),
    options=st.fixed_dictionaries({"max_new_tokens": st.integers(12, 20)}, optional=OPTIONS),
    samples=st.sampled_from([1, 3]),
    right=st.integers(0, 4),
    kv_cache=st.booleans(),
    context=st.sampled_from([9, 1000]),
)
def test_drafts_change_no_result_stream_counter_or_cached_prefix(
    salt, options, samples, right, kv_cache, context
):
    def run(propose):
        runtime = tracked(PIECES, arbitrary_logits(SIZE, salt), kv_cache=kv_cache)
        runtime.engine.context_length, runtime.scheduler.speculator = context, propose
        model, given = Model(runtime), options | {"seed": salt}
        several = {"num_return_sequences": samples, "temperature": 1.5} if samples > 1 else {}
        results = [model.generate([1, 2], **given | several), model.generate([1, 2], **given)]
        pieces = list(model.stream([1, 2], **given))
        assert "".join(piece.text for piece in pieces) == results[1].text
        assert [token for piece in pieces for token in piece.token_ids] == results[1].token_ids
        steps = model.explain([1, 2], **given).steps
        # What the prefix cache has is right if a prompt that goes on from it gets the same answer.
        prompt = [1, 2, *results[1].token_ids[:6], 3]
        runtime.scheduler.speculator = None
        results.append(model.generate(prompt, max_new_tokens=2))
        stats = replace(runtime.scheduler.stats, drafted_tokens=0, accepted_tokens=0)
        return results, steps, stats, runtime.engine.held

    expected = run(None)
    assert run(proposer(expected[0], right)) == expected


@pytest.mark.parametrize(
    ("kv_cache", "right", "fed"),
    [
        (True, 4, [5, 4]),
        (True, 1, [5, 5, 5, 3, 1]),
        (True, 0, [5, 5, 5, 5, 5, 4, 3, 2, 1]),
        (False, 4, [5, 4]),
        (False, 1, [5, 3, 5, 3, 3, 3]),  # a plain step feeds the accepted tokens again
    ],
)
def test_an_accepted_token_saves_a_step(kv_cache, right, fed):
    runtime = tracked(PIECES, arbitrary_logits(SIZE), kv_cache=kv_cache)
    expected = Model(runtime).generate([1], **exactly(10))
    runtime.scheduler.speculator = proposer([expected], right)
    runtime.engine.steps.clear()
    before = replace(runtime.scheduler.stats)
    assert Model(runtime).generate([1], **exactly(10)) == expected
    assert [len(tokens) for (tokens,) in runtime.engine.steps[1:]] == fed
    assert runtime.scheduler.stats.tokens_per_step(before) == 10 / (1 + len(fed))


def test_a_step_with_a_prefill_has_no_drafts():
    runtime = tracked(PIECES, lambda _: np.eye(SIZE)[1])
    runtime.engine.step_tokens, runtime.scheduler.speculator = 4, Guessing(lambda _: [1] * 3)
    several = {"num_return_sequences": 2, "top_k": 1}
    requests = ([2], several | exactly(9)), ([3], exactly(9)), ([4] * 9, exactly(1))
    list(runtime.generate(runtime.request(*each) for each in requests))
    fed = [[len(tokens) for tokens in step] for step in runtime.engine.steps[:4]]
    assert fed == [[1, 1, 2], [1, 1, 1, 4], [1, 1, 1, 3], [4, 4, 4]]


def test_drafts_stay_within_the_reservation_of_the_longest_sequence(monkeypatch):
    monkeypatch.setattr(module, "FIRST_RESERVE", 4)
    runtime = tracked(PIECES, lambda _: np.eye(SIZE)[1])
    request = runtime.request([2], {"num_return_sequences": 2, "top_k": 1, **exactly(40)})
    runtime.scheduler.speculator = Guessing(lambda sequence: [1] * 99 if sequence is fast else [])
    task = Task(runtime.scheduler, request)
    task.step()
    (job,) = task.jobs
    slow, fast = job.search.live
    lengths = []
    for _ in range(5):
        task.step()
        lengths.append((len(slow.token_ids), len(fast.token_ids), job.reserved_length))
    assert lengths == [(2, 4, 4), (3, 8, 8), (4, 16, 16), (5, 32, 32), (6, 40, 40)]


def test_equal_scores_rank_alike_whichever_sequence_ends_first():
    runtime = tracked(PIECES, lambda _: np.zeros(SIZE))
    options = {"num_return_sequences": 3, "temperature": 1, "seed": 0, **exactly(5)}
    expected = Model(runtime).generate([1], **options)
    assert len({each.score for each in expected.hypotheses}) == 1
    last = expected.hypotheses[-1].token_ids
    runtime.scheduler.speculator = Guessing(lambda sequence: last[len(sequence.token_ids) :])
    assert Model(runtime).generate([1], **options) == expected


def test_several_edits_of_one_token_leave_its_logprob_the_models_own():
    model = Model(tracked(PIECES, lambda _: 3 * np.eye(SIZE)[1]))
    edits = {"logit_bias": {1: 2.0}, "repetition_penalty": 1.5, "presence_penalty": 0.5}
    result = model.generate([1], **edits, **exactly(3))
    assert result.logprobs == pytest.approx([3 - math.log(math.exp(3) + SIZE - 1)] * 3)


@pytest.mark.parametrize(
    ("added", "penalty", "expected"),
    [
        (0.0, 2, [4, -16, -math.inf]),
        (0.0, 1e38, [8e-38, -1e38, -math.inf]),
        (0.0, 1e-38, [1e38, -8e-38, -math.inf]),
        (np.array([1e39, -1e39, 1.0]), 1, [1e38, -1e38, -math.inf]),
    ],
)
@pytest.mark.parametrize("count", [2, 3])
def test_an_edit_makes_no_score_infinite_and_none_finite(added, penalty, expected, count):
    scores = np.array([8, -8, -math.inf], np.float32)
    Edit(np.arange(count), added[:count] if np.ndim(added) else added, penalty).apply(scores)
    assert scores.tolist() == pytest.approx(expected, rel=1e-5)


def test_the_logits_after_a_rejected_token_are_never_looked_at():
    runtime = tracked(PIECES, lambda tokens: np.eye(SIZE)[1] + (math.nan if 2 in tokens else 0))
    runtime.scheduler.speculator = Guessing(lambda _: [1, 2, 1])
    with np.errstate(invalid="ignore"):
        assert Model(runtime).generate([END], **exactly(6)).text == "aaaaaa"


@pytest.mark.parametrize("kv_cache", [True, False])
def test_a_failure_in_the_middle_of_a_draft_leaves_no_state(kv_cache):
    runtime = tracked(PIECES, lambda _: np.eye(SIZE)[1], kv_cache=kv_cache)
    runtime.scheduler.speculator = Guessing(lambda _: [1] * 4)

    class Failing(Observer):
        def on_token(self, sequence):
            assert len(sequence.token_ids) < 3, "in the draft"

    with pytest.raises(AssertionError, match="in the draft"):
        runtime.run(runtime.request([1], {}), Failing())
    assert runtime.engine.held == []


@pytest.mark.parametrize("name", ["llama", "t5", "lstm", "n-gram"])
def test_real_engines_verify_drafts_bit_for_bit(name, tiny_folder, tmp_path):
    if name == "n-gram":
        (corpus := tmp_path / "corpus.txt").write_text("\n".join(zipf_lines(300)))
        model = nextok.train(corpus, arch="ngram", order=4, out=tmp_path / "model")
    elif name == "lstm":
        specs.save(tmp_path, specs.recurrent())
        model = nextok.load(tmp_path)
    else:
        model = nextok.load(tiny_folder(name), precision="int8")
    prompt = [token % 20 + 6 for token in ordinary_ids(13)]
    options = {"temperature": 1.5, "seed": 1, **exactly(40)}
    expected = model.generate(prompt, **options)
    for right in 0, 2, 4:
        model._runtime.scheduler.speculator = proposer([expected], right, model.tokenizer.size)
        pieces = list(model.stream(prompt, **options))
        assert max(len(piece.token_ids) for piece in pieces) == right + 1
        assert model.generate(prompt, **options) == expected

"""Every public call gives on a GPU, in float32, what it gives on the CPU."""

import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from server.harness import Served
from toy import ordinary_ids

import nextok
from nextok.cli.main import main

SEARCHES = {
    "greedy": {},
    "sampling": {"temperature": 1.5},
    "beams": {"num_beams": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
}
# Between them, every option that changes a score. The first does not depend on the tokens so far.
CONSTRAINTS = {
    "fixed": {"logit_bias": {20: 4, 21: -math.inf}, "min_new_tokens": 3},
    "changing": {
        "logit_bias": {20: 9, 22: 8},
        "repetition_penalty": 1.4,
        "repetition_window": 4,
        "presence_penalty": 0.7,
        "frequency_penalty": 0.6,
        "no_repeat_ngram_size": 2,
        "bad_words": ["e", "the"],
    },
    "processor": {"logits_processor": lambda tokens, logits: np.roll(logits, len(tokens))},
}
PROMPT = [7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31, 33]  # the third new token turns a page


def assert_same(result, expected):
    assert [each.token_ids for each in result.hypotheses] == [
        each.token_ids for each in expected.hypotheses
    ]
    assert (result.text, result.finish_reason) == (expected.text, expected.finish_reason)
    assert_allclose(result.logprobs, expected.logprobs, atol=1e-3)
    assert result.score == pytest.approx(expected.score, abs=1e-3)


@pytest.fixture
def both(on_gpu, on_cpu):
    def both(name, prompt=PROMPT, **options):
        options = {"max_new_tokens": 6, "seed": 1} | options
        result, expected = (load(name).generate(prompt, **options) for load in (on_gpu, on_cpu))
        listed = isinstance(expected, list)
        for pair in zip(result, expected, strict=True) if listed else [(result, expected)]:
            assert_same(*pair)
        return result

    return both


@pytest.mark.parametrize("constraints", CONSTRAINTS.values(), ids=CONSTRAINTS)
@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_every_search_with_every_constraint(both, search, constraints):
    assert len(both("lstm", **search, **constraints).token_ids) == 6


@pytest.mark.parametrize("name", ["qwen2", "bart", "marian"])  # spare, forced and renormalised ids
@pytest.mark.parametrize("search", [{"num_beams": 1}, {"num_beams": 3, "num_return_sequences": 3}])
def test_a_checkpoints_own_settings(both, name, search):
    both(name, max_new_tokens=5, **search)


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 5},
        {"top_p": 0.8, "min_p": 0.05},
        {"top_k": 9, "top_p": 0.9, "temperature_last": True},
    ],
    ids=str,
)
def test_a_seed_gives_the_same_samples(both, filters):
    result = both("rnn", temperature=2.0, num_return_sequences=2, max_new_tokens=4, **filters)
    assert len({tuple(each.token_ids) for each in result.hypotheses}) == 2


def test_sequences_that_stop_early_leave_the_step_that_ran_ahead(both, on_cpu):
    prompts, options = [PROMPT[:count] for count in range(1, 7)], {"temperature": 1.0}
    stop = [
        each.text[2]
        for each in on_cpu("rnn").generate(prompts, seed=1, max_new_tokens=4, **options)[:3]
    ]
    results = both("rnn", prompts, stop=stop, max_new_tokens=9, **options)
    assert any(len(results[0].token_ids) < len(each.token_ids) for each in results)  # rows moved


def test_the_next_step_is_queued_before_a_token_is_read(on_gpu, monkeypatch):
    from nextok.engines.cuda.decode import DecodeRunner, Launch

    events, launch, output = [], DecodeRunner.launch, Launch.output
    monkeypatch.setattr(DecodeRunner, "launch", lambda *given: events.append("q") or launch(*given))
    monkeypatch.setattr(Launch, "output", lambda *given: events.append("r") or output(*given))
    on_gpu("rnn").generate(PROMPT, max_new_tokens=5, top_p=0.9, min_new_tokens=3)
    assert "".join(events) == "qqrqrqrr"  # the first token comes with the prompt
    events.clear()
    on_gpu("rnn").generate(PROMPT, max_new_tokens=4, repetition_penalty=1.2)
    assert "".join(events) == "qrqrqr"


def test_newcomers_are_prefilled_together(on_gpu, on_cpu, monkeypatch):
    monkeypatch.setattr("nextok.decoding.scheduler.MAX_SEQUENCES", 4)
    monkeypatch.setattr("nextok.decoding.scheduler.STEPS_BETWEEN_PREFILLS", 3)
    network, passes = on_gpu("rnn")._runtime.engine._network, []
    read = network.prefill
    monkeypatch.setattr(
        network, "prefill", lambda *given: passes.append(len(given[0])) or read(*given)
    )

    def run(model):
        limits = 2, 3, 4, 9, 2, 2, 2
        requests = (model._runtime.request(PROMPT, {"max_new_tokens": each}) for each in limits)
        return [each.token_ids for each in model._runtime.generate(requests)]

    assert run(on_gpu("rnn")) == run(on_cpu("rnn"))
    assert passes == [4, 3]


def test_other_calls_may_come_between_a_streams_steps(on_gpu, on_cpu):
    model, options = on_gpu("llama"), {"max_new_tokens": 6, "min_new_tokens": 6}

    def one_token(ids):
        model.logits(ids[:1], bos=False)

    def recover_from_a_shortage(ids):
        model._runtime.engine._runner.release()
        one_token(ids)
        model._runtime.engine._runner._sampled.zero_()  # whatever the new memory holds

    others = iter(
        [model.logits, one_token, recover_from_a_shortage, model.score, model.predict, len]
    )
    tokens = []
    for piece in model.stream(PROMPT, **options):
        tokens += piece.token_ids
        next(others)(ordinary_ids(5, len(tokens)))
    assert tokens == on_cpu("llama").generate(PROMPT, **options).token_ids


def test_threads_share_steps_whatever_their_searches(on_gpu, on_cpu):
    def run(model, search):
        return model.generate(PROMPT, max_new_tokens=6, seed=2, **search)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [on_gpu("lstm")] * 4, SEARCHES.values()))
    for result, search in zip(results, SEARCHES.values(), strict=True):
        assert_same(result, run(on_cpu("lstm"), search))


def test_an_abandoned_stream_frees_its_pages(device, folder_of):
    model = nextok.load(folder_of("t5"), device="cuda")
    stream = model.stream(PROMPT, min_new_tokens=9)
    for _ in range(3):
        next(stream)
    assert model._runtime.engine.cache_bytes_in_use > 0
    stream.close()
    assert model._runtime.engine.cache_bytes_in_use == 0


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert", "lstm"])
def test_score_and_embed(name, on_gpu, on_cpu, monkeypatch):
    monkeypatch.setattr(on_gpu(name)._runtime.engine, "step_tokens", 20)
    monkeypatch.setattr("nextok.engines.cuda.engine._LOGITS_AT_ONCE", 2000)
    texts = ["the quick fox, the lazy dog, the quick fox", "the", "the quick", "北京"]
    ours, theirs = (load(name).score(texts, context="a dog") for load in (on_gpu, on_cpu))
    for score, expected in zip(ours, theirs, strict=True):
        logprobs = [[token.logprob for token in each.tokens] for each in (score, expected)]
        assert_allclose(*logprobs, atol=1e-3)
    assert_allclose(on_gpu(name).embed(PROMPT * 3), on_cpu(name).embed(PROMPT * 3), atol=1e-3)


def test_fill_and_a_bare_encoder(on_gpu, on_cpu):
    ours, theirs = (load("bert").fill("the [MASK] fox [MASK]") for load in (on_gpu, on_cpu))
    assert [[each.token_id for each in mask] for mask in ours] == [
        [each.token_id for each in mask] for mask in theirs
    ]
    assert_allclose(on_gpu("bert-bare").embed("fox"), on_cpu("bert-bare").embed("fox"), atol=1e-3)


def assert_alike(ours, theirs):
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        ours, theirs = list(ours.values()), list(theirs.values())
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-3)
    else:
        assert ours == theirs


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "t5", "bart", "bert", "lstm"])
def test_explain_shows_the_same_inside(name, on_gpu, on_cpu):
    prompt, options = PROMPT, {"max_new_tokens": 3, "num_beams": 1, "top_k": 5, "seed": 0}
    if name == "bert":
        prompt, options = "the [MASK] fox", {}
    ours, theirs = (load(name).explain(prompt, **options).to_dict() for load in (on_gpu, on_cpu))
    assert ours["inside"]["stacks"][0]["path"]
    assert_alike(ours, theirs)


@pytest.mark.parametrize("name", ["qwen3", "t5", "lstm"])
def test_the_callers_own_use_of_pytorch_changes_nothing(device, folder_of, on_cpu, name, request):
    """The default device also shows up any tensor that is made without naming the GPU."""
    folder, options = folder_of(name), {"max_new_tokens": 3, "num_beams": 1}
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    with torch.device("meta"), torch.inference_mode(), torch.autocast(device.type):
        model = nextok.load(folder, device="cuda", precision="full")
        result, score = model.generate(PROMPT, **options), model.score(PROMPT, context=PROMPT)
        assert model.explain(PROMPT, max_new_tokens=1).steps
    assert_same(result, on_cpu(name).generate(PROMPT, **options))
    assert score.logprob == pytest.approx(on_cpu(name).score(PROMPT, PROMPT).logprob, abs=1e-3)


def test_the_server(on_gpu, on_cpu):
    served = Served(on_gpu("gpt2"))
    try:
        answer = served.post(prompt=PROMPT, max_tokens=4, seed=5, echo=True, logprobs=2).json()
    finally:
        served.close()
    expected = on_cpu("gpt2").generate(PROMPT, max_new_tokens=4, seed=5, temperature=1.0)
    scored = on_cpu("gpt2").score(PROMPT + expected.token_ids, bos=False)
    logprobs = answer["choices"][0]["logprobs"]["token_logprobs"]
    assert_allclose(logprobs[1:], [token.logprob for token in scored.tokens[1:]], atol=1e-3)


def test_the_command_and_a_pickle_use_bfloat16(device, folder_of, on_cpu, capsys):
    model = pickle.loads(pickle.dumps(nextok.load(folder_of("gpt2"), device="cuda")))
    logprob = model.score("the quick fox").logprob
    assert 1e-4 < abs(logprob - on_cpu("gpt2").score("the quick fox").logprob) < 0.5
    main(["score", "the quick fox", "-m", str(folder_of("gpt2")), "--device", "cuda", "--json"])
    assert json.loads(capsys.readouterr().out)["logprob"] == pytest.approx(logprob)

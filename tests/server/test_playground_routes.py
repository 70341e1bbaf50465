"""The routes that only the playground uses."""

import numpy as np
import pytest
import specs
from server.harness import HELLO, Turnstile, raw_request, refusal

import nextok
from nextok.checkpoints.writer import write_checkpoint
from nextok.server import playground

CHECK, EXPLAIN, SCORE = "/playground/check", "/playground/explain", "/playground/score"
LONG_TEXT = " ".join(map(str, range(1000)))  # windows that were alike would be scored only once
TOO_LONG = "context_length_exceeded"


def test_a_text_is_scored_after_its_context(served, library):
    score = served("t5").post(SCORE, text="the cat", context="a fox").json()
    assert score["logprob"] == library("t5").score("the cat", "a fox").logprob


def test_its_fields_have_limits(served, serve):
    for path, fields, words in [
        (EXPLAIN, {"prompt": "the", "max_new_tokens": 2049}, "max_new_tokens must be"),
        (EXPLAIN, {"prompt": "the", "min_new_tokens": 10**6}, "exceeds max_"),
        (EXPLAIN, {"prompt": "the", "num_beams": 100}, "beams"),
        (EXPLAIN, {"messages": [{"role": "user"}]}, "no messages[0].content"),
        (SCORE, {"text": "\ud800"}, "surrogate"),
        (SCORE, {}, "no text"),
    ]:
        assert words in refusal(served("ngram").post(path, **fields))["message"]
    small = serve(cache_bytes=200 * served("gpt2").runtime.engine.cache_bytes_per_token)
    assert refusal(small.post(EXPLAIN, prompt="a", max_new_tokens=256))["code"] == "too_much_work"


SENTENCES = {"prompt": "the cat. " * 100, "split_sentences": True}


@pytest.mark.parametrize(
    ("name", "path", "fields", "code", "param"),
    [
        ("bert", SCORE, {"text": "the " * 200}, "too_many_passes", "text"),
        ("bert", SCORE, {"text": "the " * 110, "context": "a " * 300}, "too_many_passes", "text"),
        ("bert", EXPLAIN, {"prompt": "[MASK] " * 65}, "too_many_masks", "prompt"),
        ("bert", EXPLAIN, {"prompt": "[MASK]" + " the" * 400}, TOO_LONG, "prompt"),
        ("gpt2", SCORE, {"text": "北" * 5000}, TOO_LONG, "text"),
        ("gpt2", SCORE, {"text": "a", "context": "北" * 5000}, TOO_LONG, "context"),
        ("gpt2", CHECK, {"messages": HELLO * 100}, TOO_LONG, "messages"),
        ("ngram", SCORE, {"text": "\n" * 5000}, TOO_LONG, "text"),
        ("ngram", SCORE, {"text": "a" * 100_001}, TOO_LONG, "text"),
        ("ngram", EXPLAIN, {"prompt": "a" * 100_001}, TOO_LONG, "prompt"),
        ("lstm", EXPLAIN, {"prompt": "a" * 4097}, TOO_LONG, "prompt"),
        ("lstm", EXPLAIN, {"num_beams": 5, "max_tokens": 2048}, "too_much_work", "prompt"),
        ("t5", EXPLAIN, SENTENCES | {"max_tokens": 100}, "too_much_work", "prompt"),
        ("t5", EXPLAIN, SENTENCES | {"prompt": "the cat. " * 2000}, TOO_LONG, "prompt"),
        ("t5", SCORE, {"text": "the", "context": "the " * 400}, TOO_LONG, "context"),
    ],
)
def test_too_much_work_is_refused_before_any_is_done(
    name, path, fields, code, param, served, monkeypatch
):
    server = served(name)
    for method in "step", "score":
        monkeypatch.setattr(server.runtime.engine, method, None)  # a call would give a 500
    error = refusal(server.post(path, **fields))
    assert (error["code"], error["param"]) == (code, param)


@pytest.mark.parametrize("context", ["", "a " * 100])
def test_a_masked_model_scores_as_many_tokens_as_it_says(context, served, monkeypatch):
    monkeypatch.setattr(playground, "MAX_MASKED_WORK", 2000)
    server = served("bert")
    most = server.post(SCORE, text="a " * 5000, context=context).json()["limit"]
    assert server.post(SCORE, text="a " * (most + 1), context=context).json()["limit"] == most
    assert server.post(SCORE, text="a " * most, context=context).json()["count"] == most


def test_a_grammar_is_compiled_in_its_clients_scope(served, monkeypatch):
    server, owners = served("gpt2"), []
    grammars = server.runtime.grammars
    matcher = grammars.matcher
    monkeypatch.setattr(grammars, "matcher", lambda *each: owners.append(each[2]) or matcher(*each))
    assert server.post(EXPLAIN, prompt="a", choices=["b"]).json()["generation"]["text"] == "b"
    assert set(owners) == {"127.0.0.1"}


@pytest.mark.parametrize("spec", [specs.qwen3(), specs.bert()], ids=["decoder", "masked"])
def test_a_fault_of_the_model_is_not_the_clients(spec, serve, tmp_path, caplog):
    tensors = specs.save(tmp_path, spec)
    tensors["tokens"][:] = np.nan
    write_checkpoint(tmp_path, spec, tensors, {})
    server = serve(nextok.load(tmp_path, threads=1))
    prompt = "a [MASK]" if server.runtime.kind == "masked" else "a fox"
    assert server.post(EXPLAIN, prompt=prompt).status_code == 500
    assert server.post(SCORE, text="a fox").status_code == 500
    assert caplog.text.count("not finite") == 2
    assert server.post(EXPLAIN, prompt="a" * 100).status_code == 400


def test_a_stream_flows_while_a_text_is_scored(serve):
    server = serve()
    engine = server.runtime.engine
    steps, scores = Turnstile(engine), Turnstile(engine, "score")
    stream = {"prompt": "a", "max_tokens": 20, "min_new_tokens": 20, "stream": True}
    with (
        server.connect(raw_request("/v1/completions", **stream)) as streaming,
        server.connect(raw_request(SCORE, text=LONG_TEXT)) as scoring,
    ):
        for turn in range(1, 5):  # each goes on while the other is held
            steps.reach(turn)
            scores.reach(turn)
        steps.open()
        assert b"data: [DONE]\n" in streaming.makefile("rb")
        scores.open()
        assert scoring.recv(12) == b"HTTP/1.1 200"
    assert max(map(sum, scores.calls)) < 2 * engine.step_tokens  # the most that a step waits for


@pytest.mark.parametrize(
    ("path", "fields", "method"),
    [
        (SCORE, {"text": LONG_TEXT}, "score"),
        (EXPLAIN, {"prompt": "a", "min_new_tokens": 30}, "step"),
    ],
    ids=["score", "explain"],
)
def test_work_stops_when_its_client_leaves(path, fields, method, serve):
    server = serve()
    turnstile = Turnstile(server.runtime.engine, method)
    with server.connect(raw_request(path, **fields)):
        turnstile.reach(3)
    server.wait_for_requests(0)
    turnstile.open()
    server.close()  # which waits for the workers
    assert len(turnstile.calls) == 3 and server.runtime.engine.cache_bytes_in_use == 0

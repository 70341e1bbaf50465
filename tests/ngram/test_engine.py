"""An n-gram model behind the one decoding loop."""

import itertools
import math
from collections import Counter
from dataclasses import fields

import numpy as np
import pytest
from ngram.reference import MIXED, SAM

from nextok import NextokError
from nextok.decoding.params import DecodingParams
from nextok.engines.protocol import LOGPROB, Feed

UNKNOWN, START, END, W0, W1 = range(5)
STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True, "seed": 3},
    "beams": {"num_beams": 3},
    "sampled beams": {"num_beams": 3, "do_sample": True, "seed": 3},
}


def only_w1(ids, logits):
    return np.where(np.arange(len(logits)) == W1, logits, -np.inf)


def all_differ(out):
    return len(set(out.token_ids)) == len(out.token_ids)


def anything(out):
    """For options whose effect other tests measure: they must only run, and agree with scoring."""
    return bool(out.token_ids)


# Each option's value, and what the result must then be like. The prompt is "w1".
TABLE = {
    "max_new_tokens": (7, lambda out: len(out.token_ids) <= 7),
    "min_new_tokens": (9, lambda out: len(out.token_ids) >= 9),
    "stop": ("w", lambda out: (out.text, out.finish_reason) == (" ", "stop")),
    "truncate": (True, anything),
    "bos": (False, anything),
    "token_healing": (False, anything),
    "split_sentences": (False, anything),
    "continue_final_message": (False, anything),
    "chat_template_kwargs": ({"enable_thinking": False}, anything),
    "ignore_settings": ("max_time", anything),
    "do_sample": (True, anything),
    "temperature": (1e-40, anything),
    "top_k": (10**6, anything),
    "top_p": (1e-9, anything),
    "min_p": (0.5, anything),
    "temperature_last": (True, anything),
    "seed": (8, lambda out: out.seed == 8),
    "num_return_sequences": (3, lambda out: len(out.hypotheses) == 3),
    "num_beams": (5, anything),
    "length_penalty": (0, lambda out: out.score < 0),
    "early_stopping": ("never", anything),
    "repetition_penalty": (1e6, lambda out: all_differ(out) and W1 not in out.token_ids),
    "repetition_window": (2, anything),
    "presence_penalty": (100, all_differ),
    "frequency_penalty": (100, all_differ),
    "no_repeat_ngram_size": (1, lambda out: all_differ(out) and W1 not in out.token_ids),
    "bad_words": (["w0", "w1"], lambda out: not {"w0", "w1"} & set(out.text.split())),
    "logit_bias": ({START: 1e9, W1: 50}, lambda out: set(out.token_ids) == {W1}),
    "logits_processor": (only_w1, lambda out: set(out.token_ids) == {W1}),
    "speculate": (False, anything),
    "regex": ("( w[02]){5,6}", lambda out: set(out.text.split()) <= {"w0", "w2"}),
    "choices": ([" w2" * 6], lambda out: out.text == " w2" * 6),
    "grammar": ('start: " w0"~6', lambda out: out.text == " w0" * 6),
    "tool_choice": ("none", anything),
    "parallel_tool_calls": (False, anything),
    "json_schema": ({}, lambda out: out.finish_reason == "blocked"),  # no word is JSON
}
REFUSED = {
    "source_lang": "en",
    "target_lang": "en",
    "tools": [{"type": "function", "function": {"name": "clock"}}],
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("option", [field.name for field in fields(DecodingParams)])
def test_every_option_with_every_search(option, strategy, model):
    value, holds = (REFUSED[option], None) if option in REFUSED else TABLE[option]
    options = {"min_new_tokens": 5, "max_new_tokens": 10, "seed": 1, **STRATEGIES[strategy]}
    options[option] = value
    if option in REFUSED or (option, strategy) == ("num_return_sequences", "greedy"):
        with pytest.raises(NextokError, match=option):
            model.generate("w1", **options)
        return
    out = model.generate("w1", **options)
    assert holds(out)
    assert model.generate(["w1", "w2 w3"], **options)[0] == out
    for each in (each for each in out.hypotheses if each.token_ids):
        score = model.score(each.token_ids, context="w1", bos=options.get("bos"), eos=False)
        assert each.logprobs == [token.logprob for token in score.tokens]
    if option != "num_return_sequences":
        assert "".join(piece.text for piece in model.stream("w1", **options)) == out.text


@pytest.mark.parametrize("smoothing", ["kneser-ney", "mle"])
def test_an_exhaustive_beam_equals_brute_force(smoothing, trained):
    model = trained(["a b a", "b b", "a a b b", "b a", "a b"], smoothing=smoothing)
    bodies = (b for n in range(4) for b in itertools.product([W0, W1], repeat=n))
    candidates = [[*body, END] for body in bodies]
    candidates += map(list, itertools.product([W0, W1], repeat=4))
    scores = sorted(s.logprob / s.count for s in model.score(candidates, eos=False))
    out = model.generate(
        "", max_new_tokens=4, num_beams=128, num_return_sequences=3, early_stopping="never"
    )
    assert [each.score for each in out.hypotheses] == pytest.approx(scores[:-4:-1])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_impossible_tokens_are_never_chosen(strategy, trained):
    model = trained(["a b c"], smoothing="mle")
    assert model.generate("", **STRATEGIES[strategy]).text == "a b c"
    out = model.generate("a", bad_words=["c"], **STRATEGIES[strategy])
    assert (out.text, out.finish_reason) == (" b", "blocked")


def test_samples_follow_the_counts(trained):
    model = trained(SAM, order=2, smoothing="mle")
    out = model.generate("I", max_new_tokens=1, do_sample=True, num_return_sequences=900, seed=0)
    counts = Counter(each.text for each in out.hypotheses)
    assert counts == {" am": pytest.approx(600, abs=50), " do": pytest.approx(300, abs=50)}
    predicted = [(each.text, each.probability) for each in model.predict("I")]
    assert predicted == [(" am", pytest.approx(2 / 3)), (" do", pytest.approx(1 / 3))]


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_chinese_streams_unbroken(kind, trained):
    model = trained([MIXED], tokenizer=kind, order=6)
    pieces = [piece.text for piece in model.stream("她问")]
    assert "".join(pieces) == MIXED[2:]


def test_unknown_words_and_line_ends_in_a_prompt(model):
    assert model.generate("pig", min_new_tokens=1).text.startswith(" w")
    assert model.predict("w4 w5\nw1") == model.predict("w1")
    assert model.predict("w4\r\n") == model.predict("")


def test_a_mostly_unknown_prompt_is_refused_and_a_new_word_is_named(model, caplog):
    model.generate("w1 hippopotamus")
    assert caplog.messages == [
        "The model's vocabulary lacks 'hippopotamus', so it reads 1 word as unknown."
    ]
    model.generate("<unk> <unk> w1")
    assert len(caplog.messages) == 1
    for prompt in "big fat w1", "今天天气很好":
        with pytest.raises(NextokError, match="mostly unknown"):
            model.generate(prompt)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", ["char", "word"])
def test_the_unknown_token_is_never_chosen(kind, strategy, trained):
    model = trained([f"a {rare} a" for rare in "bcdefghij"], tokenizer=kind, vocab_size=5)
    assert model.predict("a " if kind == "char" else "\na")[0].token_id in (UNKNOWN, END)
    out = model.generate("a ", logit_bias={UNKNOWN: 20}, max_new_tokens=5, **STRATEGIES[strategy])
    assert out.token_ids and UNKNOWN not in out.token_ids


@pytest.mark.parametrize("kind", ["char", "word", "bpe"])
def test_a_prompt_that_ends_in_a_space(kind, trained):
    model = trained(["the cat sat"] * 3, tokenizer=kind, order=5)
    out = model.generate("the cat ")
    assert out.text == "sat"
    assert model.predict("the cat ")[0].token_id == out.token_ids[0]
    if kind == "char":  # the space is a token like any other
        assert len(out.token_ids) == len("sat") + 1


def test_a_prompt_longer_than_a_step(model):
    assert model.predict("w3 " * 1000 + "w0 w1") == model.predict("w0 w1")


def test_the_engine_scores_as_it_predicts(model):
    engine, tokens = model._runtime.engine, [START, W0, W1, W0]
    scores = engine.score([Feed(engine.open(), tokens, [1, 2, 3])], [W1, END, START])
    rows = model.logits(tokens)
    assert scores[:, LOGPROB].tolist() == [rows[1, W1], rows[2, END], -math.inf]


def test_entropy_and_rank_follow_the_counts(trained):
    model = trained(SAM, order=2, smoothing="mle")
    (token,) = model.score(" do", context="I", eos=False, entropy=True).tokens
    assert (token.entropy, token.rank) == (pytest.approx(math.log2(3) - 2 / 3), 2)


def test_lookups_back_off_from_the_sentence_s_start(trained):
    model = trained(SAM, order=4)
    i, ham = model.tokenizer.encode("I ham", add_special_tokens=False)
    lookups = model._runtime.engine.observe([END, START, i], ham)
    assert [each.context for each in lookups] == [[START, i], [i], []]
    total = lookups[0].backoff + lookups[1].backoff + lookups[2].logprob
    assert total == pytest.approx(model.logits("I")[-1, ham])


def test_calls_that_it_cannot_serve(model):
    for call in model.embed, model.fill:
        with pytest.raises(NextokError, match="is an n-gram model, which cannot"):
            call("w0")
    with pytest.raises(NextokError, match="no chat template"):
        model.generate([{"role": "user", "content": "w0"}])

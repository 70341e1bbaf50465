"""Greedy and beam search against transformers, and beam search against brute force."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from toy import END, arbitrary_logits, ordinary_ids, toy

import nextok

FAMILIES = ["gpt2", "llama", "qwen3", "t5", "flan-t5", "bart", "marian"]
NEW = {"max_new_tokens": 14}


def compare(model, oracle, options, ending=0.0):
    """`ending` is added to the end token's score, so that hypotheses end at different lengths."""
    (end,) = model._runtime.token_config.eos
    ours_only = {"bos": False, "logit_bias": {end: ending}}
    theirs_only = {"sequence_bias": {(end,): ending}}
    if missing := [
        *model._runtime.token_config.missing,
        *model._runtime.token_config.suppressed,
    ]:  # transformers would choose them
        theirs_only["suppress_tokens"] = missing
    prompts = [ordinary_ids(length, seed=length) for length in (3, 18)]
    for prompt, ours in zip(prompts, model.generate(prompts, **options, **ours_only), strict=True):
        theirs = oracle.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            return_dict_in_generate=True,
            output_scores=True,
            **options,
            **theirs_only,
        )
        start = 1 if oracle.config.is_encoder_decoder else len(prompt)
        for index, (mine, row) in enumerate(zip(ours.hypotheses, theirs.sequences, strict=True)):
            expected = row[start:].tolist()
            assert (
                mine.token_ids == expected[: expected.index(end) + 1 if end in expected else None]
            )
            if "sequences_scores" in theirs:
                assert mine.score == pytest.approx(theirs.sequences_scores[index].item(), abs=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "options", [{}, {"repetition_penalty": 1.7}, {"no_repeat_ngram_size": 1}], ids=str
)
def test_greedy_search(name, options, tiny_model, oracle):
    compare(tiny_model(name), oracle(name), NEW | options)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 2.0},
        {"num_beams": 3, "num_return_sequences": 2, "early_stopping": True},
        {"num_beams": 3, "num_return_sequences": 3, "early_stopping": "never"},
        {"num_beams": 3, "length_penalty": -0.5, "early_stopping": "never", "min_new_tokens": 4},
        {"num_beams": 4, "length_penalty": 0.0, "repetition_penalty": 1.4},
        {"num_beams": 5, "no_repeat_ngram_size": 2, "num_return_sequences": 5},
    ],
    ids=str,
)
def test_beam_search(name, options, tiny_model, oracle):
    compare(tiny_model(name), oracle(name), NEW | options, ending=4.0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bart", {"forced_bos_token_id": 0, "num_beams": 3, "max_length": 12, "min_length": 7}),
        ("bart", {"forced_bos_token_id": 0, "begin_suppress_tokens": list(range(3, 200)), **NEW}),
        ("marian", {"renormalize_logits": True, "num_beams": 4, "no_repeat_ngram_size": 1, **NEW}),
        ("marian", {"bad_words_ids": [[i] for i in range(2, 30)], "num_beams": 2, **NEW}),
        ("gpt2", {"max_length": 25, "min_length": 21, "repetition_penalty": 1.3}),
        ("gpt2", {"suppress_tokens": list(range(10, 200)), **NEW}),
        ("gpt2", {"bad_words_ids": [[i, i] for i in range(5, 290)], **NEW}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_checkpoints_own_settings(name, settings, altered):
    folder = altered(name, **settings, _from_model_config=...)
    kind = "AutoModelForCausalLM" if name == "gpt2" else "AutoModelForSeq2SeqLM"
    compare(
        nextok.load(folder), getattr(transformers, kind).from_pretrained(folder), {}, ending=3.0
    )


@given(salt=st.integers(0, 10**6), length_penalty=st.sampled_from([-1.0, 0.0, 0.6, 1.0, 2.0]))
def test_an_exhaustive_beam_equals_brute_force(salt, length_penalty):
    logits = arbitrary_logits(4, salt)

    def score(tokens):
        rows = [logits([END, *tokens[:index]]) for index in range(len(tokens))]
        total = sum(
            row[token] - np.logaddexp.reduce(row) for row, token in zip(rows, tokens, strict=True)
        )
        return total / len(tokens) ** length_penalty

    texts = [
        [*body, last]
        for length in range(3)
        for body in itertools.product([1, 2, 3], repeat=length)
        for last in (range(4) if length == 2 else [END])
    ]
    expected = sorted(texts, key=score, reverse=True)[:10]
    options = {"num_beams": 64, "num_return_sequences": 10, "early_stopping": "never"}
    found = toy("abc", logits).generate(
        [END], max_new_tokens=3, length_penalty=length_penalty, **options
    )
    assert [each.token_ids for each in found.hypotheses] == expected
    assert [each.score for each in found.hypotheses] == pytest.approx(
        [*map(score, expected)], abs=1e-4
    )


def test_sampled_beams_draw_without_replacement():
    """Two beams draw four of these five tokens, and keep the best two of them."""
    weights = np.array([1e-30, 5, 4, 3, 2, 1.5])
    model = toy("abcde", lambda _: np.log(weights))
    results = model.generate([[END]] * 3000, num_beams=2, temperature=1, max_new_tokens=1, seed=0)

    def chance(order):
        return np.prod(
            [
                weights[t] / (weights.sum() - weights[list(order[:i])].sum())
                for i, t in enumerate(order)
            ]
        )

    best_left_out = sum(map(chance, itertools.permutations([2, 3, 4, 5])))
    assert np.mean([each.text != "a" for each in results]) == pytest.approx(
        best_left_out, abs=0.012
    )


def test_forking_beams_copies_no_history(tiny_folder):
    model, peaks = nextok.load(tiny_folder("gpt2")), []

    def watch(_, logits):
        peaks.append(
            model._runtime.engine.cache_bytes_in_use / model._runtime.engine.cache_bytes_per_token
        )
        return logits

    model.generate(ordinary_ids(250), num_beams=8, max_new_tokens=5, logits_processor=watch)
    assert 250 < max(peaks) <= 256 + 8 * 16

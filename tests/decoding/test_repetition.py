"""What is updated a token at a time, against working it out from the whole sequence."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy import END, arbitrary_logits, toy

from nextok.decoding.sequence import SharedList

SIZE = 7


def naive(scores, prompt, output, options):
    window, size = options["repetition_window"], options["no_repeat_ngram_size"]
    penalty, history = np.float32(options["repetition_penalty"]), prompt + output
    for token in set(history[-window:]):
        scores[token] = scores[token] * penalty if scores[token] < 0 else scores[token] / penalty
    for token in set(output[-window:]):
        count = output[-window:].count(token)
        added = -options["presence_penalty"] - options["frequency_penalty"] * count
        scores[token] = float(scores[token]) + added
    runs = {tuple(history[start : start + size]) for start in range(len(history) - size + 1)}
    for token in range(SIZE) if size and len(history) >= size else ():
        if (*history[len(history) - size + 1 :], token) in runs:
            scores[token] = -np.inf
    return scores


@settings(max_examples=60)
@given(
    prompt=st.lists(st.integers(0, SIZE - 1), min_size=1, max_size=8),
    salt=st.integers(0, 10**6),
    beams=st.sampled_from([1, 3]),
    options=st.fixed_dictionaries(
        {
            "repetition_penalty": st.sampled_from([1, 0.7, 1.3]),
            "presence_penalty": st.sampled_from([0, 0.3]),
            "frequency_penalty": st.sampled_from([0, -0.1, 0.2]),
            "repetition_window": st.integers(0, 12),
            "no_repeat_ngram_size": st.integers(0, 6),
        }
    ),
)
def test_penalties_and_repeats_are_exact_in_every_beam(prompt, salt, beams, options):
    logits = arbitrary_logits(SIZE, salt)

    def check(tokens, scores):
        own = logits(tokens).astype(np.float32)
        if beams > 1:
            own -= np.float32(np.logaddexp.reduce(own, dtype=float))
        expected = naive(own, prompt, tokens[len(prompt) :], options)
        assert scores[1:].tolist() == expected[1:].tolist()
        return scores

    lengths = {"min_new_tokens": 25, "max_new_tokens": 25}
    model = toy("abcdef", logits)
    checked = model.generate(prompt, num_beams=beams, logits_processor=check, **lengths, **options)
    # Without a processor, greedy search skips the penalties where they cannot matter.
    assert beams > 1 or model.generate(prompt, **lengths, **options) == checked


@pytest.mark.parametrize("other", [{"logit_bias": {2: 1.5}}, {"bad_words": "ab"}])
def test_greedy_penalties_combine_with_a_bias_and_with_bans(other):
    model = toy("abcdef", arbitrary_logits(SIZE))
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "min_new_tokens": 40} | other
    in_full = model.generate([1], logits_processor=lambda _, scores: scores, **options)
    assert model.generate([1], **options) == in_full


def test_long_beams_stream_their_result():
    model = toy(["a", "bc ", "京", "d" * 200], arbitrary_logits(5))
    options = {"num_beams": 3, "min_new_tokens": 400, "max_new_tokens": 400, "stop": "a京" * 9}
    result, pieces = model.generate([END], **options), list(model.stream([END], **options))
    assert len(result.token_ids) == 400 and len(pieces) > 10
    assert [token for piece in pieces for token in piece.token_ids] == result.token_ids
    text = "".join(piece.text for piece in pieces)
    assert text == result.text == model.tokenizer.decode(result.token_ids)


@given(st.integers(0, 10**6))
@settings(max_examples=20)
def test_copies_of_a_shared_list_are_independent_lists(seed):
    random, pairs = np.random.default_rng(seed), [(SharedList(), [])]
    for step in range(60):
        shared, plain = pairs[random.integers(len(pairs))]
        pairs.append((shared.copy(), plain.copy()))
        count, place = random.integers(200), random.integers(-len(plain) - 1, len(plain) + 1)
        for each in shared, plain:
            each.append(step)
            each[place] = -step
            each.extend(range(count))
    for shared, plain in pairs:
        start, stop = random.integers(-len(plain) - 5, len(plain) + 5, 2)
        assert (len(shared), list(shared), shared[:]) == (len(plain), plain, plain)
        assert shared[start:stop] == plain[start:stop]
        assert [shared[index] for index in range(-len(plain), 0, 7)] == plain[::7]

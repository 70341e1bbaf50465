"""What prompt lookup and token recycling guess."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from nextok.decoding import lookup
from nextok.decoding.lookup import MAX_MATCH, AcceptanceRates, Context, Successors, as_text
from nextok.engines.protocol import Logits


def row(*probabilities):
    return Logits(np.log(np.array(probabilities, np.float32)), 0.0)


def guessed(successors, tokens):
    guesses = successors.guesses(Context.of(as_text(tokens)), AcceptanceRates(1))
    return [token for token, _ in guesses]


@given(st.lists(st.sampled_from([0, 1, 0xD800, 0x10FFFF]), min_size=1, max_size=40))
def test_the_longest_suffix_is_found_at_its_latest_occurrence(tokens):
    matches = [
        (length, end)
        for end in range(len(tokens))
        for length in range(1, min(end, MAX_MATCH) + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    found, grown = Context.of(as_text(tokens)), Context.of(as_text(tokens[:1]))
    for token in tokens[1:]:
        grown = grown.after(token)
    assert found.length == grown.length == max(matches, default=[0])[0]
    assert not matches or (found[1:] == max(matches) and grown[1:] in matches)


def test_the_text_and_the_table_are_bounded(monkeypatch):
    monkeypatch.setattr(lookup, "WINDOW", 20)
    monkeypatch.setattr(lookup, "MAX_SUCCESSORS", 30)
    context, successors = Context.of("a"), Successors()
    for token in [*range(100), *[1, 2, 3] * 50]:
        context = context.after(token)
        successors.learn(context.text, row(0.1, 0.9))
        assert len(context.text) <= 40 and len(successors) <= 30
    assert (context.length, context.text[context.end]) == (MAX_MATCH, "\1")


def test_the_longest_key_recycles_the_token_that_is_likeliest_on_average():
    successors = Successors()
    successors.learn(as_text([7, 8, 9]), row(0.8, 0.1, 0.1))
    successors.learn(as_text([7, 8, 9]), row(0.3, 0.4, 0.3))  # a runner-up here
    for _ in range(3):
        successors.learn(as_text([5, 6, 9]), row(0.05, 0.05, 0.9))
    assert [guessed(successors, each) for each in ([7, 8, 9], [4, 9], [4])] == [[0], [2], []]
    assert guessed(successors, [9, 3, 9]) == [2, 3]


def test_a_failed_row_teaches_nothing():
    successors = Successors()
    successors.learn("a", row(0.1, 0.9)._replace(normaliser=math.nan))
    assert len(successors) == 0

"""What prompt lookup and token recycling guess."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import ToyTokenizer

from nextok.decoding import lookup
from nextok.decoding.lookup import MAX_MATCH, Context, Successors, as_text
from nextok.engines.protocol import Logits


def row(*probabilities):
    return Logits(np.log(np.array(probabilities, np.float32)), 0.0)


def guessed(successors, tokens):
    """By the last token, the last two and the last three, as far as they are known."""
    return [token for token, _, _ in successors.votes(as_text(tokens))]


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


def test_each_key_recycles_the_token_that_is_likeliest_on_average():
    successors = Successors()
    successors.learn(as_text([7, 8, 9]), row(0.8, 0.1, 0.1))
    successors.learn(as_text([7, 8, 9]), row(0.3, 0.4, 0.3))  # a runner-up here
    for _ in range(6):
        successors.learn(as_text([5, 6, 9]), row(0.05, 0.05, 0.9))
    assert guessed(successors, [7, 8, 9]) == [2, 0, 0]
    assert [guessed(successors, each) for each in ([4, 9], [9], [4])] == [[2], [2], []]
    assert successors.votes(as_text([7, 8, 9]))[-1][2] == pytest.approx((1, 0.55, 0.275))


def test_a_lookup_tells_how_long_its_match_is_and_how_many_occurrences_agree():
    def votes(*tokens):
        return Context.of(as_text(tokens)).votes(ToyTokenizer(["a", "b", " c", "d", "e"]))

    ((token, _, features),) = votes(1, 2, 3, 1, 2, 4, 1, 2, 3, 5, 1, 2)
    assert (token, features) == (3, (1, math.log(2), math.log(2 / 3), math.log(2), False))
    assert votes(1, 2, 1) == [(2, "lookup", (1, 0, 0, 0, True))]
    assert votes(1, 1, 1, 1)[0][0] == 1 and votes(1, 2) == []


def test_a_failed_row_teaches_nothing():
    successors = Successors()
    successors.learn("a", row(0.1, 0.9)._replace(normaliser=math.nan))
    assert len(successors) == 0

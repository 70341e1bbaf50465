"""Scoring with an n-gram model."""

import itertools
import math
import pickle
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ngram.reference import MIXED, SAM, zipf_lines

from nextok import NextokError
from nextok.ngram import scoring
from nextok.scoring.results import joined

pieces = ["w0", "w1", "w2", "?", "远", "😀", " ", " ", "\t", "\n", "\r\n", "\r", " <s> ", " </s> "]
texts = st.lists(st.sampled_from(pieces), max_size=12).map("".join)
kinds = st.sampled_from(["word", "char", "bpe"])
ends = st.fixed_dictionaries({"bos": st.booleans(), "eos": st.booleans()})


@pytest.fixture(scope="module")
def models(trained):
    lines = [*zipf_lines(200), MIXED]
    return {kind: trained(lines, tokenizer=kind, order=4) for kind in ("word", "char", "bpe")}


def figures(score):
    return score.logprob, score.count, score.unknown, score._characters, score._bytes


@given(kinds, st.lists(texts, min_size=1, max_size=5), ends)
def test_totals_are_the_sums_of_the_tokens_alone_or_in_a_batch(models, kind, batch, settings):
    model = models[kind]
    for text, score in zip(batch, model.score(batch, **settings), strict=True):
        assert score == model.score(text, **settings)
        assert score == next(model.score(iter([text, *batch]), **settings))
        assert figures(score) == pytest.approx(figures(model.score(text, "", **settings)))
        assert score.count == len(score.tokens)
        assert score.unknown == sum(token.token_id == 0 for token in score.tokens)
        for units in score.tokens, model.score(text, word_correction=False, **settings).words:
            assert sum(unit.logprob for unit in units) == pytest.approx(score.logprob or 0)
        assert all(word.text in (text[word.start : word.end], "</s>") for word in score.words)


@given(kinds, st.lists(texts, max_size=4), st.none() | texts)
def test_a_text_in_parts_scores_as_it_does_whole(models, kind, parts, context):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring, "GROUP_CHARACTERS", 3)
        pieced = joined(models[kind]._runtime.scorer().parts(iter(parts), context))
    whole = models[kind].score("".join(parts), context)
    assert figures(pieced) == pytest.approx(figures(whole))
    assert pieced.tokens == whole.tokens


def test_each_line_is_a_sentence(model):
    apart = model.score(["w0 w1", "", "w2"])
    assert [score.count for score in apart] == [3, 1, 2]
    for text in "w0 w1\n\nw2", "w0 w1\r\n\r\nw2\r\n", "<s> w0 w1 </s>\n</s>\n<s> w2":
        assert model.score(text).logprob == pytest.approx(sum(s.logprob for s in apart))
    assert model.score(" w1", context="w5 w6\nw0") == model.score(" w1", context="w0")


def test_spans_and_unknown_words(trained):
    score = trained(SAM).score(" I  ate\nham ")
    shown = [(token.text, token.start, token.end) for token in score.words]
    assert shown == [
        (" I", 0, 2),
        ("  ate", 2, 7),
        ("</s>", 7, 7),
        ("ham", 8, 11),
        ("</s>", 12, 12),
    ]
    assert (score.count, score.unknown, score.tokens[1].token_id) == (5, 1, 0)
    assert score.bits_per_char == pytest.approx((5 * 8 - score.logprob / math.log(2)) / 12)


@pytest.mark.parametrize("kind", ["word", "char", "bpe"])
def test_the_chain_rule(kind, models):
    model, first, second = models[kind], "w0 w1", " w0 w3"
    ids = [model.tokenizer.encode(text, add_special_tokens=False) for text in (first, second)]
    rest = model.score(second, context=first)
    assert rest.logprob == model.score(ids[1], context=ids[0]).logprob
    assert rest.logprob == model.score(ids[1], context=first).logprob
    total = model.score(first, eos=False).logprob + rest.logprob
    assert total == pytest.approx(model.score(first + second).logprob)
    assert model.score([second] * 2, context=[first, None]) == [rest, model.score(second)]


def test_a_word_may_span_context_and_text(model):
    assert model.score("1", "w0 w", separator="").logprob == model.score("w1", "w0").logprob
    assert model.score("w1", context="w0").unknown == 0


def test_an_iterator_is_read_lazily_and_results_precede_its_failure(model):
    assert next(model.score(itertools.repeat("w0"))) == model.score("w0")

    def failing():
        yield "w0"
        raise OSError

    scores = model.score(failing())
    assert next(scores).count == 2
    with pytest.raises(OSError):
        next(scores)


def test_a_bad_text_spoils_no_other(model):
    pairs = [("w0", None), ("\ud800", None), NextokError("bad"), ([9999], None), ("w1", None)]
    results = list(model._runtime.scorer().each(pairs))
    assert [isinstance(result, NextokError) for result in results] == [0, 1, 1, 1, 0]
    with pytest.raises(NextokError, match=r"Text 1: .* lone surrogate"):
        model.score(["w0", "\ud800"])


@pytest.mark.parametrize(
    ("text", "settings"),
    [(None, {}), (b"w0", {}), ("w0", {"bos": 1}), ("w0", {"window": 2}), ("w0", {"context": 3})],
)
def test_bad_arguments(text, settings, model):
    with pytest.raises(NextokError, match="must be"):
        model.score(text, **settings)


def test_memory_follows_neither_the_vocabulary_nor_the_length(trained):
    size = 100_000
    model = trained([" ".join(map(str, range(size)))], order=2)
    tracemalloc.start()
    assert len(model.score(" 5 6", context="4").tokens) == 3
    total = joined(
        model._runtime.scorer().parts(itertools.repeat("1 2 3\n" * 500, 500)), detail=False
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total.count == 1_000_000 and peak < 4 * size


def test_models_and_scores_pickle(models):
    for model in models.values():
        score = model.score(MIXED)
        assert pickle.loads(pickle.dumps(model)).score(MIXED) == score
        assert pickle.loads(pickle.dumps(score)).words == score.words
        assert pickle.loads(pickle.dumps(model.tokenizer)).encode("w1") == model.tokenizer.encode(
            "w1"
        )

"""Probabilities against hand calculation, the definitions, and other toolkits' results."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ngram.reference import SAM, entries_of, estimate, zipf_lines

import nextok
from nextok.ngram import estimation

sentences = st.lists(st.sampled_from(["a", "b", "c", "d", "<unk>"]), max_size=7)
corpora = st.lists(sentences, min_size=1, max_size=25).filter(any)
methods = st.sampled_from(["kneser-ney", "mle", "add-k"])


def probability(model, word, context=""):
    return math.exp(model.score(f" {word}", context=context, eos=False).logprob)


def assert_follows(model, p, sentence):
    """In every context of a sentence, for every next word."""
    rows = np.exp(model.logits(" ".join(sentence)).astype(float))
    words = model.tokenizer.tokens
    history = ("<s>", *(word if word in words else "<unk>" for word in sentence))
    for length, row in enumerate(rows, 1):
        expected = [0 if word == "<s>" else p(word, history[:length]) for word in words]
        np.testing.assert_allclose(row, expected, rtol=2e-5, atol=1e-12)


def test_the_textbook_bigram(trained):
    model = trained(SAM, order=2, smoothing="mle")
    expected = {("", "I"): 2 / 3, ("", "Sam"): 1 / 3, ("I", "am"): 2 / 3, ("Sam", "</s>"): 1 / 2}
    for (context, word), value in (expected | {("I", "Sam"): 0, ("I", "pigs"): 0}).items():
        assert probability(model, word, context) == pytest.approx(value)
    assert model.score("I am Sam").logprob == pytest.approx(math.log(2 / 3 * 2 / 3 / 2 / 2))
    assert model.score("am I").perplexity == math.inf


def test_add_k_by_hand(trained):
    size = 12  # ten words, </s> and <unk>
    laplace, half = trained(SAM, order=2, smoothing="add-k"), trained(SAM, order=2, add_k=0.5)
    assert probability(laplace, "am", "I") == pytest.approx((2 + 1) / (3 + size))
    assert probability(laplace, "ham", "I") == pytest.approx(1 / (3 + size))
    assert probability(half, "am", "I") == pytest.approx(2.5 / (3 + size / 2))
    assert probability(half, "I", "pigs") == pytest.approx(1 / size)


@given(corpora, st.integers(1, 10), methods, st.integers(0, 2), sentences)
def test_probabilities_follow_the_definitions(trained, corpus, order, method, prune, sentence):
    prune = 0 if method == "add-k" else prune
    model = trained(map(" ".join, corpus), order=order, smoothing=method, prune=prune)
    for each in sentence, corpus[0]:
        assert_follows(model, estimate(corpus, order, method, prune=prune), each)


def test_defined_discounts_and_a_corpus_sorted_in_many_parts(trained, monkeypatch, caplog):
    monkeypatch.setattr(estimation, "_AT_ONCE", 16)
    lines = zipf_lines(600, words=400)
    model, p = trained(lines, order=3), estimate([line.split() for line in lines], 3)
    assert not caplog.text
    for line in lines[:2] + zipf_lines(2, seed=1):
        assert_follows(model, p, line.split())


@given(corpora, st.integers(1, 6), methods, st.integers(0, 2), sentences, st.booleans())
def test_probabilities_sum_to_one_and_survive_arpa(
    trained, corpus, order, method, prune, text, bos
):
    settings = {"order": order, "smoothing": method, "prune": prune}
    model = trained(map(" ".join, corpus), **settings)
    again = nextok.load(trained(map(" ".join, corpus), "model.arpa", **settings)._runtime.name)
    for words in [*text, "a"], [*corpus[0], "</s>"]:
        logits = model.logits(" ".join(words), bos=bos)
        np.testing.assert_allclose(np.exp(logits.astype(float)).sum(axis=1), 1, atol=1e-5)
        np.testing.assert_array_equal(again.logits(" ".join(words), bos=bos), logits)


def test_undefined_discounts_fall_back_by_order(trained, caplog):
    trained(zipf_lines(600, words=400) * 2, order=3)  # no trigram occurs once
    assert "discounts of order 3 are undefined" in caplog.text


def test_pruning_keeps_the_ngrams_above_each_count(trained):
    model = trained(["a b c"] * 3 + ["a b d"] * 2 + ["e"], "model.arpa", order=4, prune=[0, 1, 2])
    kept = {" ".join(ngram) for ngram in entries_of(Path(model._runtime.name).read_text())}
    assert {"e", "b d", "a b c", "<s> a b c"} <= kept
    assert not {"<s> e", "a b d", "<s> a b d"} & kept


@pytest.mark.parametrize("name", ["toy0", "toy1"])
def test_lmplz_toy_models(name, data, tmp_path):
    folder = data / "arpa-kenlm"
    nextok.train(folder / f"{name}.txt", arch="ngram", order=3, out=tmp_path / "toy.arpa")
    ours, theirs = (
        entries_of(p.read_text()) for p in (tmp_path / "toy.arpa", folder / f"{name}.arpa")
    )
    theirs["<s>",] = (-99, theirs["<s>",][1])  # lmplz writes 0 for what is never predicted
    assert ours == {ngram: pytest.approx(values, abs=1e-6) for ngram, values in theirs.items()}


def test_penn_treebank_perplexity(data, tmp_path):
    model = nextok.train(data / "ptb/ptb.train.txt.gz", arch="ngram", order=5, out=tmp_path)
    score = model.score((data / "ptb/ptb.test.txt").read_text())
    assert (score.count, score.perplexity) == (82_430, pytest.approx(141.2, abs=0.05))

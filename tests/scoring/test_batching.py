"""Texts that are scored together share their prefixes, and no bit of any result changes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import ordinary_ids

import nextok
from nextok import NextokError


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert"])
def test_many_texts_score_as_each_does_alone(name, tiny_model):
    model, texts = tiny_model(name), [" a fox", "", " the lazy dog" * 30, " dog", [7, 8]]
    contexts = ["the quick brown fox jumps over the", "a", "the", "the quick", [9]]
    alone = [model.score(text, contexts[0]) for text in texts]
    assert model.score(texts, contexts[0]) == list(model.score(iter(texts), contexts[0])) == alone
    assert model.score(texts, contexts) == list(map(model.score, texts, contexts))
    with pytest.raises(NextokError, match="4 for 5"):
        model.score(texts, contexts[1:])


def fed_tokens(model, monkeypatch):
    """Fills with a list for each forward pass: how many tokens each sequence was fed."""
    passes, score = [], model._runtime.engine.score

    def counting(feeds, *asked):
        passes.append([len(feed.tokens) for feed in feeds])
        return score(feeds, *asked)

    monkeypatch.setattr(model._runtime.engine, "score", counting)
    return passes


def test_a_shared_context_is_computed_once(tiny_folder, monkeypatch):
    model = nextok.load(tiny_folder("gpt2"))
    passes = fed_tokens(model, monkeypatch)
    model.score([[token, 9] for token in range(10, 40)], ordinary_ids(300), word_correction=False)
    assert sum(map(sum, passes)) == 299 + 30 * 2


def test_contexts_that_begin_alike_are_each_computed_once(tiny_folder, monkeypatch):
    model = nextok.load(tiny_folder("gpt2"))
    contexts = [ordinary_ids(20) + ordinary_ids(100, seed) for seed in (1, 2, 3)] * 10
    texts = [[10 + index] for index in range(30)]
    alone = list(map(model.score, texts, contexts))
    passes = fed_tokens(model, monkeypatch)
    assert model.score(texts, contexts, word_correction=False) == alone
    assert sum(map(sum, passes)) == 20 + 3 * 99 + 30


@given(
    endings=st.lists(st.lists(st.integers(6, 8), max_size=12), min_size=2, max_size=60),
    name=st.sampled_from(["gpt2", "t5"]),
    window=st.sampled_from([None, 14]),
)
def test_texts_that_begin_alike_score_as_each_does_alone(endings, name, window, tiny_model):
    model, texts = tiny_model(name), [[9] * 8 * (len(each) % 2) + [7, *each] for each in endings]
    settings = {"context": [10, 11] if name == "t5" else None, "window": window, "entropy": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model._runtime.engine, "step_tokens", 16)
        together = model.score(texts, **settings)
    for text, score in zip(texts, together, strict=True):
        alone = model.score(text, **settings)
        assert (score.tokens, score.words) == (alone.tokens, alone.words)


def test_the_start_of_a_minimal_pair_is_computed_once(tiny_folder, monkeypatch):
    model, start = nextok.load(tiny_folder("gpt2")), ordinary_ids(20)
    passes = fed_tokens(model, monkeypatch)
    model.score([[*start, 7, 9], [*start, 8, 9]], word_correction=False)
    assert passes == [[22], [2]]


def test_alternatives_to_one_token_share_one_pass(tiny_model, monkeypatch):
    model, starts = tiny_model("gpt2"), [ordinary_ids(20, seed) for seed in (1, 2)]
    passes = fed_tokens(model, monkeypatch)
    model.score([[*start, last] for start in starts for last in (7, 8, 9)], word_correction=False)
    assert passes == [[21, 21], [1, 1, 1, 1]]


def test_among_many_texts_even_a_short_start_is_shared(tiny_model, monkeypatch):
    model = tiny_model("gpt2")
    passes = fed_tokens(model, monkeypatch)
    texts = [[first, 7, last] for first in range(10, 110) for last in (8, 9)]
    model.score(texts, word_correction=False)
    assert sum(map(sum, passes)) == 100 * (3 + 1)


def test_sources_count_towards_a_pass_and_are_never_mixed_up(tiny_model, monkeypatch):
    model, text = tiny_model("t5"), list(range(10, 22))
    sources = [[token] * 200 for token in range(10, 16)]
    alone = [model.score(text, source) for source in sources]
    passes = fed_tokens(model, monkeypatch)
    assert model.score([text] * 6, sources) == alone
    assert list(map(len, passes)) == [2, 2, 2]


def test_a_recurrent_state_is_never_cut_back(lstm):
    start = list(range(5, 25))
    contexts = [start + middle for middle in ([], [6] * 20, [7] * 20) for _ in range(2)]
    texts = [[*start, 8], [*start, 9]] * 3
    assert lstm.score(texts, contexts) == list(map(lstm.score, texts, contexts))

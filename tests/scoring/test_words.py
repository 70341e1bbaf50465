"""Where a text starts, how it joins its context, and what a word's figure is."""

import math
import pickle
from itertools import accumulate

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nextok
from nextok.scoring import passages
from nextok.scoring.corpus import regions

SENTENCE = "The quick brown fox, it jumps over lazy dogs."
texts = st.lists(
    st.sampled_from(["fox", "the", "dogs.", " ", " ", "\n", "北京", "龘", "4", "(", "é"]),
    max_size=9,
).map("".join)


def table(model, ids):
    """The log-probabilities of the token after each one."""
    return torch.tensor(model.logits(ids, bos=False)).double().log_softmax(-1)


def figures(spans):
    return [span.logprob for span in spans]


@pytest.fixture(scope="module")
def ngrams(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ngrams")
    corpus = folder / "corpus.txt"
    corpus.write_text(f"{SENTENCE}\nthe foxes jump\nthe fox jumps ( 北京 很 大 )\n", "utf-8")
    kinds = "word", "char", "bpe"
    return {k: nextok.train(corpus, arch="ngram", tokenizer=k, out=folder / k) for k in kinds}


@pytest.fixture
def any_model(tiny_model, ngrams):
    return lambda name: ngrams.get(name) or tiny_model(name)


def test_a_text_without_a_context_starts_from_the_start_token(tiny_model):
    model = tiny_model("gpt2")
    (token,) = model.tokenizer.encode("a")
    expected = table(model, [model.tokenizer.bos])[0, token].item()
    for text, context in ("a", None), ("a", ""), ([token], None):
        assert model.score(text, context).logprob == pytest.approx(expected, abs=1e-5)
    # The context has no token of its own here, and the text's first must not go free.
    assert None not in figures(model.score("he fox", "t", separator="").tokens)


def test_what_is_not_scored_is_none(any_model):
    model = any_model("gpt2")
    assert model.score("a", bos=False).logprob is None
    score = model.score("Unbelievably, it", bos=False)
    assert [word.logprob is None for word in score.words] == [True, False]
    assert score.words[0].bits is None
    for name in "gpt2", "bert", "word":
        assert any_model(name).score("", eos=False).logprob is None
        assert any_model(name).score(["", "fox"], eos=False)[0].logprob is None


@pytest.mark.parametrize(
    ("context", "text", "between"),
    [
        ("bread with", "butter", " "),
        ("It is.", "42", " "),
        ("the café", "était", " "),
        ('he said "no"', "and", " "),
        ("the dogs'", "bones", " "),
        ("It costs", "$5", " "),
        ("He said", '"yes"', " "),
        ("He said:", "“yes”", " "),
        ("He said", "'yes, no'", " "),
        ("She likes", "(some) jam", " "),
        ("She likes", '("some") jam', " "),
        ("It costs 5", "€", ""),
        ('He said "no', '" and left', ""),
        ("the dog", "'s and the cats' bowls", ""),
        ("pour l", "'homme", ""),
        ("He said (", '"yes")', ""),
        ("Python", "（ok）", ""),
        ("with ", "butter", ""),
        ("with\n", "butter", ""),
        ("with", " butter", ""),
        ("with", ", and", ""),
        ("with (", "butter", ""),
        ('he said "', "no", ""),
        ("he said “", "no", ""),
        ("我住在北", "京", ""),
        ("我用", "Python", ""),
        ("他说：", "ok", ""),
        ("Python", "很好", ""),
        ("です", "ok", ""),
        ("<|endoftext|>", "The", ""),
    ],
)
def test_words_are_not_run_together(context, text, between, any_model):
    for name in ["gpt2"] if "<" in context else ["gpt2", "llama", "bert", "char", "bpe"]:
        model = any_model(name)
        score, typed = (
            model.score(text, context),
            model.score(between + text, context, separator=""),
        )
        assert score == typed == model.score(text, context, separator=between)
        assert figures(score.words) == figures(typed.words)
        assert all(0 <= each.start <= each.end <= len(text) for each in score.tokens)
        assert "".join(text[word.start : word.end] for word in score.words) == text


def test_a_separator_after_ids_or_of_the_callers_choice(tiny_model):
    for model in tiny_model("gpt2"), tiny_model("llama"):
        ids = model.tokenizer.encode("the quick")
        assert model.score("fox", ids).logprob == model.score("fox", "the quick").logprob
        assert model.score("fox", "the", separator="\n") == model.score("\nfox", "the")
        assert model.score("fox", separator="\n") == model.score("fox")


def test_to_a_word_model_the_text_always_begins_a_word(ngrams):
    model = ngrams["word"]
    for context, text in ("the", "fox"), ("北京", "很"), ("(", "北京"), ("大", ")"):
        assert model.score(text, context).unknown == 0
    assert model.score("es", "the fox", separator="").logprob == model.score("foxes", "the").logprob


@pytest.mark.parametrize("name", ["gpt2", "llama", "char", "bpe"])
def test_a_word_includes_the_boundary_after_it_and_not_the_one_before(name, any_model):
    model = any_model(name)
    score = model.score(SENTENCE, eos=False)
    ids = [model.tokenizer.bos, *(token.token_id for token in score.tokens)]
    rows = table(model, ids)
    spaced = [t for t, piece in enumerate(model.tokenizer.pieces) if piece.startswith(b" ")]
    # The probability of a text up to the end of a word, and of some boundary after it.
    totals = [0.0]
    for word in score.words:
        count = sum(token.end <= word.end for token in score.tokens)
        so_far = rows[range(count), ids[1 : count + 1]].sum()
        totals.append((so_far + rows[count, spaced].logsumexp(0)).item())
    assert figures(score.words) == pytest.approx(np.diff(totals), abs=1e-3)
    assert score.logprob == pytest.approx(sum(figures(score.tokens)))
    plain = model.score(SENTENCE, eos=False, word_correction=False)
    assert (plain, plain.tokens) == (score, score.tokens)
    assert sum(figures(plain.words)) == pytest.approx(score.logprob)

    cut = SENTENCE.index(" fox")
    later = model.score(SENTENCE[cut + 1 :], SENTENCE[:cut], bos=True, eos=False)
    assert figures(later.words) == pytest.approx(figures(score.words[3:]))
    earlier = model.score(SENTENCE[:cut], eos=False)
    assert figures(earlier.words) == pytest.approx(figures(score.words[:3]))


@given(text=texts, name=st.sampled_from(["gpt2", "llama", "t5", "word", "char", "bpe"]))
def test_words_are_probabilities_that_add_up_to_a_text_that_ends(text, name, tiny_model, ngrams):
    model = ngrams.get(name) or tiny_model(name)
    score = model.score(text, "a fox" if name == "t5" else None, eos=True)
    assert sum(figures(score.words)) == pytest.approx(score.logprob)
    assert max(figures(score.words)) < 1e-6
    assert pickle.loads(pickle.dumps(score)).words == score.words


def test_a_line_end_is_a_boundary_too(tiny_model):
    model = tiny_model("gpt2")
    word, (line_end,) = model.score("fox\na").words[0], model.tokenizer.encode("\n")
    ids = [model.tokenizer.bos, *model.tokenizer.encode("fox")]
    spaced = [t for t, piece in enumerate(model.tokenizer.pieces) if piece.startswith(b" ")]
    boundary = table(model, ids)[-1, [*spaced, line_end]].logsumexp(0).item()
    assert word.logprob == pytest.approx(model.score("fox").logprob + boundary, abs=1e-4)


def test_chinese_needs_no_boundary(tiny_model):
    model = tiny_model("gpt2")
    for text, context in ("我住在北京。", None), ("北京", "我住在"), ("我 住", None):
        assert model.score(text, context).words == (
            model.score(text, context, word_correction=False).words
        )


def test_words_of_a_recurrent_model_are_the_same_in_parts(lstm, monkeypatch):
    model, text = lstm, f"{SENTENCE} " * 20 + "end"
    whole = model.score(text, entropy=True)
    assert whole.words != model.score(text, entropy=True, word_correction=False).words
    monkeypatch.setattr(passages, "PART_CHARACTERS", 100)
    monkeypatch.setattr(passages, "MARGIN", 30)
    assert model.score(text, entropy=True).words == whole.words


@pytest.mark.parametrize("name", ["gpt2", "llama", "word", "bpe"])
def test_entropy_and_rank(name, any_model):
    model = any_model(name)
    score = model.score(SENTENCE, entropy=True)
    ids = [model.tokenizer.bos, *(token.token_id for token in score.tokens)]
    rows = table(model, ids)[:-1]
    bits = torch.special.entr(rows.exp()).sum(-1) / math.log(2)
    assert [token.entropy for token in score.tokens] == pytest.approx(bits, abs=1e-3)
    ranks = [1 + int((row > row[token]).sum()) for row, token in zip(rows, ids[1:], strict=True)]
    assert [token.rank for token in score.tokens] == ranks
    for word in score.words[:-1]:
        first = next(t for t in score.tokens if t.end > word.start and t.text.strip())
        assert (word.entropy, word.rank) == (first.entropy, first.rank)
    plain = model.score(SENTENCE)
    assert {(each.entropy, each.rank) for each in plain.tokens + plain.words} == {(None, None)}
    assert figures(plain.words) == figures(score.words)


@given(text=texts)
def test_a_masked_token_hides_the_rest_of_its_word(text, tiny_model, tiny_folder, oracle):
    model = tiny_model("bert")
    inputs = transformers.AutoTokenizer.from_pretrained(tiny_folder("bert"))(text + "foxes")
    ids, words, expected = inputs.input_ids, inputs.word_ids(), []
    for at in range(1, len(ids) - 1):
        hidden = [i >= at and word == words[at] for i, word in enumerate(words)]
        row = torch.tensor(ids).masked_fill(torch.tensor(hidden), model.tokenizer.mask)
        expected.append(oracle("bert")(row[None]).logits[0, at].log_softmax(-1)[ids[at]].item())
    assert figures(model.score(text + "foxes").tokens) == pytest.approx(expected, abs=1e-4)


@given(parts=st.lists(texts, min_size=1, max_size=5), name=st.sampled_from(["gpt2", "char"]))
def test_regions_share_out_the_words(parts, name, tiny_model, ngrams):
    model = ngrams.get(name) or tiny_model(name)
    score = model.score("".join(parts).replace("\n", " "), eos=False)
    found = regions(score, list(accumulate(map(len, parts))))
    assert [each.logprob is None for each in found] == [not part for part in parts]
    assert sum(each.logprob or 0 for each in found) == pytest.approx(sum(figures(score.words)))
    same = regions(score, [word.end for word in score.words])
    assert figures(same) == pytest.approx(figures(score.words))


def test_knowing_fewer_words_never_wins(tmp_path):
    words = np.random.default_rng(0).zipf(1.3, (300, 10)) % 200
    lines = [" ".join(f"word{word}" for word in line) for line in words]
    (tmp_path / "train.txt").write_text("\n".join(lines[:250]))
    scores = [
        nextok.train(
            tmp_path / "train.txt", arch="ngram", vocab_size=size, out=tmp_path / str(size)
        ).score("\n".join(lines[250:]))
        for size in (15, 60, 1000)
    ]
    assert scores[0].perplexity < scores[1].perplexity < scores[2].perplexity
    assert scores[0].bits_per_char > scores[1].bits_per_char > scores[2].bits_per_char


def test_an_unknown_token_pays_for_each_byte_that_it_hides(any_model):
    for name, text, hidden in [
        ("word", "the xqz fox", 4),
        ("word", "the <unk> fox", 0),
        ("char", "the 龘 fox\nfox龘", 6),
        ("bert", "the ☃ fox", 4),
    ]:
        model = any_model(name)
        for score in model.score(text), model.score([text])[0], model.score(text, ""):
            bits = 8 * hidden - score.logprob / math.log(2)
            assert score.bits_per_char == pytest.approx(bits / len(text))

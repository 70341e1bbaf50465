"""Streams, results, `decode` and spans give one text, with every kind of tokenizer."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text.tokenizer_cases import CORPUS, TINY
from toy import reciting

from nextok.ngram.model import NgramTokenizer
from nextok.text.detokenizer import Detokenizer, PieceIndex, detokenize
from nextok.text.tokenizers.loading import load_tokenizer
from nextok.text.tokenizers.trained import MASKED, NGRAM, learn_vocab

LOADED = ["gpt2 files", "llama2", "llama3", "t5 model", "bert file", "marian"]
TRAINED = [f"{use} {kind}" for use in ("ngram", "neural") for kind in ("char", "word", "bpe")]


@pytest.fixture(scope="module")
def tokenizer_of(ours, tmp_path_factory):
    @cache
    def build(name):
        if name in TINY:
            return ours(name)
        use, kind = name.split()
        if use == "ngram":
            return NgramTokenizer(learn_vocab(kind, NGRAM, CORPUS, 300))
        learn_vocab(kind, MASKED, CORPUS, 300).save(folder := tmp_path_factory.mktemp(kind))
        return load_tokenizer(folder)

    return build


def any_ids(tokenizer):
    common = tokenizer.encode("\n 3.5, it's 北京\n") + sorted(tokenizer.special)
    ids = st.integers(0, tokenizer.size - 1) | st.sampled_from(common)
    return st.lists(ids.filter(lambda token: token != tokenizer.eos), min_size=1, max_size=12)


@pytest.mark.parametrize("name", LOADED + TRAINED)
@settings(max_examples=30)
@given(data=st.data())
def test_a_stream_a_result_and_decode_agree(tokenizer_of, name, data):
    tokenizer = tokenizer_of(name)
    ids = data.draw(any_ids(tokenizer))
    model, prompt = reciting(tokenizer, ids), [min(tokenizer.special)]
    options = {"max_new_tokens": len(ids), "bos": False}
    result = model.generate(prompt, **options)
    streamed = "".join(piece.text for piece in model.stream(prompt, **options))
    assert streamed == result.text == tokenizer.decode(result.token_ids)


@pytest.mark.parametrize("name", LOADED + TRAINED)
@settings(max_examples=30)
@given(data=st.data())
def test_a_continuation_adds_to_the_text_before_it(tokenizer_of, name, data):
    tokenizer = tokenizer_of(name)
    first, second = data.draw(any_ids(tokenizer)), data.draw(any_ids(tokenizer))
    text, spans = detokenize(tokenizer, second, after=first)
    assert spans == sorted(spans) and spans[0][0] == 0 and spans[-1][1] <= len(text)
    if not (start := tokenizer.decode(first)).endswith("\ufffd"):
        assert start + text == tokenizer.decode(first + second)


@pytest.mark.parametrize("name", ["gpt2 files", "llama2", "bert file", "neural word"])
@pytest.mark.parametrize("before", ["", "a", "(", "\n"])
def test_the_index_finds_what_trying_every_token_does(tokenizer_of, name, before):
    tokenizer = tokenizer_of(name)
    ids = tokenizer.encode(before)
    state = Detokenizer.after(tokenizer, ids) if before else Detokenizer(tokenizer)
    pieces = [state.piece(token) for token in range(tokenizer.size)]
    for data in b"c", b" c", b"the", b" the", b".", b" .", "北".encode()[:1]:
        longer = [token for token, piece in enumerate(pieces) if piece.startswith(data)]
        assert sorted(tokenizer.index.matching(state, data)) == longer
        equal = [token for token in longer if pieces[token] == data]
        assert sorted(tokenizer.index.matching(state, data, exactly=True)) == equal


def test_the_index_finds_overlapping_bytes_but_none_across_tokens():
    index = PieceIndex([b"a", b"aaa", b"baa"], {})
    assert list(index.containing(b"aa")) == [(1, 0), (1, 1), (2, 1)]


def test_a_quote_that_opened_long_before_is_closed(tmp_path):
    (tmp_path / "vocab.txt").write_text('[UNK]\n"\ncat\n')
    tokenizer, quote, cat = load_tokenizer(tmp_path), 1, 2
    assert detokenize(tokenizer, [quote, cat], after=[quote] + [cat] * 50)[0] == '" cat'
    assert detokenize(tokenizer, [quote, cat], after=[cat] * 50)[0] == ' "cat'


def test_each_part_of_a_character_spans_it(ours):
    tokenizer = ours("gpt2 files")
    ids = tokenizer.encode("a𠮷b")
    assert detokenize(tokenizer, ids) == ("a𠮷b", [(0, 1), *[(1, 2)] * 4, (2, 3)])

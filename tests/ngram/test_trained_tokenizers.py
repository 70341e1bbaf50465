"""The char, word and bpe tokenizers, and the choice between them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ngram.reference import MIXED, SAM

from nextok import NextokError
from nextok.text.tokenizers.learning import choose_kind, learn_tokenizer
from nextok.text.tokenizers.trained import KINDS, load_trained

PIECES = [*MIXED, "e\u0301", "😀", "\u3000", "\u2028", "\x85", "\x1c", "\0", *" \t\n\v\f\r", "York"]
MARKERS = ["<s>", "</s>", "<unk>"]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Each kind, as nextok and as transformers read it from one folder."""
    from transformers import AutoTokenizer

    pairs = {}
    for kind in KINDS:
        folder = tmp_path_factory.mktemp(kind)
        learn_tokenizer(kind, [MIXED, MIXED, " ".join(PIECES + MARKERS)]).save(folder)
        pairs[kind] = load_trained(folder), AutoTokenizer.from_pretrained(folder)
    return pairs


@given(st.sampled_from(KINDS), texts | st.just(MIXED))
def test_learned_text_comes_back(kind, text):
    tokenizer = learn_tokenizer(kind, [text, text])
    expected = " ".join(re.findall(r"\S+", text, re.ASCII)) if kind == "word" else text
    assert tokenizer.decode(tokenizer.encode(text)) == expected


@given(st.sampled_from(KINDS), st.lists(st.sampled_from([*PIECES, *MARKERS, "龘"]), max_size=12))
def test_transformers_gives_the_same_ids(twins, kind, pieces):
    (ours, theirs), text = twins[kind], "".join(pieces)
    ids = ours.encode(text)
    assert ids == theirs(text).input_ids
    assert ours.decode(ids[1:], skip_special_tokens=False) == theirs.decode(ids[1:])


def test_unseen_text(twins):
    word, char, bpe = (twins[kind][0] for kind in ("word", "char", "bpe"))
    assert word.decode(word.encode("York 龘 <unk>")) == "York <unk> <unk>"
    assert char.encode("龘") == [char.bos, char.unknown]
    assert bpe.decode(bpe.encode("龘𠮷 <s>")) == "龘𠮷 <s>"


def test_vocab_size_keeps_the_commonest():
    assert learn_tokenizer("word", SAM, 6).tokens[3:] == ["I", "Sam", "am"]
    assert learn_tokenizer("bpe", SAM, 261).size == 261


def test_bpe_on_a_long_run():
    tokenizer = learn_tokenizer("bpe", ["哈" * 100_000, " " * 100_000])
    assert len(tokenizer.encode("哈" * 100_000)) == 1 + 100_000 // 32


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("I am Sam", "word"),
        ("Привет, мир\n안녕하세요 세계", "word"),
        ("我 喜欢 北京 天安门 。\n他 是 学生", "word"),
        ("我 喜 欢 你", "word"),
        ("我/r 喜欢/v 北京/ns 天安门/ns 。/w", "word"),
        ("我用 Python 写代码", "char"),
        ("The city of 北京市 is large", "word"),
        ("我喜欢北京天安门。\n他是学生", "char"),
        ("你好，世界", "char"),
        ("今天天气真的很不错 我们一起出去走走吧", "char"),
        ("私は学生です。", "char"),
        (MIXED, "char"),
    ],
)
def test_the_default_follows_the_text(text, kind):
    assert choose_kind(text, None) == kind


def test_words_need_spaces(trained):
    for line in "我喜欢北京天安门。", "你好，世界", "人之初，性本善。", "我\u3000住在\u3000北京":
        with pytest.raises(NextokError, match="char or bpe"):
            trained([line] * 2, tokenizer="word")
    tokenizer = trained([MIXED], tokenizer="word").tokenizer
    assert tokenizer.decode(tokenizer.encode(MIXED)) == MIXED

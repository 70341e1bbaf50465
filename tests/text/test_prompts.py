"""Which prompts are refused before a model sees them."""

import string

import numpy as np
import pytest
from text.tokenizer_cases import cases

from nextok.errors import NextokError
from nextok.ngram.model import NgramTokenizer
from nextok.text.prompts import MOST_CHARACTERS, PromptEncoder
from nextok.text.tokenizers.trained import NGRAM, learn_vocab


def encoder(tokenizer, context_length=512):
    return PromptEncoder(tokenizer, tokenizer.size, context_length, None, has_encoder=True)


@pytest.fixture(scope="module")
def letters():
    """It knows lower-case English, some Chinese, and half of the Russian alphabet."""
    return NgramTokenizer(learn_vocab("char", NGRAM, [string.ascii_lowercase, " оеаинтрсл我住在"]))


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("он читает книгу", "letters in 2 of its 3 words"),
        ("он читает , книгу !", "letters in 2 of its 3 words"),
        ("ЧИТАЕТ он", "6 of its 8 characters"),
        ("a 北京", "2 of its 3 characters"),
    ],
)
def test_a_mostly_unknown_text_is_refused(letters, text, fault):
    with pytest.raises(NextokError, match=f"mostly unknown .* lacks {fault}"):
        encoder(letters).encode(text)


@pytest.mark.parametrize(
    "text", ["café", "a naïve old café", "Hello World", "one^2 two^2", "我住在京 我住在沪", "a京"]
)
def test_a_few_unknown_characters_get_a_notice(letters, text, caplog):
    encoder(letters).encode(text)
    assert "vocabulary lacks" in caplog.text


@cases("t5")
def test_t5_knows_no_russian(ours, name):
    for text in "Я люблю этот город.", "Он читает книгу в парке.", "Добрый день":
        with pytest.raises(NextokError, match="mostly unknown"):
            encoder(ours(name)).encode("translate English to German: " + text)


def test_a_collection_is_named_and_not_printed(letters):
    with pytest.raises(NextokError, match=r"must be a string.*; pass one item of the ndarray\.$"):
        encoder(letters).encode(np.array(["a", "b"]))


def test_a_prompt_that_is_too_long(letters):
    assert len(encoder(letters, 4).encode("abc")) == 4
    for truncate, options in (False, ["truncate"]), (None, []):
        with pytest.raises(NextokError, match=r"has 5 tokens.* holds 4") as refusal:
            encoder(letters, 4).encode("abcd", truncate=truncate)
        assert refusal.value.options == options
    with pytest.raises(NextokError, match="4,000,001 characters"):
        encoder(letters).encode("a" * (MOST_CHARACTERS + 1), truncate=True)

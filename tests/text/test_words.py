import sys
import unicodedata

import pytest
import regex

from nextok.text.words import is_chinese, is_word_character

ASSIGNED = [
    character
    for character in map(chr, range(sys.maxunicode + 1))
    if unicodedata.category(character) not in ("Cn", "Co", "Cs")
]


def in_scripts(names):
    pattern = "[" + "".join(rf"\p{{Script={name}}}" for name in names.split()) + "]"
    return regex.findall(pattern, "".join(ASSIGNED))


def test_letters_of_spaced_scripts_are_word_characters():
    characters = in_scripts("Latin Greek Cyrillic Arabic Hebrew Devanagari Tamil Georgian Hangul")
    letters = [c for c in characters if c.isalpha() or c.isdecimal()]
    assert len(letters) > 10_000
    assert [c for c in letters if not is_word_character(c)] == []


def test_nothing_in_an_unspaced_script_is_a_word_character():
    characters = in_scripts("Han Hiragana Katakana Bopomofo Thai Lao Khmer Myanmar Tibetan Yi")
    assert len(characters) > 90_000
    assert [c for c in characters if is_word_character(c)] == []


@pytest.mark.parametrize("character", "7７\u0301\u093f")
def test_digits_and_marks_are_word_characters(character):
    assert is_word_character(character)


@pytest.mark.parametrize("character", [*"_ \n\u3000-'’。ー😀\ufe0f\ufffd", ""])
def test_boundaries(character):
    assert not is_word_character(character)


def test_chinese_is_han_and_its_punctuation():
    assert [c for c in in_scripts("Han") if not is_chinese(c)] == []
    assert all(map(is_chinese, "，。、！？：；（）《》「」【】～"))
    assert not any(map(is_chinese, in_scripts("Latin Hiragana Hangul Thai")))
    assert not any(map(is_chinese, " \u3000,.’“—１😀"))

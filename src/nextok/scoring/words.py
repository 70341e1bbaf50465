"""Where words begin and end in a scored text."""

import re
import unicodedata
from weakref import WeakKeyDictionary

import numpy as np

from nextok.engines.protocol import NO_BOUNDARY, Floats
from nextok.text.tokenizers.base import Span, Tokenizer
from nextok.text.words import is_chinese, is_unspaced, is_word_character

_CLOSING = re.compile(r"[.,;:!?…%)\]}”’»]+|['’](s|re|ve|ll|d|m)|n['’]t")
_SINGLE_QUOTED = re.compile(r"'(?!(s|t|re|ve|ll|d|m)\b)[^']+'(?!\w)")  # and not an apostrophe

_boundaries: WeakKeyDictionary[Tokenizer, Floats] = WeakKeyDictionary()


def separator(tokenizer: Tokenizer, context: str, text: str) -> str:
    """A space, if a word of the text would otherwise run into the context."""
    last, first = context[-1:], text[:1]
    if not (last.strip() and first.strip()):
        return ""
    if tokenizer.whole_words:  # its corpus had spaces around punctuation and Chinese words too
        return " "
    if any(context.endswith(tokenizer.label(token)) for token in tokenizer.special):
        return ""
    return " " if _begins_word(text) and ends_word(last) and not _opens(context) else ""


def _begins_word(text: str) -> bool:
    """With a letter or digit, perhaps after opening brackets, quotes or a currency sign."""
    for character in text[1:] if _SINGLE_QUOTED.match(text) else text:
        opens = character in '"¿¡' or unicodedata.category(character) in ("Ps", "Pi", "Sc")
        if not opens or is_unspaced(character):
            return is_word_character(character)
    return False


def with_separators(tokenizer: Tokenizer, words: list[str], fixed: str | None) -> list[str]:
    """The rows of a table, each after the space that running text would have before it."""
    pieces, before, quotes = [], "", 0
    for word in words:
        attached = not tokenizer.whole_words and (
            (quotes % 2 == 1 if word == '"' else _CLOSING.fullmatch(word))
            or (quotes % 2 == 1 if before == '"' else before != "'" and _opens(before))
            or any(map(is_unspaced, before[-1:] + word[:1]))
        )
        joint = ("" if attached else " ") if fixed is None else fixed
        pieces.append(joint + word if word and before else word)
        before, quotes = word or before, quotes + word.count('"')
    return pieces


def _opens(text: str) -> bool:
    """Whether a text ends in an opening bracket or quotation mark."""
    last = text[-1:]
    if last in ("'", '"'):
        return not text[-2:-1].strip() or unicodedata.category(text[-2]) == "Ps"
    return last in "¿¡" or unicodedata.category(last) in ("Ps", "Pi")


def ends_word(character: str) -> bool:
    """Whether only white space after this character would show that its word is complete."""
    return bool(character.strip()) and not is_unspaced(character)


def boundary_tokens(tokenizer: Tokenizer, vocab_size: int) -> Floats:
    """1 for each token that begins with a space. A vocabulary of whole words needs no boundary."""
    if tokenizer.whole_words:
        return NO_BOUNDARY
    if tokenizer not in _boundaries:
        spaced = [piece.startswith(b" ") for piece in tokenizer.pieces[:vocab_size]]
        marks = np.pad(np.array(spaced, np.float32), (0, vocab_size - len(spaced)))
        _boundaries[tokenizer] = marks if marks.any() else NO_BOUNDARY
    return _boundaries[tokenizer]


def masked_word_ends(text: str, spans: list[Span]) -> list[int]:
    """For each token, the first token after its word. As in BERT, punctuation is a word."""
    ends = [len(spans)] * len(spans)
    for index in reversed(range(len(spans) - 1)):
        (start, end), (following, stop) = spans[index : index + 2]
        joint = text[start:end][-1:], text[following:stop][:1]
        inside = following < end or not any(map(_stands_alone, joint))
        ends[index] = ends[index + 1] if inside else index + 1
    return ends


def _stands_alone(character: str) -> bool:
    if character.isascii():
        return not character.isalnum()
    return unicodedata.category(character)[0] in "PZ" or is_chinese(character)

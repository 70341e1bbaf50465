"""A text of any length to the ids that it would get whole, a bounded part at a time."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from nextok.text.tokenizers.base import IdArray, Tokenizer

PART = 1 << 15  # characters; a tokenizer needs about a hundred times a text's size
LONGEST_PART = 1 << 20
MARGIN = 1 << 8

_WORD_END = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=\s)")
_CUTS_TRIED = 32
_PARTS_AT_ONCE = 16


def even_blocks(blocks: Iterable[str], size: int) -> Iterator[str]:
    """The same text in blocks of one size, however it arrived."""
    rest = ""
    for block in blocks:
        text = rest + block
        end = len(text) - len(text) % size
        yield from (text[start : start + size] for start in range(0, end, size))
        rest = text[end:]
    if rest:
        yield rest


def encode_stream(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[IdArray]:
    parts = _parts(tokenizer, blocks)
    while batch := list(islice(parts, _PARTS_AT_ONCE)):
        encoded = tokenizer.encode_batch([text for text, _ in batch])
        yield from (ids[repeated:] for ids, (_, repeated) in zip(encoded, batch, strict=True))


def _parts(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each part, after a margin of the one before; and the number of tokens in that margin.

    The margin is there for tokenizers that treat a text's start specially.
    """
    text, repeated = "", 0
    for block in even_blocks(blocks, PART):
        if text and (found := _cut(tokenizer, block)):
            cut, count = found
            yield text + block[:cut], repeated
            text, repeated = block[cut - MARGIN :], count
        elif len(text) >= LONGEST_PART:  # one endless word, which has to break somewhere
            yield text, repeated
            text, repeated = block, 0
        else:
            text += block
    yield text, repeated


def _cut(tokenizer: Tokenizer, text: str) -> tuple[int, int] | None:
    """The end of a word that what follows does not change, and the tokens in its margin."""
    for match in islice(_WORD_END.finditer(text, MARGIN, len(text) - MARGIN), _CUTS_TRIED):
        cut = match.start()
        around = text[cut - MARGIN : cut + MARGIN]
        before, both = tokenizer.encode_batch([around[:MARGIN], around])
        if np.array_equal(before, both[: len(before)]):
            return cut, len(before)
    return None

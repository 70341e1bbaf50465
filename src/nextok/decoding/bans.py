"""Which tokens would complete a banned word, however the word is split into tokens."""

import codecs
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from nextok.decoding.filters import Ids
from nextok.text.words import is_word_character

_CHARACTER_BYTES = 4


class PieceIndex:
    """Finds tokens by the bytes that they write."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces
        self._order = sorted(range(len(pieces)), key=pieces.__getitem__)
        self._joined = b"\xff".join(pieces)  # UTF-8 never holds this byte
        self._starts = list(accumulate((len(piece) + 1 for piece in pieces), initial=0))

    def starting_with(self, data: bytes) -> list[int]:
        first = bisect_left(self._order, data, key=self.pieces.__getitem__)
        last = bisect_right(self._order, data, key=lambda token: self.pieces[token][: len(data)])
        return self._order[first:last]

    def holding(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Each token that holds the bytes, with their offset in it."""
        found = self._joined.find(data)
        while found >= 0:
            token = bisect_right(self._starts, found) - 1
            yield token, found - self._starts[token]
            found = self._joined.find(data, found + 1)


class WordBans:
    def __init__(self, words: Sequence[str], index: PieceIndex) -> None:
        self._index = index
        # Words by each of their beginnings, which the text may end with.
        self._begun: dict[bytes, list[str]] = defaultdict(list)
        # Tokens that hold a whole word. Near a token's start, the text so far decides the boundary.
        self._early: list[tuple[int, bytes]] = []
        always = set()
        for word in set(words):
            data = word.encode()
            for length in range(1, len(data)):
                self._begun[data[:length]].append(word)
            for token, offset in index.holding(data):
                piece = index.pieces[token]
                before = piece[:offset]
                if not _ends_word(word, piece[offset + len(data) :]):
                    continue
                if is_word_character(word[0]) and all(0x80 <= byte < 0xC0 for byte in before):
                    self._early.append((token, before))
                elif not (is_word_character(word[0]) and _within_word(before)):
                    always.add(token)
        self._always = always
        self._longest = max(map(len, self._begun), default=0)
        self._whole = lru_cache(256)(self._whole_words)
        self._rest = lru_cache(4096)(self._completions)

    def forbidden(self, text: str, partial: bytes) -> list[Ids]:
        """The tokens that may not follow a text and the bytes of its unfinished character."""
        tail = text[-self._longest - 1 :].encode() + partial
        found = [self._whole(partial, _within_word(tail))]
        for length in range(1, min(len(tail), self._longest) + 1):
            if (begun := tail[-length:]) in self._begun:
                found.append(self._rest(begun, _within_word(tail[:-length])))
        return found

    def _whole_words(self, partial: bytes, within_word: bool) -> Ids:
        early = {
            token
            for token, before in self._early
            if not (_within_word(partial + before) if before else within_word)
        }
        return np.array(list(self._always | early), np.intp)

    def _completions(self, begun: bytes, within_word: bool) -> Ids:
        tokens = []
        for word in self._begun[begun]:
            if within_word and is_word_character(word[0]):
                continue
            rest = word.encode()[len(begun) :]
            for token in self._index.starting_with(rest):
                if _ends_word(word, self._index.pieces[token][len(rest) :]):
                    tokens.append(token)
        return np.array(tokens, np.intp)


def _within_word(before: bytes) -> bool:
    last = before[-_CHARACTER_BYTES:].decode(errors="replace")[-1:]
    return bool(last) and is_word_character(last)


def _ends_word(word: str, after: bytes) -> bool:
    """Part of a character may yet turn out to be a boundary, so it counts as one."""
    following, _ = codecs.utf_8_decode(after[:_CHARACTER_BYTES], "replace", False)
    return not (following and is_word_character(word[-1]) and is_word_character(following[0]))

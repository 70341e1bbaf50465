"""Finding stop strings and banned words in a growing text, and the tokens that would end one."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from nextok.decoding.filters import Ids
from nextok.text.detokenizer import Detokenizer
from nextok.text.tokenizers.base import Tokenizer
from nextok.text.words import is_word_character

# The beginnings of strings that a text ends with, and the character at which each starts.
PartialMatches = Mapping[str, int]


class Match(NamedTuple):
    """In this order, the least match is the one that ends first, whatever the tokens."""

    end: int
    start: int
    string: str


class Matcher:
    """Holds no state: a sequence keeps its own `PartialMatches`."""

    def __init__(self, strings: Iterable[str], whole_words: bool = False) -> None:
        """With `whole_words`, no match starts inside a word."""
        self.strings = frozenset(strings)
        self._sorted = sorted(self.strings)
        self._firsts = {string[0] for string in self.strings}
        self._whole_words = whole_words

    def scan(
        self, matches: PartialMatches, text: str, position: int, previous: str = ""
    ) -> tuple[PartialMatches, list[Match]]:
        """`text` follows `position` characters, of which `previous` is the last."""
        found: list[Match] = []
        # Most tokens are letters after any space, and no whole word can start past the first.
        is_one_word = self._whole_words and text.isascii() and text[1:].isalnum()
        for start, character in enumerate(text, position):
            if is_one_word and not matches and start > position + 1:
                break
            may_start = character in self._firsts and not (
                self._whole_words
                and previous
                and is_word_character(previous)
                and is_word_character(character)
            )
            if matches or may_start:
                starts = {**matches, "": start} if may_start else matches
                matches = self._extended(starts, character, start + 1, found)
            previous = character
        return matches, found

    def scan_special(
        self, matches: PartialMatches, names: Iterable[str], position: int
    ) -> tuple[PartialMatches, list[Match]]:
        """A special token is no part of the text, so a match may skip it, or name all of it."""
        found: list[Match] = []
        extended: dict[str, int] = {}
        for name in names:
            extended |= self._extended({**matches, "": position}, name, position, found)
        for prefix, start in matches.items():
            extended[prefix] = min(start, extended.get(prefix, start))
        return extended, found

    def starting_with(self, data: bytes) -> list[str]:
        """UTF-8 sorts as its characters do, so `data` may end inside one."""
        first = bisect_left(self._sorted, data, key=str.encode)
        last = bisect_right(self._sorted, data, key=lambda string: string.encode()[: len(data)])
        return self._sorted[first:last]

    def _extended(
        self, matches: PartialMatches, text: str, end: int, found: list[Match]
    ) -> PartialMatches:
        extended = {}
        for prefix, start in matches.items():
            if (prefix := prefix + text) in self.strings:
                found.append(Match(end, start, prefix))
            longer = bisect_right(self._sorted, prefix)
            if longer < len(self._sorted) and self._sorted[longer].startswith(prefix):
                extended[prefix] = start
        return extended


_CHARACTER_BYTES = 4


class BanState(NamedTuple):
    """All that bans need to know of the new text."""

    last: str = ""  # character
    matches: PartialMatches = MappingProxyType({})
    ends: frozenset[int] = frozenset()  # where a stop string has begun right after a banned word


class _Occurrence(NamedTuple):
    """A whole word inside a token."""

    token: int
    from_end: int  # the bytes from its start to the token's end, which no spacing changes
    needs_boundary: bool  # before it


class WordBans:
    def __init__(
        self, words: Sequence[str], stops: Sequence[str], tokenizer: Tokenizer, vocab_size: int
    ) -> None:
        self._words, self._stops = Matcher(words, whole_words=True), Matcher(stops)
        self._index, self._vocab_size = tokenizer.index, vocab_size
        self._special: set[int] = set()
        self._occurrences: list[_Occurrence] = []
        # Only near a token's start does the text so far decide whether a word begins there.
        self._early: list[_Occurrence] = []
        self._always: set[int] = set()
        for word in self._words.strings:
            self._find(word)
        self._cached_whole_words = lru_cache(256)(self._whole_words)
        self._cached_completions = lru_cache(4096)(self._completions)

    def scan(self, state: BanState, text: str, position: int, stops: PartialMatches) -> BanState:
        """`stops` are those that have begun once `text` is written."""
        matches, found = self._words.scan(state.matches, text, position, state.last)
        if not stops:
            return BanState(text[-1:] or state.last, matches)
        ends = state.ends.union(match.end for match in found).intersection(stops.values())
        return BanState(text[-1:] or state.last, matches, ends)

    def scan_special(self, state: BanState, names: Iterable[str], position: int) -> BanState:
        return state._replace(matches=self._words.scan_special(state.matches, names, position)[0])

    def forbidden(
        self, state: BanState, detokenizer: Detokenizer, stops: PartialMatches
    ) -> list[Ids]:
        within_word = bool(state.last) and is_word_character(state.last)
        # Spacing never joins two words, so most detokenizers are alike for the words inside tokens.
        alike = (
            detokenizer
            if detokenizer.healed or detokenizer.before == ""
            else Detokenizer(detokenizer.tokenizer, "", b"", detokenizer.partial)
        )
        complete = self._cached_completions
        found = [self._cached_whole_words(alike, within_word)]
        for prefix in state.matches:
            if len(tokens := complete(self._words, prefix, detokenizer, False)):
                found.append(tokens)
        if detokenizer.partial:
            found.append(complete(self._words, "", detokenizer, within_word))
        for prefix, start in stops.items():
            if start in state.ends:
                found.append(complete(self._stops, prefix, detokenizer, False))
        return found

    def _find(self, word: str) -> None:
        data, needs_boundary = word.encode(), is_word_character(word[0])
        if data in self._index.special:
            self._special.add(self._index.special[data])
        for token, offset in self._index.containing(data):
            piece = self._index.pieces[token]
            if not self._ends_word(word, piece[offset + len(data) :]):
                continue
            self._occurrences.append(
                found := _Occurrence(token, len(piece) - offset, needs_boundary)
            )
            if needs_boundary and all(0x80 <= byte < 0xC0 for byte in piece[:offset]):
                self._early.append(found)
            elif not (needs_boundary and _within_word(piece[:offset])):
                self._always.add(token)

    def _whole_words(self, detokenizer: Detokenizer, within_word: bool) -> Ids:
        tokens = self._special | (set() if detokenizer.healed else self._always)
        for token, from_end, needs_boundary in (
            self._occurrences if detokenizer.healed else self._early
        ):
            new = detokenizer.piece(token)[len(detokenizer.healed) :]
            before = detokenizer.partial + new[:-from_end]
            is_inside = _within_word(before) if before else within_word
            if len(new) >= from_end and not (needs_boundary and is_inside):
                tokens.add(token)
        return self._ids(tokens)

    def _completions(
        self, matcher: Matcher, prefix: str, detokenizer: Detokenizer, within_word: bool
    ) -> Ids:
        """The tokens that finish a word, or a stop string, that has begun with `prefix`."""
        tokens, written = [], prefix.encode() + detokenizer.partial
        for string in matcher.starting_with(written):
            rest = string.encode()[len(written) :]
            if not rest or (within_word and is_word_character(string[0])):
                continue
            if rest in self._index.special:
                tokens.append(self._index.special[rest])
            for token in self._index.matching(detokenizer, rest):
                after = detokenizer.piece(token)[len(rest) :]
                if matcher is self._stops or self._ends_word(string, after):
                    tokens.append(token)
        return self._ids(tokens)

    def _ends_word(self, word: str, after: bytes) -> bool:
        """Part of a character may yet turn out to be a boundary, so it counts as one."""
        following, _ = codecs.utf_8_decode(after, "replace", False)
        if not (following and is_word_character(word[-1]) and is_word_character(following[0])):
            return True
        stops = self._stops.strings
        return bool(stops) and any(following[: end + 1] in stops for end in range(len(following)))

    def _ids(self, tokens: Iterable[int]) -> Ids:
        return np.array([token for token in tokens if token < self._vocab_size], np.intp)


def _within_word(before: bytes) -> bool:
    last = before[-_CHARACTER_BYTES:].decode(errors="replace")[-1:]
    return bool(last) and is_word_character(last)

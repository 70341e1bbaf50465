"""Finding stop strings and banned words in a text as it grows."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from nextok.text.words import is_word_character

# The beginnings of strings that a text ends with, and the character at which each starts.
Begun = Mapping[str, int]


class Match(NamedTuple):
    """In this order, the least match is the one that ends first, whatever the tokens."""

    end: int
    start: int
    string: str


class Matcher:
    """Holds no state: a sequence keeps its own `Begun`."""

    def __init__(self, strings: Iterable[str], whole_words: bool = False) -> None:
        """With `whole_words`, no match starts inside a word."""
        self.strings = frozenset(strings)
        self._sorted = sorted(self.strings)
        self._firsts = {string[0] for string in self.strings}
        self._whole_words = whole_words

    def read(
        self, begun: Begun, text: str, position: int, previous: str = ""
    ) -> tuple[Begun, list[Match]]:
        """`text` follows `position` characters, of which `previous` is the last."""
        found: list[Match] = []
        for start, character in enumerate(text, position):
            may_start = character in self._firsts and not (
                self._whole_words
                and previous
                and is_word_character(previous)
                and is_word_character(character)
            )
            if begun or may_start:
                starts = {**begun, "": start} if may_start else begun
                begun = self._grown(starts, character, start + 1, found)
            previous = character
        return begun, found

    def read_special(
        self, begun: Begun, names: Iterable[str], position: int
    ) -> tuple[Begun, list[Match]]:
        """A special token is no part of the text, so a match may skip it, or name all of it."""
        found: list[Match] = []
        grown: dict[str, int] = {}
        for name in names:
            grown |= self._grown({**begun, "": position}, name, position, found)
        for prefix, start in begun.items():
            grown[prefix] = min(start, grown.get(prefix, start))
        return grown, found

    def starting_with(self, data: bytes) -> list[str]:
        """UTF-8 sorts as its characters do, so `data` may end inside one."""
        first = bisect_left(self._sorted, data, key=str.encode)
        last = bisect_right(self._sorted, data, key=lambda string: string.encode()[: len(data)])
        return self._sorted[first:last]

    def _grown(self, begun: Begun, text: str, end: int, found: list[Match]) -> Begun:
        grown = {}
        for prefix, start in begun.items():
            if (prefix := prefix + text) in self.strings:
                found.append(Match(end, start, prefix))
            longer = bisect_right(self._sorted, prefix)
            if longer < len(self._sorted) and self._sorted[longer].startswith(prefix):
                grown[prefix] = start
        return grown

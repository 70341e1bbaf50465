"""What the penalties and `no_repeat_ngram_size` know of a sequence, updated a token at a time.

These values never change, so beams share them.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from nextok.decoding.filters import Ids
from nextok.decoding.params import DecodingParams

# A run of tokens is known by its rolling hash, so neither time nor memory grows with its length.
# At 127 bits, a collision is far less likely than a fault in the hardware.
_PRIME, _BASE = 2**127 - 1, 0x5851F42D4C957F2D14057B7EF767814F
_BRANCH_BITS, _LEVELS = 5, 3  # of a `SharedMap`
_NO_COUNTS = np.empty(0, np.int32)

T = TypeVar("T")


class Counts(NamedTuple):
    ids: Ids  # ascending
    counts: NDArray[np.int32]

    @classmethod
    def of(cls, tokens: Sequence[int]) -> "Counts":
        ids, counts = np.unique(np.array(tokens, np.intp), return_counts=True)
        return cls(ids, counts.astype(np.int32))

    def moved(self, entering: int, leaving: int | None) -> "Counts":
        counts = self.changed(entering, 1)
        return counts if leaving is None else counts.changed(leaving, -1)

    def including(self, token: int) -> "Counts":
        """`moved`, where no token ever leaves and only the ids matter. It keeps no counts."""
        at, found = self.find(token)
        return self if found else Counts(_inserted(self.ids, at, token), _NO_COUNTS)

    def find(self, token: int) -> tuple[int, bool]:
        """Where a token belongs, and whether it is there."""
        at = int(self.ids.searchsorted(token))
        return at, at < len(self.ids) and self.ids.item(at) == token

    def changed(self, token: int, change: int) -> "Counts":
        (ids, counts), (at, found) = self, self.find(token)
        if not found:
            return Counts(_inserted(ids, at, token), _inserted(counts, at, change))
        if counts[at] + change == 0:
            return Counts(np.delete(ids, at), np.delete(counts, at))
        counts = counts.copy()
        counts[at] += change
        return Counts(ids, counts)


def _inserted(values: NDArray[Any], at: int, value: int) -> NDArray[Any]:
    """Several times as quick as `np.insert`."""
    grown = np.empty(len(values) + 1, values.dtype)
    grown[:at], grown[at], grown[at + 1 :] = values[:at], value, values[at:]
    return grown


class SharedMap(Generic[T]):
    """An immutable hash trie, for keys that are hashes. An update copies only one path."""

    __slots__ = ("_root",)

    def __init__(self, root: dict[int, Any] | None = None) -> None:
        self._root = root or {}

    def get(self, key: int) -> T | None:
        node: Any = self._root
        for branch in _path(key):
            if (node := node.get(branch)) is None:
                break
        found: T | None = node
        return found

    def updated(self, key: int, value: T) -> "SharedMap[T]":
        root = node = self._root.copy()
        for branch in _path(key)[:-1]:
            child = node[branch] = node.get(branch, {}).copy()
            node = child
        node[key] = value
        return SharedMap(root)


def _path(key: int) -> list[int]:
    mask = (1 << _BRANCH_BITS) - 1
    return [key >> level * _BRANCH_BITS & mask for level in range(_LEVELS)] + [key]


class Ngrams(NamedTuple):
    """The tokens that have followed each context of size - 1 tokens."""

    context: int  # the hash of the last one
    oldest: int  # the weight in it of the token that has just left it
    in_prompt: dict[int, list[int]]
    since: SharedMap[Ids]  # with the prompt's, for the contexts that the output has continued

    @classmethod
    def of(cls, prompt: list[int], size: int) -> "Ngrams":
        context, oldest, followers = 0, pow(_BASE, size - 1, _PRIME), defaultdict(list)
        for position, token in enumerate(prompt):
            followers[context].append(token)
            leaving = prompt[position - size + 1] if position >= size - 1 else None
            context = _rolled(context, token, leaving, oldest)
        return cls(context, oldest, followers, SharedMap())

    def repeats(self) -> Ids:
        """The tokens that would complete an n-gram for the second time."""
        known = self.since.get(self.context)
        return np.array(self.in_prompt.get(self.context, ()), np.intp) if known is None else known

    def moved(self, entering: int, leaving: int | None) -> "Ngrams":
        since = self.since.updated(self.context, np.concatenate((self.repeats(), (entering,))))
        context = _rolled(self.context, entering, leaving, self.oldest)
        return Ngrams(context, self.oldest, self.in_prompt, since)


def _rolled(context: int, entering: int, leaving: int | None, oldest: int) -> int:
    """No token counts as 0, so the short contexts at a text's start are like no other."""
    left = 0 if leaving is None else (leaving + 1) * oldest
    return (context * _BASE + entering + 1 - left) % _PRIME


class Repetitions(NamedTuple):
    """Each part is None unless an option needs it."""

    seen: Counts | None  # of the prompt and the output, within the window
    generated: Counts | None  # of the output, within the window
    ngrams: Ngrams | None

    @classmethod
    def of(cls, prompt: list[int], options: DecodingParams) -> "Repetitions":
        window, size = options.repetition_window, options.no_repeat_ngram_size
        return cls(
            Counts.of(prompt[-window:]) if options.repetition_penalty != 1 else None,
            Counts.of([]) if options.presence_penalty or options.frequency_penalty else None,
            Ngrams.of(prompt, size) if size else None,
        )

    def has(self, token: int) -> bool:
        """Whether a penalty falls on a token. `seen` includes all that is `generated`."""
        counts = self.seen or self.generated
        return counts is not None and counts.find(token)[1]

    def after(
        self, prompt: list[int], output: Sequence[int], options: DecodingParams
    ) -> "Repetitions":
        """With the last token of `output` too."""
        seen, generated, ngrams = self
        token, length, window = output[-1], len(output), options.repetition_window

        def back(distance: int) -> int | None:
            if distance < length:
                return output[-1 - distance]
            return prompt[length - 1 - distance] if distance < length + len(prompt) else None

        leaving = back(window) if window else None
        return Repetitions(
            seen and (seen.moved(token, leaving) if window else seen.including(token)),
            generated and generated.moved(token, leaving if window < length else None),
            ngrams and ngrams.moved(token, back(options.no_repeat_ngram_size - 1)),
        )

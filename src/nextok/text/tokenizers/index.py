"""Finding tokens by the bytes that they write."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nextok.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from nextok.text.tokenizers.base import Tokenizer


class PieceIndex:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self.pieces = tokenizer.pieces
        self.special = {tokenizer.label(token).encode(): token for token in tokenizer.special}
        self._order = sorted(range(len(self.pieces)), key=self.pieces.__getitem__)
        self.healing = lru_cache(256)(self._healing)

    def starting_with(self, data: bytes, exactly: bool = False) -> list[int]:
        pieces, length = self.pieces, len(data) + exactly
        first = bisect_left(self._order, data, key=pieces.__getitem__)
        last = bisect_right(self._order, data, key=lambda token: pieces[token][:length])
        return self._order[first:last]

    def writing(self, place: Detokenizer, data: bytes, exactly: bool = False) -> list[int]:
        """`starting_with`, for the tokens as they are spelled at a place in a text."""
        if place.before is not None and not place.tokenizer.spacing_context:
            return self.starting_with(data, exactly)
        forms = {data, b" " + data, data.removeprefix(b" ")}
        near = {token for form in forms for token in self.starting_with(form, exactly)}
        return [token for token in near if place.spelling(token)[: len(data) + exactly] == data]

    def holding(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Each token that holds the bytes, with their offset in it."""
        joined, starts = self._joined
        found = joined.find(data)
        while found >= 0:
            token = bisect_right(starts, found) - 1
            yield token, found - starts[token]
            found = joined.find(data, found + 1)

    def _healing(self, place: Detokenizer) -> NDArray[np.intp]:
        """The tokens that write a place's healed bytes, or a start that others can finish."""
        tokens = self.writing(place, place.healed)
        for length in range(len(place.healed) - 1, 0, -1):
            starts = self.writing(place, place.healed[:length], exactly=True)
            tokens += [token for token in starts if self.healing(place.write(token)[1]).size]
        return np.sort(np.array(tokens, np.intp))

    @cached_property
    def _joined(self) -> tuple[bytes, list[int]]:
        starts = accumulate((len(piece) + 1 for piece in self.pieces), initial=0)
        return b"\xff".join(self.pieces), list(starts)  # UTF-8 never holds this byte

"""From token ids to text, a token at a time. Streams, bans, stops and `decode` all come here."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Vocab(Hashable, Protocol):
    """What detokenizing needs of a `Tokenizer`, which documents these."""

    special: frozenset[int]
    strips_leading_space: bool

    @property
    def spacing_context(self) -> int: ...

    def piece_after(self, before: str, token_id: int) -> bytes: ...


class Detokenizer(NamedTuple):
    """An incremental decoder's state. It is immutable, so forks share it and it can key a cache."""

    tokenizer: Vocab
    before: str | None = None  # the last characters, if spaces depend on them; None at the start
    healed: bytes = b""  # still to be written, but left out of the text: a prompt ended with it
    partial: bytes = b""  # the start of a character that a later token completes
    shows_special: bool = False

    @classmethod
    def after(cls, tokenizer: Vocab, ids: Sequence[int]) -> "Detokenizer":
        """The state after these tokens, even if they write nothing."""
        state = cls(tokenizer, "")
        for token in ids if tokenizer.spacing_context else ():
            _, state = state.step(token)
        return cls(tokenizer, state.before)

    def piece(self, token: int) -> bytes:
        """The bytes of a token here: its piece, give or take a leading space."""
        tokenizer = self.tokenizer
        if token in tokenizer.special and not self.shows_special:
            return b""
        data = tokenizer.piece_after(self.before or "", token)
        starts_text = self.before is None and tokenizer.strips_leading_space
        return data.removeprefix(b" ") if starts_text else data

    def written(self, token: int) -> bytes:
        """Its piece here, less any bytes that only restore the prompt."""
        data, healed = self.piece(token), self.healed
        return data[len(healed) :] if data.startswith(healed) or healed.startswith(data) else data

    def step(self, token: int) -> tuple[str, "Detokenizer"]:
        """The whole characters that a token adds, and the state after it."""
        tokenizer, before, healed, partial, shows_special = self
        if token in tokenizer.special and not shows_special:
            return "", self
        data, unseen = self.piece(token), b""
        if healed:
            if data.startswith(healed) or healed.startswith(data):
                unseen, data, healed = data[: len(healed)], data[len(healed) :], healed[len(data) :]
            else:  # no token could write them, or a logits_processor had the last word
                healed = b""
        data = partial + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        if context := tokenizer.spacing_context:
            before = f"{before or ''}{unseen.decode(errors='replace')}{text}"
            # Only the count of those before it tells a closing quote from an opening one.
            before = '"' * (before[:-context].count('"') % 2) + before[-context:]
        return text, Detokenizer(tokenizer, before or "", healed, data[used:], shows_special)

    def flush(self) -> str:
        """What a text that ends here still lacks: U+FFFD, if a character is unfinished."""
        return self.partial.decode(errors="replace")

    def decode(self, ids: Iterable[int]) -> tuple[str, list[tuple[int, int]]]:
        """The rest of a text, and the characters of it that each token has a part in."""
        state, texts, spans, length = self, [], [], 0
        for token in ids:
            text, state = state.step(token)
            texts.append(text)
            start, length = length, length + len(text)
            spans.append((start, length + bool(state.partial)))
        return "".join(texts) + state.flush(), spans


def detokenize(
    tokenizer: Vocab, ids: Iterable[int], after: Sequence[int] = ()
) -> tuple[str, list[tuple[int, int]]]:
    """The text of ids, and each one's span in it. They continue any text that `after` has."""
    if tokenizer.special.issuperset(after):
        return Detokenizer(tokenizer).decode(ids)
    return Detokenizer.after(tokenizer, after).decode(ids)


class PieceIndex:
    """Finds tokens by their bytes, for banned words and token healing."""

    def __init__(self, pieces: list[bytes], special: dict[bytes, int]) -> None:
        self.pieces, self.special = pieces, special
        self._order = sorted(range(len(self.pieces)), key=self.pieces.__getitem__)
        self.healing = lru_cache(256)(self._healing)

    def starting_with(self, data: bytes, exactly: bool = False) -> list[int]:
        pieces, length = self.pieces, len(data) + exactly
        first = bisect_left(self._order, data, key=pieces.__getitem__)
        last = bisect_right(self._order, data, key=lambda token: pieces[token][:length])
        return self._order[first:last]

    def matching(self, state: Detokenizer, data: bytes, exactly: bool = False) -> list[int]:
        """`starting_with`, for the tokens as a detokenizer would write them next."""
        if state.before is not None and not state.tokenizer.spacing_context:
            return self.starting_with(data, exactly)
        forms = {data, b" " + data, data.removeprefix(b" ")}
        near = {token for form in forms for token in self.starting_with(form, exactly)}
        return [token for token in near if state.piece(token)[: len(data) + exactly] == data]

    def containing(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Each token that holds the bytes, with their offset in it."""
        joined, starts = self._joined
        found = joined.find(data)
        while found >= 0:
            token = bisect_right(starts, found) - 1
            yield token, found - starts[token]
            found = joined.find(data, found + 1)

    def _healing(self, state: Detokenizer) -> NDArray[np.intp]:
        """The tokens that write the healed bytes, or a start that others can finish."""
        tokens = self.matching(state, state.healed)
        for length in range(len(state.healed) - 1, 0, -1):
            starts = self.matching(state, state.healed[:length], exactly=True)
            tokens += [token for token in starts if self.healing(state.step(token)[1]).size]
        return np.sort(np.array(tokens, np.intp))

    @cached_property
    def _joined(self) -> tuple[bytes, list[int]]:
        starts = accumulate((len(piece) + 1 for piece in self.pieces), initial=0)
        return b"\xff".join(self.pieces), list(starts)  # UTF-8 never holds this byte

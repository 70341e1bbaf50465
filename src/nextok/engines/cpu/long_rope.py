"""LongRoPE, as in Phi-3: past its original length, a whole text has other rotary frequencies.

So there is an engine for short texts and one for long ones, over the same weights. A sequence that
changes sides is read again from its start.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np

from nextok.engines import _native as native
from nextok.engines.protocol import (
    NO_BOUNDARY,
    Feed,
    Floats,
    Logits,
    Observation,
    ObservedTransformer,
    State,
    Statistics,
    Tokens,
    chunks,
)


class _Side(ObservedTransformer, Protocol):
    weight_bytes: int

    @property
    def cache_bytes_in_use(self) -> int: ...


@dataclass(slots=True)
class _State:
    side: _Side
    inner: State
    tokens: tuple[int, ...] = ()

    def fork(self, length: int | None = None) -> "_State":
        return _State(self.side, self.inner.fork(length), self.tokens[:length])

    def nearest_cut(self, length: int) -> int:
        return cast(native.Sequence, self.inner).nearest_cut(length)

    def close(self) -> None:
        self.inner.close()


class LongRopeEngine:
    state_bytes = 0
    undoable = native.UNDOABLE  # no more, or texts of both sides would share their scores

    def __init__(self, length: int, short: _Side, long: _Side) -> None:
        self._length, self._short, self._long = length, short, long
        self.spec, self.vocab_size, self.logit_lens = short.spec, short.vocab_size, short.logit_lens
        self.context_length, self.step_tokens = short.context_length, short.step_tokens
        self.cache_bytes_per_token = short.cache_bytes_per_token
        self.weight_bytes = short.weight_bytes

    @property
    def cache_bytes_in_use(self) -> int:
        return self._short.cache_bytes_in_use + self._long.cache_bytes_in_use

    def open(self, source: Tokens = ()) -> _State:
        return _State(self._short, self._short.open(source))

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        early = [self._before_crossing(feed) for feed in batch]
        rows = {side: iter(side.step(feeds)) for side, feeds in self._sorted([f for f, _ in early])}
        self._advance([feed for feed, _ in early])
        return [
            row
            for feed, before in early
            for row in (*before, *(next(rows[_state(feed).side]) for _ in feed.wanted))
        ]

    def score(
        self,
        batch: Sequence[Feed],
        targets: Tokens,
        boundary: Floats = NO_BOUNDARY,
        entropy: bool = False,
    ) -> Statistics:
        results, sorted_feeds = np.empty((len(targets), 4)), self._sorted(batch)
        sides = [_state(feed).side for feed in batch for _ in feed.wanted]
        for side, feeds in sorted_feeds:
            rows = [row for row, each in enumerate(sides) if each is side]
            results[rows] = side.score(feeds, [targets[row] for row in rows], boundary, entropy)
        self._advance(batch)
        return results

    def embed(self, batch: Sequence[Tokens]) -> Floats:
        return np.concatenate([self._side(len(tokens)).embed([tokens]) for tokens in batch])

    def observe(
        self,
        state: State,
        tokens: Tokens,
        rows: Sequence[int] | None = None,
        source_rows: Sequence[int] = (),
    ) -> list[Observation]:
        ((side, (feed,)),) = self._sorted(batch := [Feed(state, tokens, ())])
        seen = side.observe(feed.state, tokens, rows)
        self._advance(batch)
        return seen

    def _side(self, length: int) -> _Side:
        return self._long if length > self._length else self._short

    def _before_crossing(self, feed: Feed) -> tuple[Feed, list[Logits]]:
        """Drafted tokens that cross over get the rows that they would get one at a time."""
        room = self._length - len(_state(feed).tokens)
        early = [row for row in feed.wanted if row < room]
        if feed.following is not None or not early or room >= len(feed.tokens):
            return feed, []
        rest = Feed(
            feed.state, feed.tokens[room:], [row - room for row in feed.wanted if row >= room]
        )
        return rest, self.step([Feed(feed.state, feed.tokens[:room], early)])

    def _sorted(self, batch: Sequence[Feed]) -> list[tuple[_Side, list[Feed]]]:
        """Moves each state to its side, and gives each side's own feeds."""
        feeds: dict[_Side, list[Feed]] = {}
        for feed in batch:
            state = _state(feed)
            side = self._side(len(state.tokens) + len(feed.tokens) + (feed.following or 0))
            if side is not state.side:
                inner = side.open()
                for part in chunks(len(state.tokens), causal=True):
                    side.step([Feed(inner, state.tokens[part], ())])
                state.side, state.inner = side, inner
            feeds.setdefault(side, []).append(feed._replace(state=state.inner))
        return [*feeds.items()]

    def _advance(self, batch: Sequence[Feed]) -> None:
        for feed in batch:
            _state(feed).tokens += tuple(feed.tokens)


def _state(feed: Feed) -> _State:
    return cast(_State, feed.state)

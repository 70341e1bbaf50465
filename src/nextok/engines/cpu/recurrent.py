"""The engine protocol, over the native RNN or LSTM. A state is a few vectors a layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import numpy as np

from nextok.engines import _native as native
from nextok.engines.cpu.common import (
    logits_room,
    predictions,
    wanted_rows,
    within_memory,
)
from nextok.engines.cpu.weights import Weights
from nextok.engines.locks import Lock
from nextok.engines.protocol import (
    NO_BOUNDARY,
    STEP_TOKENS,
    UNBOUNDED,
    Feed,
    Floats,
    Logits,
    Observation,
    State,
    Statistics,
    Tokens,
    chunks,
)
from nextok.spec import Recurrent


@dataclass(slots=True)
class Memory:
    vectors: Floats  # layers x (hidden, cell) x width; replaced, never changed, so forks share it

    def fork(self, length: int | None = None) -> "Memory":
        if length is not None:
            raise ValueError("a recurrent state cannot go back")
        return Memory(self.vectors)

    def close(self) -> None:
        """There is nothing to free."""


class RecurrentEngine:
    context_length = UNBOUNDED
    cache_bytes_per_token = cache_bytes_in_use = 0
    step_tokens = STEP_TOKENS

    def __init__(self, spec: Recurrent, weights: Weights) -> None:
        head = weights.head("tokens" if spec.tied else "head.weight", None)
        tokens = head if spec.tied else weights.embedding("tokens", exact=True)
        cells = [
            native.Cell(*(weights.linear(f"cells.{layer}.{part}") for part in ("input", "state")))
            for layer in range(spec.layers)
        ]
        lstm = spec.cell == "lstm"
        self._model = native.Recurrent(tokens, cells, head, lstm, weights.threads)
        self._table = native.Recurrent(tokens, [], head, lstm, 1)  # its output is the embedding
        self._blank = np.zeros((spec.layers, 2 if lstm else 1, spec.width), np.float32)
        self._lock = Lock()
        self.spec, self.vocab_size = spec, spec.vocab_size
        self.weight_bytes = weights.bytes

    def open(self, source: Tokens = ()) -> Memory:
        return Memory(self._blank)

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        logits = logits_room(sum(len(feed.wanted) for feed in batch), self.vocab_size)
        with self._reading(batch) as arguments, self._lock.turn():
            summaries = self._model.predict(*arguments, logits)
        return predictions(logits, summaries, self.vocab_size)

    def score(
        self,
        batch: Sequence[Feed],
        targets: Tokens,
        boundary: Floats = NO_BOUNDARY,
        entropy: bool = False,
    ) -> Statistics:
        results = np.empty((len(targets), 4))
        with self._reading(batch) as arguments, self._lock.turn():
            self._model.score(*arguments, targets, boundary, entropy, results)
        return results

    def embed(self, tokens: Tokens) -> Floats:
        state = self.open()
        with within_memory():
            vectors = np.empty((len(tokens), self.spec.width), np.float32)
        for part in chunks(len(tokens), causal=True):
            feed = Feed(state, tokens[part], range(part.stop - part.start))
            with self._reading([feed]) as arguments, self._lock.turn():
                self._model.embed(*arguments, vectors[part])
        return vectors

    def observe(self, state: State, tokens: Tokens) -> list[Observation]:
        embedded = np.empty((len(tokens), self.spec.width), np.float32)
        states = np.empty((len(tokens), *self._blank.shape), np.float32)
        for position, token in enumerate(tokens):
            with self._reading([Feed(state, [token], ())]) as arguments, self._lock.turn():
                self._table.embed(np.empty(0, np.float32), [[token]], [0], embedded[position, None])
                self._model.score(*arguments, (), NO_BOUNDARY, False, np.empty((0, 4)))
            states[position] = cast(Memory, state).vectors
        seen = [Observation("embedding", {"token": embedded})]
        for index, (hidden, *cell) in enumerate(np.moveaxis(states, 0, 2)):
            parts = {"cell": cell[0], "hidden": hidden} if cell else {"hidden": hidden}
            seen.append(Observation(f"cells.{index}", parts))
        return seen

    @contextmanager
    def _reading(self, batch: Sequence[Feed]) -> Iterator[tuple[Floats, list[Tokens], list[int]]]:
        """A native call's first arguments. The states move on only if it succeeds."""
        states = [cast(Memory, feed.state) for feed in batch]
        with within_memory():
            vectors = np.array([state.vectors for state in states], np.float32)
            yield vectors.ravel(), [feed.tokens for feed in batch], wanted_rows(batch)
            for state, advanced in zip(states, vectors, strict=True):
                state.vectors = advanced.copy()  # a view would keep the whole batch alive

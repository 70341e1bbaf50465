"""The engine protocol over the native module, for a Transformer and for an RNN or LSTM."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import numpy as np

from nextok import spec
from nextok.engines import _native as native
from nextok.engines.cpu.layers import NativeLayers
from nextok.engines.cpu.long_rope import LongRopeEngine
from nextok.engines.cpu.weights import Weights
from nextok.engines.locks import Lock
from nextok.engines.protocol import (
    LONGEST_CONTEXT,
    NO_BOUNDARY,
    STEP_TOKENS,
    UNBOUNDED,
    Engine,
    Feed,
    Floats,
    Logits,
    Observation,
    State,
    Statistics,
    Tokens,
    chunks,
    wanted_rows,
)
from nextok.errors import ModelFault, Option
from nextok.spec import Attention, Recurrent, Transformer


def cpu_engine(model: spec.Spec, weights: Weights) -> Engine:
    if isinstance(model, Recurrent):
        return RecurrentEngine(model, weights)
    if model.long_rope:
        engines = (TransformerEngine(model, weights, long) for long in (False, True))
        return LongRopeEngine(model.long_rope.length, *engines)
    return TransformerEngine(model, weights)


class TransformerEngine:
    step_tokens = STEP_TOKENS

    def __init__(self, spec: Transformer, weights: Weights, long: bool = False) -> None:
        self.spec, parts = spec, NativeLayers(spec, weights, long)
        self.context_length = min(spec.context_length, LONGEST_CONTEXT)
        shared = self.context_length, weights.kv_format, weights.threads
        self._model = self._embedder = native.Transformer(
            parts.tokens, parts.encoder, parts.decoder, parts.head, *shared
        )
        if spec.encoder and spec.decoder:
            self._embedder = native.Transformer(parts.tokens, parts.encoder, None, None, *shared)
        self._lock = Lock()
        self.vocab_size = spec.vocab_size
        self.cache_bytes_per_token = self._model.cache_bytes_per_token
        self.state_bytes, self.weight_bytes = self._model.state_bytes, weights.bytes
        slides = spec.decoder and any(each.window for each in spec.decoder.bodies(Attention))
        self.undoable = 0 if self.state_bytes else native.UNDOABLE if slides else UNBOUNDED

    @property
    def cache_bytes_in_use(self) -> int:
        return self._model.cache_bytes_in_use

    def open(self, source: Tokens = ()) -> native.Sequence:
        return self._model.open(source)

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        states, tokens, wanted = _flatten(batch)
        logits = _empty_logits(len(wanted), self.vocab_size)
        with _memory_guard(), self._lock.turn():
            summaries = self._model.predict(states, tokens, wanted, logits)
        return _predictions(logits, summaries, self.vocab_size)

    def score(
        self,
        batch: Sequence[Feed],
        targets: Tokens,
        boundary: Floats = NO_BOUNDARY,
        entropy: bool = False,
    ) -> Statistics:
        results = np.empty((len(targets), 4))
        with _memory_guard(), self._lock.turn():
            self._model.score(*_flatten(batch), targets, boundary, entropy, results)
        return results

    def embed(self, batch: Sequence[Tokens]) -> Floats:
        states, passes, end = [self._embedder.open(()) for _ in batch], [batch], 0
        if len(batch) == 1:
            passes = [[batch[0][part]] for part in chunks(len(batch[0]), not self.spec.encoder)]
        vectors = np.empty((sum(map(len, batch)), self.spec.width), np.float32)
        for tokens in passes:
            rows = vectors[end : (end := end + sum(map(len, tokens)))]
            with _memory_guard(), self._lock.turn():
                self._embedder.embed(states, tokens, range(len(rows)), rows)
        return vectors

    def observe(
        self,
        state: State,
        tokens: Tokens,
        rows: Sequence[int] | None = None,
        source_rows: Sequence[int] = (),
    ) -> list[Observation]:
        rows = range(len(tokens)) if rows is None else rows
        with _memory_guard(), self._lock.turn():
            of_source, of_tokens = self._model.observe(state, tokens, rows, source_rows)
        *_, last = self.spec.stacks
        return [
            *self._named("encoder", of_source, len(source_rows)),
            *self._named(last, of_tokens, len(rows)),
        ]

    def logit_lens(self, vectors: Floats) -> list[Logits]:
        logits = _empty_logits(len(vectors), self.vocab_size)
        with _memory_guard(), self._lock.turn():
            summaries = self._model.logit_lens(np.ascontiguousarray(vectors), logits)
        return _predictions(logits, summaries, self.vocab_size)

    def _named(
        self, stack: str, seen: list[native.Observation], rows: int
    ) -> Iterator[Observation]:
        if not (seen and rows):
            return
        middle = [sublayer.name for sublayer in self.spec.stacks[stack].sublayers]
        names = [f"{stack}.embedding", *middle, f"{stack}.final_norm"]
        for name, each in zip(names, seen, strict=False):  # not every stack has a final norm
            parts = {part: values.reshape(rows, -1) for part, values in each.parts.items()}
            weights = each.weights.reshape(-1, rows, each.keys) if each.keys else None
            yield Observation(name, parts, weights)


@dataclass(slots=True)
class RecurrentState:
    vectors: Floats  # layers x (hidden, cell) x width; replaced, never changed, so forks share it

    def fork(self, length: int | None = None) -> "RecurrentState":
        if length is not None:
            raise ValueError("a recurrent state cannot go back")
        return RecurrentState(self.vectors)

    def close(self) -> None:
        """There is nothing to free."""


class RecurrentEngine:
    context_length = UNBOUNDED
    cache_bytes_per_token = cache_bytes_in_use = state_bytes = undoable = 0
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

    def open(self, source: Tokens = ()) -> RecurrentState:
        return RecurrentState(self._blank)

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        logits = _empty_logits(sum(len(feed.wanted) for feed in batch), self.vocab_size)
        with self._advancing(batch) as arguments, self._lock.turn():
            summaries = self._model.predict(*arguments, logits)
        return _predictions(logits, summaries, self.vocab_size)

    def score(
        self,
        batch: Sequence[Feed],
        targets: Tokens,
        boundary: Floats = NO_BOUNDARY,
        entropy: bool = False,
    ) -> Statistics:
        results = np.empty((len(targets), 4))
        with self._advancing(batch) as arguments, self._lock.turn():
            self._model.score(*arguments, targets, boundary, entropy, results)
        return results

    def embed(self, batch: Sequence[Tokens]) -> Floats:
        return np.concatenate([*map(self._embed, batch)])

    def _embed(self, tokens: Tokens) -> Floats:
        state = self.open()
        with _memory_guard():
            vectors = np.empty((len(tokens), self.spec.width), np.float32)
        for part in chunks(len(tokens), causal=True):
            feed = Feed(state, tokens[part], range(part.stop - part.start))
            with self._advancing([feed]) as arguments, self._lock.turn():
                self._model.embed(*arguments, vectors[part])
        return vectors

    def observe(self, state: State, tokens: Tokens) -> list[Observation]:
        embedded = np.empty((len(tokens), self.spec.width), np.float32)
        states = np.empty((len(tokens), *self._blank.shape), np.float32)
        for position, token in enumerate(tokens):
            with self._advancing([Feed(state, [token], ())]) as arguments, self._lock.turn():
                self._table.embed(np.empty(0, np.float32), [[token]], [0], embedded[position, None])
                self._model.score(*arguments, (), NO_BOUNDARY, False, np.empty((0, 4)))
            states[position] = cast(RecurrentState, state).vectors
        seen = [Observation("embedding", {"token": embedded})]
        for index, (hidden, *cell) in enumerate(np.moveaxis(states, 0, 2)):
            parts = {"cell": cell[0], "hidden": hidden} if cell else {"hidden": hidden}
            seen.append(Observation(f"cells.{index}", parts))
        return seen

    @contextmanager
    def _advancing(self, batch: Sequence[Feed]) -> Iterator[tuple[Floats, list[Tokens], list[int]]]:
        """A native call's first arguments. The states move on only if it succeeds."""
        states = [cast(RecurrentState, feed.state) for feed in batch]
        with _memory_guard():
            vectors = np.array([state.vectors for state in states], np.float32)
            yield vectors.ravel(), [feed.tokens for feed in batch], wanted_rows(batch)
            for state, advanced in zip(states, vectors, strict=True):
                state.vectors = advanced.copy()  # a view would keep the whole batch alive


def _empty_logits(rows: int, vocab_size: int) -> Floats:
    """Each row is padded to whole panels."""
    with _memory_guard():
        return np.empty((rows, vocab_size + -vocab_size % native.PANEL), np.float32)


def _predictions(logits: Floats, summaries: list[native.Summary], vocab_size: int) -> list[Logits]:
    rows = zip(logits[:, :vocab_size], summaries, strict=True)
    return [Logits(values, each.normaliser, each.leaders) for values, each in rows]


@contextmanager
def _memory_guard() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ModelFault(
            "There is not enough memory for this request; use fewer beams or tokens, or ",
            Option("precision", "int8"),
            ".",
        ) from None


def _flatten(batch: Sequence[Feed]) -> tuple[list[State], list[Tokens], list[int]]:
    return [feed.state for feed in batch], [feed.tokens for feed in batch], wanted_rows(batch)

"""The engine protocol, over the native Transformer."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import numpy as np

from nextok.checkpoints.checkpoint import Checkpoint
from nextok.engines import _native as native
from nextok.engines.calls import (
    instruction_set,
    loading,
    logits_room,
    predictions,
    wanted_rows,
    within_memory,
)
from nextok.engines.cpu.assembly import Assembly
from nextok.engines.locks import Lock
from nextok.engines.observing import Observation
from nextok.engines.protocol import (
    LONGEST_CONTEXT,
    NO_BOUNDARY,
    STEP_TOKENS,
    Feed,
    Floats,
    Logits,
    State,
    Statistics,
    Tokens,
    chunks,
)
from nextok.spec import Transformer, sublayers


class CpuEngine:
    """It has no weights until `loading` has ended."""

    step_tokens = STEP_TOKENS

    def __init__(self, checkpoint: Checkpoint, int8: bool, threads: int) -> None:
        instruction_set()  # a bad choice is an error here, not in the middle of a step
        assert isinstance(checkpoint.spec, Transformer)
        self.spec = spec = checkpoint.spec
        parts = Assembly(spec, checkpoint.tensors, int8)
        self._loader, self._threads = parts.loader, threads
        # With int8 weights the cache is float16: that costs far less accuracy than they do.
        self.context_length = min(spec.context_length, LONGEST_CONTEXT)
        shared = self.context_length, int8, threads
        self._model = self._embedder = native.Transformer(
            parts.tokens, parts.encoder, parts.decoder, parts.head, *shared
        )
        if spec.encoder and spec.decoder:
            self._embedder = native.Transformer(parts.tokens, parts.encoder, None, None, *shared)
        self._lock = Lock()
        self.vocab_size = spec.vocab_size
        self.cache_bytes_per_token = self._model.cache_bytes_per_token
        self.weight_bytes = parts.bytes

    def loading(self) -> AbstractContextManager[None]:
        return loading(self._loader, self._threads)

    @property
    def cache_bytes_in_use(self) -> int:
        return self._model.cache_bytes_in_use

    def open(self, source: Tokens = ()) -> State:
        return self._model.open(source)

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        states, tokens, wanted = _flatten(batch)
        logits = logits_room(len(wanted), self.vocab_size)
        with within_memory(), self._lock.turn():
            summaries = self._model.predict(states, tokens, wanted, logits)
        return predictions(logits, summaries, self.vocab_size)

    def score(
        self,
        batch: Sequence[Feed],
        targets: Tokens,
        boundary: Floats = NO_BOUNDARY,
        entropy: bool = False,
    ) -> Statistics:
        results = np.empty((len(targets), 4))
        with within_memory(), self._lock.turn():
            self._model.score(*_flatten(batch), targets, boundary, entropy, results)
        return results

    def embed(self, tokens: Tokens) -> Floats:
        state = self._embedder.open(())
        vectors = np.empty((len(tokens), self.spec.width), np.float32)
        for part in chunks(len(tokens), causal=not self.spec.encoder):
            with within_memory(), self._lock.turn():
                rows = range(part.stop - part.start)
                self._embedder.embed([state], [tokens[part]], rows, vectors[part])
        return vectors

    def observe(
        self,
        state: State,
        tokens: Tokens,
        rows: Sequence[int] | None = None,
        source_rows: Sequence[int] = (),
    ) -> list[Observation]:
        rows = range(len(tokens)) if rows is None else rows
        with within_memory(), self._lock.turn():
            of_source, of_tokens = self._model.observe(state, tokens, rows, source_rows)
        *_, last = self.spec.stacks
        return [
            *self._named("encoder", of_source, len(source_rows)),
            *self._named(last, of_tokens, len(rows)),
        ]

    def read_out(self, vectors: Floats) -> list[Logits]:
        logits = logits_room(len(vectors), self.vocab_size)
        with within_memory(), self._lock.turn():
            summaries = self._model.read_out(np.ascontiguousarray(vectors), logits)
        return predictions(logits, summaries, self.vocab_size)

    def _named(
        self, stack: str, seen: list[native.Observation], rows: int
    ) -> Iterator[Observation]:
        if not (seen and rows):
            return
        middle = [sublayer.name for sublayer in sublayers(self.spec, stack)]
        names = [f"{stack}.embedding", *middle, f"{stack}.final_norm"]
        for name, each in zip(names, seen, strict=False):  # not every stack has a final norm
            parts = {part: values.reshape(rows, -1) for part, values in each.parts.items()}
            weights = each.weights.reshape(-1, rows, each.keys) if each.keys else None
            yield Observation(name, parts, weights)


def _flatten(batch: Sequence[Feed]) -> tuple[list[State], list[Tokens], list[int]]:
    return [feed.state for feed in batch], [feed.tokens for feed in batch], wanted_rows(batch)

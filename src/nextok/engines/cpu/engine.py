"""The engine protocol, over the native Transformer."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextok.checkpoints.checkpoint import Checkpoint
from nextok.engines import _native as native
from nextok.engines.cpu.assembly import Assembly
from nextok.engines.locks import Lock
from nextok.engines.protocol import Feed, Floats, Logits, State, Tokens, chunks
from nextok.errors import NextokError
from nextok.spec import sublayers

_LONGEST_CONTEXT = 1 << 24  # float32 cannot tell later positions apart
_LOADING_THREADS = 8  # more would only wait for the disk
_JOBS_BETWEEN_SIGNALS = 64


class Observation(NamedTuple):
    name: str  # "decoder.embedding", or a sublayer's
    output: Floats  # positions x width
    weights: Floats | None  # heads x positions x keys, for attention


def instruction_set() -> str:
    try:
        return native.instruction_set()
    except ValueError as error:
        raise NextokError(str(error)) from None


class CpuEngine:
    """It has no weights until `loading` has ended."""

    def __init__(self, checkpoint: Checkpoint, int8: bool, threads: int) -> None:
        instruction_set()  # a bad choice is an error here, not in the middle of a step
        self._spec = spec = checkpoint.spec
        parts = Assembly(spec, checkpoint.tensors, int8)
        self._loader, self._threads = parts.loader, threads
        # With int8 weights the cache is float16: that costs far less accuracy than they do.
        self.context_length = min(spec.context_length, _LONGEST_CONTEXT)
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

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Read the weights on the other threads during the block, and on this one too after it."""
        loader, helpers = self._loader, min(self._threads, _LOADING_THREADS) - 1
        with ThreadPoolExecutor(max(helpers, 1)) as pool:
            try:
                shares = [pool.submit(loader.work, sys.maxsize) for _ in range(helpers)]
                yield
                try:
                    while loader.work(_JOBS_BETWEEN_SIGNALS):
                        pass
                    for share in shares:
                        share.result()
                except RuntimeError:
                    raise NextokError(
                        "The checkpoint's files changed while they were read; load it again."
                    ) from None
            finally:
                loader.cancel()

    @property
    def cache_bytes_in_use(self) -> int:
        return self._model.cache_bytes_in_use

    def open(self, source: Tokens = ()) -> State:
        return self._model.open(source)

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        states, tokens, wanted = _flatten(batch)
        padded = self.vocab_size + -self.vocab_size % native.PANEL
        logits = np.empty((len(wanted), padded), np.float32)
        with _within_memory(), self._lock.turn():
            summaries = self._model.predict(states, tokens, wanted, logits)
        rows = zip(logits[:, : self.vocab_size], summaries, strict=True)
        return [Logits(values, each.normaliser, each.leaders) for values, each in rows]

    def score(self, batch: Sequence[Feed], targets: Tokens) -> NDArray[np.float64]:
        logprobs = np.empty(len(targets))
        with _within_memory(), self._lock.turn():
            self._model.score(*_flatten(batch), targets, logprobs)
        return logprobs

    def embed(self, tokens: Tokens) -> Floats:
        state = self._embedder.open(())
        vectors = np.empty((len(tokens), self._spec.width), np.float32)
        for part in chunks(len(tokens), causal=not self._spec.encoder):
            with _within_memory(), self._lock.turn():
                rows = range(part.stop - part.start)
                self._embedder.embed([state], [tokens[part]], rows, vectors[part], False)
        return vectors

    def observe(self, state: State, tokens: Tokens) -> list[Observation]:
        """Read tokens as `step` would, and hand out what each sublayer computed.

        The encoder's observations come first, if this is the call that makes it run.
        """
        with _within_memory(), self._lock.turn():
            nothing = np.empty((0, self._spec.width), np.float32)
            seen = self._model.embed([state], [tokens], [], nothing, True)
        names = [
            name
            for stack in self._spec.stacks
            for name in (
                f"{stack}.embedding",
                *(each.name for each in sublayers(self._spec, stack)),
            )
        ]
        return [
            Observation(
                name,
                each.output.reshape(each.rows, -1),
                each.weights.reshape(-1, each.rows, each.keys) if each.keys else None,
            )
            for name, each in zip(names[-len(seen) :], seen, strict=True)
        ]


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise NextokError(
            "There is not enough memory for this request; use fewer beams or tokens, or int8."
        ) from None


def _flatten(batch: Sequence[Feed]) -> tuple[list[State], list[Tokens], list[int]]:
    wanted: list[int] = []
    first_row = 0
    for feed in batch:
        wanted += [first_row + index for index in feed.wanted]
        first_row += len(feed.tokens)
    return [feed.state for feed in batch], [feed.tokens for feed in batch], wanted

"""What the engines that run on the native module share."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from nextok.checkpoints.tensors import Tensor
from nextok.engines import _native as native
from nextok.engines.protocol import Feed, Floats, Logits
from nextok.errors import ModelFault, NextokError

_LOADING_THREADS = 8  # more would only wait for the disk
_JOBS_BETWEEN_SIGNALS = 64


def instruction_set() -> str:
    try:
        return native.instruction_set()
    except ValueError as error:
        raise NextokError(str(error)) from None


def stored(tensors: Mapping[str, Tensor], weight: str, bias: str | None) -> native.Stored:
    """Where the loader finds a matrix, and its bias if it has one."""
    tensor = tensors[weight]
    values = tensors[bias].values() if bias and bias in tensors else np.empty(0, np.float32)
    format = native.Format[tensor.dtype]
    return native.Stored(tensor.path, tensor.offset, format, tensor.shape, tensor.strides, values)


@contextmanager
def loading(loader: native.Loader, threads: int) -> Iterator[None]:
    """Read the weights on the other threads during the block, and on this one too after it."""
    helpers = min(threads, _LOADING_THREADS) - 1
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


def wanted_rows(batch: Sequence[Feed]) -> list[int]:
    """Counted through the whole batch."""
    wanted: list[int] = []
    first_row = 0
    for feed in batch:
        wanted += [first_row + index for index in feed.wanted]
        first_row += len(feed.tokens)
    return wanted


def logits_room(rows: int, vocab_size: int) -> Floats:
    """Each row is padded to whole panels."""
    with within_memory():
        return np.empty((rows, vocab_size + -vocab_size % native.PANEL), np.float32)


def predictions(logits: Floats, summaries: list[native.Summary], vocab_size: int) -> list[Logits]:
    rows = zip(logits[:, :vocab_size], summaries, strict=True)
    return [Logits(values, each.normaliser, each.leaders) for values, each in rows]


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ModelFault(
            "There is not enough memory for this request; use fewer beams or tokens, or int8."
        ) from None

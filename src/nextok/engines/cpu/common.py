"""What the engines that run on the native module share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from nextok.engines import _native as native
from nextok.engines.protocol import Feed, Floats, Logits
from nextok.errors import ModelFault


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

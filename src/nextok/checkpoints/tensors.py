"""A tensor that stays in its file until it is read, a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from nextok.checkpoints.files import reading, truncated
from nextok.spec import Shape

DType = Literal["float32", "float16", "bfloat16"]
Block = NDArray[np.float32 | np.uint16]  # 16-bit floats come as their bits

ITEM_BYTES: dict[DType, int] = {"float32": 4, "float16": 2, "bfloat16": 2}
BLOCK_BYTES = 2 << 20  # in float32


@dataclass(frozen=True)
class Unsupported:
    """A tensor of a type that cannot be a weight. Harmless if the model does not need it."""

    dtype: str


@dataclass(frozen=True)
class Tensor:
    """Each read opens the file anew, so threads and forked processes may share a tensor."""

    path: Path
    offset: int  # in bytes
    dtype: DType
    shape: Shape
    strides: Shape  # in elements

    def values(self) -> NDArray[np.float32]:
        with reading(self.path) as file:
            stored = self._read(file, self._buffer())
        return np.ascontiguousarray(self._widen(stored))

    def blocks(self) -> Iterator[Block]:
        """A matrix's rows as stored, in consecutive blocks. Each is valid until the next."""
        rows = max(1, BLOCK_BYTES // 4 // math.prod(self.shape[1:]))
        starts = range(0, self.shape[0], rows)
        with reading(self.path) as file:
            if self.strides[0] == max(self.strides):
                buffer = self.rows(0, rows)._buffer()
                yield from (self.rows(start, rows)._read(file, buffer) for start in starts)
            else:  # stored by columns, so that every block draws on the whole matrix
                whole = self._read(file, self._buffer())
                yield from (whole[start : start + rows] for start in starts)

    def equals(self, other: "Tensor") -> bool:
        """Whether the values are the same. Reads no further than the first block that differs."""
        if self == other or self.shape != other.shape:
            return self == other
        return all(
            np.array_equal(ours, theirs)
            if self.dtype == other.dtype
            else np.array_equal(self._widen(ours), other._widen(theirs))
            for ours, theirs in zip(self.blocks(), other.blocks(), strict=True)
        )

    def transposed(self) -> Self:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def rows(self, start: int, count: int) -> Self:
        """Up to `count` entries of the first axis."""
        return replace(
            self,
            offset=self.offset + start * self.strides[0] * ITEM_BYTES[self.dtype],
            shape=(min(count, self.shape[0] - start), *self.shape[1:]),
        )

    def first_row(self) -> Self:
        return replace(self, shape=self.shape[1:], strides=self.strides[1:])

    @property
    def span(self) -> int:
        """How many stored elements lie from the first of this tensor to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def _buffer(self) -> Block:
        return np.empty(self.span, np.float32 if self.dtype == "float32" else np.uint16)

    def _read(self, file: BufferedReader, buffer: Block) -> Block:
        target = buffer[: self.span]
        file.seek(self.offset)
        if file.readinto(target.data) < target.nbytes:
            raise truncated(self.path)
        strides = [step * buffer.itemsize for step in self.strides]
        return np.ndarray(self.shape, buffer.dtype, target, strides=strides)

    def _widen(self, block: Block) -> NDArray[np.float32]:
        if self.dtype == "float16":
            return block.view(np.float16).astype(np.float32)
        if self.dtype == "bfloat16":  # the upper half of a float32
            bits = block.astype(np.uint32)
            bits <<= 16
            return bits.view(np.float32)
        return block.view(np.float32)


StoredTensors = dict[str, Tensor | Unsupported]


def as_sizes(values: object) -> Shape:
    """A file's list of sizes, strides or offsets. Raises ValueError if it is anything else."""
    if not isinstance(values, list | tuple) or not all(
        type(value) is int and 0 <= value < 2**60 for value in values
    ):
        raise ValueError("a size or an offset is not a natural number")
    if len(values) > 32:
        raise ValueError("a tensor has too many axes")
    return tuple(values)

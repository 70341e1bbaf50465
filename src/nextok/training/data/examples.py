"""What a neural model is trained on.

The token ids stay on disk, mapped into memory, and pickle as references to their files.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nextok.text.tokenizers.base import Tokenizer
from nextok.text.tokenizers.loading import load_tokenizer

Ids = NDArray[np.unsignedinteger[Any]]


@dataclass(frozen=True)
class Text:
    """One stream, in which line feeds are tokens and nothing is added."""

    tokens: Ids

    def __reduce__(self) -> tuple[Any, ...]:
        return Text, (_by_reference(self.tokens),)


class Record(NamedTuple):
    source: Ids  # what the encoder reads; empty for a decoder-only model
    tokens: Ids  # the decoder's, with the end token but not an encoder-decoder's start token
    trained: NDArray[np.bool_]  # which of `tokens` are predicted


@dataclass(frozen=True)
class Records:
    """Pairs or conversations."""

    ids: Ids  # each record's source and then its tokens
    trained: NDArray[np.bool_]  # a flag for each of `ids`
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]  # records x 2: of the source, and of the tokens

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Record:
        start = self.starts[index]
        middle = start + self.lengths[index, 0]
        end = middle + self.lengths[index, 1]
        return Record(self.ids[start:middle], self.ids[middle:end], self.trained[middle:end])

    def __reduce__(self) -> tuple[Any, ...]:
        on_disk = map(_by_reference, (self.ids, self.trained))
        return Records, (*on_disk, self.starts, self.lengths)

    def select(self, chosen: NDArray[np.bool_]) -> "Records":
        return Records(self.ids, self.trained, self.starts[chosen], self.lengths[chosen])


@dataclass(frozen=True)
class Prepared:
    train: Text | Records
    valid: Text | Records
    tokenizer_source: Path  # a model's folder, or else `tokenizer_folder`
    tokenizer_folder: Path | None  # a learned tokenizer's files
    generation: dict[str, int]  # a learned tokenizer's special ids, under transformers' names
    references: list[str]  # the target of each held-out pair, as its file has it
    fingerprint: str  # of all the ids, and of how they are split

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """As `nextok.load` will give it."""
        return load_tokenizer(self.tokenizer_source)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "tokenizer"}


def mapped(path: Path, dtype: DTypeLike, part: slice = slice(None)) -> NDArray[Any]:
    """A file as a read-only plain array, which slices several times faster than a `memmap`."""
    if not path.stat().st_size:
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))[part]


class _Reference:
    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return mapped, self._arguments


def _by_reference(values: NDArray[Any]) -> object:
    """What unpickles as the same array, without its content if that lies in a file."""
    file: Any = values
    while isinstance(file.base, np.ndarray):
        file = file.base
    if not isinstance(file, np.memmap) or not values.flags.c_contiguous:
        return values
    start = (values.ctypes.data - file.ctypes.data) // values.itemsize
    return _Reference(Path(file.filename or ""), values.dtype, slice(start, start + len(values)))

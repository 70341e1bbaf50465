"""The container: a header of typed metadata and tensor entries, and then the tensors' data.

No count in a header is believed beyond what the file has room for.
"""

import math
import struct
from dataclasses import dataclass, replace
from io import BufferedReader
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nextok.checkpoints.files import GGUF_MAGIC, damaged, gguf_parts, open_file, truncated
from nextok.checkpoints.tensors import Block, DType, StoredTensors, Tensor, Unsupported
from nextok.errors import NextokError

# Each is about ten times what a model with the largest vocabulary needs.
_MOST_HEADER_BYTES, _MOST_VALUES, _MOST_ENTRIES = 160 << 20, 1 << 23, 1 << 16
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_FLOATS: dict[int, DType] = {0: "float32", 1: "float16", 30: "bfloat16"}


class _Quantisation(NamedTuple):
    name: str
    weights: int  # in a block
    bytes: int


# The kernels' own. Any other is looked up in the `gguf` package, which is slow to import.
_PACKED = {
    2: _Quantisation("Q4_0", 32, 18),
    6: _Quantisation("Q5_0", 32, 22),
    8: _Quantisation("Q8_0", 32, 34),
    12: _Quantisation("Q4_K", 256, 144),
    13: _Quantisation("Q5_K", 256, 176),
    14: _Quantisation("Q6_K", 256, 210),
}


@dataclass(frozen=True)
class Quantised(Tensor):
    """A matrix whose elements are blocks of weights. It is read as float32."""

    block_bytes: int = 0

    @property
    def is_quantised(self) -> bool:
        return True

    @property
    def itemsize(self) -> int:
        return self.block_bytes

    @property
    def span(self) -> int:
        return self.shape[0] * self.strides[0]

    def _decoded(self) -> Block:
        import gguf

        rows = self._read(np.empty(self.span * self.itemsize, np.uint8)).reshape(self.shape[0], -1)
        with np.errstate(all="ignore"):  # weights that are not finite are refused when they run
            values = gguf.dequantize(rows, gguf.GGMLQuantizationType[self.dtype])
        return np.asarray(values, np.float32)


def read_gguf(path: Path) -> tuple[dict[str, Any], StoredTensors]:
    """The metadata and tensors of a file, or of all the parts of a split one."""
    first, *others = parts = gguf_parts(path)
    if missing := [part.name for part in parts if not part.is_file()]:
        raise NextokError(
            f"{path} is one of {len(parts)} parts, and {missing[0]} is not beside it; put them all "
            "in one folder."
        )
    metadata, tensors = _read_part(first)
    if metadata.get("split.count", 0) not in (0, len(parts)):
        raise NextokError(
            f"{path} is a part of a split model; keep the parts' names, which end like "
            "-00001-of-00002.gguf."
        )
    for part in others:
        more = _read_part(part)[1]
        if repeated := more.keys() & tensors.keys():
            raise damaged(part, f"another part also holds {min(repeated)!a:.80}")
        tensors |= more
    return metadata, tensors


def _read_part(path: Path) -> tuple[dict[str, Any], StoredTensors]:
    with open_file(path) as file:
        if file.read(len(GGUF_MAGIC)) != GGUF_MAGIC:
            raise damaged(path, "it does not begin as a GGUF file does")
        header = _Header(path, file)
        if (version := header.number("I")) not in (2, 3):
            raise NextokError(
                f"{path} has GGUF version {version}, and nextok reads 2 and 3, little-endian; "
                "convert the model again."
            )
        tensor_count, key_count = header.count(_MOST_ENTRIES), header.count(_MOST_ENTRIES)
        metadata = {header.string(): header.value(header.number("I")) for _ in range(key_count)}
        entries = {header.string(): header.tensor() for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment", 32)
        if len(metadata) < key_count or len(entries) < tensor_count:
            raise damaged(path, "a key or a tensor is listed twice")
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise damaged(path, "its alignment is not a power of two")
        start = file.tell() + -file.tell() % alignment

    tensors = {name: _tensor(path, name, start, *entry) for name, entry in entries.items()}
    stored = (each for each in tensors.values() if isinstance(each, Tensor))
    spans = sorted((each.offset, each.offset + each.span * each.itemsize) for each in stored)
    if any(end > start for (_, end), (start, _) in pairwise(spans)):
        raise damaged(path, "its tensors overlap")
    if spans and spans[-1][1] > header.size:
        raise truncated(path)
    return metadata, tensors


def _tensor(
    path: Path, name: str, start: int, shape: tuple[int, ...], kind: int, offset: int
) -> Tensor | Unsupported:
    if not 0 < math.prod(shape) < 1 << 40:
        raise damaged(path, f"{name!a:.80} has the shape {list(shape)}")
    if kind in _FLOATS:
        return Tensor.contiguous(path, start + offset, _FLOATS[kind], shape)
    quantisation = _PACKED.get(kind) or _look_up(kind)
    if isinstance(quantisation, Unsupported):
        return quantisation
    if len(shape) != 2:
        return Unsupported(f"{quantisation.name} in {len(shape)} axes")
    blocks, rest = divmod(shape[1], quantisation.weights)
    if rest:
        raise damaged(path, f"the rows of {name!a:.80} are not whole blocks")
    tensor = Quantised(path, start + offset, quantisation.name, shape, (blocks, 1))
    return replace(tensor, block_bytes=quantisation.bytes)


def _look_up(kind: int) -> _Quantisation | Unsupported:
    import gguf

    if kind not in list(gguf.GGMLQuantizationType):
        return Unsupported(f"type {kind}")
    known = gguf.GGMLQuantizationType(kind)
    weights, size = gguf.GGML_QUANT_SIZES[known]
    try:
        gguf.dequantize(np.zeros((1, size), np.uint8), known)
    except NotImplementedError:
        return Unsupported(known.name)
    return _Quantisation(known.name, weights, size)


class _Header:
    def __init__(self, path: Path, file: BufferedReader) -> None:
        self._path, self._file, self.size = path, file, path.stat().st_size
        self._room = min(self.size, _MOST_HEADER_BYTES) - file.tell()
        self._values = _MOST_VALUES  # that its arrays may yet have

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(code)))[0]

    def count(self, most: int) -> int:
        if (count := int.from_bytes(self._bytes(8), "little")) > most:
            raise damaged(self._path, f"its header lists {count:,} items, too many for a model")
        return count

    def string(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            value = self.number(code := self._code(kind))
            return float(str(np.float32(value))) if code == "f" else value  # 0.7, not 0.69999998
        kind, count = self.number("I"), self.count(self._values)
        self._values -= count
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        code = self._code(kind)
        return list(struct.unpack(f"<{count}{code}", self._bytes(count * struct.calcsize(code))))

    def tensor(self) -> tuple[tuple[int, ...], int, int]:
        """Its shape, with the longest stride first, its type, and its offset in the data."""
        if not 1 <= (axes := self.number("I")) <= 4:
            raise damaged(self._path, f"a tensor has {axes} axes")
        shape = tuple(self.number("Q") for _ in range(axes))[::-1]
        return shape, self.number("I"), self.number("Q")

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._path, f"its header has a value of type {kind}")
        return _NUMBERS[kind]

    def _bytes(self, count: int) -> bytes:
        self._room -= count
        if self._room < 0 or len(data := self._file.read(count)) < count:
            raise damaged(self._path, "its header is cut short, or longer than any model's")
        return data

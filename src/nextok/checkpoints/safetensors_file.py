"""The safetensors format: an 8-byte length, a JSON header of that length, then the data."""

import json
import math
from pathlib import Path
from typing import Any

from nextok.checkpoints.files import damaged, reading, truncated
from nextok.checkpoints.tensors import (
    ITEM_BYTES,
    DType,
    StoredTensors,
    Tensor,
    Unsupported,
    as_sizes,
)

_DTYPES: dict[str, DType] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> StoredTensors:
    with reading(path) as file:
        size = path.stat().st_size
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise damaged(path, "it does not begin as a safetensors file does")
        data_start = 8 + header_bytes
        if size < data_start:
            raise truncated(path)
        header = file.read(header_bytes)
    try:
        tensors, data_bytes = _parse(path, json.loads(header), data_start)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise damaged(path, f"its header is not valid: {error}") from error
    if size < data_start + data_bytes:
        raise truncated(path)
    if size > data_start + data_bytes:
        raise damaged(path, "it is longer than its header says")
    return tensors


def _parse(path: Path, header: Any, data_start: int) -> tuple[StoredTensors, int]:
    """The tensors, and the bytes of data that they fill without a gap or an overlap."""
    extents = sorted(
        (as_sizes(entry["data_offsets"]), name)
        for name, entry in header.items()
        if name != "__metadata__"
    )
    tensors: StoredTensors = {}
    filled = 0
    for (start, end), name in extents:
        if start != filled or end < start:
            raise ValueError(f"{name} does not follow the tensor before it")
        filled = end
        entry = header[name]
        if not (dtype := _DTYPES.get(entry["dtype"])):
            tensors[name] = Unsupported(str(entry["dtype"]))
            continue
        shape = as_sizes(entry["shape"])
        if math.prod(shape) * ITEM_BYTES[dtype] != end - start:
            raise ValueError(f"the shape of {name} does not fit its data")
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensors[name] = Tensor(path, data_start + start, dtype, shape, strides)
    return tensors, filled

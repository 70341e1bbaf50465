from collections.abc import Sequence as Items
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

LANES: int
PANEL: int

def instruction_set() -> str: ...
def highest_indices(values: _Floats, count: int, /) -> list[int]: ...

class Format(Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    int8 = ...

class Activation(Enum):
    none = ...
    relu = ...
    relu_squared = ...
    gelu = ...
    gelu_tanh = ...
    silu = ...

class Arena: ...

class Matrix:
    def __init__(
        self, arena: Arena, outputs: int, inputs: int, format: Format, bias: _Floats, /
    ) -> None: ...
    def pack(self, rows: NDArray[Any], format: Format, outputs: NDArray[np.int32], /) -> None: ...
    @property
    def bytes(self) -> int: ...

class Norm:
    def __init__(self, weight: _Floats, bias: _Floats, epsilon: float, /) -> None: ...

class Positions:
    def __init__(self, added: _Floats, frequencies: _Floats, bias: _Floats, /) -> None: ...

class Attention:
    def __init__(
        self,
        input: Matrix,
        across: Matrix | None,
        output: Matrix,
        query_norm: Norm | None,
        key_norm: Norm | None,
    ) -> None: ...

class FeedForward:
    def __init__(
        self, up: Matrix, down: Matrix, activation: Activation, gated: bool, /
    ) -> None: ...

class Sublayer:
    def __init__(self, norm: Norm, body: Attention | FeedForward, /) -> None: ...

class Heads:
    def __init__(self, queries: int, keys: int, width: int, scale: float, /) -> None: ...

class Stack:
    def __init__(
        self,
        embedding_scale: float,
        positions: Positions,
        embedding_norm: Norm | None,
        heads: Heads,
        sublayers: Items[Sublayer],
        final_norm: Norm | None,
    ) -> None: ...

class Head:
    def __init__(
        self,
        output: Matrix,
        scale: float,
        transform: Matrix | None,
        activation: Activation,
        norm: Norm | None,
    ) -> None: ...

class Sequence:
    def fork(self, length: int | None = None) -> Sequence: ...
    def close(self) -> None: ...

class Observation:
    rows: int
    keys: int
    output: _Floats
    weights: _Floats

class Transformer:
    def __init__(
        self,
        tokens: Matrix,
        encoder: Stack | None,
        decoder: Stack | None,
        head: Head | None,
        context_length: int,
        half_cache: bool,
        threads: int,
    ) -> None: ...
    def open(self, source: Items[int], /) -> Sequence: ...
    def embed(
        self,
        sequences: Items[object],
        tokens: Items[Items[int]],
        wanted: Items[int],
        vectors: _Floats,
        observe: bool,
        /,
    ) -> list[Observation]: ...
    def predict(
        self,
        sequences: Items[object],
        tokens: Items[Items[int]],
        wanted: Items[int],
        logits: _Floats,
        normalisers: NDArray[np.float64],
        /,
    ) -> None: ...
    def score(
        self,
        sequences: Items[object],
        tokens: Items[Items[int]],
        wanted: Items[int],
        targets: Items[int],
        logprobs: NDArray[np.float64],
        /,
    ) -> None: ...
    @property
    def cache_bytes_in_use(self) -> int: ...
    @property
    def cache_bytes_per_token(self) -> int: ...

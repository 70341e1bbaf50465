from collections.abc import Sequence as Items
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

PANEL: int
UNDOABLE: int

def instruction_set() -> str: ...
def highest_indices(values: _Floats, count: int, /) -> list[int]: ...
def softmax_weights(scores: _Floats, peak: float, scale: float, weights: _Floats, /) -> None: ...
def penalise(
    scores: _Floats,
    ids: NDArray[np.intp],
    penalty: float,
    added: NDArray[np.float64],
    largest: float,
    /,
) -> None: ...
def draw(weights: _Floats, uniform: float, /) -> int: ...
def nucleus(weights: _Floats, share: float, indices: NDArray[np.intp], kept: _Floats, /) -> int: ...

class Format(Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    int8 = ...
    int4 = ...
    Q4_0 = ...
    Q5_0 = ...
    Q8_0 = ...
    Q4_K = ...
    Q5_K = ...
    Q6_K = ...

class Activation(Enum):
    none = ...
    relu = ...
    relu_squared = ...
    gelu = ...
    gelu_tanh = ...
    silu = ...

class Matrix:
    @property
    def packed(self) -> NDArray[np.uint8]: ...
    def row(self, output: int, /) -> list[float]: ...
    def watch(self) -> None: ...
    def input_squares(self) -> list[float]: ...
    def weight_squares(self) -> list[float]: ...

class Stored:
    def __init__(
        self,
        source: Path | NDArray[np.uint8],
        offset: int,
        format: Format,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        bias: _Floats,
        order: Items[int],
        /,
    ) -> None: ...

class Loader:
    def add(
        self, parts: Items[Stored], gated: bool, quantised: Format | None, balance: Items[float]
    ) -> Matrix: ...
    def work(self, most: int, /) -> bool: ...
    def cancel(self) -> None: ...

class Norm:
    def __init__(self, weight: _Floats, bias: _Floats, epsilon: float, /) -> None: ...

class Table:
    def __init__(self, values: _Floats, /) -> None: ...

class Heads:
    def __init__(
        self,
        queries: int,
        kv: int,
        width: int,
        scale: float,
        query_norm: Norm | None,
        key_norm: Norm | None,
    ) -> None: ...

class Attention:
    def __init__(
        self,
        heads: Heads,
        qkv: Items[Matrix],
        output: Matrix,
        frequencies: Table,
        relative_bias: Table,
        amplitude: float,
        window: int,
        gated: bool,
        /,
    ) -> None: ...

class Filter:
    def __init__(self, channels: int, taps: int, weights: Table, bias: Table, /) -> None: ...

class Convolution:
    def __init__(self, input: Matrix, output: Matrix, filter: Filter, /) -> None: ...

class LinearAttention:
    def __init__(
        self,
        heads: int,
        key_heads: int,
        key_width: int,
        value_width: int,
        alternating: bool,
        qkv: Items[Matrix],
        rates: Items[Matrix],
        output: Matrix,
        filter: Filter,
        decay_bias: Table,
        decay_log: Table,
        norm: Norm,
        /,
    ) -> None: ...

class CrossAttention:
    def __init__(self, heads: Heads, query: Matrix, kv: Matrix, output: Matrix, /) -> None: ...

class FeedForward:
    def __init__(
        self, up: Matrix, down: Matrix, activation: Activation, gated: bool, /
    ) -> None: ...

class Sublayer:
    def __init__(
        self,
        body: Attention | CrossAttention | FeedForward | Convolution | LinearAttention,
        pre_norm: Norm | None,
        output_norm: Norm | None,
        post_norm: Norm | None,
        residual_scale: float,
        parallel: bool,
    ) -> None: ...

class Embedding:
    def __init__(
        self, scale: float, positions: Table, norm: Norm | None, widen: Matrix | None
    ) -> None: ...

class Stack:
    def __init__(
        self, embedding: Embedding, sublayers: Items[Sublayer], final_norm: Norm | None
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
    def nearest_cut(self, length: int, /) -> int: ...
    def close(self) -> None: ...

class Summary:
    normaliser: float
    leaders: list[int]

class Observation:
    keys: int
    parts: dict[str, _Floats]
    weights: _Floats

class Transformer:
    def __init__(
        self,
        tokens: Matrix,
        encoder: Stack | None,
        decoder: Stack | None,
        head: Head | None,
        context_length: int,
        kv_format: Format,
        threads: int,
    ) -> None: ...
    def open(self, source: Items[int], /) -> Sequence: ...
    def embed(
        self,
        sequences: Items[object],
        tokens: Items[Items[int]],
        wanted: Items[int],
        vectors: _Floats,
        /,
    ) -> None: ...
    def observe(
        self, sequence: object, tokens: Items[int], rows: Items[int], source_rows: Items[int], /
    ) -> tuple[list[Observation], list[Observation]]:
        """The observations of the source, if the encoder ran, and those of the tokens."""
    def logit_lens(self, vectors: _Floats, logits: _Floats, /) -> list[Summary]: ...
    def predict(
        self,
        sequences: Items[object],
        tokens: Items[Items[int]],
        wanted: Items[int],
        logits: _Floats,
        /,
    ) -> list[Summary]: ...
    def score(
        self,
        sequences: Items[object],
        tokens: Items[Items[int]],
        wanted: Items[int],
        targets: Items[int],
        boundary: _Floats,
        entropy: bool,
        results: NDArray[np.float64],
        /,
    ) -> None: ...
    @property
    def state_bytes(self) -> int: ...
    @property
    def cache_bytes_in_use(self) -> int: ...
    @property
    def cache_bytes_per_token(self) -> int: ...

class Cell:
    def __init__(self, input: Matrix, state: Matrix, /) -> None: ...

class Recurrent:
    def __init__(
        self, tokens: Matrix, cells: Items[Cell], head: Matrix, lstm: bool, threads: int, /
    ) -> None: ...
    def embed(
        self, states: _Floats, tokens: Items[Items[int]], wanted: Items[int], vectors: _Floats, /
    ) -> None: ...
    def predict(
        self, states: _Floats, tokens: Items[Items[int]], wanted: Items[int], logits: _Floats, /
    ) -> list[Summary]: ...
    def score(
        self,
        states: _Floats,
        tokens: Items[Items[int]],
        wanted: Items[int],
        targets: Items[int],
        boundary: _Floats,
        entropy: bool,
        results: NDArray[np.float64],
        /,
    ) -> None: ...

training: Any  # native/training/bindings.cpp; engines/pytorch/fused.py is its one user

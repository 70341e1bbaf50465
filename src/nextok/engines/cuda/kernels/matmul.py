"""A norm, a matmul, and its bias, activation, gate and residual, in one kernel."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nextok.engines.cuda.kernels import OPTIONS
from nextok.engines.cuda.weights import Linear

MAX_ROWS = 64  # with more, the arithmetic matters more than the launches, and cuBLAS is better


class Tile(NamedTuple):
    """What one program computes, and how many inputs it reads at a time."""

    rows: int
    outputs: int
    inputs: int
    warps: int


def choose_tile(linear: Linear, rows: int, multiprocessors: int) -> Tile:
    """As many outputs as fit, while every multiprocessor still gets a program."""
    matrices = 1 + linear.gated
    outputs, inputs = len(linear.weight) // matrices, linear.weight.shape[1]
    share = triton.next_power_of_2(outputs // multiprocessors + 1) // 2
    if rows == 1:  # a whole tile is loaded at once, into registers: up to 64 weights a thread
        inputs = min(triton.next_power_of_2(inputs), 2048)
        share = min(max(share, 2), 16384 // (inputs * matrices))
        return Tile(1, share, inputs, 4 if share * inputs * matrices <= 4096 else 8)
    # Tensor cores take 16 rows. Three tiles wait in shared memory, of which some GPUs have 64 kB.
    inputs = 128 if linear.weight.itemsize == 2 else 32
    return Tile(16, min(max(share, 16), 64 // matrices), inputs, 4)


def matmul(
    linear: Linear, x: Tensor, out: Tensor, multiprocessors: int, accumulate: bool = False
) -> Tensor:
    """Store linear(x) in `out`, or add it. Both are contiguous, and they do not overlap."""
    (rows, outputs), norm = out.shape, linear.norm
    if rows > MAX_ROWS:
        return out.add_(linear(x)) if accumulate else out.copy_(linear(x))
    tile = choose_tile(linear, rows, multiprocessors)
    # Programs that share weights are neighbours, so all but one find them in the L2 cache.
    programs = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
    _matmul[(programs,)](
        x, linear.weight, linear.bias, norm and norm.gain, norm and norm.shift, out, rows,
        float(linear.scale), float(norm.epsilon if norm else 0),
        INPUTS=x.shape[1],
        OUTPUTS=outputs,
        TILE_ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.inputs,
        ACTIVATION=linear.activation,
        GATED=linear.gated,
        ACCUMULATE=accumulate,
        num_warps=tile.warps,
        **OPTIONS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    rows: int,
    scale: float,
    epsilon: float,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(rows, TILE_ROWS)
    row = tl.program_id(0) % row_tiles * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    output = tl.program_id(0) // row_tiles * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    # Rows and outputs beyond the last repeat it, so that only the store needs their masks.
    x += tl.minimum(row, rows - 1) * INPUTS
    nearest = tl.minimum(output, OUTPUTS - 1)
    gates = weight + nearest.to(tl.int64)[:, None] * INPUTS
    ups = weight + (nearest + OUTPUTS).to(tl.int64)[:, None] * INPUTS
    out += row * OUTPUTS + output[None, :]
    inside = (row < rows) & (output[None, :] < OUTPUTS)
    if ACCUMULATE:  # now, so that it arrives while the weights do
        residual = tl.load(out, inside, 0.0)
    if shift is not None:
        mean, deviation = _moments(x, epsilon, INPUTS, TILE_ROWS, TILE_INPUTS)

    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    up_sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    squares = tl.zeros([TILE_ROWS, TILE_INPUTS], tl.float32)
    # A thread loads 16 bytes at a time. If those were 4 inputs but 8 weights, the weights would
    # have to be dealt out again through shared memory.
    RUN: tl.constexpr = 4 if TILE_ROWS == 1 and x.dtype.element_ty == tl.float32 else TILE_INPUTS
    for start in range(0, INPUTS, TILE_INPUTS):
        lane = start + tl.max_contiguous(tl.arange(0, TILE_INPUTS), RUN)[None, :]
        real = lane < INPUTS
        tile = tl.load(gates + lane, real, 0.0)
        if GATED:
            up_tile = tl.load(ups + lane, real, 0.0)
        values = tl.load(x + lane, real, 0.0)
        if shift is not None:
            values = (values - mean) / deviation * tl.load(gain + lane, real, 0.0)
            values += tl.load(shift + lane, real, 0.0)
        elif gain is not None:  # an RMS norm's factor can wait, which saves a pass over x
            squares += values.to(tl.float32) * values
            values *= tl.load(gain + lane, real, 0.0)
        sums = _accumulate(sums, values, tile, TILE_ROWS)
        if GATED:
            up_sums = _accumulate(up_sums, values, up_tile, TILE_ROWS)

    factor = scale
    if shift is None and gain is not None:
        factor = scale * tl.rsqrt(tl.sum(squares, 1)[:, None] / INPUTS + epsilon)
    sums *= factor
    if bias is not None:
        sums += tl.load(bias + nearest)[None, :]
    sums = _activate(sums, ACTIVATION)
    if GATED:
        up_sums *= factor
        if bias is not None:
            up_sums += tl.load(bias + OUTPUTS + nearest)[None, :]
        sums *= up_sums

    if ACCUMULATE:
        sums += residual
    tl.store(out, sums, inside)


@triton.jit
def _moments(
    x: tl.tensor,
    epsilon: float,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """In two passes: the mean of the squares less the square of the mean would lose digits."""
    lane = tl.arange(0, TILE_INPUTS)[None, :]
    sums = tl.zeros([TILE_ROWS, TILE_INPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        sums += tl.load(x + start + lane, start + lane < INPUTS, 0.0)
    mean = tl.sum(sums, 1)[:, None] / INPUTS
    squares = tl.zeros([TILE_ROWS, TILE_INPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        real = start + lane < INPUTS
        centred = tl.where(real, tl.load(x + start + lane, real, 0.0) - mean, 0.0)
        squares += centred * centred
    return mean, tl.sqrt(tl.sum(squares, 1)[:, None] / INPUTS + epsilon)


@triton.jit
def _accumulate(
    sums: tl.tensor, values: tl.tensor, tile: tl.tensor, TILE_ROWS: tl.constexpr
) -> tl.tensor:
    if TILE_ROWS == 1:
        sums += tl.sum(tile.to(tl.float32) * values.to(tl.float32), 1)[None, :]
    else:
        sums = tl.dot(values.to(tile.dtype), tl.trans(tile), sums, input_precision="ieee")
    return sums


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # `maximum` would hide NaN
    elif ACTIVATION == "relu_squared":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 = sigmoid(2 z)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    return x

"""A norm, a matmul, and its bias, activation, gate and residual, mostly in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nextok.engines.cuda.kernels import let_next_start, options, wait_for_last
from nextok.engines.cuda.weights import Linear, Norm

MAX_ROWS = 64  # with more, the arithmetic matters more than the launches, and cuBLAS is better
# A few rows are quicker one by one, without tensor cores, if the L2 cache serves all but the first.
_FEW_ROWS, _FEW_PRODUCTS = 4, 1 << 26


class Tile(NamedTuple):
    """What one program computes, and how many inputs it reads at a time."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    splits: int = 1  # of those inputs, between the warps


def choose_tile(linear: Linear, rows: int, multiprocessors: int) -> Tile:
    """Tuned on an H100. A tile waits in registers, beside the next one if there are several."""
    weight, matrices = linear.weight, 1 + linear.gated
    outputs, whole = len(weight) // matrices, triton.next_power_of_2(weight.shape[1])
    if rows == 1 or (rows <= _FEW_ROWS and rows * weight.numel() <= _FEW_PRODUCTS):
        inputs = min(whole, 2048)
        warps = max(inputs * weight.itemsize // 2048, 1) if whole == inputs else 8
        return Tile(1, 4 // matrices, inputs, warps)
    # Tensor cores take 16 rows. As many outputs as fit, while each multiprocessor gets a program.
    share = triton.next_power_of_2(outputs // multiprocessors + 1) // 2
    share = min(max(share, 16), 64 // matrices)
    if weight.itemsize == 4:
        return Tile(16, share, 32, 4)
    if share > 16:
        return Tile(16, share, 8192 // (share * matrices), 4)
    return Tile(16, share, max(min(whole, 1024 if whole <= 1024 else 512) // matrices, 64), 4, 4)


def matmul(
    linear: Linear, x: Tensor, out: Tensor, multiprocessors: int, accumulate: bool = False
) -> Tensor:
    """Store linear(x) in `out`, or add it. Both are contiguous, and they do not overlap."""
    (rows, outputs), norm = out.shape, linear.norm
    if rows > MAX_ROWS:
        return out.add_(linear(x)) if accumulate else out.copy_(linear(x))
    tile = choose_tile(linear, rows, multiprocessors)
    if norm and (tile.rows > 1 or norm.shift is not None):
        x, norm = normalise(norm, x, linear.weight.dtype if tile.rows > 1 else x.dtype), None
    # Programs that share weights are neighbours, so all but one find them in the L2 cache.
    programs = triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)
    _matmul[(programs,)](
        x, linear.weight, linear.bias, norm and norm.gain, out, rows,
        float(linear.scale), float(norm.epsilon if norm else 0),
        INPUTS=x.shape[1],
        OUTPUTS=outputs,
        TILE_ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.inputs,
        SPLITS=tile.splits,
        ACTIVATION=linear.activation,
        GATED=linear.gated,
        ACCUMULATE=accumulate,
        num_warps=tile.warps,
        **options(),
    )  # fmt: skip
    return out


def normalise(norm: Norm, x: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(x, dtype=dtype)
    _normalise[(len(x),)](
        x, norm.gain, norm.shift, out, float(norm.epsilon), WIDTH=x.shape[1], **options()
    )
    return out


@triton.jit
def _normalise(
    x: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    epsilon: float,
    WIDTH: tl.constexpr,
) -> None:
    let_next_start()
    lane, row = tl.arange(0, triton.next_power_of_2(WIDTH)), tl.program_id(0) * WIDTH
    real = lane < WIDTH
    gains, shifts = tl.load(gain + lane, real), 0.0
    if shift is not None:
        shifts = tl.load(shift + lane, real)
    wait_for_last()
    values = tl.load(x + row + lane, real, 0.0).to(tl.float32)
    if shift is not None:
        values = tl.where(real, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(out + row + lane, values * gains + shifts, real)


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,  # of an RMS norm
    out: tl.tensor,
    rows: int,
    scale: float,
    epsilon: float,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    let_next_start()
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
    # A thread loads 16 bytes at a time. If those were 4 inputs but 8 weights, the weights would
    # have to be dealt out again through shared memory.
    RUN: tl.constexpr = 4 if TILE_ROWS == 1 and x.dtype.element_ty == tl.float32 else TILE_INPUTS
    first = tl.max_contiguous(tl.arange(0, TILE_INPUTS), RUN)[None, :]
    tile = tl.load(gates + first, first < INPUTS, 0.0)
    if GATED:
        up_tile = tl.load(ups + first, first < INPUTS, 0.0)
    if gain is not None:
        gains = tl.load(gain + first, first < INPUTS, 0.0)
    wait_for_last()
    if ACCUMULATE:  # now, so that it arrives while the inputs do
        residual = tl.load(out, inside, 0.0)

    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    if SPLITS > 1:
        sums = tl.zeros([SPLITS, TILE_ROWS, TILE_OUTPUTS], tl.float32)
    up_sums, squares = sums, tl.zeros([TILE_ROWS, TILE_INPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        values = tl.load(x + start + first, start + first < INPUTS, 0.0)
        later = start + TILE_INPUTS + first
        next_tile = tl.load(gates + later, later < INPUTS, 0.0)
        if GATED:
            next_up_tile = tl.load(ups + later, later < INPUTS, 0.0)
        if gain is not None:  # the norm's factor can wait, which saves a pass over x
            squares += values.to(tl.float32) * values
            values *= gains
            gains = tl.load(gain + later, later < INPUTS, 0.0)
        sums, tile = _accumulate(sums, values, tile, TILE_ROWS, SPLITS), next_tile
        if GATED:
            up_sums = _accumulate(up_sums, values, up_tile, TILE_ROWS, SPLITS)
            up_tile = next_up_tile
    if SPLITS > 1:
        sums, up_sums = tl.sum(sums, 0), tl.sum(up_sums, 0)

    factor = scale
    if gain is not None:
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
def _accumulate(
    sums: tl.tensor,
    values: tl.tensor,
    tile: tl.tensor,
    TILE_ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    if TILE_ROWS == 1:
        sums += tl.sum(tile.to(tl.float32) * values.to(tl.float32), 1)[None, :]
    elif SPLITS == 1:
        sums = tl.dot(values.to(tile.dtype), tl.trans(tile), sums, input_precision="ieee")
    else:
        PART: tl.constexpr = tile.shape[1] // SPLITS
        values = values.to(tile.dtype).reshape(TILE_ROWS, SPLITS, PART).permute(1, 0, 2)
        sums = tl.dot(values, tile.reshape(tile.shape[0], SPLITS, PART).permute(1, 2, 0), sums)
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

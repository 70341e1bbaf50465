"""A step's first kernel: each row's vector, and the rotation that goes with its position."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nextok.engines.cuda.kernels import OPTIONS
from nextok.engines.cuda.kernels.metadata import FIELDS, POSITION, TOKEN
from nextok.engines.cuda.weights import Embedding


def embed(
    embedding: Embedding, metadata: Tensor, sampled: Tensor, rows: int
) -> tuple[Tensor, Tensor | None]:
    """rows x width, and any rotations: rows x (cosines, sines) x pairs."""
    width, frequencies = embedding.tokens.shape[1], embedding.frequencies
    pairs = 1 if frequencies is None else len(frequencies)
    x = metadata.new_empty(rows, width, dtype=torch.float32)
    rotations = None if frequencies is None else x.new_empty(rows, 2, pairs)
    _embed[(rows,)](
        metadata, sampled, embedding.tokens, embedding.added, frequencies, x, rotations,
        float(embedding.scale),
        WIDTH=width,
        LANES=triton.next_power_of_2(width),
        PAIRS=pairs,
        PAIR_LANES=triton.next_power_of_2(pairs),
        **OPTIONS,
    )  # fmt: skip
    return x, rotations


@triton.jit
def _embed(
    metadata: tl.tensor,
    sampled: tl.tensor,
    tokens: tl.tensor,
    added: tl.tensor,
    frequencies: tl.tensor,
    x: tl.tensor,
    rotations: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIR_LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    token = tl.load(metadata + row * FIELDS + TOKEN)
    position = tl.load(metadata + row * FIELDS + POSITION)
    token = tl.where(token < 0, tl.load(sampled + tl.maximum(-1 - token, 0)), token)

    lane = tl.arange(0, LANES)
    vector = tl.load(tokens + token.to(tl.int64) * WIDTH + lane, lane < WIDTH)
    vector = vector.to(tl.float32) * scale
    if added is not None:
        vector += tl.load(added + position.to(tl.int64) * WIDTH + lane, lane < WIDTH)
    tl.store(x + row * WIDTH + lane, vector, lane < WIDTH)

    if frequencies is not None:
        pair = tl.arange(0, PAIR_LANES)
        angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
        tl.store(rotations + row * 2 * PAIRS + pair, tl.cos(angle), pair < PAIRS)
        tl.store(rotations + (row * 2 + 1) * PAIRS + pair, tl.sin(angle), pair < PAIRS)

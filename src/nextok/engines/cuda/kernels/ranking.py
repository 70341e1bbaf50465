"""The order of a row's tokens, and where top-k and top-p cut it, found without sorting.

A token's key is an integer that orders as its score does, with lower ids first among equals. A
filter then keeps the keys from some floor up, and the floor is found six bits at a time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nextok.engines.cuda.kernels import OPTIONS
from nextok.engines.cuda.table import FIELDS, FILTER_SCALE, TOP_K, TOP_P

_BITS = tl.constexpr(6)
_WAYS = tl.constexpr(1 << 6)
_CHUNK = tl.constexpr(128)  # tokens that are compared with every way at once


class Blocks(NamedTuple):
    """A vocabulary is cut into at most 64 blocks, so that a row keeps many programs busy."""

    VOCAB: int
    BLOCK: int
    BLOCKS: int
    BLOCK_LANES: int
    ID_BITS: int

    @classmethod
    def of(cls, vocab_size: int) -> "Blocks":
        block = max(triton.next_power_of_2(triton.cdiv(vocab_size, 64)), 256)
        blocks = triton.cdiv(vocab_size, block)
        bits = (vocab_size - 1).bit_length()
        return cls(vocab_size, block, blocks, triton.next_power_of_2(blocks), bits)

    @property
    def arguments(self) -> dict[str, int]:
        return {**self._asdict(), **OPTIONS}


class Survey(NamedTuple):
    """rows x blocks each"""

    peaks: Tensor  # the highest score
    masses: Tensor  # the sum of exp(score - peak)
    keys: Tensor  # the highest


def survey(scores: Tensor, copy: Tensor | None = None) -> Survey:
    cut = Blocks.of(scores.shape[1])
    shape = len(scores), cut.BLOCKS
    found = Survey(
        scores.new_empty(shape), scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int64)
    )
    _survey[shape](scores, copy, *found, **cut.arguments)
    return found


def find_floors(
    scores: Tensor, peaks: Tensor, table: Tensor, earlier: Tensor | None, by_mass: bool
) -> Tensor:
    """Each row's lowest key under top-k, or under top-p among the keys from `earlier` floors up."""
    rows, cut = len(scores), Blocks.of(scores.shape[1])
    rounds = triton.cdiv(32 + cut.ID_BITS, _BITS.value)
    sums = scores.new_empty(rows, rounds, cut.BLOCKS, _WAYS.value)
    floors = scores.new_empty(rounds + 1, rows, dtype=torch.int64)
    for round in range(rounds + 1):
        _narrow[(rows, cut.BLOCKS if round < rounds else 1)](
            scores, peaks, table, earlier, sums, floors, round,
            ROUNDS=rounds,
            BY_MASS=by_mass,
            num_warps=8,
            **cut.arguments,
        )  # fmt: skip
    return floors[rounds]


@triton.jit
def load_scores(
    scores: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr, ID_BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Scores of this program's row, and their keys. Beyond the vocabulary, -inf and -1."""
    values = tl.load(scores + tl.program_id(0) * VOCAB + ids, ids < VOCAB, float("-inf"))
    bits = values.to(tl.int32, bitcast=True).to(tl.int64)
    ordered = tl.where(bits < 0, -1 - bits, bits + 0x7FFFFFFF + 1)
    return values, tl.where(ids < VOCAB, (ordered << ID_BITS) + ((1 << ID_BITS) - 1 - ids), -1)


@triton.jit
def load_blocks(
    figures: tl.tensor, beyond: float, BLOCKS: tl.constexpr, BLOCK_LANES: tl.constexpr
) -> tl.tensor:
    """A figure for each block of this program's row."""
    block = tl.arange(0, BLOCK_LANES)
    return tl.load(figures + tl.program_id(0) * BLOCKS + block, block < BLOCKS, beyond)


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _survey(
    scores: tl.tensor,
    copy: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    best_keys: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    ID_BITS: tl.constexpr,
) -> None:
    row, block = tl.program_id(0), tl.program_id(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    values, keys = load_scores(scores, ids, VOCAB, ID_BITS)
    if copy is not None:
        tl.store(copy + row * VOCAB + ids, values, ids < VOCAB)
    peak = tl.max(values)
    mass = tl.sum(tl.where(values == float("-inf"), 0.0, tl.exp(values - peak)))
    tl.store(peaks + row * BLOCKS + block, peak)
    tl.store(masses + row * BLOCKS + block, mass)
    tl.store(best_keys + row * BLOCKS + block, tl.max(keys))


@triton.jit(do_not_specialize=["round"])
def _narrow(
    scores: tl.tensor,
    peaks: tl.tensor,
    table: tl.tensor,
    earlier: tl.tensor,
    sums: tl.tensor,
    floors: tl.tensor,
    round: int,
    ROUNDS: tl.constexpr,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    ID_BITS: tl.constexpr,
) -> None:
    """Raise the floor as far as the last round's sums allow, then sum above each next step up."""
    row, block, rows = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    header, way, blocks = table + row * FIELDS, tl.arange(0, _WAYS), tl.arange(0, BLOCK_LANES)
    sums += row * ROUNDS * BLOCKS * _WAYS
    lowest = tl.zeros([], tl.int64)
    if earlier is not None:
        lowest = tl.load(earlier + row)

    floor = tl.zeros([], tl.int64)
    if round > 0:
        if BY_MASS:  # a little short, as on the host; and the best token, which weighs 1, stays
            total = tl.sum(tl.load(sums + blocks * _WAYS, blocks < BLOCKS, 0.0))
            wanted = tl.maximum(load_float(header + TOP_P) * (1 - 2e-7) * total, 1.0)
            cuts = load_float(header + TOP_P) < 1
        else:
            wanted = tl.load(header + TOP_K).to(tl.float32)
            cuts = wanted < VOCAB
        last = sums + ((round - 1) * BLOCKS + blocks[:, None]) * _WAYS + way[None, :]
        above = tl.sum(tl.load(last, blocks[:, None] < BLOCKS, 0.0), 0)
        steps = tl.where(cuts, tl.max(tl.where(above >= wanted, way, 0)), 0).to(tl.int64)
        floor = tl.load(floors + (round - 1) * rows + row) + (steps << (ROUNDS - round) * _BITS)
    if round == ROUNDS:
        tl.store(floors + round * rows + row, tl.maximum(floor, lowest))
    else:
        tl.store(floors + round * rows + row, floor, block == 0)
        peak = tl.max(load_blocks(peaks, float("-inf"), BLOCKS, BLOCK_LANES))
        scale = load_float(header + FILTER_SCALE)
        found = tl.zeros([_CHUNK, _WAYS], tl.float32)
        for start in range(0, BLOCK, _CHUNK):
            ids = block * BLOCK + start + tl.arange(0, _CHUNK)
            values, keys = load_scores(scores, ids, VOCAB, ID_BITS)
            reached = tl.minimum((keys - floor) >> (ROUNDS - 1 - round) * _BITS, _WAYS)
            reached = tl.where(keys >= tl.maximum(floor, lowest), reached, -1).to(tl.int32)
            weights = tl.full([_CHUNK], 1.0, tl.float32)
            if BY_MASS:
                weights = tl.exp((values - peak) * scale)
            found += tl.where(reached[:, None] >= way[None, :], weights[:, None], 0.0)
        tl.store(sums + (round * BLOCKS + block) * _WAYS + way, tl.sum(found, 0))

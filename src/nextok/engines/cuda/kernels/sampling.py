"""The sampler: from logits to each row's tokens, by the sampling parameters in its header.

Nothing is sorted. A token's key is an integer that orders as its score does, with lower ids first
among equals. Top-k or top-p keeps the keys from some floor up, which is found four bits at a time.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nextok.engines import sampler
from nextok.engines.cuda.kernels import (
    BEST,
    EDIT_COUNT,
    EDITS,
    EDITS_LOGPROBS,
    FIELDS,
    FILTER_SCALE,
    MIN_P,
    SAMPLE_SCALE,
    TOP_K,
    TOP_P,
    UNIFORM,
    let_next_start,
    options,
    wait_for_last,
)
from nextok.engines.sampler import SamplerOutput, SamplingParams

_LARGEST = tl.constexpr(sampler.LARGEST)
_EDITED_AT_ONCE = tl.constexpr(256)
_BITS = tl.constexpr(4)
_WAYS = tl.constexpr(1 << 4)


class Stages(NamedTuple):
    """What any row of a batch needs, and so which kernels run."""

    edits: bool = False
    best: int = 0
    draws: bool = False
    top_k: bool = False
    top_p: bool = False

    @classmethod
    def of(cls, batch: Iterable[SamplingParams]) -> "Stages":
        edits, best, draws, top_k, top_p = cls()
        for params in batch:
            edits, best = edits or bool(params.edits), max(best, params.best)
            if not params.best:
                draws = True
                top_k, top_p = top_k or params.filters.top_k > 0, top_p or params.filters.top_p < 1
        return cls(edits, best, draws, top_k, top_p)

    @property
    def result_width(self) -> int:
        """Two normalisers, and then an id, a score and a logit for each token."""
        return 2 + 3 * max(self.best, 1)


def sample(
    logits: Tensor, metadata: Tensor, stages: Stages, results: Tensor, sampled: Tensor
) -> None:
    """Fill `results`, rows x result width, and `sampled`, which has each row's first token."""
    rows, vocab = logits.shape
    scores = logits.new_empty(logits.shape) if stages.edits else logits
    own = edited = _measure_blocks(logits, scores if stages.edits else None)
    if stages.edits:
        _edit[(rows,)](scores, metadata, own.peaks, own.masses, vocab, num_warps=8, **options())
        edited = _measure_blocks(scores)
    drawn = None
    if stages.draws:
        floors = None
        if stages.top_k:
            floors = _find_floors(scores, edited.peaks, metadata, floors, by_mass=False)
        if stages.top_p:
            floors = _find_floors(scores, edited.peaks, metadata, floors, by_mass=True)
        blocks = _blocks(vocab)
        masses, drawn = logits.new_empty(rows, blocks), sampled.new_empty(rows)
        _weigh[(rows, blocks)](scores, metadata, edited.peaks, floors, masses, vocab, **options())
        _draw[(rows,)](scores, metadata, edited.peaks, floors, masses, drawn, vocab, **options())
    _report[(rows,)](
        logits, own.peaks, own.masses, scores, *edited, metadata, drawn, results, sampled,
        stages.result_width, vocab, **options(),
    )  # fmt: skip


def read_output(result: list[float], params: SamplingParams) -> SamplerOutput:
    end = 2 + 3 * (params.best or 1)
    while end > 2 and not result[end - 2] > -math.inf:
        end -= 3
    normaliser = result[0] if math.isfinite(result[0]) else math.nan
    tokens = [*map(int, result[2:end:3])]
    return SamplerOutput(tokens, result[3:end:3], result[4:end:3], normaliser, result[1])


@triton.constexpr_function
def _block_size(vocab: int) -> int:
    """A vocabulary is cut into at most 64 blocks, so that a row keeps many programs busy."""
    return int(max(triton.next_power_of_2(triton.cdiv(vocab, 64)), 256))


@triton.constexpr_function
def _blocks(vocab: int) -> int:
    return int(triton.cdiv(vocab, _block_size(vocab)))


@triton.constexpr_function
def _id_bits(vocab: int) -> int:
    return (vocab - 1).bit_length()


class _BlockStats(NamedTuple):
    """rows x blocks each"""

    peaks: Tensor  # the highest score
    masses: Tensor  # the sum of exp(score - peak)
    keys: Tensor  # the highest


def _measure_blocks(scores: Tensor, copy: Tensor | None = None) -> _BlockStats:
    rows, vocab = scores.shape
    shape = rows, _blocks(vocab)
    found = _BlockStats(
        scores.new_empty(shape), scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int64)
    )
    _block_stats[shape](scores, copy, *found, vocab, **options())
    return found


def _find_floors(
    scores: Tensor, peaks: Tensor, metadata: Tensor, earlier: Tensor | None, by_mass: bool
) -> Tensor:
    """Each row's lowest key under top-k, or under top-p among the keys from `earlier` floors up."""
    (rows, vocab), blocks = scores.shape, peaks.shape[1]
    rounds = triton.cdiv(32 + _id_bits(vocab), _BITS.value)
    sums = scores.new_empty(rows, rounds, blocks, _WAYS.value)
    floors = scores.new_empty(rounds + 1, rows, dtype=torch.int64)
    for round in range(rounds + 1):
        _narrow[(rows, blocks if round < rounds else 1)](
            scores, peaks, metadata, earlier, sums, floors, round,
            ROUNDS=rounds,
            BY_MASS=by_mass,
            VOCAB=vocab,
            **options(),
        )  # fmt: skip
    return floors[rounds]


@triton.jit
def _load_scores(
    scores: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Scores of this program's row, and their keys. Beyond the vocabulary, -inf and -1."""
    values = tl.load(scores + tl.program_id(0) * VOCAB + ids, ids < VOCAB, float("-inf"))
    bits = values.to(tl.int32, bitcast=True).to(tl.int64)
    ordered = tl.where(bits < 0, -1 - bits, bits + 0x7FFFFFFF + 1)
    ID_BITS: tl.constexpr = _id_bits(VOCAB)
    return values, tl.where(ids < VOCAB, (ordered << ID_BITS) + ((1 << ID_BITS) - 1 - ids), -1)


@triton.jit
def _block_ids(block: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return block * _block_size(VOCAB) + tl.arange(0, _block_size(VOCAB))


@triton.jit
def _load_blocks(figures: tl.tensor, beyond: float, VOCAB: tl.constexpr) -> tl.tensor:
    """A figure for each block of this program's row."""
    BLOCKS: tl.constexpr = _blocks(VOCAB)
    block = tl.arange(0, triton.next_power_of_2(BLOCKS))
    return tl.load(figures + tl.program_id(0) * BLOCKS + block, block < BLOCKS, beyond)


@triton.jit
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _block_stats(
    scores: tl.tensor,
    copy: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    best_keys: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    let_next_start()
    wait_for_last()
    row, block = tl.program_id(0), tl.program_id(1)
    ids = _block_ids(block, VOCAB)
    values, keys = _load_scores(scores, ids, VOCAB)
    if copy is not None:
        tl.store(copy + row * VOCAB + ids, values, ids < VOCAB)
    peak = tl.max(values)
    mass = tl.sum(tl.where(values == float("-inf"), 0.0, tl.exp(values - peak)))
    tl.store(peaks + row * _blocks(VOCAB) + block, peak)
    tl.store(masses + row * _blocks(VOCAB) + block, mass)
    tl.store(best_keys + row * _blocks(VOCAB) + block, tl.max(keys))


@triton.jit(do_not_specialize=["round"])
def _narrow(
    scores: tl.tensor,
    peaks: tl.tensor,
    metadata: tl.tensor,
    earlier: tl.tensor,
    sums: tl.tensor,
    floors: tl.tensor,
    round: int,
    ROUNDS: tl.constexpr,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
) -> None:
    """Raise the floor as far as the last round's sums allow, then sum above each next step up."""
    let_next_start()
    wait_for_last()
    row, block, rows = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    BLOCKS: tl.constexpr = _blocks(VOCAB)
    header, way = metadata + row * FIELDS, tl.arange(0, _WAYS)
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    sums += row * ROUNDS * BLOCKS * _WAYS
    lowest = tl.zeros([], tl.int64)
    if earlier is not None:
        lowest = tl.load(earlier + row)

    floor = tl.zeros([], tl.int64)
    if round > 0:
        if BY_MASS:  # a little short, as on the host; and the best token, which weighs 1, stays
            total = tl.sum(tl.load(sums + blocks * _WAYS, blocks < BLOCKS, 0.0))
            wanted = tl.maximum(_load_float(header + TOP_P) * (1 - 2e-7) * total, 1.0)
            cuts = _load_float(header + TOP_P) < 1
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
        peak = tl.max(_load_blocks(peaks, float("-inf"), VOCAB))
        scale = _load_float(header + FILTER_SCALE)
        found = tl.zeros([_WAYS], tl.float32)
        CHUNK: tl.constexpr = min(_block_size(VOCAB), 1024)  # compared with every way at once
        for start in range(0, _block_size(VOCAB), CHUNK):
            ids = block * _block_size(VOCAB) + start + tl.arange(0, CHUNK)
            values, keys = _load_scores(scores, ids, VOCAB)
            reached = tl.minimum((keys - floor) >> (ROUNDS - 1 - round) * _BITS, _WAYS)
            reached = tl.where(keys >= tl.maximum(floor, lowest), reached, -1).to(tl.int32)
            weights = tl.full([CHUNK], 1.0, tl.float32)
            if BY_MASS:
                weights = tl.exp((values - peak) * scale)
            found += tl.sum(tl.where(reached[None, :] >= way[:, None], weights[None, :], 0.0), 1)
        tl.store(sums + (round * BLOCKS + block) * _WAYS + way, found)


@triton.jit
def _normaliser(peaks: tl.tensor, masses: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    each = _load_blocks(peaks, float("-inf"), VOCAB)
    peak = tl.max(each)
    shares = _load_blocks(masses, 0.0, VOCAB) * tl.exp(each - peak)
    return peak + tl.log(tl.sum(shares))


@triton.jit
def _edit(
    scores: tl.tensor, metadata: tl.tensor, peaks: tl.tensor, masses: tl.tensor, VOCAB: tl.constexpr
) -> None:
    let_next_start()
    wait_for_last()
    header = metadata + tl.program_id(0) * FIELDS
    scores += tl.program_id(0) * VOCAB
    zero = _normaliser(peaks, masses, VOCAB)
    zero = tl.where(tl.load(header + EDITS_LOGPROBS) != 0, zero, 0.0)
    at = tl.load(header + EDITS)
    for _ in range(tl.load(header + EDIT_COUNT)):
        count, each = tl.load(metadata + at), tl.load(metadata + at + 2)
        penalty = _load_float(metadata + at + 1)
        for start in range(0, count, _EDITED_AT_ONCE):
            index = start + tl.arange(0, _EDITED_AT_ONCE)
            real = index < count
            ids = tl.load(metadata + at + 3 + index, real, 0)
            added = tl.load(metadata + at + 3 + count + index * each, real, 0)
            added = added.to(tl.float32, bitcast=True)
            before = tl.load(scores + ids, real, 0.0) - zero
            after = tl.where(before < 0, before * penalty, tl.div_rn(before, penalty)) + added
            after = tl.minimum(tl.maximum(after, -_LARGEST), _LARGEST) + zero
            banned = (before == float("-inf")) | (added == float("-inf"))
            tl.store(scores + ids, tl.where(banned, float("-inf"), after), real)
        at += 3 + count + tl.where(each != 0, count, 1)
        tl.debug_barrier()  # the next edit may read in one thread what this one wrote in another


@triton.jit
def _surviving_weights(
    scores: tl.tensor,
    metadata: tl.tensor,
    peak: tl.tensor,
    floors: tl.tensor,
    ids: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    header = metadata + tl.program_id(0) * FIELDS
    values, keys = _load_scores(scores, ids, VOCAB)
    weights = tl.exp((values - peak) * _load_float(header + FILTER_SCALE))
    kept = weights >= _load_float(header + MIN_P)
    if floors is not None:
        kept &= keys >= tl.load(floors + tl.program_id(0))
    return tl.where(kept, tl.exp((values - peak) * _load_float(header + SAMPLE_SCALE)), 0.0)


@triton.jit
def _weigh(
    scores: tl.tensor,
    metadata: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    masses: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    let_next_start()
    wait_for_last()
    peak = tl.max(_load_blocks(peaks, float("-inf"), VOCAB))
    ids = _block_ids(tl.program_id(1), VOCAB)
    weights = _surviving_weights(scores, metadata, peak, floors, ids, VOCAB)
    tl.store(masses + tl.program_id(0) * _blocks(VOCAB) + tl.program_id(1), tl.sum(weights))


@triton.jit
def _locate(weights: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whose weight the target lies in, and how far. Rounding never picks a weight of zero."""
    index, sums = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0)
    last = tl.max(tl.where(weights > 0, index, 0))
    found = tl.min(tl.where((weights > 0) & (sums > target), index, last))
    return found, target - tl.sum(tl.where(index < found, weights, 0.0))


@triton.jit
def _draw(
    scores: tl.tensor,
    metadata: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    masses: tl.tensor,
    drawn: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    let_next_start()
    wait_for_last()
    row = tl.program_id(0)
    of_blocks = _load_blocks(masses, 0.0, VOCAB)
    target = _load_float(metadata + row * FIELDS + UNIFORM) * tl.sum(of_blocks)
    block, target = _locate(of_blocks, target)
    peak = tl.max(_load_blocks(peaks, float("-inf"), VOCAB))
    ids = _block_ids(block, VOCAB)
    index, _ = _locate(_surviving_weights(scores, metadata, peak, floors, ids, VOCAB), target)
    tl.store(drawn + row, block * _block_size(VOCAB) + index)


@triton.jit(do_not_specialize=["width"])
def _report(
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    scores: tl.tensor,
    edited_peaks: tl.tensor,
    edited_masses: tl.tensor,
    best_keys: tl.tensor,
    metadata: tl.tensor,
    drawn: tl.tensor,
    results: tl.tensor,
    sampled: tl.tensor,
    width: int,
    VOCAB: tl.constexpr,
) -> None:
    """The sampled token, or the best ones: each that is taken gives way to its block's next."""
    let_next_start()
    wait_for_last()
    row = tl.program_id(0)
    results += row * width
    tl.store(results, _normaliser(peaks, masses, VOCAB))
    tl.store(results + 1, _normaliser(edited_peaks, edited_masses, VOCAB))
    best = tl.load(metadata + row * FIELDS + BEST)
    leaders = _load_blocks(best_keys, -1, VOCAB)
    for rank in range(tl.maximum(best, 1)):
        key = tl.max(leaders)  # -1 once a small vocabulary is used up, which gives token 0
        token = ((-1 - key) & ((1 << _id_bits(VOCAB)) - 1)).to(tl.int32)
        if drawn is not None:
            token = tl.where(best == 0, tl.load(drawn + row), token)
        score = tl.load(scores + row * VOCAB + token, key >= 0, float("-inf"))
        tl.store(sampled + row, token, rank == 0)
        tl.store(results + 2 + 3 * rank, token.to(tl.float32))
        tl.store(results + 3 + 3 * rank, score)
        tl.store(results + 4 + 3 * rank, tl.load(logits + row * VOCAB + token))
        if rank + 1 < best:
            block = token // _block_size(VOCAB)
            _, keys = _load_scores(scores, _block_ids(block, VOCAB), VOCAB)
            following = tl.max(tl.where(keys < key, keys, -1))
            leaders = tl.where(tl.arange(0, leaders.shape[0]) == block, following, leaders)

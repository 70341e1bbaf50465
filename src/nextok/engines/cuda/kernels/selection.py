"""From logits to each row's choice, by the rule in its header."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from nextok.engines import sampler
from nextok.engines.cuda.kernels.ranking import (
    Blocks,
    find_floors,
    load_blocks,
    load_float,
    load_scores,
    survey,
)
from nextok.engines.cuda.table import (
    BEST,
    EDIT_COUNT,
    EDITS,
    EDITS_LOGPROBS,
    FIELDS,
    FILTER_SCALE,
    MIN_P,
    SAMPLE_SCALE,
    UNIFORM,
)
from nextok.engines.sampler import SamplerOutput, SamplingParams

_LARGEST = tl.constexpr(sampler.LARGEST)
_EDITED_AT_ONCE = tl.constexpr(256)


class Stages(NamedTuple):
    """What any row of a batch needs, and so which kernels run."""

    edits: bool = False
    best: int = 0
    draws: bool = False
    top_k: bool = False
    top_p: bool = False

    @classmethod
    def of(cls, rules: Iterable[SamplingParams]) -> "Stages":
        edits, best, draws, top_k, top_p = cls()
        for rule in rules:
            edits, best = edits or bool(rule.edits), max(best, rule.best)
            if not rule.best:
                draws = True
                top_k, top_p = top_k or rule.filters.top_k > 0, top_p or rule.filters.top_p < 1
        return cls(edits, best, draws, top_k, top_p)

    @property
    def result_width(self) -> int:
        """Two normalisers, and then an id, a score and a logit for each token."""
        return 2 + 3 * max(self.best, 1)


def select(logits: Tensor, table: Tensor, stages: Stages, results: Tensor, chosen: Tensor) -> None:
    """Fill `results`, rows x result width, and `chosen`, which has each row's first token."""
    rows, cut = len(logits), Blocks.of(logits.shape[1])
    sizes = cut.arguments
    scores = logits.new_empty(logits.shape) if stages.edits else logits
    own = edited = survey(logits, scores if stages.edits else None)
    if stages.edits:
        _edit[(rows,)](scores, table, own.peaks, own.masses, num_warps=8, **sizes)
        edited = survey(scores)
    drawn = None
    if stages.draws:
        floors = None
        if stages.top_k:
            floors = find_floors(scores, edited.peaks, table, floors, by_mass=False)
        if stages.top_p:
            floors = find_floors(scores, edited.peaks, table, floors, by_mass=True)
        masses, drawn = logits.new_empty(rows, cut.BLOCKS), chosen.new_empty(rows)
        _weigh[(rows, cut.BLOCKS)](scores, table, edited.peaks, floors, masses, **sizes)
        _draw[(rows,)](scores, table, edited.peaks, floors, masses, drawn, **sizes)
    _report[(rows,)](
        logits, own.peaks, own.masses, scores, *edited, table, drawn, results, chosen,
        stages.result_width,
        **sizes,
    )  # fmt: skip


def read_choice(result: list[float], rule: SamplingParams) -> SamplerOutput:
    end = 2 + 3 * (rule.best or 1)
    while end > 2 and not result[end - 2] > -math.inf:
        end -= 3
    normaliser = result[0] if math.isfinite(result[0]) else math.nan
    tokens = [*map(int, result[2:end:3])]
    return SamplerOutput(tokens, result[3:end:3], result[4:end:3], normaliser, result[1])


@triton.jit
def _normaliser(
    peaks: tl.tensor, masses: tl.tensor, BLOCKS: tl.constexpr, BLOCK_LANES: tl.constexpr
) -> tl.tensor:
    each = load_blocks(peaks, float("-inf"), BLOCKS, BLOCK_LANES)
    peak = tl.max(each)
    shares = load_blocks(masses, 0.0, BLOCKS, BLOCK_LANES) * tl.exp(each - peak)
    return peak + tl.log(tl.sum(shares))


@triton.jit
def _edit(
    scores: tl.tensor,
    table: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    ID_BITS: tl.constexpr,
) -> None:
    header = table + tl.program_id(0) * FIELDS
    scores += tl.program_id(0) * VOCAB
    zero = _normaliser(peaks, masses, BLOCKS, BLOCK_LANES)
    zero = tl.where(tl.load(header + EDITS_LOGPROBS) != 0, zero, 0.0)
    at = tl.load(header + EDITS)
    for _ in range(tl.load(header + EDIT_COUNT)):
        count, each = tl.load(table + at), tl.load(table + at + 2)
        penalty = load_float(table + at + 1)
        for start in range(0, count, _EDITED_AT_ONCE):
            index = start + tl.arange(0, _EDITED_AT_ONCE)
            real = index < count
            ids = tl.load(table + at + 3 + index, real, 0)
            added = tl.load(table + at + 3 + count + index * each, real, 0)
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
    table: tl.tensor,
    peak: tl.tensor,
    floors: tl.tensor,
    ids: tl.tensor,
    VOCAB: tl.constexpr,
    ID_BITS: tl.constexpr,
) -> tl.tensor:
    header = table + tl.program_id(0) * FIELDS
    values, keys = load_scores(scores, ids, VOCAB, ID_BITS)
    weights = tl.exp((values - peak) * load_float(header + FILTER_SCALE))
    kept = weights >= load_float(header + MIN_P)
    if floors is not None:
        kept &= keys >= tl.load(floors + tl.program_id(0))
    return tl.where(kept, tl.exp((values - peak) * load_float(header + SAMPLE_SCALE)), 0.0)


@triton.jit
def _weigh(
    scores: tl.tensor,
    table: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    masses: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    ID_BITS: tl.constexpr,
) -> None:
    peak = tl.max(load_blocks(peaks, float("-inf"), BLOCKS, BLOCK_LANES))
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    weights = _surviving_weights(scores, table, peak, floors, ids, VOCAB, ID_BITS)
    tl.store(masses + tl.program_id(0) * BLOCKS + tl.program_id(1), tl.sum(weights))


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
    table: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    masses: tl.tensor,
    drawn: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    ID_BITS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    of_blocks = load_blocks(masses, 0.0, BLOCKS, BLOCK_LANES)
    target = load_float(table + row * FIELDS + UNIFORM) * tl.sum(of_blocks)
    block, target = _locate(of_blocks, target)
    peak = tl.max(load_blocks(peaks, float("-inf"), BLOCKS, BLOCK_LANES))
    ids = block * BLOCK + tl.arange(0, BLOCK)
    index, _ = _locate(_surviving_weights(scores, table, peak, floors, ids, VOCAB, ID_BITS), target)
    tl.store(drawn + row, block * BLOCK + index)


@triton.jit(do_not_specialize=["width"])
def _report(
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    scores: tl.tensor,
    edited_peaks: tl.tensor,
    edited_masses: tl.tensor,
    best_keys: tl.tensor,
    table: tl.tensor,
    drawn: tl.tensor,
    results: tl.tensor,
    chosen: tl.tensor,
    width: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    ID_BITS: tl.constexpr,
) -> None:
    """The token drawn, or the best ones. Each that is taken gives way to its block's next best."""
    row = tl.program_id(0)
    results += row * width
    tl.store(results, _normaliser(peaks, masses, BLOCKS, BLOCK_LANES))
    tl.store(results + 1, _normaliser(edited_peaks, edited_masses, BLOCKS, BLOCK_LANES))
    best = tl.load(table + row * FIELDS + BEST)
    leaders = load_blocks(best_keys, -1, BLOCKS, BLOCK_LANES)
    for rank in range(tl.maximum(best, 1)):
        key = tl.max(leaders)  # -1 once a small vocabulary is used up, which gives token 0
        token = ((-1 - key) & ((1 << ID_BITS) - 1)).to(tl.int32)
        if drawn is not None:
            token = tl.where(best == 0, tl.load(drawn + row), token)
        score = tl.load(scores + row * VOCAB + token, key >= 0, float("-inf"))
        tl.store(chosen + row, token, rank == 0)
        tl.store(results + 2 + 3 * rank, token.to(tl.float32))
        tl.store(results + 3 + 3 * rank, score)
        tl.store(results + 4 + 3 * rank, tl.load(logits + row * VOCAB + token))
        if rank + 1 < best:
            block = token // BLOCK
            _, keys = load_scores(scores, block * BLOCK + tl.arange(0, BLOCK), VOCAB, ID_BITS)
            following = tl.max(tl.where(keys < key, keys, -1))
            leaders = tl.where(tl.arange(0, BLOCK_LANES) == block, following, leaders)

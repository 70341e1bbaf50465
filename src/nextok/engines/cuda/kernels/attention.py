"""Attention of one query a row over the paged KV cache, and the embedding that a step begins with.

The embedding's kernel also computes each row's rotation. With it, the attention's kernel first
normalises and rotates the row's query and key, and writes its key and value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nextok.engines.cuda import kv_cache
from nextok.engines.cuda.kernels import (
    FIELDS,
    PAGES,
    POSITION,
    SOURCE_LENGTH,
    SOURCE_PAGES,
    TOKEN,
    let_next_start,
    options,
    wait_for_last,
)
from nextok.engines.cuda.weights import Attention, Embedding

PAGE_SLOTS = tl.constexpr(kv_cache.PAGE_SLOTS)
_SPLITS = 16
_LONGEST_UNSPLIT = 256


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
        float(embedding.scale), WIDTH=width, PAIRS=pairs, **options(),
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
    PAIRS: tl.constexpr,
) -> None:
    let_next_start()
    wait_for_last()
    row = tl.program_id(0)
    token = tl.load(metadata + row * FIELDS + TOKEN)
    position = tl.load(metadata + row * FIELDS + POSITION)
    token = tl.where(token < 0, tl.load(sampled + tl.maximum(-1 - token, 0)), token)

    lane = tl.arange(0, triton.next_power_of_2(WIDTH))
    vector = tl.load(tokens + token.to(tl.int64) * WIDTH + lane, lane < WIDTH)
    vector = vector.to(tl.float32) * scale
    if added is not None:
        vector += tl.load(added + position.to(tl.int64) * WIDTH + lane, lane < WIDTH)
    tl.store(x + row * WIDTH + lane, vector, lane < WIDTH)

    if frequencies is not None:
        pair = tl.arange(0, triton.next_power_of_2(PAIRS))
        angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
        tl.store(rotations + row * 2 * PAIRS + pair, tl.cos(angle), pair < PAIRS)
        tl.store(rotations + (row * 2 + 1) * PAIRS + pair, tl.sin(angle), pair < PAIRS)


def choose_splits(programs: int, keys: int, multiprocessors: int) -> int:
    """A few long sequences are shared out, at the price of a second kernel to join the parts."""
    return _SPLITS if keys > _LONGEST_UNSPLIT and programs < 2 * multiprocessors else 1


def attend(
    attention: Attention,
    projected: Tensor,
    slots: Tensor,
    metadata: Tensor,
    rotations: Tensor | None,
    splits: int,
    multiprocessors: int,
) -> Tensor:
    """`slots` is one layer of the cache: slots x (keys, values) x heads x head width.

    A row of `projected` holds the queries and then, but for cross-attention, keys and values.
    """
    shape, rows, cross = attention.shape, len(projected), attention.cross_kv is not None
    heads, width, bias = shape.heads, shape.head_width, attention.bias
    of_query, of_key = attention.query_norm, attention.key_norm
    pairs = attention.pairs
    turns = rotations[..., pairs.start :] if pairs and rotations is not None else None
    mixed = slots.new_empty(rows, heads * width)
    parts = None
    if splits > 1:  # each has its weighted values, its highest score and its total weight
        parts = slots.new_empty(rows, heads, splits, width + 2, dtype=torch.float32)
    # Registers hold 8 warps a multiprocessor, and all the programs should run at once.
    warps = min(triton.next_power_of_2(4 * multiprocessors // (rows * heads * splits) + 1), 4)
    _attend[(rows, heads, splits)](
        projected, slots, metadata, turns, bias, mixed, parts,
        of_query and of_query.gain, of_query and of_query.shift,
        of_key and of_key.gain, of_key and of_key.shift,
        float(shape.scale), float(of_query.epsilon if of_query else 0), float(attention.amplitude),
        HEADS=heads,
        KV_HEADS=shape.kv_heads,
        WIDTH=width,
        KEYS=max(2048 * warps // max(triton.next_power_of_2(width * slots.itemsize // 2), 64), 1),
        REACH=0 if bias is None else bias.shape[1] // 2,
        PAIRS=len(pairs),
        ALL_PAIRS=0 if turns is None else turns.stride(1),
        WINDOW=attention.window or 0,
        CROSS=cross,
        SPLITS=splits,
        num_warps=warps,
        **options(),
    )  # fmt: skip
    if parts is not None:
        _join[(rows * heads,)](parts, mixed, WIDTH=width, SPLITS=splits, **options())
    return mixed


@triton.jit
def _attend(
    projected: tl.tensor,
    slots: tl.tensor,
    metadata: tl.tensor,
    rotations: tl.tensor,
    bias: tl.tensor,
    mixed: tl.tensor,
    parts: tl.tensor,
    query_gain: tl.tensor,
    query_shift: tl.tensor,
    key_gain: tl.tensor,
    key_shift: tl.tensor,
    scale: float,
    epsilon: float,
    amplitude: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    REACH: tl.constexpr,
    PAIRS: tl.constexpr,
    ALL_PAIRS: tl.constexpr,
    WINDOW: tl.constexpr,
    CROSS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    let_next_start()
    group = head // (HEADS // KV_HEADS)
    lane = tl.arange(0, triton.next_power_of_2(WIDTH))
    real = lane < WIDTH
    VALUES: tl.constexpr = KV_HEADS * WIDTH  # how far a slot's values lie from its keys
    slots += group * WIDTH
    if CROSS:
        projected += row * HEADS * WIDTH
        cached = tl.load(metadata + row * FIELDS + SOURCE_LENGTH)
        pages = metadata + tl.load(metadata + row * FIELDS + SOURCE_PAGES)
    else:
        projected += row * (HEADS * WIDTH + 2 * VALUES)
        cached = tl.load(metadata + row * FIELDS + POSITION)
        pages = metadata + tl.load(metadata + row * FIELDS + PAGES)
    first = split * KEYS
    if WINDOW:
        first += tl.maximum(cached + 1 - WINDOW, 0)
    keys, values = _gather(slots, pages, first, cached, KEYS, WIDTH, VALUES)
    if not CROSS:
        page = tl.load(pages + cached // PAGE_SLOTS).to(tl.int64)
    wait_for_last()
    query = scale * _prepared(
        projected + head * WIDTH, query_gain, query_shift, epsilon, rotations, amplitude,
        WIDTH, PAIRS, ALL_PAIRS,
    )  # fmt: skip
    if not CROSS:  # a token's own key stays in registers, so no program waits for another
        own = projected + (HEADS + group) * WIDTH
        key = _prepared(
            own, key_gain, key_shift, epsilon, rotations, amplitude, WIDTH, PAIRS, ALL_PAIRS
        )
        value = tl.load(own + VALUES + lane, real, 0.0)

    # A softmax in one pass: sums are kept relative to the highest score so far.
    peak = tl.full([], float("-inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    weighted = tl.zeros(lane.shape, tl.float32)
    for start in range(first, cached, SPLITS * KEYS):
        position = start + tl.arange(0, KEYS)
        seen = position < cached
        later = _gather(slots, pages, start + SPLITS * KEYS, cached, KEYS, WIDTH, VALUES)
        scores = tl.sum(keys.to(tl.float32) * query[None, :], 1)
        if bias is not None:
            distance = tl.minimum(cached - position, REACH)
            scores += tl.load(bias + head * (2 * REACH + 1) + REACH - distance, seen, 0.0)
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores))
        weights, fading = tl.exp(scores - higher), tl.exp(peak - higher)
        total = total * fading + tl.sum(weights)
        weighted = weighted * fading + tl.sum(weights[:, None] * values.to(tl.float32), 0)
        peak = higher
        keys, values = later

    if not CROSS:  # noqa: SIM102 (one is known when compiling, and the other only when running)
        if split == 0:
            slot = slots + (page * PAGE_SLOTS + cached % PAGE_SLOTS) * 2 * VALUES + lane
            writes = real & (head % (HEADS // KV_HEADS) == 0)
            tl.store(slot, key, writes)
            tl.store(slot + VALUES, value, writes)
            score = tl.sum(query * key)
            if bias is not None:
                score += tl.load(bias + head * (2 * REACH + 1) + REACH)
            highest = tl.maximum(peak, score)
            weight, faded = tl.exp(score - highest), tl.exp(peak - highest)
            total, weighted = total * faded + weight, weighted * faded + weight * value
            peak = highest

    if SPLITS == 1:
        tl.store(mixed + (row * HEADS + head) * WIDTH + lane, weighted / total, real)
    else:
        parts += ((row * HEADS + head) * SPLITS + split) * (WIDTH + 2)
        tl.store(parts + lane, weighted, real)
        tl.store(parts + WIDTH, peak)
        tl.store(parts + WIDTH + 1, total)


@triton.jit
def _gather(
    slots: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    cached: tl.tensor,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Keys and values from a position on, with zeros beyond the last."""
    position, lane = start + tl.arange(0, KEYS), tl.arange(0, triton.next_power_of_2(WIDTH))
    numbers = tl.load(pages + position // PAGE_SLOTS, position < cached, 0).to(tl.int64)
    offsets = (numbers * PAGE_SLOTS + position % PAGE_SLOTS) * 2 * VALUES
    places = slots + offsets[:, None] + lane[None, :]
    real = (position < cached)[:, None] & (lane < WIDTH)[None, :]
    return tl.load(places, real, 0.0), tl.load(places + VALUES, real, 0.0)


@triton.jit
def _prepared(
    head: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    epsilon: float,
    rotations: tl.tensor,
    amplitude: float,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    ALL_PAIRS: tl.constexpr,
) -> tl.tensor:
    """A query or a key, normalised and rotated. A number turns with one that is `PAIRS` away."""
    lane = tl.arange(0, triton.next_power_of_2(WIDTH))
    real, across = lane < WIDTH, (lane + PAIRS) % max(2 * PAIRS, 1)
    own, partner = tl.load(head + lane, real, 0.0), tl.load(head + across, real, 0.0)
    if shift is not None:
        mean = tl.sum(own) / WIDTH
        own, partner = tl.where(real, own - mean, 0.0), partner - mean
    if gain is not None:
        factor = tl.rsqrt(tl.sum(own * own) / WIDTH + epsilon)
        own *= factor * tl.load(gain + lane, real, 0.0)
        partner *= factor * tl.load(gain + across, real, 0.0)
    if shift is not None:
        own += tl.load(shift + lane, real, 0.0)
        partner += tl.load(shift + across, real, 0.0)
    if rotations is not None:
        pair = rotations + tl.program_id(0) * 2 * ALL_PAIRS + lane % PAIRS
        cosine, sine = tl.load(pair), tl.load(pair + ALL_PAIRS)
        turned = own * cosine + partner * tl.where(lane < PAIRS, -sine, sine)
        own = tl.where(lane < 2 * PAIRS, turned * amplitude, own)
    return own


@triton.jit
def _join(parts: tl.tensor, mixed: tl.tensor, WIDTH: tl.constexpr, SPLITS: tl.constexpr) -> None:
    let_next_start()
    wait_for_last()
    lane = tl.arange(0, triton.next_power_of_2(WIDTH))
    parts += (tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)) * (WIDTH + 2)
    peaks = tl.load(parts + WIDTH)
    shares = tl.exp(peaks - tl.max(peaks))
    total = tl.sum(shares * tl.load(parts + WIDTH + 1))
    weighted = tl.load(parts[:, None] + lane[None, :], lane[None, :] < WIDTH, 0.0)
    joined = tl.sum(shares[:, None] * weighted, 0) / total
    tl.store(mixed + tl.program_id(0) * WIDTH + lane, joined, lane < WIDTH)

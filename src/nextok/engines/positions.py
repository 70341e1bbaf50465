"""The fixed tables behind each kind of position, rounded to float32 as in training."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextok.checkpoints.tensors import Tensor
from nextok.engines.protocol import Floats
from nextok.spec import (
    Attention,
    LearnedPositions,
    LongRope,
    RelativePositions,
    RotaryPositions,
    RotaryScaling,
    SinusoidalPositions,
    Transformer,
)


def embedding_positions(
    model: Transformer, stack: str, tensors: Mapping[str, Tensor]
) -> Floats | None:
    """What is added to the token at each position, with the first token type: positions x width."""
    embedding, length, added = model.stacks[stack].embedding, model.context_length, None
    match positions := embedding.positions:
        case LearnedPositions(offset):
            added = tensors[f"{stack}.positions"].values()[offset:]
        case SinusoidalPositions():
            added = sinusoids(positions, length, model.width)
    if not embedding.token_types:
        return added
    token_type = tensors[f"{stack}.token_types"].values()[0]
    return np.tile(token_type, (length, 1)) if added is None else added + token_type


class AttentionPositions(NamedTuple):
    frequencies: Floats | None = None  # of rotary positions
    bias: Floats | None = None  # heads x offsets of a key from its query, with 0 in the middle


def attention_positions(
    model: Transformer, stack: str, attention: Attention, tensors: Mapping[str, Tensor]
) -> AttentionPositions:
    match positions := attention.positions:
        case RotaryPositions():
            return AttentionPositions(rotary_frequencies(positions, attention.head_width))
        case RelativePositions(_, max_distance, table):
            reach = min(model.context_length, max_distance)
            buckets = relative_buckets(positions, reach, causal=stack == "decoder")
            return AttentionPositions(bias=tensors[f"{stack}.{table}"].values()[buckets].T)
    return AttentionPositions()


def sinusoids(positions: SinusoidalPositions, length: int, width: int) -> Floats:
    """length x width"""
    places, pairs = np.arange(length)[:, None] + positions.offset, np.arange(0, width, 2)
    angles = places / 10000 ** (pairs / (width - 2 * positions.endpoint))
    sines, cosines = np.sin(angles), np.cos(angles[:, : width // 2])
    table = np.concatenate([sines, cosines], axis=1, dtype=np.float32)
    if positions.interleaved:
        table[:, 0::2], table[:, 1::2] = sines, cosines
    return table


def rotary_frequencies(positions: RotaryPositions, head_width: int) -> Floats:
    """Radians a position, for each pair that turns. `LongRope` gives those of a short text."""
    width = positions.width or head_width
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    frequencies: Floats = np.reciprocal(
        positions.theta ** exponents.astype(np.float64), dtype=np.float32
    )
    if not (scaling := positions.scaling):
        return frequencies
    if not isinstance(scaling, RotaryScaling):
        divisors = scaling.short if isinstance(scaling, LongRope) else scaling
        return np.asarray(frequencies / divisors, np.float32)
    kept = np.zeros_like(frequencies)  # the share of its speed that each wave keeps
    if scaling.wavelengths:
        fast, slow = (2 * math.pi / wavelength for wavelength in scaling.wavelengths)
        kept = np.clip((frequencies - slow) / (fast - slow), 0, 1)
    return np.asarray(kept * frequencies + (1 - kept) * frequencies / scaling.factor, np.float32)


def for_long_texts(attention: Attention) -> Attention:
    """As it is for a text that is longer than its `LongRope` says."""
    match positions := attention.positions:
        case RotaryPositions(scaling=LongRope(long=divisors)):
            return replace(attention, positions=replace(positions, scaling=divisors))
    return attention


def relative_buckets(positions: RelativePositions, reach: int, causal: bool) -> NDArray[np.int64]:
    """The bucket of each key position less query position, from -reach to reach.

    Half the buckets are exact distances, and the rest grow logarithmically. Attention in both
    directions first divides the buckets between the two.
    """
    offsets = np.arange(-reach, reach + 1)
    buckets = positions.buckets if causal else positions.buckets // 2
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    exact = buckets // 2
    growth = np.log(np.maximum(distances, exact).astype(np.float32) / exact)
    far = exact + (growth / math.log(positions.max_distance / exact) * (buckets - exact))
    near_or_far = np.where(distances < exact, distances, np.minimum(far, buckets - 1))
    return near_or_far.astype(np.int64) + (0 if causal else buckets * (offsets > 0))

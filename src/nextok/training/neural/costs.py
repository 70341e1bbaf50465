"""Estimates of the time and memory that training a spec takes."""

import math
from typing import NamedTuple

from nextok.spec import Recurrent, Spec, tensor_shapes


class Means(NamedTuple):
    flops: float  # a second, in large products, over all processes
    processes: int = 1
    gpu: bool = False


def count_parameters(spec: Spec) -> int:
    return sum(math.prod(shape) for _, shape in tensor_shapes(spec))


def hidden_parameters(spec: Spec) -> int:
    return sum(
        math.prod(shape)
        for name, shape in tensor_shapes(spec)
        if name.endswith(".weight") and name != "head.weight"
    )


def tokens_a_second(spec: Spec, shortlist: int, means: Means) -> float:
    """A weight costs a token two operations forwards and four backwards."""
    logits: float = spec.vocab_size
    if 0 < shortlist < logits:
        logits = shortlist * (1 + math.log(logits / shortlist))
    # All that is not a product costs about as much as so much more width would.
    efficiency = spec.width / (spec.width + (1024 if means.gpu else 160))
    return means.flops * efficiency / (6 * (hidden_parameters(spec) + logits * spec.width))


def activation_bytes(spec: Spec) -> int:
    """What a token leaves in memory for the backward pass."""
    if isinstance(spec, Recurrent):
        return 4 * 12 * spec.layers * spec.width
    return 4 * sum(
        stack.layers * (14 * spec.width + 4 * stack.feed_forward.width)
        for stack in spec.stacks.values()
    )

"""Estimates of the time and memory that training a spec takes."""

import math
from typing import NamedTuple

from nextok.spec import FeedForward, Recurrent, Spec, tensor_shapes


class Means(NamedTuple):
    flops: float  # a second, in large products, over all processes
    processes: int = 1
    gpu_bytes: int = 0  # free on each process's GPU

    @property
    def gpu(self) -> bool:
        return self.gpu_bytes > 0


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
    efficiency = spec.width / (spec.width + (2048 if means.gpu else 160))
    return means.flops * efficiency / (6 * (hidden_parameters(spec) + logits * spec.width))


def saving_seconds(spec: Spec) -> float:
    """A guess: the picture and the sample, then three or four copies of the weights to a disk."""
    return 0.3 + 14 * count_parameters(spec) / 1e9


def activation_room(spec: Spec, means: Means) -> float:
    """The bytes of activations that one process may hold at once."""
    if not means.gpu:
        return 2 << 30
    # A weight has a gradient, two moments and a narrow copy. Of the rest, the graphs hold a padded
    # batch's activations while the first batch of another shape needs its own.
    return max(means.gpu_bytes - 18 * count_parameters(spec), means.gpu_bytes / 16) / 4


def activation_bytes(spec: Spec) -> int:
    """What a token leaves in memory for the backward pass."""
    if isinstance(spec, Recurrent):
        return 4 * 12 * spec.layers * spec.width
    return 4 * sum(
        stack.layers * (14 * spec.width + 4 * stack.bodies(FeedForward)[0].width)
        for stack in spec.stacks.values()
    )

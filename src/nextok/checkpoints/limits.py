"""The sizes that the engines can run. They lie far above those of any real model."""

from collections.abc import Iterator
from pathlib import Path

from nextok.errors import NextokError
from nextok.spec import (
    Attention,
    FeedForward,
    LearnedPositions,
    MultiHead,
    RelativePositions,
    SinusoidalPositions,
    Spec,
    Transformer,
)

_MOST_ROWS = (1 << 24) - 1
_MOST_INPUTS = 1 << 20
# These tables are computed, so no file's size bounds them.
_MOST_SINUSOIDS = 1 << 26
_MOST_DISTANCES = 1 << 22


def check_limits(path: Path, spec: Spec) -> None:
    for what, size, most in _sizes(spec):
        if size > most:
            raise NextokError(
                f"In {path}, the {what} is {size:,}, and nextok's limit is {most:,}; "
                "correct the file or choose a smaller model."
            )


def _sizes(spec: Spec) -> Iterator[tuple[str, int, int]]:
    yield "vocabulary size", spec.vocab_size, _MOST_ROWS
    yield "width", spec.width, _MOST_INPUTS
    if not isinstance(spec, Transformer):
        return
    for stack in spec.stacks.values():
        for each in stack.bodies(MultiHead):
            yield "number of heads", each.heads, 1 << 12
            yield "width of a head", each.head_width, min(1 << 14, _MOST_INPUTS // each.heads)
        for feed_forward in stack.bodies(FeedForward):
            yield "feed-forward width", feed_forward.width, _MOST_INPUTS
        for attention in stack.bodies(Attention):
            if isinstance(attention.positions, RelativePositions):
                reach = min(attention.positions.max_distance, spec.context_length)
                yield "reach of the relative positions", reach, _MOST_DISTANCES // attention.heads
        match stack.embedding.positions:
            case LearnedPositions():
                yield "context length", spec.context_length, _MOST_ROWS
            case SinusoidalPositions():
                most = min(_MOST_ROWS, _MOST_SINUSOIDS // spec.width)
                yield "context length", spec.context_length, most

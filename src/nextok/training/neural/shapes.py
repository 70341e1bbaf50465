"""The architectures that nextok trains, as specs."""

from dataclasses import dataclass, replace
from typing import Literal

from nextok.errors import NextokError
from nextok.spec import (
    Attention,
    FeedForward,
    Head,
    LearnedPositions,
    Norm,
    Recurrent,
    RelativePositions,
    RotaryPositions,
    SinusoidalPositions,
    Spec,
    Stack,
    Transformer,
)


@dataclass(frozen=True)
class Sizes:
    vocab_size: int
    layers: int
    width: int
    heads: int
    ff: int
    context_length: int
    tied: bool


def make_spec(arch: str, classic: bool, sizes: Sizes) -> Spec:
    if arch in ("rnn", "lstm"):
        cell: Literal["rnn", "lstm"] = "rnn" if arch == "rnn" else "lstm"
        return Recurrent(sizes.vocab_size, sizes.width, sizes.layers, cell, sizes.tied)
    if sizes.width % sizes.heads:
        raise NextokError(
            f"The width, {sizes.width}, cannot be shared equally among {sizes.heads} heads; "
            "choose a multiple of heads."
        )
    stack, head = (_classic if classic else _MODERN[arch])(sizes)
    encoder, decoder = (None if arch == lacking else stack for lacking in ("gpt", "bert"))
    return Transformer(sizes.vocab_size, sizes.width, sizes.context_length, encoder, decoder, head)


def _attention(sizes: Sizes, bias: bool) -> Attention:
    head_width = sizes.width // sizes.heads
    return Attention(sizes.heads, sizes.heads, head_width, head_width**-0.5, bias, bias)


def _classic(sizes: Sizes) -> tuple[Stack, Head]:
    """Vaswani et al., 2017."""
    stack = Stack(
        sizes.layers,
        _attention(sizes, bias=True),
        FeedForward(sizes.ff, "relu", gated=False, bias=True),
        SinusoidalPositions(interleaved=True),
        Norm("layer", 1e-5),
        norm_first=False,
        embedding_scale=sizes.width**0.5,
    )
    return stack, Head(sizes.tied, bias=not sizes.tied)


def _qwen3(sizes: Sizes) -> tuple[Stack, Head]:
    attention = replace(_attention(sizes, bias=False), qk_norm=True)
    if attention.head_width % 2:
        raise NextokError(
            f"A width of {sizes.width} gives each of {sizes.heads} heads an odd share, and rotary "
            "positions turn pairs of numbers; choose a multiple of twice the heads."
        )
    stack = Stack(
        sizes.layers,
        attention,
        FeedForward(sizes.ff, "silu", gated=True, bias=False),
        RotaryPositions(theta=10_000.0),
        Norm("rms", 1e-6),
        norm_first=True,
    )
    return stack, Head(sizes.tied)


def _t5(sizes: Sizes) -> tuple[Stack, Head]:
    stack = Stack(
        sizes.layers,
        replace(_attention(sizes, bias=False), scale=1.0),
        FeedForward(sizes.ff, "silu", gated=True, bias=False),
        RelativePositions(buckets=32, max_distance=128),
        Norm("rms", 1e-6),
        norm_first=True,
    )
    return stack, Head(sizes.tied, scale=sizes.width**-0.5 if sizes.tied else 1.0)


def _bert(sizes: Sizes) -> tuple[Stack, Head]:
    stack = Stack(
        sizes.layers,
        _attention(sizes, bias=True),
        FeedForward(sizes.ff, "gelu", gated=False, bias=True),
        LearnedPositions(),
        Norm("layer", 1e-12),
        norm_first=False,
        embedding_norm=True,
        token_types=2,
    )
    return stack, Head(sizes.tied, bias=True, transform="gelu")


_MODERN = {"gpt": _qwen3, "seq2seq": _t5, "bert": _bert}

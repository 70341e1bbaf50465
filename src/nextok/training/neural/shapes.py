"""The architectures that nextok trains, as specs."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from nextok.errors import NextokError
from nextok.spec import (
    Attention,
    Body,
    CrossAttention,
    Embedding,
    FeedForward,
    Head,
    HeadTransform,
    LearnedPositions,
    Norm,
    Recurrent,
    RelativePositions,
    RotaryPositions,
    SinusoidalPositions,
    Spec,
    Stack,
    Transformer,
    make_sublayers,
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
    recipe = (_classic if classic else _MODERN[arch])(sizes)
    encoder = None if arch == "gpt" else recipe.stack("encoder", sizes.layers, cross=False)
    decoder = None if arch == "bert" else recipe.stack("decoder", sizes.layers, cross=bool(encoder))
    return Transformer(
        sizes.vocab_size, sizes.width, sizes.context_length, encoder, decoder, recipe.head
    )


class _Recipe(NamedTuple):
    embedding: Embedding
    attention: Attention
    feed_forward: FeedForward
    norm: Norm
    norm_first: bool
    head: Head

    def stack(self, name: str, layers: int, cross: bool) -> Stack:
        layer: list[Body] = [self.attention, self.feed_forward]
        if cross:
            layer.insert(1, CrossAttention.like(self.attention))
        before, after = (self.norm, None) if self.norm_first else (None, self.norm)
        sublayers = make_sublayers(name, [layer] * layers, pre_norm=before, post_norm=after)
        return Stack(self.embedding, sublayers, final_norm=before)


def _attention(sizes: Sizes, bias: bool) -> Attention:
    head_width = sizes.width // sizes.heads
    return Attention(sizes.heads, sizes.heads, head_width, head_width**-0.5, bias, bias)


def _classic(sizes: Sizes) -> _Recipe:
    """Vaswani et al., 2017."""
    return _Recipe(
        Embedding(sizes.width**0.5, SinusoidalPositions(interleaved=True)),
        _attention(sizes, bias=True),
        FeedForward(sizes.ff, "relu", gated=False, bias=True),
        Norm("layer", 1e-5),
        norm_first=False,
        head=Head(sizes.tied, bias=not sizes.tied),
    )


def _qwen3(sizes: Sizes) -> _Recipe:
    norm, attention = Norm("rms", 1e-6), _attention(sizes, bias=False)
    if attention.head_width % 2:
        raise NextokError(
            f"A width of {sizes.width} gives each of {sizes.heads} heads an odd share, and rotary "
            "positions turn pairs of numbers; choose a multiple of twice the heads."
        )
    return _Recipe(
        Embedding(),
        replace(attention, qk_norm=norm, positions=RotaryPositions(theta=10_000.0)),
        FeedForward(sizes.ff, "silu", gated=True, bias=False),
        norm,
        norm_first=True,
        head=Head(sizes.tied),
    )


def _t5(sizes: Sizes) -> _Recipe:
    positions = RelativePositions(buckets=32, max_distance=128)
    return _Recipe(
        Embedding(),
        replace(_attention(sizes, bias=False), scale=1.0, positions=positions),
        FeedForward(sizes.ff, "silu", gated=True, bias=False),
        Norm("rms", 1e-6),
        norm_first=True,
        head=Head(sizes.tied, scale=sizes.width**-0.5 if sizes.tied else 1.0),
    )


def _bert(sizes: Sizes) -> _Recipe:
    norm = Norm("layer", 1e-12)
    return _Recipe(
        Embedding(positions=LearnedPositions(), token_types=2, norm=norm),
        _attention(sizes, bias=True),
        FeedForward(sizes.ff, "gelu", gated=False, bias=True),
        norm,
        norm_first=False,
        head=Head(sizes.tied, bias=True, transform=HeadTransform("gelu", norm)),
    )


_MODERN = {"gpt": _qwen3, "seq2seq": _t5, "bert": _bert}

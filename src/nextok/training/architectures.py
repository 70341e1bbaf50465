"""The architectures that nextok trains: their specs, and their initial weights."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from nextok.engines.positions import sinusoids
from nextok.engines.pytorch.network import Network, parameters
from nextok.errors import NextokError, Option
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
    tensor_shapes,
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
            f"The width, {sizes.width}, cannot be shared equally among {sizes.heads} heads; make ",
            *(Option("width"), " a multiple of ", Option("heads"), "."),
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
            "positions turn pairs of numbers; make ",
            *(Option("width"), " a multiple of twice ", Option("heads"), "."),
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


_VECTOR_LR_SCALE = 0.3  # of gains and biases


class Scale(NamedTuple):
    mean: float
    std: float
    lr_scale: float  # multiplies the learning rate
    is_matrix: bool = False  # maps hidden vectors to hidden vectors


def tensor_scales(spec: Spec) -> dict[str, Scale]:
    """How large each tensor of a new model starts, and how fast it then moves.

    The aim is the same in every architecture: embeddings and attention scores of about unit size,
    sublayers that begin as the identity, and a first prediction that knows only which tokens are
    common. One learning rate then serves them all.
    """
    found = {}
    for name, shape in tensor_shapes(spec):
        if name.endswith("norm.weight"):
            found[name] = Scale(1, 0, _VECTOR_LR_SCALE)
        elif name == "head.weight":
            found[name] = Scale(0, 0, 1 if isinstance(spec, Recurrent) else 2 / spec.width**0.5)
        elif name.endswith((".output.weight", ".down.weight")):
            found[name] = Scale(0, 0, 1, is_matrix=True)
        elif name.endswith(".weight"):
            found[name] = Scale(0, (3 * shape[1]) ** -0.5, 1, is_matrix=True)
        elif name.endswith(("relative_bias", "head.bias")):  # these are added to logits
            found[name] = Scale(0, 0, 4)
        else:
            found[name] = Scale(0, 0, _VECTOR_LR_SCALE)
    if isinstance(spec, Recurrent):
        return found | {"tokens": Scale(0, 0.1, 1)}
    return found | _transformer_scales(spec, found)


def _transformer_scales(spec: Transformer, usual: dict[str, Scale]) -> dict[str, Scale]:
    *_, stack = spec.stacks.values()
    unit = 1 / stack.embedding.scale
    found = {"tokens": Scale(0, 0.4 * unit, 2 * unit)}
    # T5 does not divide its scores by the root of a head's width, so its queries must be smaller.
    attention = stack.bodies(Attention)[0]
    shrink = attention.head_width**-0.5 / attention.scale
    for name, scale in usual.items():
        if name.endswith(".query.weight"):
            found[name] = scale._replace(std=scale.std * shrink, lr_scale=shrink)
    if spec.head and spec.head.tied and (norm := spec.last_norm):
        # Embeddings suit a head only when scaled down. If nothing else does it, the last norm must.
        gain = spec.width**-0.5 / (unit * spec.head.scale)
        found[f"{norm}.weight"] = Scale(gain, 0, gain)
        if f"{norm}.bias" in usual:
            found[f"{norm}.bias"] = Scale(0, 0, gain)
    return found


@torch.no_grad()
def initialize(network: Network, spec: Spec) -> None:
    tensors = parameters(network)
    for name, scale in tensor_scales(spec).items():
        tensor = tensors[name].normal_(scale.mean, scale.std)
        if name == "head.bias":  # Zipf's law: a learned vocabulary lists common tokens first
            tensor -= 1.3 * torch.arange(5, len(tensor) + 5).log()
        elif name.endswith(".positions"):  # waves that outweigh the tokens show BERT what is near
            waves = sinusoids(SinusoidalPositions(interleaved=True), *tensor.shape)
            tensor.copy_(torch.from_numpy(3 * waves))

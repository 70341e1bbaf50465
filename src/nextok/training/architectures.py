"""The architectures that nextok trains: their specs, and their initial weights."""

from dataclasses import replace
from typing import NamedTuple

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

_VECTOR_LR_SCALE = 0.3  # of gains and biases


def make_transformer(
    arch: str,
    classic: bool,
    *,
    vocab_size: int,
    layers: int,
    width: int,
    heads: int,
    ff: int,
    context_length: int,
    tied: bool,
) -> Transformer:
    """The classic preset is Vaswani et al., 2017. Otherwise gpt is Qwen3, and seq2seq is T5."""
    head_width, spare = divmod(width, heads)
    if spare:
        raise NextokError(
            f"The width, {width}, cannot be shared equally among {heads} heads; make ",
            *(Option("width"), " a multiple of ", Option("heads"), "."),
        )
    modern = not classic and arch != "bert"  # no biases, a gate, and RMSNorm before each sublayer
    attention = Attention(heads, heads, head_width, head_width**-0.5, not modern, not modern)
    embedding, norm, head = Embedding(), Norm("rms", 1e-6), Head(tied)
    feed_forward = FeedForward(ff, "silu", gated=True, bias=False)
    if classic:
        embedding = Embedding(width**0.5, SinusoidalPositions(interleaved=True))
        norm, head = Norm("layer", 1e-5), Head(tied, bias=not tied)
        feed_forward = FeedForward(ff, "relu", gated=False, bias=True)
    elif arch == "bert":
        norm = Norm("layer", 1e-12)
        embedding = Embedding(positions=LearnedPositions(), token_types=2, norm=norm)
        head = Head(tied, bias=True, transform=HeadTransform("gelu", norm))
        feed_forward = FeedForward(ff, "gelu", gated=False, bias=True)
    elif arch == "seq2seq":
        positions = RelativePositions(buckets=32, max_distance=128)
        attention = replace(attention, scale=1.0, positions=positions)
        head = Head(tied, scale=width**-0.5 if tied else 1.0)
    elif head_width % 2:
        raise NextokError(
            f"A width of {width} gives each of {heads} heads an odd share, and rotary "
            "positions turn pairs of numbers; make ",
            *(Option("width"), " a multiple of twice ", Option("heads"), "."),
        )
    else:
        attention = replace(attention, qk_norm=norm, positions=RotaryPositions(theta=10_000.0))

    def stack(name: str, *cross: CrossAttention) -> Stack:
        before, after = (norm, None) if modern else (None, norm)
        layer: list[Body] = [attention, *cross, feed_forward]
        sublayers = make_sublayers(name, [layer] * layers, pre_norm=before, post_norm=after)
        return Stack(embedding, sublayers, final_norm=before)

    encoder = None if arch == "gpt" else stack("encoder")
    cross = [CrossAttention.like(attention)] if encoder else []
    decoder = None if arch == "bert" else stack("decoder", *cross)
    return Transformer(vocab_size, width, context_length, encoder, decoder, head)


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
        elif name.endswith(".weight") and len(shape) == 2:
            found[name] = Scale(0, (3 * shape[1]) ** -0.5, 1, is_matrix=True)
        elif name.endswith(("relative_bias", "head.bias")):  # these are added to logits
            found[name] = Scale(0, 0, 4)
        else:
            found[name] = Scale(0, 0, _VECTOR_LR_SCALE)
    if isinstance(spec, Recurrent):
        return found | {"tokens": Scale(0, 0.1, 1)}
    *_, stack = spec.stacks.values()
    unit = 1 / stack.embedding.scale
    found["tokens"] = Scale(0, 0.4 * unit, 2 * unit)
    # T5 does not divide its scores by the root of a head's width, so its queries must be smaller.
    attention = stack.first(Attention)
    shrink = attention.head_width**-0.5 / attention.scale if attention else 1
    for name, scale in found.items():
        if name.endswith(".query.weight"):
            found[name] = scale._replace(std=scale.std * shrink, lr_scale=shrink)
    if spec.head and spec.head.tied and (norm := spec.last_norm):
        # Embeddings suit a head only when scaled down. If nothing else does it, the last norm must.
        gain = spec.width**-0.5 / (unit * spec.head.scale)
        found[f"{norm}.weight"] = Scale(gain, 0, gain)
        if f"{norm}.bias" in found:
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

"""An encoder's or a decoder's weights, as the two kinds of pass use them."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from nextok import spec
from nextok.engines.cuda.layers import Linear, Loader, Norm
from nextok.engines.positions import attention_positions, embedding_positions
from nextok.engines.protocol import unsupported
from nextok.errors import Option


@dataclass(frozen=True)
class Embedding:
    tokens: Tensor
    scale: float = 1.0
    added: Tensor | None = None  # positions x width
    frequencies: Tensor | None = None  # of rotary positions, for each pair of a head's numbers


@dataclass(frozen=True)
class Attention:
    shape: spec.MultiHead
    layer: int  # of the KV cache
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    bias: Tensor | None = None  # heads x offsets of a key from its query, with 0 in the middle
    across: Linear | None = None  # for cross-attention: keys and values from the encoder's output


@dataclass(frozen=True)
class Sublayer:
    """x + outward(inward(x)), with any attention between the two."""

    name: str
    inward: Linear
    attention: Attention | None
    outward: Linear
    norm_after: Norm | None


class Stack:
    def __init__(self, model: spec.Transformer, name: str, tokens: Tensor, loader: Loader) -> None:
        self.name, stack = name, model.stacks[name]
        if feature := next(_unsupported_features(stack), None):
            raise unsupported("CUDA", feature, "use ", Option("device", "cpu"))
        (self.attention,) = stack.bodies(spec.Attention)
        added, frequencies, self.bias = (
            None if table is None else loader.floats(table)
            for table in (
                embedding_positions(model, name, loader.tensors),
                *attention_positions(model, name, self.attention, loader.tensors),
            )
        )
        self.embedding = Embedding(tokens, stack.embedding.scale, added, frequencies)
        self.embedding_norm = loader.norm(f"{name}.embedding_norm", stack.embedding.norm)
        self.layers = stack.layers
        self.sublayers = [self._load(each, loader) for each in stack.sublayers]
        self.final_norm = loader.norm(f"{name}.final_norm", stack.final_norm)

    def _load(self, sublayer: spec.Sublayer, loader: Loader) -> Sublayer:
        name, body = sublayer.name, sublayer.body
        before, _, after = (loader.norm(*each) for each in sublayer.norms)
        if isinstance(body, spec.FeedForward):
            parts = ("gate", "up") if body.gated else ("up",)
            up = Linear(*loader.affine(name, *parts), before, body.activation, body.gated)
            return Sublayer(name, up, None, Linear(*loader.affine(name, "down")), after)
        cross = isinstance(body, spec.CrossAttention)
        attention = Attention(
            body,
            sublayer.layer,
            loader.norm(f"{name}.query_norm", body.qk_norm),
            loader.norm(f"{name}.key_norm", body.qk_norm),
            None if cross else self.bias,
            Linear(*loader.affine(name, "key", "value")) if cross else None,
        )
        inward = Linear(*loader.affine(name, "query", *(() if cross else ("key", "value"))), before)
        return Sublayer(name, inward, attention, Linear(*loader.affine(name, "output")), after)


def _unsupported_features(stack: spec.Stack) -> Iterator[str]:
    for sublayer in stack.sublayers:
        if type(sublayer.body) not in (spec.Attention, spec.CrossAttention, spec.FeedForward):
            yield f"{sublayer.body.kind} sublayers"
        if sublayer.output_norm:
            yield "a norm on a sublayer's output"
        if sublayer.residual_scale != 1:
            yield "a residual scale"
    # A pass makes its masks and rotations once, and a slot of the KV cache has one shape.
    if len(stack.bodies(spec.Attention)) != 1:
        yield "self-attention that differs between layers"
    if len({(each.kv_heads, each.head_width) for each in stack.bodies(spec.MultiHead)}) > 1:
        yield "cross-attention whose heads differ from those of self-attention"

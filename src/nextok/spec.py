"""The shape of a neural model, apart from any checkpoint family or engine.

A Transformer's stack is an embedding, a list of residual sublayers and perhaps a final norm. A
family builds that list from a config, and an engine runs it. `tensor_shapes` names every weight.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Literal, TypeVar

Activation = Literal["relu", "relu_squared", "gelu", "gelu_tanh", "silu"]
Shape = tuple[int, ...]
Shapes = Iterator[tuple[str, Shape]]  # by tensor name; matrices are outputs x inputs


@dataclass(frozen=True)
class Norm:
    kind: Literal["layer", "rms"]  # a layer norm centres its input and has a bias
    epsilon: float


@dataclass(frozen=True)
class LearnedPositions:
    offset: int = 0  # rows of the table that come before position 0


@dataclass(frozen=True)
class SinusoidalPositions:
    interleaved: bool  # sin, cos, sin, cos...; otherwise all the sines, then all the cosines


@dataclass(frozen=True)
class RotaryScaling:
    """Slow rotations down by `factor`: all of them, or as Llama 3 does, the long waves only."""

    factor: float
    # Waves shorter than the first length keep their speed, and those up to the second are blended.
    wavelengths: tuple[float, float] | None = None


@dataclass(frozen=True)
class RotaryPositions:
    theta: float
    scaling: RotaryScaling | None = None


@dataclass(frozen=True)
class RelativePositions:
    """A learned bias on attention scores, by head and bucket of distance."""

    buckets: int
    max_distance: int
    table: str = "relative_bias"  # a tensor of the stack, shared by the layers that name it


@dataclass(frozen=True)
class MultiHead:
    """What self-attention and cross-attention have in common."""

    heads: int
    kv_heads: int
    head_width: int
    scale: float  # multiplies the scores
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Norm | None = None  # on each head's query and key

    def tensor_shapes(self, name: str, width: int) -> Shapes:
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        for part, outputs in ("query", queries), ("key", keys), ("value", keys):
            yield from _linear(f"{name}.{part}", outputs, width, self.qkv_bias)
        yield from _linear(f"{name}.output", width, queries, self.output_bias)
        yield from _norm(f"{name}.query_norm", self.qk_norm, self.head_width)
        yield from _norm(f"{name}.key_norm", self.qk_norm, self.head_width)


@dataclass(frozen=True)
class Attention(MultiHead):
    """Self-attention: causal in a decoder, and both ways in an encoder."""

    kind: ClassVar[str] = "attention"
    positions: RotaryPositions | RelativePositions | None = None


@dataclass(frozen=True)
class CrossAttention(MultiHead):
    """A decoder's attention to the encoder's output."""

    kind: ClassVar[str] = "cross_attention"

    @classmethod
    def like(cls, attention: Attention) -> "CrossAttention":
        return cls(*(getattr(attention, field.name) for field in fields(cls)))


@dataclass(frozen=True)
class FeedForward:
    kind: ClassVar[str] = "feed_forward"
    width: int
    activation: Activation
    gated: bool  # down(activation(gate(x)) * up(x)); otherwise down(activation(up(x)))
    bias: bool

    def tensor_shapes(self, name: str, width: int) -> Shapes:
        if self.gated:
            yield from _linear(f"{name}.gate", self.width, width, self.bias)
        yield from _linear(f"{name}.up", self.width, width, self.bias)
        yield from _linear(f"{name}.down", width, self.width, self.bias)


Body = Attention | CrossAttention | FeedForward
B = TypeVar("B")


@dataclass(frozen=True)
class Sublayer:
    """post_norm(x + residual_scale * output_norm(body(pre_norm(x))))"""

    name: str  # the prefix of its tensors: stack, layer and kind, as in "decoder.3.attention"
    body: Body
    pre_norm: Norm | None = None
    output_norm: Norm | None = None
    post_norm: Norm | None = None
    residual_scale: float = 1.0

    @property
    def layer(self) -> int:
        return int(self.name.split(".")[1])

    @property
    def norms(self) -> tuple[tuple[str, Norm | None], ...]:
        """The three in order, with their tensors' prefixes. A lone post-norm is a plain `norm`."""
        return (
            (f"{self.name}.norm", self.pre_norm),
            (f"{self.name}.output_norm", self.output_norm),
            (f"{self.name}.{'post_norm' if self.pre_norm else 'norm'}", self.post_norm),
        )


def make_sublayers(
    stack: str,
    layers: Iterable[Sequence[Body]],
    *,
    pre_norm: Norm | None = None,
    output_norm: Norm | None = None,
    post_norm: Norm | None = None,
    residual_scale: float = 1.0,
) -> tuple[Sublayer, ...]:
    """From each layer's bodies. The usual stack has `[(attention, feed_forward)] * count`."""
    settings = pre_norm, output_norm, post_norm, residual_scale
    return tuple(
        Sublayer(f"{stack}.{layer}.{body.kind}", body, *settings)
        for layer, bodies in enumerate(layers)
        for body in bodies
    )


@dataclass(frozen=True)
class Embedding:
    """norm(token * scale + position + token type)"""

    scale: float = 1.0
    positions: LearnedPositions | SinusoidalPositions | None = None
    token_types: int = 0  # rows of a segment table, of which the first is added to every token
    norm: Norm | None = None


@dataclass(frozen=True)
class Stack:
    embedding: Embedding
    sublayers: tuple[Sublayer, ...]
    final_norm: Norm | None = None

    @property
    def layers(self) -> int:
        return self.sublayers[-1].layer + 1

    def bodies(self, kind: type[B]) -> list[B]:
        """The distinct bodies of one kind, in order. Most stacks have one of each."""
        bodies = (each.body for each in self.sublayers)
        return list(dict.fromkeys(body for body in bodies if isinstance(body, kind)))

    @property
    def relative_tables(self) -> dict[str, Shape]:
        return {
            body.positions.table: (body.positions.buckets, body.heads)
            for body in self.bodies(Attention)
            if isinstance(body.positions, RelativePositions)
        }


@dataclass(frozen=True)
class HeadTransform:
    """A dense layer, an activation and a norm, which BERT puts before its logits."""

    activation: Activation
    norm: Norm


@dataclass(frozen=True)
class Head:
    tied: bool  # the token table serves as the weight
    bias: bool = False
    scale: float = 1.0  # multiplies what the weight is applied to
    transform: HeadTransform | None = None


@dataclass(frozen=True)
class Transformer:
    vocab_size: int
    width: int
    context_length: int
    encoder: Stack | None = None
    decoder: Stack | None = None
    head: Head | None = None  # a bare encoder has none

    @property
    def stacks(self) -> dict[str, Stack]:
        stacks = {"encoder": self.encoder, "decoder": self.decoder}
        return {name: stack for name, stack in stacks.items() if stack}

    @property
    def last_norm(self) -> str | None:
        """The prefix of the norm whose output the head's weight is applied to, if there is one."""
        if self.head and self.head.transform:
            return "head.norm"
        *_, (name, stack) = self.stacks.items()
        if stack.final_norm:
            return f"{name}.final_norm"
        name, post_norm = stack.sublayers[-1].norms[-1]
        return name if post_norm else None


@dataclass(frozen=True)
class Recurrent:
    """An embedding, `layers` cells as wide as it, and a head with a bias.

    A cell sums a linear map of its input and one of its own last output. An RNN's output is the
    tanh of that sum. An LSTM's has four parts: input gate, forget gate, candidate and output gate.
    """

    vocab_size: int
    width: int
    layers: int
    cell: Literal["rnn", "lstm"]
    tied: bool  # the token table serves as the head's weight


Spec = Transformer | Recurrent


def tensor_shapes(spec: Spec) -> Shapes:
    """Every tensor's name and shape. Training initialises them in this order."""
    width = spec.width
    yield "tokens", (spec.vocab_size, width)
    if isinstance(spec, Recurrent):
        sums = width * (4 if spec.cell == "lstm" else 1)
        for layer in range(spec.layers):
            yield from _linear(f"cells.{layer}.input", sums, width, bias=True)
            yield from _linear(f"cells.{layer}.state", sums, width, bias=False)
        head: Head | None = Head(spec.tied, bias=True)
    else:
        for name, stack in spec.stacks.items():
            yield from _stack(name, stack, width, spec.context_length)
        head = spec.head
    if head and head.transform:
        yield from _linear("head.transform", width, width, bias=True)
        yield from _norm("head.norm", head.transform.norm, width)
    if head and not head.tied:
        yield "head.weight", (spec.vocab_size, width)
    if head and head.bias:
        yield "head.bias", (spec.vocab_size,)


def _stack(name: str, stack: Stack, width: int, context_length: int) -> Shapes:
    embedding = stack.embedding
    if isinstance(embedding.positions, LearnedPositions):
        yield f"{name}.positions", (embedding.positions.offset + context_length, width)
    for table, shape in stack.relative_tables.items():
        yield f"{name}.{table}", shape
    if embedding.token_types:
        yield f"{name}.token_types", (embedding.token_types, width)
    yield from _norm(f"{name}.embedding_norm", embedding.norm, width)
    for sublayer in stack.sublayers:
        for prefix, norm in sublayer.norms:
            yield from _norm(prefix, norm, width)
        yield from sublayer.body.tensor_shapes(sublayer.name, width)
    yield from _norm(f"{name}.final_norm", stack.final_norm, width)


def _linear(name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def _norm(name: str, norm: Norm | None, width: int) -> Shapes:
    if norm:
        yield f"{name}.weight", (width,)
    if norm and norm.kind == "layer":
        yield f"{name}.bias", (width,)

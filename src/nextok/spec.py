"""The shape of a neural model, apart from any checkpoint family or engine.

A Transformer's stack is an embedding followed by residual sublayers. `sublayers` lists them,
and `tensor_shapes` names every weight that a spec needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Activation = Literal["relu", "relu_squared", "gelu", "gelu_tanh", "silu"]
Shape = tuple[int, ...]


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
    """A learned bias on self-attention scores, by head and bucket of distance."""

    buckets: int
    max_distance: int


Positions = LearnedPositions | SinusoidalPositions | RotaryPositions | RelativePositions


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_width: int
    scale: float  # multiplies the scores
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool = False  # the stack's norm on each head's query and key


@dataclass(frozen=True)
class FeedForward:
    width: int
    activation: Activation
    gated: bool  # down(activation(gate(x)) * up(x)); otherwise down(activation(up(x)))
    bias: bool


@dataclass(frozen=True)
class Stack:
    layers: int
    attention: Attention
    feed_forward: FeedForward
    positions: Positions
    norm: Norm
    norm_first: bool  # x + f(norm(x)) and a final norm; otherwise norm(x + f(x))
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    token_types: int = 0  # rows of a segment table, of which the first is added to every token


@dataclass(frozen=True)
class Head:
    tied: bool  # the token table serves as the weight
    bias: bool = False
    scale: float = 1.0  # multiplies the head's input
    transform: Activation | None = None  # a dense layer, this activation and a norm come first


@dataclass(frozen=True)
class Transformer:
    """An encoder attends both ways. A decoder attends backwards, and to the encoder if any."""

    vocab_size: int
    width: int
    context_length: int
    encoder: Stack | None
    decoder: Stack | None
    head: Head | None  # a bare encoder has none

    @property
    def stacks(self) -> dict[str, Stack]:
        stacks = {"encoder": self.encoder, "decoder": self.decoder}
        return {name: stack for name, stack in stacks.items() if stack}


@dataclass(frozen=True)
class Recurrent:
    """An embedding, `layers` cells as wide as it, and a head with a bias.

    A cell adds a product of its input to one of its own last output. An RNN's output is the tanh of
    that sum. An LSTM's sum has four parts: input gate, forget gate, candidate and output gate.
    """

    vocab_size: int
    width: int
    layers: int
    cell: Literal["rnn", "lstm"]
    tied: bool  # the token table serves as the head's weight


Spec = Transformer | Recurrent


@dataclass(frozen=True)
class Sublayer:
    name: str  # the prefix of its tensors, such as "decoder.3.cross_attention"
    body: Attention | FeedForward
    cross: bool = False


def sublayers(spec: Transformer, stack_name: str) -> Iterator[Sublayer]:
    """The residual sublayers of "encoder" or "decoder", in the order they run."""
    stack = spec.stacks[stack_name]
    for layer in range(stack.layers):
        block = f"{stack_name}.{layer}"
        yield Sublayer(f"{block}.attention", stack.attention)
        if stack_name == "decoder" and spec.encoder:
            yield Sublayer(f"{block}.cross_attention", stack.attention, cross=True)
        yield Sublayer(f"{block}.feed_forward", stack.feed_forward)


def tensor_shapes(spec: Spec) -> Iterator[tuple[str, Shape]]:
    """Every tensor's name and shape. Matrices are outputs x inputs.

    Lazy, so that a config that claims a billion layers fails at its first missing tensor.
    """
    width = spec.width
    yield "tokens", (spec.vocab_size, width)
    if isinstance(spec, Recurrent):
        sums = width * (4 if spec.cell == "lstm" else 1)
        for layer in range(spec.layers):
            yield from _linear(f"cells.{layer}.input", sums, width, bias=True)
            yield from _linear(f"cells.{layer}.state", sums, width, bias=False)
        if not spec.tied:
            yield "head.weight", (spec.vocab_size, width)
        yield "head.bias", (spec.vocab_size,)
        return
    for name, stack in spec.stacks.items():
        match stack.positions:
            case LearnedPositions(offset):
                yield f"{name}.positions", (offset + spec.context_length, width)
            case RelativePositions(buckets):
                yield f"{name}.relative_bias", (buckets, stack.attention.heads)
        if stack.token_types:
            yield f"{name}.token_types", (stack.token_types, width)
        if stack.embedding_norm:
            yield from _norm(f"{name}.embedding_norm", stack.norm, width)
        for sublayer in sublayers(spec, name):
            yield from _sublayer(sublayer, stack.norm, width)
        if stack.norm_first:
            yield from _norm(f"{name}.final_norm", stack.norm, width)
    if head := spec.head:
        if head.transform:
            yield from _linear("head.transform", width, width, bias=True)
            yield from _norm("head.norm", stack.norm, width)
        if not head.tied:
            yield "head.weight", (spec.vocab_size, width)
        if head.bias:
            yield "head.bias", (spec.vocab_size,)


def _sublayer(sublayer: Sublayer, norm: Norm, width: int) -> Iterator[tuple[str, Shape]]:
    name, body = sublayer.name, sublayer.body
    yield from _norm(f"{name}.norm", norm, width)
    if isinstance(body, FeedForward):
        if body.gated:
            yield from _linear(f"{name}.gate", body.width, width, body.bias)
        yield from _linear(f"{name}.up", body.width, width, body.bias)
        yield from _linear(f"{name}.down", width, body.width, body.bias)
        return
    for part, heads in ("query", body.heads), ("key", body.kv_heads), ("value", body.kv_heads):
        yield from _linear(f"{name}.{part}", heads * body.head_width, width, body.qkv_bias)
    yield from _linear(f"{name}.output", width, body.heads * body.head_width, body.output_bias)
    if body.qk_norm:
        yield from _norm(f"{name}.query_norm", norm, body.head_width)
        yield from _norm(f"{name}.key_norm", norm, body.head_width)


def _linear(name: str, outputs: int, inputs: int, bias: bool) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.weight", (outputs, inputs)
    if bias:
        yield f"{name}.bias", (outputs,)


def _norm(name: str, norm: Norm, width: int) -> Iterator[tuple[str, Shape]]:
    yield f"{name}.weight", (width,)
    if norm.kind == "layer":
        yield f"{name}.bias", (width,)

"""The shape of a neural model, apart from any checkpoint family or engine.

A Transformer's stack is an embedding, a list of residual sublayers and perhaps a final norm. A
family builds that list from a config, and an engine runs it. `tensor_shapes` names every weight.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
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
    offset: int = 0  # added to each position
    endpoint: bool = False  # as in fairseq, the slowest wave turns by exactly 1e-4 a position


@dataclass(frozen=True)
class RotaryScaling:
    """Slow rotations down by `factor`: all of them, or as Llama 3 does, the long waves only."""

    factor: float
    # Waves shorter than the first length keep their speed, and those up to the second are blended.
    wavelengths: tuple[float, float] | None = None


Divisors = tuple[float, ...]  # of each pair's frequency


@dataclass(frozen=True)
class LongRope:
    """A text of more than `length` tokens has other divisors, from its first position on."""

    length: int
    short: Divisors
    long: Divisors


@dataclass(frozen=True)
class RotaryPositions:
    theta: float
    scaling: RotaryScaling | Divisors | LongRope | None = None
    width: int | None = None  # how many of a head's first numbers turn, if not all
    amplitude: float = 1.0  # multiplies those that do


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
    qk_norm_whole: bool = field(default=False, kw_only=True)  # or on all heads' together

    @property
    def norm_widths(self) -> tuple[int, int]:
        """Of the query's norm and the key's."""
        heads = (self.heads, self.kv_heads) if self.qk_norm_whole else (1, 1)
        return heads[0] * self.head_width, heads[1] * self.head_width

    def tensor_shapes(self, name: str, width: int) -> Shapes:
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        for part, outputs in ("query", queries), ("key", keys), ("value", keys):
            yield from _linear(f"{name}.{part}", outputs, width, self.qkv_bias)
        yield from _linear(f"{name}.output", width, queries, self.output_bias)
        for part, size in zip(("query", "key"), self.norm_widths, strict=True):
            yield from _norm(f"{name}.{part}_norm", self.qk_norm, size)


@dataclass(frozen=True)
class Attention(MultiHead):
    """Self-attention: causal in a decoder, and both ways in an encoder."""

    kind: ClassVar[str] = "attention"
    positions: RotaryPositions | RelativePositions | None = None
    window: int | None = None  # in a decoder: how many keys a query sees, its own included
    gated: bool = False  # the heads' outputs are multiplied by sigmoid(gate(x))

    @property
    def amplitude(self) -> float:
        return self.positions.amplitude if isinstance(self.positions, RotaryPositions) else 1.0

    def tensor_shapes(self, name: str, width: int) -> Shapes:
        yield from super().tensor_shapes(name, width)
        if self.gated:
            yield from _linear(f"{name}.gate", self.heads * self.head_width, width, self.qkv_bias)


@dataclass(frozen=True)
class CrossAttention(MultiHead):
    """A decoder's attention to the encoder's output."""

    kind: ClassVar[str] = "cross_attention"

    @classmethod
    def like(cls, attention: Attention) -> "CrossAttention":
        return cls(**{each.name: getattr(attention, each.name) for each in fields(cls)})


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


@dataclass(frozen=True)
class Convolution:
    """output(c * filter(b * h)), where input(x) is b, c and h, as in LFM2.

    The filter weighs each channel's last few values, the current one last.
    """

    kind: ClassVar[str] = "convolution"
    taps: int
    bias: bool

    def tensor_shapes(self, name: str, width: int) -> Shapes:
        yield from _linear(f"{name}.input", 3 * width, width, self.bias)
        yield f"{name}.filter.weight", (width, 1, self.taps)
        if self.bias:
            yield f"{name}.filter.bias", (width,)
        yield from _linear(f"{name}.output", width, width, self.bias)


@dataclass(frozen=True)
class LinearAttention:
    """The gated delta rule (Yang et al. 2025): each head keeps a matrix from keys to values.

    Queries, keys and values are silu(filter(qkv(x))), the first two scaled to length 1. At each
    token the matrix is multiplied by exp(-exp(decay_log) * softplus(decay(x) + decay_bias)). Then
    its value for the key moves towards the true one, by the share sigmoid(strength(x)). A head
    gives head_norm(the matrix's value for query / sqrt(key width)) * silu(gate(x)).
    """

    kind: ClassVar[str] = "linear_attention"
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    taps: int
    norm: Norm
    alternating: bool = False  # head i has key head i % key_heads; otherwise neighbours share one

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.heads * self.value_width

    def tensor_shapes(self, name: str, width: int) -> Shapes:
        values = self.heads * self.value_width
        yield f"{name}.qkv.weight", (self.channels, width)
        yield f"{name}.filter.weight", (self.channels, 1, self.taps)
        for part, outputs in ("gate", values), ("strength", self.heads), ("decay", self.heads):
            yield f"{name}.{part}.weight", (outputs, width)
        yield f"{name}.decay_bias", (self.heads,)
        yield f"{name}.decay_log", (self.heads,)
        yield from _norm(f"{name}.head_norm", self.norm, self.value_width)
        yield f"{name}.output.weight", (width, values)


Body = Attention | CrossAttention | FeedForward | Convolution | LinearAttention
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
    parallel: bool = False  # its body reads the x that the sublayer before it was given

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

    def first(self, kind: type[B]) -> B | None:
        return next((each.body for each in self.sublayers if isinstance(each.body, kind)), None)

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
    # Of the token table and the head's weight, if narrower. `widen` and `narrow` then convert.
    token_width: int | None = None

    @property
    def stacks(self) -> dict[str, Stack]:
        stacks = {"encoder": self.encoder, "decoder": self.decoder}
        return {name: stack for name, stack in stacks.items() if stack}

    @property
    def last_norm(self) -> str | None:
        """The prefix of the norm whose output the head's weight is applied to, if there is one."""
        if self.head and self.head.transform:
            return "head.norm"
        if self.token_width:
            return None
        *_, (name, stack) = self.stacks.items()
        if stack.final_norm:
            return f"{name}.final_norm"
        name, post_norm = stack.sublayers[-1].norms[-1]
        return name if post_norm else None

    @property
    def long_rope(self) -> LongRope | None:
        attentions = self.decoder.bodies(Attention) if self.decoder else ()
        scalings = (getattr(each.positions, "scaling", None) for each in attentions)
        return next((each for each in scalings if isinstance(each, LongRope)), None)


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
    token_width = spec.token_width if isinstance(spec, Transformer) else None
    yield "tokens", (spec.vocab_size, token_width or width)
    if token_width:
        yield "widen.weight", (width, token_width)
        yield "narrow.weight", (token_width, width)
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
        yield "head.weight", (spec.vocab_size, token_width or width)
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

"""A model's weights on the GPU, as prefill and decode use them. Activations are float32."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from nextok import spec
from nextok.checkpoints import tensors
from nextok.engines.positions import attention_positions, embedding_positions
from nextok.engines.protocol import unsupported
from nextok.engines.pytorch.layers import ACTIVATIONS
from nextok.errors import Option


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    shift: Tensor | None  # a layer norm has one, and an RMS norm none
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        if self.shift is None:
            return functional.rms_norm(x, self.gain.shape, self.gain, self.epsilon)
        return functional.layer_norm(x, self.gain.shape, self.gain, self.shift, self.epsilon)


@dataclass(frozen=True)
class Linear:
    """activation(norm(x) @ weight.T * scale + bias)"""

    weight: Tensor  # outputs x inputs
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: spec.Activation | None = None
    gated: bool = False  # the first half of the outputs is activated, and multiplies the second
    scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        return self.after_norm(self.norm(x) if self.norm else x)

    def after_norm(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype == torch.float32:
            sums = torch.mm(x, weight.T)
        else:  # a result in bfloat16 would round GPT-2's logits to halves
            sums = torch.mm(x.to(weight.dtype), weight.T, out_dtype=torch.float32)
        if self.scale != 1:
            sums *= self.scale
        if self.bias is not None:
            sums += self.bias
        if not self.activation:
            return sums
        if not self.gated:
            return ACTIVATIONS[self.activation](sums)
        gate, up = sums.chunk(2, -1)
        return ACTIVATIONS[self.activation](gate) * up


@dataclass(frozen=True)
class Loader:
    """Matrices take `dtype`, and everything else float32."""

    tensors: Mapping[str, tensors.Tensor]
    device: torch.device
    dtype: torch.dtype

    def floats(self, values: ArrayLike) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device).contiguous()

    def matrix(self, *names: str) -> Tensor:
        """One above the other. The host holds only a block of them at a time."""
        parts = [self.tensors[name] for name in names]
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        matrix, row = torch.empty(shape, dtype=self.dtype, device=self.device), 0
        for part in parts:
            for block in part.blocks():
                stored = torch.from_numpy(block)
                stored = stored if part.is_quantised else stored.view(getattr(torch, part.dtype))
                matrix[row : row + len(block)] = stored.to(self.device)
                row += len(block)
        return matrix

    def vector(self, *names: str) -> Tensor | None:
        """One after the other, or None if the model has none."""
        if names[0] not in self.tensors:
            return None
        return torch.cat([self.floats(self.tensors[name].values()) for name in names])

    def affine(self, name: str, *parts: str) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of several linear layers of one input."""
        weight = self.matrix(*(f"{name}.{part}.weight" for part in parts))
        return weight, self.vector(*(f"{name}.{part}.bias" for part in parts))

    def norm(self, name: str, norm: spec.Norm | None) -> Norm | None:
        if not norm:
            return None
        gain = self.floats(self.tensors[f"{name}.weight"].values())
        return Norm(gain, self.vector(f"{name}.bias"), norm.epsilon)


@dataclass(frozen=True)
class Embedding:
    tokens: Tensor
    scale: float = 1.0
    added: Tensor | None = None  # positions x width
    frequencies: Tensor | None = None  # of each kind of rotary positions, one after the other


@dataclass(frozen=True)
class Attention:
    shape: spec.MultiHead
    layer: int  # of the KV cache
    query_norm: Norm | None = None  # of each head
    key_norm: Norm | None = None
    bias: Tensor | None = None  # heads x offsets of a key from its query, with 0 in the middle
    cross_kv: Linear | None = None  # for cross-attention: keys and values from the encoder's output
    pairs: range = range(0)  # which of the embedding's frequencies turn its heads
    amplitude: float = 1.0
    window: int | None = None
    whole_norms: tuple[Norm, ...] = ()  # of all heads' queries, and of their keys

    def apply_whole_norms(self, projected: Tensor) -> Tensor:
        start = 0
        for norm in self.whole_norms:
            part = projected[:, start : (start := start + len(norm.gain))]
            part.copy_(norm(part))
        return projected


@dataclass(frozen=True)
class Sublayer:
    """x + output_norm(out_proj(in_proj(x))), with any attention between the two projections."""

    name: str
    in_proj: Linear
    attention: Attention | None
    out_proj: Linear
    output_norm: Norm | None
    post_norm: Norm | None
    residual_scale: float
    parallel: bool


class Stack:
    def __init__(self, model: spec.Transformer, name: str, tokens: Tensor, loader: Loader) -> None:
        self.name, stack = name, model.stacks[name]
        if feature := next(_unsupported_features(model, stack), None):
            raise unsupported("CUDA", feature, "use ", Option("device", "cpu"))
        self.attentions: dict[spec.MultiHead, Attention] = {}  # of each kind, without weights
        frequencies: list[float] = []
        for body in stack.bodies(spec.Attention):
            own, bias = attention_positions(model, name, body, loader.tensors)
            first = len(frequencies)
            frequencies += [] if own is None else own.tolist()
            self.attentions[body] = Attention(
                body,
                layer=0,
                bias=None if bias is None else loader.floats(bias),
                pairs=range(first, len(frequencies)),
                amplitude=body.amplitude,
                window=body.window,
            )
        added = embedding_positions(model, name, loader.tensors)
        self.embedding = Embedding(
            tokens,
            stack.embedding.scale,
            None if added is None else loader.floats(added),
            loader.floats(frequencies) if frequencies else None,
        )
        self.embedding_norm = loader.norm(f"{name}.embedding_norm", stack.embedding.norm)
        self.layers = stack.layers
        self.sublayers = [self._load(each, loader) for each in stack.sublayers]
        self.final_norm = loader.norm(f"{name}.final_norm", stack.final_norm)

    def _load(self, sublayer: spec.Sublayer, loader: Loader) -> Sublayer:
        name, body = sublayer.name, sublayer.body
        before, of_output, after = (loader.norm(*each) for each in sublayer.norms)
        rest = of_output, after, sublayer.residual_scale, sublayer.parallel
        if isinstance(body, spec.FeedForward):
            parts = ("gate", "up") if body.gated else ("up",)
            up = Linear(*loader.affine(name, *parts), before, body.activation, body.gated)
            return Sublayer(name, up, None, Linear(*loader.affine(name, "down")), *rest)
        assert isinstance(body, spec.MultiHead)
        if cross := isinstance(body, spec.CrossAttention):
            attention = Attention(body, 0, cross_kv=Linear(*loader.affine(name, "key", "value")))
        else:
            attention = self.attentions[body]
        query, key = (loader.norm(f"{name}.{part}_norm", body.qk_norm) for part in ("query", "key"))
        if query and key and body.qk_norm_whole:
            attention = replace(attention, layer=sublayer.layer, whole_norms=(query, key))
        else:
            attention = replace(attention, layer=sublayer.layer, query_norm=query, key_norm=key)
        in_proj = Linear(
            *loader.affine(name, "query", *(() if cross else ("key", "value"))), before
        )
        return Sublayer(name, in_proj, attention, Linear(*loader.affine(name, "output")), *rest)


def _unsupported_features(model: spec.Transformer, stack: spec.Stack) -> Iterator[str]:
    for sublayer in stack.sublayers:
        if type(sublayer.body) not in (spec.Attention, spec.CrossAttention, spec.FeedForward):
            yield f"{sublayer.body.kind} sublayers"
    if model.token_width:
        yield "an embedding that is narrower than its layers"
    if any(each.gated for each in stack.bodies(spec.Attention)):
        yield "gated attention"
    if any(each.qk_norm_whole for each in stack.bodies(spec.CrossAttention)):
        yield "cross-attention with one norm for all heads"
    # A slot of the KV cache has one shape.
    if len({(each.kv_heads, each.head_width) for each in stack.bodies(spec.MultiHead)}) != 1:
        yield "attention whose heads differ between sublayers"

"""A module for each kind of residual sublayer. Every `x` is batch x positions x width."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nextok import spec
from nextok.engines.protocol import unsupported

ACTIVATIONS: dict[spec.Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu_squared": lambda x: functional.relu(x).square(),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

Rotation = tuple[Tensor, Tensor]  # cosines and sines, positions x 1 x the width that turns
_DELTA_CHUNK = 64


class Context(NamedTuple):
    """What a stack's sublayers need beside x, worked out once for all of them.

    A mask is added to the scores, batch x heads x queries x keys: minus infinity hides a key.
    """

    causal: bool
    masks: dict[spec.MultiHead, Tensor | None]
    rotations: dict[spec.MultiHead, Rotation]
    memory: Tensor | None  # the encoder's output
    memory_mask: Tensor | None


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Its values come later, and until then it takes no memory."""


def make_norm(norm: spec.Norm | None, width: int) -> nn.Module:
    if not norm:
        return nn.Identity()
    return (nn.LayerNorm if norm.kind == "layer" else RMSNorm)(width, norm.epsilon)


def make_sublayer(sublayer: spec.Sublayer, width: int, dropout: float) -> "Sublayer":
    match body := sublayer.body:
        case spec.Attention():
            return Attention(sublayer, body, width, dropout)
        case spec.CrossAttention():
            return CrossAttention(sublayer, body, width, dropout)
        case spec.FeedForward():
            return FeedForward(sublayer, body, width, dropout)
        case spec.Convolution():
            return Convolution(sublayer, body, width, dropout)
        case spec.LinearAttention():
            return LinearAttention(sublayer, body, width, dropout)
    raise unsupported("PyTorch", f"{body.kind} sublayers")


class Sublayer(nn.Module):
    """The norms and the residual sum, around the `body` of a subclass."""

    body: Callable[..., Tensor]

    def __init__(self, sublayer: spec.Sublayer, width: int, dropout: float) -> None:
        super().__init__()
        self.norms = [make_norm(norm, width) for _, norm in sublayer.norms]
        for (name, norm), module in zip(sublayer.norms, self.norms, strict=True):
            if norm:
                self.add_module(name.removeprefix(f"{sublayer.name}."), module)
        self.residual_scale, self.dropout = sublayer.residual_scale, Dropout(dropout)

    def forward(self, x: Tensor, read: Tensor, context: Context) -> Tensor:
        """The body reads `read`, which is x but in a parallel layer."""
        pre_norm, output_norm, post_norm = self.norms
        update = output_norm(self.body(for_matmul(pre_norm(read)), context))
        return post_norm(x.add(self.dropout(update), alpha=self.residual_scale))


class FeedForward(Sublayer):
    def __init__(
        self, sublayer: spec.Sublayer, body: spec.FeedForward, width: int, dropout: float
    ) -> None:
        super().__init__(sublayer, width, dropout)
        self.gate = Linear(width, body.width, body.bias) if body.gated else None
        self.up = Linear(width, body.width, body.bias)
        self.down = Linear(body.width, width, body.bias)
        self.activation = ACTIVATIONS[body.activation]

    def body(self, x: Tensor, context: Context) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class _MultiHead(Sublayer):
    """Each head gives each position softmax(query . keys * scale + mask) . values."""

    def __init__(
        self, sublayer: spec.Sublayer, body: spec.MultiHead, width: int, dropout: float
    ) -> None:
        super().__init__(sublayer, width, dropout)
        self.spec = body
        self.query = Linear(width, body.heads * body.head_width, body.qkv_bias)
        self.key = Linear(width, body.kv_heads * body.head_width, body.qkv_bias)
        self.value = Linear(width, body.kv_heads * body.head_width, body.qkv_bias)
        self.output = Linear(body.heads * body.head_width, width, body.output_bias)
        self.query_norm, self.key_norm = (make_norm(body.qk_norm, n) for n in body.norm_widths)

    def attend(
        self,
        x: Tensor,
        attended: Tensor,
        mask: Tensor | None,
        causal: bool = False,
        rotation: Rotation | None = None,
    ) -> Tensor:
        by_head = -1, self.spec.head_width  # gives batch x positions x heads x head width
        of_query, of_key = self.spec.norm_widths
        query = self.query_norm(self.query(x).unflatten(-1, (-1, of_query)))
        key = self.key_norm(self.key(attended).unflatten(-1, (-1, of_key)))
        if self.spec.qk_norm_whole:
            query, key = (each.flatten(2).unflatten(-1, by_head) for each in (query, key))
        value = self.value(attended).unflatten(-1, by_head)
        if rotation:
            query, key = rotate(query, rotation), rotate(key, rotation)
        heads = functional.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            mask,
            is_causal=causal,
            scale=self.spec.scale,
            enable_gqa=self.spec.kv_heads < self.spec.heads,
        )
        return heads.transpose(1, 2).flatten(2)


class Attention(_MultiHead):
    def __init__(
        self, sublayer: spec.Sublayer, body: spec.Attention, width: int, dropout: float
    ) -> None:
        super().__init__(sublayer, body, width, dropout)
        self.gate = Linear(width, self.query.out_features, body.qkv_bias) if body.gated else None

    def body(self, x: Tensor, context: Context) -> Tensor:
        mask = context.masks[self.spec]
        causal = context.causal and mask is None  # a decoder's mask hides the future itself
        mixed = self.attend(x, x, mask, causal, context.rotations.get(self.spec))
        return self.output(mixed if self.gate is None else mixed * self.gate(x).sigmoid())


class CrossAttention(_MultiHead):
    def body(self, x: Tensor, context: Context) -> Tensor:
        assert context.memory is not None
        return self.output(self.attend(x, context.memory, context.memory_mask))


class Filter(nn.Conv1d):
    """Each channel's weighted sum of its own last few values."""

    def __init__(self, channels: int, taps: int, bias: bool) -> None:
        super().__init__(channels, channels, taps, padding=taps - 1, groups=channels, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT)[..., : x.shape[1]].mT


class Convolution(Sublayer):
    def __init__(
        self, sublayer: spec.Sublayer, body: spec.Convolution, width: int, dropout: float
    ) -> None:
        super().__init__(sublayer, width, dropout)
        self.input = Linear(width, 3 * width, body.bias)
        self.filter = Filter(width, body.taps, body.bias)
        self.output = Linear(width, width, body.bias)

    def body(self, x: Tensor, context: Context) -> Tensor:
        before, after, values = self.input(x).chunk(3, -1)
        return self.output(after * self.filter(before * values))


class LinearAttention(Sublayer):
    def __init__(
        self, sublayer: spec.Sublayer, body: spec.LinearAttention, width: int, dropout: float
    ) -> None:
        super().__init__(sublayer, width, dropout)
        self.spec, values = body, body.heads * body.value_width
        self.qkv = Linear(width, body.channels, bias=False)
        self.filter = Filter(body.channels, body.taps, bias=False)
        self.gate = Linear(width, values, bias=False)
        self.strength = Linear(width, body.heads, bias=False)
        self.decay = Linear(width, body.heads, bias=False)
        self.decay_bias = nn.Parameter(torch.empty(body.heads))
        self.decay_log = nn.Parameter(torch.empty(body.heads))
        self.head_norm = make_norm(body.norm, body.value_width)
        self.output = Linear(values, width, bias=False)

    def body(self, x: Tensor, context: Context) -> Tensor:
        body, keys = self.spec, 2 * self.spec.key_heads * self.spec.key_width
        filtered = functional.silu(self.filter(self.qkv(x))).float()
        both = filtered[..., :keys].unflatten(-1, (2, body.key_heads, -1))
        both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        head = torch.arange(body.heads, device=x.device)
        shared = head % body.key_heads if body.alternating else head * body.key_heads // body.heads
        query, key = both.index_select(3, shared).unbind(2)
        value = filtered[..., keys:].unflatten(-1, (body.heads, -1))
        strength = self.strength(x).float().sigmoid()[..., None]
        decay = -self.decay_log.exp() * functional.softplus(self.decay(x).float() + self.decay_bias)
        parts = query * body.key_width**-0.5, key, value, strength, decay[..., None]
        with torch.autocast(x.device.type, enabled=False):
            recalled = _delta_rule(*(part.transpose(1, 2) for part in parts)).transpose(1, 2)
        return self.output(self.head_norm(recalled).flatten(2) * functional.silu(self.gate(x)))


def _delta_rule(query: Tensor, key: Tensor, *others: Tensor) -> Tensor:
    """The others are values, strengths and log decays. All are batch x heads x positions x width.

    Within a chunk, each token's correction depends linearly on the earlier ones, so one triangular
    solve finds them all. Only the matrix passes from chunk to chunk.
    """
    matrix, results = key.new_zeros(*key.shape[:2], key.shape[3], others[0].shape[3]), []
    chunks = (each.split(_DELTA_CHUNK, 2) for each in (query, key, *others))
    for queries, keys, values, strengths, decays in zip(*chunks, strict=True):
        total = decays.cumsum(2)
        fading = (total - total.mT).tril().exp().tril()  # from each token to each later one
        errors = strengths * (values - total.exp() * keys @ matrix)
        corrections = torch.linalg.solve_triangular(
            strengths * (keys @ keys.mT) * fading, errors, upper=False, unitriangular=True
        )
        results.append(total.exp() * queries @ matrix + (queries @ keys.mT) * fading @ corrections)
        last = total[:, :, -1:]
        matrix = last.exp() * matrix + (keys * (last - total).exp()).mT @ corrections
    return torch.cat(results, 2)


def make_rotation(positions: Tensor, frequencies: Tensor, amplitude: float) -> Rotation:
    angles = positions[:, None, None] * frequencies
    cosines, sines = for_matmul(angles.cos() * amplitude), for_matmul(angles.sin() * amplitude)
    return cosines.repeat(1, 1, 2), torch.cat([-sines, sines], -1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn the pairs of numbers that lie half a head apart, so that scores depend on distance."""
    cosines, sines = rotation
    if (width := cosines.shape[-1]) < x.shape[-1]:
        return torch.cat([rotate(x[..., :width], rotation), x[..., width:]], -1)
    return torch.addcmul(x * cosines, x.roll(x.shape[-1] // 2, -1), sines)


def for_matmul(x: Tensor) -> Tensor:
    """Under autocast, each matmul would otherwise make its own narrow copy, and keep it."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


# PyTorch's own dropout and RMS norm take longer on a CPU than a small model's matmuls do.
class Dropout(nn.Dropout):
    """On the CPU, one 64-bit random number decides four units, rather than one."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape).to(x.dtype)
        return x * draws.ge_((self.p - 0.5) * 2**16).div_(1 - self.p)


class RMSNorm(nn.RMSNorm):
    """x / sqrt(mean(x^2) + epsilon) * weight"""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == self.weight.dtype:
            return _RMSNorm.apply(x, self.weight, self.eps)
        # The kernel sums in float32 anyway. Autocast would double what it reads and writes.
        with torch.autocast(x.device.type, enabled=False):
            return torch.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class _RMSNorm(torch.autograd.Function):
    """Borrows the layer norm's fused gradient, and takes back its term for the centring."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        factor = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        context.save_for_backward(x, weight, factor)
        return (x * factor).mul_(weight)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, factor = context.saved_tensors
        gradient, mean = outer[0].contiguous(), torch.zeros_like(factor)
        wanted = [True, context.needs_input_grad[1], False]
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, mean, factor, weight, None, wanted
        )
        return of_x.add_((gradient @ weight)[..., None] * factor / len(weight)), of_weight, None

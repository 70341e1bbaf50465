"""A module for each kind of residual sublayer. Every `x` is batch x positions x width."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nextok import spec
from nextok.engines.protocol import unsupported
from nextok.engines.pytorch import fused

ACTIVATIONS: dict[spec.Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu_squared": lambda x: functional.relu(x).square(),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

_DELTA_CHUNK = 64


class Rotation(NamedTuple):
    cosines: Tensor  # positions x pairs
    sines: Tensor
    of_own: Tensor  # what a number, and its partner, are multiplied by: positions x 1 x 2 pairs
    of_partner: Tensor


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
        if isinstance(self.norms[0], RMSNorm):
            self.norms[0].feeds_matmuls = True
        self.residual_scale, self.dropout = sublayer.residual_scale, Dropout(dropout)

    def forward(self, x: Tensor, read: Tensor, context: Context) -> Tensor:
        """The body reads `read`, which is x but in a parallel layer."""
        pre_norm, output_norm, post_norm = self.norms
        update = output_norm(self.body(for_matmul(pre_norm(read)), context))
        return post_norm(self.dropout.added(x, update, self.residual_scale))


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
        gate, up = self.gate(x), self.up(x)
        if self.activation is functional.silu and fused.supports(gate):
            return self.down(fused.SwiGLU.apply(gate, up))
        return self.down(self.activation(gate) * up)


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
        body, norm = self.spec, self.spec.qk_norm
        query, key, value = self.query(x), self.key(attended), self.value(attended)
        is_fused = fused.supports(query)
        fuses_norm = is_fused and norm and norm.kind == "rms" and not body.qk_norm_whole
        if norm and not fuses_norm:
            query = self.query_norm(query.unflatten(-1, (-1, body.norm_widths[0]))).flatten(2)
            key = self.key_norm(key.unflatten(-1, (-1, body.norm_widths[1]))).flatten(2)
        by_head = -1, body.head_width  # gives batch x positions x heads x head width
        query, key, value = (each.unflatten(-1, by_head) for each in (query, key, value))
        if is_fused:
            norms = (
                torch.stack([*self.query_norm.parameters(), *self.key_norm.parameters()])
                if fuses_norm
                else None
            )
            angles = rotation[:2] if rotation else (None, None)
            settings = body.scale, norm.epsilon if norm else 0, causal
            return fused.Attention.apply(
                query, key, value, mask, norms, *angles, *settings
            ).flatten(2)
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
    angles = positions[:, None] * frequencies
    cosines, sines = angles.cos() * amplitude, angles.sin() * amplitude
    spread = cosines.repeat(1, 2), torch.cat([-sines, sines], -1)
    return Rotation(cosines, sines, *(for_matmul(each)[:, None] for each in spread))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn the pairs of numbers that lie half a head apart, so that scores depend on distance."""
    if (width := rotation.of_own.shape[-1]) < x.shape[-1]:
        return torch.cat([rotate(x[..., :width], rotation), x[..., width:]], -1)
    return torch.addcmul(x * rotation.of_own, x.roll(x.shape[-1] // 2, -1), rotation.of_partner)


def matmul_dtype(x: Tensor) -> torch.dtype:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def for_matmul(x: Tensor) -> Tensor:
    """Under autocast, each matmul would otherwise make its own narrow copy, and keep it."""
    return x.to(matmul_dtype(x))


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.p and fused.supports(x):
            return fused.Residual.apply(None, x, 1, self.p)
        return super().forward(x)

    def added(self, x: Tensor, update: Tensor, scale: float) -> Tensor:
        if fused.supports(x):
            return fused.Residual.apply(x, update, scale, self.p * self.training)
        return x.add(self(update), alpha=scale)


class RMSNorm(nn.RMSNorm):
    """x / sqrt(mean(x^2) + epsilon) * weight"""

    feeds_matmuls = False  # so that it may as well give their type

    def forward(self, x: Tensor) -> Tensor:
        if fused.supports(x):
            dtype = matmul_dtype(x) if self.feeds_matmuls else x.dtype
            return fused.RMSNorm.apply(x, self.weight, self.eps, dtype)
        # The kernel sums in float32 anyway. Autocast would double what it reads and writes.
        with torch.autocast(x.device.type, enabled=False):
            return torch.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)

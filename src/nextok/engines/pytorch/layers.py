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

Rotation = tuple[Tensor, Tensor]  # cosines and sines, positions x 1 x head width


class Context(NamedTuple):
    """What a stack's sublayers need beside x, worked out once for all of them.

    A mask is added to the scores, batch x heads x queries x keys: minus infinity hides a key.
    """

    causal: bool
    masks: dict[spec.MultiHead, Tensor | None]
    rotations: dict[spec.MultiHead, Rotation]
    memory: Tensor | None  # the encoder's output
    memory_mask: Tensor | None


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

    def forward(self, x: Tensor, context: Context) -> Tensor:
        pre_norm, output_norm, post_norm = self.norms
        update = output_norm(self.body(for_matmul(pre_norm(x)), context))
        return post_norm(x.add(self.dropout(update), alpha=self.residual_scale))


class FeedForward(Sublayer):
    def __init__(
        self, sublayer: spec.Sublayer, body: spec.FeedForward, width: int, dropout: float
    ) -> None:
        super().__init__(sublayer, width, dropout)
        self.gate = nn.Linear(width, body.width, body.bias) if body.gated else None
        self.up = nn.Linear(width, body.width, body.bias)
        self.down = nn.Linear(body.width, width, body.bias)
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
        self.query = nn.Linear(width, body.heads * body.head_width, body.qkv_bias)
        self.key = nn.Linear(width, body.kv_heads * body.head_width, body.qkv_bias)
        self.value = nn.Linear(width, body.kv_heads * body.head_width, body.qkv_bias)
        self.output = nn.Linear(body.heads * body.head_width, width, body.output_bias)
        self.query_norm = make_norm(body.qk_norm, body.head_width)
        self.key_norm = make_norm(body.qk_norm, body.head_width)

    def attend(
        self,
        x: Tensor,
        attended: Tensor,
        mask: Tensor | None,
        causal: bool = False,
        rotation: Rotation | None = None,
    ) -> Tensor:
        by_head = -1, self.spec.head_width  # gives batch x positions x heads x head width
        query = self.query_norm(self.query(x).unflatten(-1, by_head))
        key = self.key_norm(self.key(attended).unflatten(-1, by_head))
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
        return self.output(heads.transpose(1, 2).flatten(2))


class Attention(_MultiHead):
    def body(self, x: Tensor, context: Context) -> Tensor:
        mask = context.masks[self.spec]
        causal = context.causal and mask is None  # a decoder's mask hides the future itself
        return self.attend(x, x, mask, causal, context.rotations.get(self.spec))


class CrossAttention(_MultiHead):
    def body(self, x: Tensor, context: Context) -> Tensor:
        assert context.memory is not None
        return self.attend(x, context.memory, context.memory_mask)


def make_rotation(positions: Tensor, frequencies: Tensor) -> Rotation:
    angles = positions[:, None, None] * frequencies
    cosines, sines = for_matmul(angles.cos()), for_matmul(angles.sin())
    return cosines.repeat(1, 1, 2), torch.cat([-sines, sines], -1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn the pairs of numbers that lie half a head apart, so that scores depend on distance."""
    cosines, sines = rotation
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
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, mean, factor, weight, None, [True, True, False]
        )
        return of_x.add_((gradient @ weight)[..., None] * factor / len(weight)), of_weight, None

"""The two kinds of residual sublayer. Every `x` is batch x positions x width."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from nextok import spec
from nextok.engines.pytorch.shortcuts import Dropout, RMSNorm, for_products

ACTIVATIONS: dict[spec.Activation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu_squared": lambda x: functional.relu(x).square(),
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

Rotation = tuple[Tensor, Tensor]  # cosines and sines, positions x 1 x head width


def make_norm(norm: spec.Norm, width: int) -> nn.Module:
    return (nn.LayerNorm if norm.kind == "layer" else RMSNorm)(width, norm.epsilon)


class Sublayer(nn.Module):
    """Add and norm, around the `body` of a subclass."""

    body: Callable[..., Tensor]

    def __init__(self, stack: spec.Stack, width: int, dropout: float) -> None:
        super().__init__()
        self.norm, self.norm_first = make_norm(stack.norm, width), stack.norm_first
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, **context: object) -> Tensor:
        read = for_products(self.norm(x) if self.norm_first else x)
        x = x + self.dropout(self.body(read, **context))
        return x if self.norm_first else self.norm(x)


class FeedForward(Sublayer):
    """Works on each position alone."""

    def __init__(self, stack: spec.Stack, width: int, dropout: float) -> None:
        super().__init__(stack, width, dropout)
        shape = stack.feed_forward
        self.gate = nn.Linear(width, shape.width, shape.bias) if shape.gated else None
        self.up = nn.Linear(width, shape.width, shape.bias)
        self.down = nn.Linear(shape.width, width, shape.bias)
        self.activation = ACTIVATIONS[shape.activation]

    def body(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Attention(Sublayer):
    """Each head gives each position softmax(query . keys * scale + mask) . values."""

    def __init__(self, stack: spec.Stack, width: int, dropout: float) -> None:
        super().__init__(stack, width, dropout)
        self.shape = shape = stack.attention
        self.query = nn.Linear(width, shape.heads * shape.head_width, shape.qkv_bias)
        self.key = nn.Linear(width, shape.kv_heads * shape.head_width, shape.qkv_bias)
        self.value = nn.Linear(width, shape.kv_heads * shape.head_width, shape.qkv_bias)
        self.output = nn.Linear(shape.heads * shape.head_width, width, shape.output_bias)
        self.query_norm, self.key_norm = (
            make_norm(stack.norm, shape.head_width) if shape.qk_norm else nn.Identity()
            for _ in range(2)
        )

    def body(
        self,
        x: Tensor,
        mask: Tensor | None,
        causal: bool = False,
        rotation: Rotation | None = None,
        memory: Tensor | None = None,
    ) -> Tensor:
        """With `memory`, an encoder's output, this is cross-attention. Otherwise x attends to x.

        `mask` is added to the scores: minus infinity hides a key. `causal` hides all later ones.
        """
        attended = x if memory is None else memory
        by_head = -1, self.shape.head_width  # gives batch x positions x heads x head width
        query = self.query_norm(self.query(x).unflatten(-1, by_head))
        key = self.key_norm(self.key(attended).unflatten(-1, by_head))
        value = self.value(attended).unflatten(-1, by_head)
        if rotation:
            query, key = rotate(query, rotation), rotate(key, rotation)
        mixed = functional.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            mask,
            is_causal=causal,
            scale=self.shape.scale,
            enable_gqa=self.shape.kv_heads < self.shape.heads,
        )
        return self.output(mixed.transpose(1, 2).flatten(2))


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn the pairs of numbers that lie half a head apart, so that scores depend on distance."""
    cosines, sines = rotation
    return torch.addcmul(x * cosines, x.roll(x.shape[-1] // 2, -1), sines)

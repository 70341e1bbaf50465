"""A Transformer from its spec. The parameters have the names of `spec.tensor_shapes`."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from nextok import spec
from nextok.engines.positions import relative_buckets, rotary_frequencies, sinusoids
from nextok.engines.pytorch.shortcuts import Dropout, for_products
from nextok.engines.pytorch.sublayers import (
    ACTIVATIONS,
    Attention,
    FeedForward,
    Rotation,
    make_norm,
)


class Transformer(nn.Module):
    def __init__(self, model: spec.Transformer, dropout: float = 0) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(model.vocab_size, model.width))
        self.encoder = Stack(model, "encoder", dropout) if model.encoder else None
        self.decoder = Stack(model, "decoder", dropout) if model.decoder else None
        self.head = Head(model, model.head) if model.head else None

    def forward(
        self, ids: Tensor, source: Tensor | None = None, visible: Tensor | None = None
    ) -> Tensor:
        """The final hidden vectors of `ids`, which are batch x positions.

        `visible` is false at the padding of what the encoder reads: the source, or else `ids`. A
        decoder's own padding comes last, where no real token can see it.
        """
        x = functional.embedding(ids, self.tokens)
        # batch x heads x queries x keys
        mask = None if visible is None else visible.float().log()[:, None, None, :]
        if source is None:
            return self.get_submodule("decoder" if self.decoder else "encoder")(x, mask)
        assert self.encoder and self.decoder
        memory = for_products(self.encoder(functional.embedding(source, self.tokens), mask))
        return self.decoder(x, memory=memory, memory_mask=mask)

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, weight and bias whose `linear` is the logits."""
        head = self.head
        assert head is not None
        return head(hidden), self.tokens if head.weight is None else head.weight, head.bias


class Stack(nn.Module):
    """An encoder or a decoder: positions, then blocks of sublayers."""

    table: Tensor  # what is fixed about the positions: sinusoids, frequencies or buckets

    def __init__(self, model: spec.Transformer, name: str, dropout: float) -> None:
        super().__init__()
        self.shape = stack = model.stacks[name]
        self.causal, width = name == "decoder", model.width
        match positions := stack.positions:
            case spec.LearnedPositions(offset):
                self.positions = nn.Parameter(torch.empty(offset + model.context_length, width))
            case spec.SinusoidalPositions():
                self._keep_table(sinusoids(positions, model.context_length, width))
            case spec.RotaryPositions():
                self._keep_table(rotary_frequencies(positions, stack.attention.head_width))
            case spec.RelativePositions(buckets, max_distance):
                reach = min(max_distance, model.context_length)
                self._keep_table(relative_buckets(positions, reach, self.causal))
                self.relative_bias = nn.Parameter(torch.empty(buckets, stack.attention.heads))
        if stack.token_types:
            self.token_types = nn.Parameter(torch.empty(stack.token_types, width))
        self.embedding_norm = (
            make_norm(stack.norm, width) if stack.embedding_norm else nn.Identity()
        )
        self.dropout = Dropout(dropout)
        self.blocks = [nn.ModuleDict() for _ in range(stack.layers)]
        for layer, block in enumerate(self.blocks):
            block["attention"] = Attention(stack, width, dropout)
            if self.causal and model.encoder:
                block["cross_attention"] = Attention(stack, width, dropout)
            block["feed_forward"] = FeedForward(stack, width, dropout)
            self.add_module(str(layer), block)
        self.final_norm = make_norm(stack.norm, width) if stack.norm_first else nn.Identity()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> Tensor:
        if self.shape.embedding_scale != 1:
            x = x * self.shape.embedding_scale
        length, rotation = x.shape[1], None
        match self.shape.positions:
            case spec.LearnedPositions(offset):
                x = x + self.positions[offset : offset + length]
            case spec.SinusoidalPositions():
                x = x + self.table[:length]
            case spec.RotaryPositions():
                rotation = self._rotation(length)
            case spec.RelativePositions():
                bias = self._distance_bias(length)
                mask = bias if mask is None else mask + bias
        if self.shape.token_types:
            x = x + self.token_types[0]
        x = self.dropout(self.embedding_norm(x))
        for block in self.blocks:
            causal = self.causal and mask is None  # a decoder's mask hides the future itself
            x = block["attention"](x, mask=mask, causal=causal, rotation=rotation)
            if memory is not None:
                x = block["cross_attention"](x, mask=memory_mask, memory=memory)
            x = block["feed_forward"](x)
        return self.final_norm(x)

    def _keep_table(self, values: ArrayLike) -> None:
        self.register_buffer("table", torch.tensor(values), persistent=False)

    def _rotation(self, length: int) -> Rotation:
        angles = torch.arange(length, device=self.table.device)[:, None, None] * self.table
        cosines, sines = for_products(angles.cos()), for_products(angles.sin())
        return cosines.repeat(1, 1, 2), torch.cat([-sines, sines], -1)

    def _distance_bias(self, length: int) -> Tensor:
        """1 x heads x queries x keys"""
        places, reach = torch.arange(length, device=self.table.device), len(self.table) // 2
        offsets = places - places[:, None]
        buckets = self.table[offsets.clamp(-reach, reach) + reach]
        # A GPU's fused attention takes a mask only if its keys lie side by side.
        bias = functional.embedding(buckets, self.relative_bias).movedim(-1, 0).contiguous()
        return (bias.masked_fill(offsets > 0, -torch.inf) if self.causal else bias)[None]


class Head(nn.Module):
    """Its `forward` is what comes before the product with the vocabulary's weight."""

    def __init__(self, model: spec.Transformer, head: spec.Head) -> None:
        super().__init__()
        self.shape, width = head, model.width
        if head.transform:
            *_, stack = model.stacks.values()
            self.transform, self.norm = nn.Linear(width, width), make_norm(stack.norm, width)
        self.weight = None if head.tied else nn.Parameter(torch.empty(model.vocab_size, width))
        self.bias = nn.Parameter(torch.empty(model.vocab_size)) if head.bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.shape.transform:
            x = self.norm(ACTIVATIONS[self.shape.transform](self.transform(x)))
        return x * self.shape.scale

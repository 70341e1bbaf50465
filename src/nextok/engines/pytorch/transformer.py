"""A Transformer from its spec. The parameters have the names of `spec.tensor_shapes`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nextok import spec
from nextok.engines.positions import relative_buckets, rotary_frequencies, sinusoids
from nextok.engines.pytorch.shortcuts import Dropout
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
        self, ids: Tensor, source: Tensor | None = None, source_mask: Tensor | None = None
    ) -> Tensor:
        """The final hidden vectors of `ids`, which are batch x positions.

        `source_mask` is false at the padding of a source. A decoder's own padding comes last, where
        no real token can see it.
        """
        x = functional.embedding(ids, self.tokens)
        if source is None or source_mask is None:
            return self.get_submodule("decoder" if self.decoder else "encoder")(x)
        assert self.encoder and self.decoder
        mask = source_mask.float().log()[:, None, None, :]  # batch x heads x queries x keys
        memory = self.encoder(functional.embedding(source, self.tokens), mask)
        return self.decoder(x, memory=memory, memory_mask=mask)

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, weight and bias whose `linear` is the logits."""
        head = self.head
        assert head is not None
        return head(hidden), self.tokens if head.weight is None else head.weight, head.bias


class Stack(nn.Module):
    """An encoder or a decoder: positions, then blocks of sublayers."""

    def __init__(self, model: spec.Transformer, name: str, dropout: float) -> None:
        super().__init__()
        self.shape = stack = model.stacks[name]
        self.causal, width = name == "decoder", model.width
        match stack.positions:
            case spec.LearnedPositions(offset):
                self.positions = nn.Parameter(torch.empty(offset + model.context_length, width))
            case spec.RelativePositions(buckets):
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
        length, width = x.shape[1:]
        rotation = None
        match positions := self.shape.positions:
            case spec.LearnedPositions(offset):
                x = x + self.positions[offset : offset + length]
            case spec.SinusoidalPositions():
                x = x + x.new_tensor(sinusoids(positions, length, width))
            case spec.RotaryPositions():
                rotation = self._rotation(positions, length, x.device)
            case spec.RelativePositions():
                bias = self._distance_bias(positions, length, x.device)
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

    def _rotation(
        self, positions: spec.RotaryPositions, length: int, device: torch.device
    ) -> Rotation:
        frequencies = rotary_frequencies(positions, self.shape.attention.head_width)
        places = torch.arange(length, device=device)[:, None, None]
        angles = places * torch.tensor(frequencies, device=device)
        return angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)

    def _distance_bias(
        self, positions: spec.RelativePositions, length: int, device: torch.device
    ) -> Tensor:
        """1 x heads x queries x keys"""
        buckets = torch.tensor(relative_buckets(positions, length, self.causal), device=device)
        places = torch.arange(length, device=device)
        offsets = places - places[:, None]
        bias = functional.embedding(buckets[offsets + length], self.relative_bias).movedim(-1, 0)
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

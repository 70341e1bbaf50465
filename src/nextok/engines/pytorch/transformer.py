"""A Transformer from its spec. The parameters have the names of `spec.tensor_shapes`."""

from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.nn import functional

from nextok import spec
from nextok.engines.positions import relative_buckets, rotary_frequencies, sinusoids
from nextok.engines.pytorch.shortcuts import Dropout, for_products
from nextok.engines.pytorch.sublayers import (
    ACTIVATIONS,
    Context,
    Rotation,
    make_norm,
    make_sublayer,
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
    """An encoder or a decoder."""

    sinusoids: Tensor

    def __init__(self, model: spec.Transformer, name: str, dropout: float) -> None:
        super().__init__()
        self.spec = stack = model.stacks[name]
        self.causal, width, length = name == "decoder", model.width, model.context_length
        match positions := stack.embedding.positions:
            case spec.LearnedPositions(offset):
                self.positions = nn.Parameter(torch.empty(offset + length, width))
            case spec.SinusoidalPositions():
                table = torch.tensor(sinusoids(positions, length, width))
                self.register_buffer("sinusoids", table, persistent=False)
        for table_name, shape in stack.relative_tables.items():
            self.register_parameter(table_name, nn.Parameter(torch.empty(shape)))
        if stack.embedding.token_types:
            self.token_types = nn.Parameter(torch.empty(stack.embedding.token_types, width))
        self.embedding_norm = make_norm(stack.embedding.norm, width)
        self.dropout = Dropout(dropout)

        self.attentions = stack.bodies(spec.Attention)
        self.attention_positions = nn.ModuleList(
            _AttentionPositions(each, length, self.causal) for each in self.attentions
        )
        self.sublayers = [make_sublayer(each, width, dropout) for each in stack.sublayers]
        layers: dict[str, nn.ModuleDict] = defaultdict(nn.ModuleDict)
        for sublayer, module in zip(stack.sublayers, self.sublayers, strict=True):
            _, layer, kind = sublayer.name.split(".")
            layers[layer][kind] = module
        for layer, modules in layers.items():
            self.add_module(layer, modules)
        self.final_norm = make_norm(stack.final_norm, width)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> Tensor:
        x, length = self._embed(x), x.shape[1]
        context = Context(
            self.causal, dict.fromkeys(self.attentions, mask), {}, memory, memory_mask
        )
        for body, positions in zip(self.attentions, self.attention_positions, strict=True):
            assert isinstance(positions, _AttentionPositions)
            match body.positions:
                case spec.RotaryPositions():
                    context.rotations[body] = positions.rotation(length)
                case spec.RelativePositions(table=table):
                    bias = positions.bias(length, getattr(self, table))
                    context.masks[body] = bias if mask is None else mask + bias
        for sublayer in self.sublayers:
            x = sublayer(x, context)
        return self.final_norm(x)

    def _embed(self, x: Tensor) -> Tensor:
        embedding, length = self.spec.embedding, x.shape[1]
        if embedding.scale != 1:
            x = x * embedding.scale
        match embedding.positions:
            case spec.LearnedPositions(offset):
                x = x + self.positions[offset : offset + length]
            case spec.SinusoidalPositions():
                x = x + self.sinusoids[:length]
        if embedding.token_types:
            x = x + self.token_types[0]
        return self.dropout(self.embedding_norm(x))


class _AttentionPositions(nn.Module):
    table: Tensor  # rotary frequencies, or the bucket of each distance

    def __init__(self, attention: spec.Attention, context_length: int, causal: bool) -> None:
        super().__init__()
        self.causal, table = causal, None
        match positions := attention.positions:
            case spec.RotaryPositions():
                table = torch.tensor(rotary_frequencies(positions, attention.head_width))
            case spec.RelativePositions(_, max_distance):
                reach = min(max_distance, context_length)
                table = torch.tensor(relative_buckets(positions, reach, causal))
        self.register_buffer("table", table, persistent=False)

    def rotation(self, length: int) -> Rotation:
        angles = torch.arange(length, device=self.table.device)[:, None, None] * self.table
        cosines, sines = for_products(angles.cos()), for_products(angles.sin())
        return cosines.repeat(1, 1, 2), torch.cat([-sines, sines], -1)

    def bias(self, length: int, by_bucket: Tensor) -> Tensor:
        """1 x heads x queries x keys"""
        places, reach = torch.arange(length, device=self.table.device), len(self.table) // 2
        offsets = places - places[:, None]
        buckets = self.table[offsets.clamp(-reach, reach) + reach]
        # A GPU's fused attention takes a mask only if its keys lie side by side.
        bias = functional.embedding(buckets, by_bucket).movedim(-1, 0).contiguous()
        return (bias.masked_fill(offsets > 0, -torch.inf) if self.causal else bias)[None]


class Head(nn.Module):
    """Its `forward` is what comes before the product with the vocabulary's weight."""

    def __init__(self, model: spec.Transformer, head: spec.Head) -> None:
        super().__init__()
        self.shape, width = head, model.width
        if head.transform:
            self.transform = nn.Linear(width, width)
            self.norm = make_norm(head.transform.norm, width)
        self.weight = None if head.tied else nn.Parameter(torch.empty(model.vocab_size, width))
        self.bias = nn.Parameter(torch.empty(model.vocab_size)) if head.bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.shape.transform:
            x = self.norm(ACTIVATIONS[self.shape.transform.activation](self.transform(x)))
        return x * self.shape.scale

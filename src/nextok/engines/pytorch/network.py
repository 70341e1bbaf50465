"""A spec as a PyTorch module, whose `parameters` have the names of `spec.tensor_shapes`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nextok import spec
from nextok.checkpoints import tensors
from nextok.engines.positions import for_long_texts, relative_buckets, rotary_frequencies, sinusoids
from nextok.engines.pytorch import fused
from nextok.engines.pytorch.layers import (
    ACTIVATIONS,
    Context,
    Dropout,
    Linear,
    for_matmul,
    make_norm,
    make_rotation,
    make_sublayer,
)


class Transformer(nn.Module):
    def __init__(self, model: spec.Transformer, dropout: float = 0) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(model.vocab_size, model.token_width or model.width))
        self.widen: nn.Module = nn.Identity()
        self.narrow: nn.Module = nn.Identity()
        if model.token_width:
            self.widen = Linear(model.token_width, model.width, bias=False)
            self.narrow = Linear(model.width, model.token_width, bias=False)
        self.encoder = Stack(model, "encoder", dropout) if model.encoder else None
        self.decoder = Stack(model, "decoder", dropout) if model.decoder else None
        self.head = Head(model, model.head) if model.head else None

    def forward(
        self, ids: Tensor, source: Tensor | None = None, visible: Tensor | None = None
    ) -> Tensor:
        """The final hidden vectors of `ids`, which are batch x positions.

        `visible` is false at the padding of the encoder's input: the source, or else `ids`. A
        decoder's own padding comes last, where no real token can see it.
        """
        x = self.widen(self._look_up(ids))
        # batch x heads x queries x keys
        mask = None if visible is None else visible.float().log()[:, None, None, :]
        if source is None:
            return self.get_submodule("decoder" if self.decoder else "encoder")(x, mask)
        assert self.encoder and self.decoder
        memory = for_matmul(self.encoder(self._look_up(source), mask))
        return self.decoder(x, memory=memory, memory_mask=mask)

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, weight and bias whose `linear` is the logits."""
        head = self.head
        assert head is not None
        weight = self.tokens if head.weight is None else head.weight
        return head(self.narrow(hidden)), weight, head.bias

    def _look_up(self, ids: Tensor) -> Tensor:
        vectors = functional.embedding(ids, self.tokens)
        return vectors.float() if vectors.itemsize == 2 else vectors  # as a frozen table may be


class Stack(nn.Module):
    """An encoder or a decoder."""

    sinusoids: Tensor
    recomputed = 0.0  # the share of sublayers that keep only their input for the backward pass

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

        self.longest_short = model.long_rope.length if model.long_rope else length
        self.attentions = stack.bodies(spec.Attention)
        for index, body in enumerate(self.attentions):
            match own := body.positions:
                case spec.RotaryPositions():
                    sides = own, cast(spec.RotaryPositions, for_long_texts(body).positions)
                    table = torch.tensor(
                        np.array([rotary_frequencies(each, body.head_width) for each in sides])
                    )
                case spec.RelativePositions(_, max_distance):
                    reach = min(max_distance, length)
                    table = torch.tensor(relative_buckets(own, reach, self.causal))
                case _:
                    continue
            self.register_buffer(f"attention_table_{index}", table, persistent=False)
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
        x, places = self._embed(x), torch.arange(x.shape[1], device=x.device)
        context = Context(
            self.causal, dict.fromkeys(self.attentions, mask), {}, memory, memory_mask
        )
        for index, body in enumerate(self.attentions):
            table: Any = getattr(self, f"attention_table_{index}", None)
            match body.positions:
                case spec.RotaryPositions():
                    context.rotations[body] = make_rotation(
                        places, table[int(len(places) > self.longest_short)], body.amplitude
                    )
                case spec.RelativePositions(table=name):
                    bias = self._relative_bias(places, table, getattr(self, name))
                    context.masks[body] = bias if mask is None else mask + bias
            if body.window and body.window < len(places):
                distances = places[:, None] - places
                seen = ((distances >= 0) & (distances < body.window)).float().log()
                earlier = context.masks[body]
                context.masks[body] = seen if earlier is None else earlier + seen
        read = x
        for index, module in enumerate(self.sublayers):
            inputs = x, read if self.spec.sublayers[index].parallel else x, context
            if self.training and index < self.recomputed * len(self.sublayers):
                x, read = checkpoint(module, *inputs, use_reentrant=False), x
            else:
                x, read = module(*inputs), x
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

    def _relative_bias(self, places: Tensor, buckets: Tensor, by_bucket: Tensor) -> Tensor:
        """1 x heads x queries x keys, from the bucket of each distance and each bucket's bias."""
        offsets, reach = places - places[:, None], len(buckets) // 2
        bias = functional.embedding(buckets[offsets.clamp(-reach, reach) + reach], by_bucket)
        # A GPU's fused attention takes a mask only if its keys lie side by side.
        bias = bias.movedim(-1, 0).contiguous()
        return (bias.masked_fill(offsets > 0, -torch.inf) if self.causal else bias)[None]


class Head(nn.Module):
    """Its `forward` is what comes before the matmul with the vocabulary's weight."""

    def __init__(self, model: spec.Transformer, head: spec.Head) -> None:
        super().__init__()
        self.spec, width = head, model.width
        if head.transform:
            self.transform = Linear(width, width)
            self.norm = make_norm(head.transform.norm, width)
        shape = model.vocab_size, model.token_width or width
        self.weight = None if head.tied else nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(model.vocab_size)) if head.bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.spec.transform:
            x = self.norm(ACTIVATIONS[self.spec.transform.activation](self.transform(x)))
        return x * self.spec.scale


class Cell(nn.Module):
    def __init__(self, model: spec.Recurrent, dropout: float) -> None:
        super().__init__()
        self.is_lstm = model.cell == "lstm"
        sums = model.width * (4 if self.is_lstm else 1)
        self.input, self.state = Linear(model.width, sums), Linear(model.width, sums, bias=False)
        self.weight_dropout = Dropout(dropout)

    def forward(self, x: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """x is positions x batch x width, and the state's vectors are each batch x width."""
        weight, bias = self.weight_dropout(self.state.weight), self.input.bias
        if self.is_lstm and fused.supports(x):
            x, memory = fused.LSTM.apply(self.input(x), weight, *vectors)
            return x, torch.stack([x[-1].to(memory.dtype), memory])
        if fused.supports(x):
            x = fused.RNN.apply(self.input(x), weight, *vectors)
            return x, x[-1:].to(vectors.dtype)
        # cuDNN wants its weights in one block, with a second bias.
        parts = self.input.weight, weight, bias, torch.zeros_like(bias)
        block = torch.cat([each.flatten() for each in parts]).split([p.numel() for p in parts])
        weights = [view.view_as(each) for view, each in zip(block, parts, strict=True)]
        settings = weights, True, 1, 0.0, self.training, False, False
        # Under autocast, its cells may use float16, in which gradients underflow.
        with torch.autocast(x.device.type, enabled=False):
            if not self.is_lstm:
                return torch.rnn_tanh(x.to(vectors.dtype), vectors, *settings)
            x, output, memory = torch.lstm(x.to(vectors.dtype), vectors.split(1), *settings)
        return x, torch.cat([output, memory])


class Recurrent(nn.Module):
    """Dropout hides tokens, units and recurrent weights, as in AWD-LSTM (Merity et al., 2018)."""

    def __init__(self, model: spec.Recurrent, dropout: float = 0) -> None:
        super().__init__()
        self.spec, self.dropout = model, dropout
        self.tokens = nn.Parameter(torch.empty(model.vocab_size, model.width))
        self.cells = nn.ModuleList(Cell(model, dropout) for _ in range(model.layers))
        self.head = nn.ParameterDict({"bias": torch.empty(model.vocab_size)})
        if not model.tied:
            self.head["weight"] = torch.empty(model.vocab_size, model.width)

    def blank_state(self, batch: int) -> Tensor:
        """batch x layers x vectors x width. An LSTM has two vectors: its output and its memory."""
        vectors = 2 if self.spec.cell == "lstm" else 1
        return self.tokens.new_zeros(batch, self.spec.layers, vectors, self.spec.width)

    def forward(self, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The last layer's outputs for `ids`, which are batch x positions, and the state after."""
        x = functional.embedding(ids.T, self.tokens)  # positions x batch x width
        if self.training and self.dropout:  # some tokens are hidden wherever they occur
            x = x * functional.dropout(x.new_ones(len(self.tokens), 1), self.dropout / 4)[ids.T]
        x, states = self._drop(x), []
        for cell, vectors in zip(self.cells, state.permute(1, 2, 0, 3).contiguous(), strict=True):
            x, after = cell(x, vectors)
            states.append(after)
            x = self._drop(x)
        return x.transpose(0, 1), torch.stack(states).permute(2, 0, 1, 3)

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, weight and bias whose `linear` is the logits."""
        return hidden, self.head.get("weight", self.tokens), self.head["bias"]

    def _drop(self, x: Tensor) -> Tensor:
        """A sequence loses the same units at every position, which leaves its memory intact."""
        return x * functional.dropout(torch.ones_like(x[:1]), self.dropout, self.training)


Network = Transformer | Recurrent


def build(model: spec.Spec, dropout: float = 0) -> Network:
    """Its weights are yet to be initialised or loaded."""
    if isinstance(model, spec.Recurrent):
        return Recurrent(model, dropout)
    return Transformer(model, dropout)


def parameters(network: Network) -> dict[str, nn.Parameter]:
    return {name: each for name, each in network.named_parameters() if each.requires_grad}


@torch.no_grad()
def load_weights(network: Network, weights: Mapping[str, tensors.Tensor]) -> None:
    for name, parameter in parameters(network).items():
        parameter.copy_(torch.from_numpy(weights[name].values()))

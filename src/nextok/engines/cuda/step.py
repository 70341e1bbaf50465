"""One token of each sequence through a decoder: five kernels a layer, fit to be captured."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nextok.engines.cuda.kernels.attention import attend
from nextok.engines.cuda.kernels.embedding import embed
from nextok.engines.cuda.kernels.products import multiply
from nextok.engines.cuda.layers import Linear
from nextok.engines.cuda.stack import Embedding, Stack


@dataclass(frozen=True)
class Step:
    table: Tensor
    chosen: Tensor  # by the last step
    rows: int
    splits: int  # of each history, in attention
    multiprocessors: int

    def embed(self, embedding: Embedding) -> tuple[Tensor, Tensor | None]:
        return embed(embedding, self.table, self.chosen, self.rows)

    def multiply(self, linear: Linear, x: Tensor, out: Tensor | torch.dtype) -> Tensor:
        if isinstance(out, torch.dtype):
            out = x.new_empty(self.rows, len(linear.weight) // (1 + linear.gated), dtype=out)
        return multiply(linear, x, out, self.multiprocessors)

    def add(self, linear: Linear, x: Tensor, sums: Tensor) -> None:
        multiply(linear, x, sums, self.multiprocessors, accumulate=True)

    def through(self, stack: Stack, cache: Tensor) -> Tensor:
        """The outputs of the last sublayer."""
        x, rotations = self.embed(stack.embedding)
        if stack.embedding_norm:
            x = stack.embedding_norm(x)
        for sublayer in stack.sublayers:
            if attention := sublayer.attention:
                projected = self.multiply(sublayer.inward, x, torch.float32)
                slots = cache[attention.layer]
                inner = attend(attention, projected, slots, self.table, rotations, self.splits)
            else:
                inner = self.multiply(sublayer.inward, x, sublayer.outward.weight.dtype)
            self.add(sublayer.outward, inner, x)
            if sublayer.norm_after:
                x = sublayer.norm_after(x)
        return x

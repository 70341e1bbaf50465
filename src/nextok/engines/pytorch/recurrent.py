"""An RNN or an LSTM from its spec."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from nextok import spec


class Recurrent(nn.Module):
    def __init__(self, model: spec.Recurrent, dropout: float = 0) -> None:
        super().__init__()
        self.shape, self.dropout = model, dropout
        self.tokens = nn.Parameter(torch.empty(model.vocab_size, model.width))
        cell = nn.LSTM if model.cell == "lstm" else nn.RNN
        self.cells = nn.ModuleList(
            cell(model.width, model.width, batch_first=True) for _ in range(model.layers)
        )
        for each in self.cells:  # a second bias adds nothing to the first
            each.get_parameter("bias_hh_l0").requires_grad_(False).zero_()
        self.head = nn.ParameterDict({"bias": torch.empty(model.vocab_size)})
        if not model.tied:
            self.head["weight"] = torch.empty(model.vocab_size, model.width)

    def blank_state(self, batch: int) -> Tensor:
        """batch x layers x vectors x width. An LSTM has two vectors: its output and its memory."""
        vectors = 2 if self.shape.cell == "lstm" else 1
        return self.tokens.new_zeros(batch, self.shape.layers, vectors, self.shape.width)

    def forward(self, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The last layer's outputs for `ids`, which are batch x positions, and the state after."""
        x = self._drop(functional.embedding(ids, self.tokens))
        states = []
        for cell, vectors in zip(self.cells, state.permute(1, 2, 0, 3).contiguous(), strict=True):
            # Under autocast, cuDNN's cells may use float16, in which gradients underflow.
            with torch.autocast(x.device.type, enabled=False):
                x, after = cell(x, vectors.split(1) if self.shape.cell == "lstm" else vectors)
            states.append(torch.cat(after) if self.shape.cell == "lstm" else after)
            x = self._drop(x)
        return x, torch.stack(states).permute(2, 0, 1, 3)

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input, weight and bias whose `linear` is the logits."""
        return hidden, self.head.get("weight", self.tokens), self.head["bias"]

    def _drop(self, x: Tensor) -> Tensor:
        """A sequence loses the same units at every position, which leaves its memory intact."""
        return x * functional.dropout(torch.ones_like(x[:, :1]), self.dropout, self.training)

"""The loss of a network on a batch."""

from typing import Any

import torch
from torch import Tensor, nn

from nextok.engines.pytorch.network import Network
from nextok.engines.pytorch.recurrent import Recurrent
from nextok.engines.pytorch.shortcuts import for_products
from nextok.training.neural.batches import UNSCORED, Batch
from nextok.training.neural.shortlist import Shortlist

_CPU_LOGITS, _GPU_LOGITS = 1 << 21, 1 << 26  # at a time


class Objective(nn.Module):
    def __init__(self, network: Network, label_smoothing: float, static: bool = False) -> None:
        """If `static`, no shape depends on a value: the head also runs on unscored positions."""
        super().__init__()
        self.network, self.label_smoothing, self.static = network, label_smoothing, static

    def forward(
        self, batch: Batch, state: Tensor | None, shortlist: Shortlist | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Sums of the smoothed loss and of the plain one, and a recurrent network's next state."""
        if isinstance(self.network, Recurrent):
            hidden, after = self.network(batch.inputs, state)
            state = after.detach()
        else:
            hidden = self.network(batch.inputs, batch.source, batch.visible)
        hidden, targets = hidden.flatten(0, 1), batch.targets.flatten()
        if not self.static and not (scored := targets != UNSCORED).all():
            hidden, targets = hidden[scored], targets[scored]
        x, weight, bias = self.network.head_operands(hidden)
        if shortlist:
            weight, bias, targets = shortlist.narrow(weight, bias, targets)
        smoothed, plain = HeadLoss.apply(
            x, weight, bias, targets, self.label_smoothing, self.training
        )
        return smoothed, plain, state


class HeadLoss(torch.autograd.Function):
    """The summed `cross_entropy(linear(x, weight, bias), targets)`, a few rows at a time.

    Logits are by far the largest tensor in a small model. Their gradient is the predicted
    distribution less the wanted one, so each block can be used and forgotten at once.
    """

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        smoothing: float,
        learning: bool,
    ) -> tuple[Tensor, Tensor]:
        plain, spread = weight.new_zeros(()), weight.new_zeros(())
        gradients = [
            torch.zeros_like(each) if learning and each is not None else None
            for each in (x, weight, bias)
        ]
        of_x, of_weight, of_bias = gradients
        x, weight = for_products(x), for_products(weight)
        scored, targets = (targets != UNSCORED).to(x.dtype)[:, None], targets.clamp(min=0)
        rows = max(256, (_CPU_LOGITS if x.is_cpu else _GPU_LOGITS) // len(weight))
        for start in range(0, len(x), rows):
            block = slice(start, start + rows)
            wanted, counts = targets[block, None], scored[block]
            logprobs = nn.functional.linear(x[block], weight, bias).float().log_softmax(-1)
            plain -= (logprobs.gather(1, wanted) * counts).sum()
            if smoothing:
                spread -= (logprobs.mean(-1, keepdim=True) * counts).sum()
            if of_x is None or of_weight is None:
                continue
            errors = logprobs.exp_()
            if smoothing:
                errors -= smoothing / len(weight)
            errors.scatter_add_(1, wanted, errors.new_full(wanted.shape, smoothing - 1))
            errors = for_products(errors)
            torch.mul(errors @ weight, counts, out=of_x[block])
            of_weight += errors.T @ (x[block] * counts)
            if of_bias is not None:
                of_bias += (counts.T @ errors)[0]
        context.gradients = gradients
        context.mark_non_differentiable(plain)
        return torch.lerp(plain, spread, smoothing), plain

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [each if each is None else each.mul_(outer[0]) for each in context.gradients]
        return *scaled, None, None, None

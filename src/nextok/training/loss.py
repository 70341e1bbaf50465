"""The loss of a network on a batch: cross-entropy over the whole vocabulary, or a sample of it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nextok.engines.pytorch import fused
from nextok.engines.pytorch.layers import for_matmul
from nextok.engines.pytorch.network import Network, Recurrent
from nextok.training.batches import IGNORE_INDEX, Batch

_CPU_LOGITS, _GPU_LOGITS = 1 << 21, 1 << 26  # at a time


class SampledSoftmax(NamedTuple):
    """The part of the vocabulary that one step scores.

    In a small model with thousands of tokens, the head takes most of the time. A step can do with
    the batch's targets, the commonest tokens and a random few of the others, each of which stands
    in for those left out. The denominator is then right on average (Jean et al., 2015).
    """

    ids: Tensor
    offsets: Tensor  # added to their logits: the log of how many tokens each stands for
    places: Tensor  # of each token of the vocabulary that is among `ids`

    @classmethod
    def draw(cls, vocab_size: int, certain: int, targets: Tensor) -> "SampledSoftmax":
        """A learned vocabulary lists common tokens first, so the chances fall as in Zipf's law."""
        chances = (certain / torch.arange(1, vocab_size + 1, device=targets.device)).clamp_(max=1)
        chances[targets] = 1
        chosen = torch.rand_like(chances) < chances
        return cls(chosen.nonzero()[:, 0], -chances[chosen].log(), chosen.cumsum(0) - 1)

    def narrow(
        self, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        offsets = self.offsets if bias is None else self.offsets + bias[self.ids]
        return weight.index_select(0, self.ids), offsets, self.places[targets]


class ModelWithLoss(nn.Module):
    def __init__(
        self,
        network: Network,
        label_smoothing: float = 0,
        dtype: torch.dtype = torch.float32,  # of matmuls
        static: bool = False,  # no shape depends on a value, so the head runs on every position
    ) -> None:
        super().__init__()
        self.network, self.label_smoothing, self.static = network, label_smoothing, static
        self.mixed_precision = dtype != torch.float32

    def initial_state(self, rows: int) -> Tensor | None:
        return self.network.blank_state(rows) if isinstance(self.network, Recurrent) else None

    def forward(
        self, batch: Batch, state: Tensor | None = None, sampled: SampledSoftmax | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Sums of the smoothed loss and of the plain one, and a recurrent network's next state."""
        device = batch.inputs.device.type
        # A cached cast would not be part of a CUDA graph.
        with torch.autocast(device, torch.bfloat16, self.mixed_precision, cache_enabled=False):
            if isinstance(self.network, Recurrent):
                hidden, after = self.network(batch.inputs, state)
                state = after.detach()
            else:
                hidden = self.network(batch.inputs, batch.source, batch.attention_mask)
            hidden, targets = hidden.flatten(0, 1), batch.targets.flatten()
            if not self.static and not (scored := targets != IGNORE_INDEX).all():
                hidden, targets = hidden[scored], targets[scored]
            x, weight, bias = self.network.head_operands(hidden)
            if sampled:
                weight, bias, targets = sampled.narrow(weight, bias, targets)
            smoothed, plain = LinearCrossEntropy.apply(
                x, weight, bias, targets, self.label_smoothing, self.training
            )
        return smoothed, plain, state


class LinearCrossEntropy(torch.autograd.Function):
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
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        gradients = [
            torch.zeros_like(each) if training and each is not None and is_needed else None
            for each, is_needed in zip((x, weight, bias), context.needs_input_grad, strict=False)
        ]
        grad_x, grad_weight, grad_bias = gradients
        sums, x = x.new_zeros(2, dtype=torch.promote_types(x.dtype, torch.float32)), for_matmul(x)
        weight = weight.to(x.dtype)  # a frozen one may be narrower
        cross_entropy_ = fused.cross_entropy_ if fused.supports(x) else _cross_entropy_
        rows = max(256, (_CPU_LOGITS if x.is_cpu else _GPU_LOGITS) // len(weight))
        for start in range(0, len(x), rows):
            block = slice(start, start + rows)
            logits = nn.functional.linear(x[block], weight, bias)
            sums += cross_entropy_(logits, targets[block], smoothing)
            if grad_x is not None:
                grad_x[block] = logits @ weight
            if grad_weight is not None:
                grad_weight += logits.T @ x[block]
            if grad_bias is not None:
                grad_bias += logits.sum(0)
        plain, spread = (each.clone() for each in sums)
        context.gradients = gradients
        context.mark_non_differentiable(plain)
        return torch.lerp(plain, spread, smoothing), plain

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        scaled = [each if each is None else each.mul_(outer[0]) for each in context.gradients]
        return *scaled, None, None, None


def _cross_entropy_(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """The summed loss, and its mean over all targets. The logits become their blend's gradient."""
    counts, wanted = (targets != IGNORE_INDEX)[:, None], targets.clamp(min=0)[:, None]
    logprobs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    plain = -logprobs.gather(1, wanted)
    spread = -logprobs.mean(-1, keepdim=True) if smoothing else plain
    gradient = logprobs.exp_()
    if smoothing:
        gradient -= smoothing / logits.shape[1]
    gradient.scatter_add_(1, wanted, gradient.new_full(wanted.shape, smoothing - 1))
    torch.mul(gradient, counts, out=logits)
    return (torch.cat([plain, spread], 1) * counts).sum(0)

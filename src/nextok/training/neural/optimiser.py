"""Muon for the hidden matrices and AdamW for the rest, under one schedule."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from nextok.training.neural.plan import Plan
from nextok.training.neural.scales import Scale

_MOMENTUM = 0.9
_FALLING_SHARE = 0.7  # of the run

# Quintics a s + b s^3 + c s^5, each the nearest to 1 over what the last one left. Together they
# bring singular values from 0.003 upwards to within 0.21 of 1.
_QUINTICS = (
    (8.3015, -24.0406, 17.4683),
    (4.0080, -2.9269, 0.5426),
    (3.4898, -2.5656, 0.5028),
    (2.4975, -1.8127, 0.4217),
)


def schedule(progress: float, warmup: float) -> float:
    """The share of the peak rate: a linear rise, a plateau, and a linear fall to zero."""
    return min(progress / warmup if warmup else 1, 1, (1 - progress) / _FALLING_SHARE)


class _Group(NamedTuple):
    muon: bool
    pace: float
    shape: torch.Size


class Optimiser:
    """`torch.optim`'s classes take seconds to import the compiler, and its Muon works in bfloat16
    and on one matrix at a time, which is slow on most CPUs."""

    def __init__(
        self, tensors: Mapping[str, nn.Parameter], scales: Mapping[str, Scale], plan: Plan
    ) -> None:
        self._tensors, self._plan = tensors, plan
        self._groups: dict[_Group, list[str]] = defaultdict(list)
        self.state: dict[str, Tensor] = {}  # stored in checkpoints, under these names
        for name, tensor in tensors.items():
            muon = scales[name].is_matrix and plan.optimizer == "muon"
            self._groups[_Group(muon, scales[name].pace, tensor.shape)].append(name)
            self.state[f"{name}/momentum"] = torch.zeros_like(tensor)
            if not muon:
                self.state[f"{name}/variance"] = torch.zeros_like(tensor)
                self.state[f"{name}/steps"] = tensor.new_zeros(())

    @torch.no_grad()
    def step(self, progress: float) -> None:
        rate = self._plan.learning_rate * schedule(progress, self._plan.warmup)
        for group, names in self._groups.items():
            # Every table and matrix shrinks at the same rate, whatever its pace. Vectors do not.
            decay = self._plan.weight_decay / group.pace if len(group.shape) > 1 else 0
            (self._muon if group.muon else self._adamw)(names, rate * group.pace, decay)
        for tensor in self._tensors.values():
            tensor.grad = None

    def _muon(self, names: list[str], rate: float, decay: float) -> None:
        """Nesterov momentum, with each matrix's update made orthogonal (Jordan et al., 2024)."""
        matrices, gradients = self._with_gradients(names)
        directions = torch.stack(
            [
                gradient.lerp(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
                for gradient, momentum in zip(gradients, self._of(names, "momentum"), strict=True)
            ]
        )
        _, outputs, inputs = directions.shape
        size = rate * max(1, outputs / inputs) ** 0.5
        for matrix, update in zip(matrices, orthogonalise(directions), strict=True):
            matrix.mul_(1 - rate * decay).sub_(update, alpha=size)

    def _adamw(self, names: list[str], rate: float, decay: float) -> None:
        adamw(
            *self._with_gradients(names),
            self._of(names, "momentum"),
            self._of(names, "variance"),
            [],
            self._of(names, "steps"),
            fused=True,
            amsgrad=False,
            beta1=_MOMENTUM,
            beta2=0.999,  # a rare token's row needs a long memory
            lr=rate,
            weight_decay=decay,
            eps=1e-10,
            maximize=False,
        )

    def _with_gradients(self, names: list[str]) -> tuple[list[Tensor], list[Tensor]]:
        tensors: list[Tensor] = [self._tensors[name] for name in names]
        return tensors, [cast(Tensor, each.grad) for each in tensors]

    def _of(self, names: list[str], kind: str) -> list[Tensor]:
        return [self.state[f"{name}/{kind}"] for name in names]


def orthogonalise(matrices: Tensor) -> Tensor:
    """U V^T for each U S V^T of a stack, roughly, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices if matrices.is_cpu else matrices.bfloat16()
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for a, b, c in _QUINTICS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x

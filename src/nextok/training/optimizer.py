"""Muon for the hidden matrices and AdamW for the rest, under one schedule."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from nextok.training.architectures import Scale
from nextok.training.plan import Plan

_MOMENTUM = 0.9
_DECAY_SHARE = 0.7  # of the run

# Quintics a s + b s^3 + c s^5, each the nearest to 1 over what the last one left. Together they
# bring singular values from 0.003 upwards to within 0.21 of 1.
_QUINTICS = (
    (8.3015, -24.0406, 17.4683),
    (4.0080, -2.9269, 0.5426),
    (3.4898, -2.5656, 0.5028),
    (2.4975, -1.8127, 0.4217),
)


def schedule(progress: float, warmup: float) -> float:
    """The share of the peak rate: linear warm-up, a plateau, and linear decay to zero."""
    return min(progress / warmup if warmup else 1, 1, (1 - progress) / _DECAY_SHARE)


class _Group(NamedTuple):
    """Tensors that move together. Muon's are of one shape, so that they can be stacked."""

    lr_scale: float
    decays: bool
    muon_shape: torch.Size | None


class Optimizer:
    """`torch.optim`'s classes take seconds to import the compiler, and its Muon works in bfloat16
    and on one matrix at a time, which is slow on most CPUs."""

    def __init__(
        self,
        tensors: Mapping[str, nn.Parameter],
        scales: Mapping[str, Scale],
        plan: Plan,
        dtype: torch.dtype = torch.float32,  # of Muon's matmuls
    ) -> None:
        self._tensors, self._plan, self._dtype = tensors, plan, dtype
        self._groups: dict[_Group, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            *_, lr_scale, is_matrix = scales[name]
            if plan.fine_tuning:  # its tensors have sizes of their own
                lr_scale = 1
            elif plan.optimizer == "adamw" and not is_matrix:
                lr_scale *= 5  # AdamW's rate for matrices is far lower than Muon's
            muon = is_matrix and plan.optimizer == "muon"
            group = _Group(lr_scale, tensor.ndim > 1, tensor.shape if muon else None)
            self._groups[group].append(name)
        self.state: dict[str, Tensor] = {}  # stored in checkpoints, under these names
        self._momenta: dict[_Group, Tensor] = {}  # Muon's, stacked
        for group, names in self._groups.items():
            if group.muon_shape:
                stack = tensors[names[0]].new_zeros(len(names), *group.muon_shape)
                self._momenta[group] = stack
                self.state |= {f"{name}/momentum": stack[at] for at, name in enumerate(names)}
                continue
            for name in names:
                self.state[f"{name}/momentum"] = torch.zeros_like(tensors[name])
                self.state[f"{name}/variance"] = torch.zeros_like(tensors[name])
                self.state[f"{name}/steps"] = tensors[name].new_zeros(())

    @torch.no_grad()
    def step(self, rate: Tensor) -> None:
        """The rate is on the device, where a graph finds its new value."""
        for group, names in self._groups.items():
            # Tables and matrices all decay alike, whatever their `lr_scale`. Vectors do not.
            decay = self._plan.weight_decay / group.lr_scale if group.decays else 0
            if group.muon_shape:
                self._muon(names, rate * group.lr_scale, decay, self._momenta[group])
            else:
                self._adamw(names, rate * group.lr_scale, decay)

    def zero_grad(self, in_place: bool) -> None:
        if in_place:
            torch._foreach_zero_(self._with_gradients(list(self._tensors))[1])
            return
        for tensor in self._tensors.values():
            tensor.grad = None

    def _muon(self, names: list[str], rate: Tensor, decay: float, momenta: Tensor) -> None:
        """Nesterov momentum, with each matrix's update made orthogonal (Jordan et al., 2024)."""
        matrices, gradients = self._with_gradients(names)
        updates = torch.stack(gradients)
        updates.lerp_(momenta.lerp_(updates, 1 - _MOMENTUM), _MOMENTUM)
        _, outputs, inputs = updates.shape
        updates.copy_(orthogonalize(updates.to(self._dtype)))
        updates *= rate * max(1, outputs / inputs) ** 0.5
        torch._foreach_mul_(matrices, 1 - rate * decay)
        torch._foreach_sub_(matrices, updates.unbind())

    def _adamw(self, names: list[str], rate: Tensor, decay: float) -> None:
        momenta, variances, steps = (
            [self.state[f"{name}/{kind}"] for name in names]
            for kind in ("momentum", "variance", "steps")
        )
        adamw(
            *self._with_gradients(names),
            momenta,
            variances,
            [],
            steps,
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


def orthogonalize(matrices: Tensor) -> Tensor:
    """U V^T for each U S V^T of a stack, roughly, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for a, b, c in _QUINTICS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x

"""Low-rank adaptation (Hu et al., 2022): each frozen matrix W acts as W + scale * B A."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nextok.checkpoints import tensors
from nextok.checkpoints.adapter_writer import adapted_matrices
from nextok.checkpoints.adapters import PREFIX
from nextok.checkpoints.checkpoint import Checkpoint, read_adapter
from nextok.engines.pytorch.layers import for_matmul
from nextok.engines.pytorch.network import Network, Stack, parameters
from nextok.training.plan import Plan


def attach(
    network: Network, base: Checkpoint, plan: Plan, recomputed: float
) -> dict[str, nn.Parameter]:
    """Load the base, frozen, and give its sublayers' matrices an adapter, under PEFT's names."""
    assert plan.lora_rank and plan.lora_alpha
    rank, scale, matrices = plan.lora_rank, plan.lora_alpha / plan.lora_rank, adapted_matrices(base)
    for name, parameter in parameters(network).items():
        is_large = name in ("tokens", "head.weight") or name in matrices
        stored = base.tensors[name]
        parameter.requires_grad_(False)
        parameter.data = _as_stored(stored) if is_large else torch.from_numpy(stored.values())
    adapter: dict[str, nn.Parameter] = {}
    for name, (module, outputs, rows) in matrices.items():
        linear = network.get_submodule(path := name.removesuffix(".weight"))
        assert isinstance(linear, nn.Linear)
        # Matrices that a checkpoint stores as one have one adapter, and each takes its rows of B.
        if f"{module}.lora_A.weight" not in adapter:
            a = (2 * torch.rand(rank, linear.in_features) - 1) * linear.in_features**-0.5
            adapter[f"{module}.lora_A.weight"] = nn.Parameter(a)
            adapter[f"{module}.lora_B.weight"] = nn.Parameter(torch.zeros(outputs, rank))
        a, b = (adapter[f"{module}.lora_{each}.weight"] for each in "AB")
        own = None if len(rows) == outputs else torch.from_numpy(rows)
        network.set_submodule(path, LoraLinear(linear, a, b, own, scale))
    for stack in network.modules():
        if isinstance(stack, Stack):
            stack.recomputed = recomputed
    return adapter


@torch.no_grad()
def load(adapter: dict[str, nn.Parameter], folder: Path) -> None:
    stored = read_adapter(folder)
    for name, parameter in adapter.items():
        tensor = stored[PREFIX + name]
        assert isinstance(tensor, tensors.Tensor)
        parameter.copy_(torch.from_numpy(tensor.values()))


def _as_stored(tensor: tensors.Tensor) -> Tensor:
    stored = np.ascontiguousarray(tensor.stored())
    return torch.from_numpy(stored).view(getattr(torch, tensor.dtype))


class LoraLinear(nn.Module):
    rows: Tensor | None

    def __init__(
        self, frozen: nn.Linear, a: nn.Parameter, b: nn.Parameter, rows: Tensor | None, scale: float
    ) -> None:
        super().__init__()
        self.weight, self.bias, self.a, self.b, self.scale = frozen.weight, frozen.bias, a, b, scale
        self.register_buffer("rows", rows)

    def forward(self, x: Tensor) -> Tensor:
        b = self.b if self.rows is None else self.b[self.rows]
        flat = for_matmul(x).flatten(0, -2)
        y = _LoraMatmul.apply(flat, self.weight, self.bias, self.a, b, self.scale)
        return y.unflatten(0, x.shape[:-1])


class _LoraMatmul(torch.autograd.Function):
    """Autograd would keep a widened copy of each weight, and add the two paths in another pass."""

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
    ) -> Tensor:
        a, b = a.to(x.dtype), (b * scale).to(x.dtype)
        narrow = x @ a.T
        context.save_for_backward(x, weight, a, b, narrow)
        context.scale = scale
        return nn.functional.linear(x, weight.to(x.dtype), bias).addmm_(narrow, b.T)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, a, b, narrow), gradient, of_x = context.saved_tensors, outer[0], None
        of_narrow = gradient @ b
        if context.needs_input_grad[0]:
            of_x = (gradient @ weight.to(x.dtype)).addmm_(of_narrow, a)
        return of_x, None, None, of_narrow.T @ x, (narrow.T @ gradient).T * context.scale, None

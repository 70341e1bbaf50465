"""Two of PyTorch's modules and one of its casts, with the same meaning, made cheaper.

As they come, they take longer than a small model's products do.
"""

from typing import Any

import torch
from torch import Tensor, nn


def for_products(x: Tensor) -> Tensor:
    """Under autocast, each product would otherwise make its own narrow copy, and keep it."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


class Dropout(nn.Dropout):
    """On the CPU, one 64-bit random number decides four units, rather than one."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        bits = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape).to(x.dtype)
        return x * draws.ge_((self.p - 0.5) * 2**16).div_(1 - self.p)


class RMSNorm(nn.RMSNorm):
    """x / sqrt(mean(x^2) + epsilon) * weight"""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == self.weight.dtype:
            return _RMSNorm.apply(x, self.weight, self.eps)
        # The kernel sums in float32 anyway. Autocast would double what it reads and writes.
        with torch.autocast(x.device.type, enabled=False):
            return torch.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class _RMSNorm(torch.autograd.Function):
    """Borrows the layer norm's fused gradient, and takes back its term for the centring."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        factor = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        context.save_for_backward(x, weight, factor)
        return (x * factor).mul_(weight)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, factor = context.saved_tensors
        gradient, mean = outer[0].contiguous(), torch.zeros_like(factor)
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, mean, factor, weight, None, [True, True, False]
        )
        return of_x.add_((gradient @ weight)[..., None] * factor / len(weight)), of_weight, None

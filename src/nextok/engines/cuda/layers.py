"""Weights on the GPU, and their plain use through PyTorch. Activations are float32."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from nextok import spec
from nextok.checkpoints import tensors
from nextok.engines.pytorch.sublayers import ACTIVATIONS


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    shift: Tensor | None  # a layer norm has one, and an RMS norm none
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        if self.shift is None:
            return functional.rms_norm(x, self.gain.shape, self.gain, self.epsilon)
        return functional.layer_norm(x, self.gain.shape, self.gain, self.shift, self.epsilon)


@dataclass(frozen=True)
class Linear:
    """activation(norm(x) @ weight.T * scale + bias)"""

    weight: Tensor  # outputs x inputs
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: spec.Activation | None = None
    gated: bool = False  # the first half of the outputs is activated, and multiplies the second
    scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        return self.after_norm(self.norm(x) if self.norm else x)

    def after_norm(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype == torch.float32:
            sums = torch.mm(x, weight.T)
        else:  # a result in bfloat16 would round GPT-2's logits to halves
            sums = torch.mm(x.to(weight.dtype), weight.T, out_dtype=torch.float32)
        if self.scale != 1:
            sums *= self.scale
        if self.bias is not None:
            sums += self.bias
        if not self.activation:
            return sums
        if not self.gated:
            return ACTIVATIONS[self.activation](sums)
        gate, up = sums.chunk(2, -1)
        return ACTIVATIONS[self.activation](gate) * up


@dataclass(frozen=True)
class Loader:
    """Matrices take `dtype`, and everything else float32."""

    tensors: Mapping[str, tensors.Tensor]
    device: torch.device
    dtype: torch.dtype

    def floats(self, values: ArrayLike) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device).contiguous()

    def matrix(self, *names: str) -> Tensor:
        """One above the other. The host holds only a block of them at a time."""
        parts = [self.tensors[name] for name in names]
        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        matrix, row = torch.empty(shape, dtype=self.dtype, device=self.device), 0
        for part in parts:
            for block in part.blocks():
                stored = torch.from_numpy(block).view(getattr(torch, part.dtype))
                matrix[row : row + len(block)] = stored.to(self.device)
                row += len(block)
        return matrix

    def vector(self, *names: str) -> Tensor | None:
        """One after the other, or None if the model has none."""
        if names[0] not in self.tensors:
            return None
        return torch.cat([self.floats(self.tensors[name].values()) for name in names])

    def affine(self, name: str, *parts: str) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of several products of one input."""
        weight = self.matrix(*(f"{name}.{part}.weight" for part in parts))
        return weight, self.vector(*(f"{name}.{part}.bias" for part in parts))

    def norm(self, name: str, norm: spec.Norm | None) -> Norm | None:
        if not norm:
            return None
        gain = self.floats(self.tensors[f"{name}.weight"].values())
        return Norm(gain, self.vector(f"{name}.bias"), norm.epsilon)

"""Autograd functions over nextok's own kernels, for a CPU. Each makes one pass where PyTorch makes
several, which in a small model take longer than the matmuls do."""

import ctypes
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._C import _to_dlpack  # torch.to_dlpack, under the name that has a type

from nextok.engines import _native as native

with suppress(OSError, AttributeError):  # without it, the kernels start threads of their own
    _parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # noqa: SLF001
    native.training.use_openmp(ctypes.cast(_parallel, ctypes.c_void_p).value)


def supports(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)


def _run(kernel: Any, *arguments: object) -> None:
    given = (_to_dlpack(each) if isinstance(each, Tensor) else each for each in arguments)
    kernel(torch.get_num_threads(), *given)


def _rows(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype
    ) -> Tensor:
        context.save_for_backward(rows := _rows(x), weight)
        context.epsilon = epsilon
        _run(native.training.rms_norm, rows, weight, epsilon, _rows(y := _like(x, dtype)))
        return y

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), parts = context.saved_tensors, None
        if context.needs_input_grad[1]:
            parts = weight.new_zeros(-(-len(x) // native.training.ROWS_AT_ONCE), len(weight))
        arguments = x, weight, context.epsilon, _rows(outer[0]), (of_x := _like(x)), parts
        _run(native.training.rms_norm_gradient, *arguments)
        return of_x.view_as(outer[0]), parts if parts is None else parts.sum(0), None, None


class SwiGLU(torch.autograd.Function):
    """silu(gate) * up"""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(*(inputs := (_rows(gate), _rows(up))))
        _run(native.training.swiglu, *inputs, _rows(y := _like(gate)))
        return y

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, ...]:
        gradients = [*map(_like, inputs := context.saved_tensors)]
        _run(native.training.swiglu_gradient, *inputs, _rows(outer[0]), *gradients)
        return tuple(each.view_as(outer[0]) for each in gradients)


class Residual(torch.autograd.Function):
    """x + scale * dropout(update), or without x only the last."""

    @staticmethod
    def forward(
        context: Any, x: Tensor | None, update: Tensor, scale: float, dropout: float
    ) -> Tensor:
        seed = int(torch.randint(2**62, ())) if dropout else 0
        context.settings, context.dtype = (scale, dropout, seed), update.dtype
        y, rows = (_like(update), None) if x is None else (_like(x), _rows(x))
        _run(native.training.residual, rows, _rows(update), *context.settings, _rows(y))
        return y

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        of_y = of_update = outer[0]
        if context.settings[:2] != (1, 0) or context.dtype != of_y.dtype:
            of_update = _like(of_y, context.dtype)
            _run(native.training.residual, None, _rows(of_y), *context.settings, _rows(of_update))
        return of_y if context.needs_input_grad[0] else None, of_update, None, None


class Attention(torch.autograd.Function):
    """Queries, keys and values are batch x positions x heads x width, and so is the result.

    The first two get an RMS norm, if `norms` has their two weights, and then any rotation, whose
    cosines and sines are positions x pairs.
    """

    @staticmethod
    def forward(
        context: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        norms: Tensor | None,
        cosines: Tensor | None,
        sines: Tensor | None,
        *settings: object,  # the scale, the norms' epsilon, and whether it is causal
    ) -> Tensor:
        if mask is not None:
            context.mask_shape = mask.shape
            mask = mask.contiguous().expand(
                len(query), query.shape[2], query.shape[1], key.shape[1]
            )
        context.save_for_backward(*(inputs := (query, key, value, mask, norms, cosines, sines)))
        context.settings = settings
        _run(native.training.attention, *inputs, *settings, y := _like(query), *[None] * 5)
        return y

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        query, key, _, mask, norms, *_ = inputs = context.saved_tensors
        batch, _, heads, width = query.shape
        of_query, of_both = _like(query), key.new_empty(2, *key.shape[:2], heads, width)
        of_mask = mask.new_zeros(mask.shape) if context.needs_input_grad[3] else None
        of_norms = (
            norms.new_zeros(batch * heads, 2 * width) if context.needs_input_grad[4] else None
        )
        gradients = of_query, *of_both, of_mask, of_norms
        _run(
            native.training.attention, *inputs, *context.settings, outer[0].contiguous(), *gradients
        )
        if heads > key.shape[2]:
            of_both = of_both.unflatten(3, (key.shape[2], -1)).sum(4)
        of_mask = of_mask if of_mask is None else of_mask.sum_to_size(context.mask_shape)
        of_norms = of_norms if of_norms is None else of_norms.sum(0).view_as(norms)
        return of_query, *of_both, of_mask, of_norms, *[None] * 5


class LSTM(torch.autograd.Function):
    """Each position's output, and the memory after the last. Truncated backpropagation gives the
    first output and memory no gradient. PyTorch's own multiplies in float32, at half the speed."""

    @staticmethod
    def forward(
        context: Any,
        of_input: Tensor,  # the input's share of the sums: positions x batch x 4 widths
        weight: Tensor,
        output: Tensor,
        memory: Tensor,
    ) -> tuple[Tensor, Tensor]:
        sums, weight = of_input.clone(), weight.to(of_input.dtype)
        outputs = sums.new_empty(len(sums) + 1, *output.shape)
        memories = memory.new_empty(outputs.shape)
        outputs[0], memories[0] = output, memory
        for step, (last, new), (before, after) in zip(
            sums, pairwise(outputs), pairwise(memories), strict=True
        ):
            _run(native.training.lstm, step.addmm_(last, weight.T), before, new, after)
        context.save_for_backward(sums, weight, outputs, memories)
        context.mark_non_differentiable(memory := memories[-1])
        return outputs[1:], memory

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        sums, weight, outputs, memories = context.saved_tensors
        of_outputs = outer[0].clone(memory_format=torch.contiguous_format)
        of_sums, of_memory = _like(sums), torch.zeros_like(memories[0])
        for at in reversed(range(len(sums))):
            gradients = of_outputs[at], of_memory, (of_step := of_sums[at])
            _run(native.training.lstm_gradient, sums[at], memories[at], *gradients)
            if at:
                of_outputs[at - 1].addmm_(of_step, weight)
        return of_sums, _rows(of_sums).T @ _rows(outputs[:-1]), None, None


class RNN(torch.autograd.Function):
    """As `LSTM`, for a cell that is a tanh."""

    @staticmethod
    def forward(context: Any, of_input: Tensor, weight: Tensor, output: Tensor) -> Tensor:
        weight = weight.to(of_input.dtype)
        outputs = torch.cat([output[None].to(of_input.dtype), of_input])
        for last, new in pairwise(outputs):
            new.addmm_(last, weight.T).tanh_()
        context.save_for_backward(weight, outputs)
        return outputs[1:]

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        weight, outputs = context.saved_tensors
        of_sums = outer[0].clone(memory_format=torch.contiguous_format)
        slopes = (1 - outputs[1:]) * (1 + outputs[1:])  # a square would round near 1
        for at in reversed(range(len(of_sums))):
            of_step = of_sums[at].mul_(slopes[at])
            if at:
                of_sums[at - 1].addmm_(of_step, weight)
        return of_sums, _rows(of_sums).T @ _rows(outputs[:-1]), None


def cross_entropy_(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """The summed loss, and its mean over all targets. The logits become their blend's gradient."""
    losses = torch.empty(len(logits), 2)
    _run(native.training.cross_entropy, logits, targets.contiguous(), smoothing, losses)
    return losses.sum(0)

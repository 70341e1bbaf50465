"""Runs the parts of a step on the device: as they are, or as CUDA graphs."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from nextok.engines.pytorch import gpu

_MOST_GRAPHS = 64  # work of any further shape runs as it is


class Launcher:
    def __init__(self, device: torch.device, captures: bool) -> None:
        self._device = device
        self._graphs = gpu.Graphs() if captures else None
        self._inputs: dict[Hashable, list[Tensor | None]] = {}  # what each graph reads
        self._largest = 0

    def run(self, name: str, work: Callable[..., None], *given: Tensor | None) -> None:
        """Calls `work` with copies of the host's tensors. It may leave results only in place.

        Work of one name must do the same whenever its tensors have the same shapes.
        """
        kind = name, *(each if each is None else each.shape for each in given)
        if self._graphs is None or not self._admits(self._graphs, kind, given):
            work(*on_device(given, self._device))
            return
        inputs = self._inputs[kind]
        for place, values in zip(inputs, given, strict=True):
            if place is not None and values is not None:
                gpu.upload(place, values.contiguous())
        self._graphs.run(kind, lambda: work(*inputs))

    def _admits(self, graphs: gpu.Graphs, kind: Hashable, given: tuple[Tensor | None, ...]) -> bool:
        size = sum(each.numel() for each in given if each is not None)
        if size > self._largest:
            # Small work fits in the blocks of memory that large work has left, but not the reverse.
            # So the graphs start again, and together hold about what the largest needs.
            graphs.clear()
            self._inputs, self._largest = {}, size
        if kind not in self._inputs and len(self._inputs) < _MOST_GRAPHS:
            self._inputs[kind] = [
                each if each is None else each.new_empty(each.shape, device=self._device)
                for each in given
            ]
        return kind in self._inputs


def on_device(tensors: tuple[Tensor | None, ...], device: torch.device) -> list[Tensor | None]:
    return [each if each is None else each.to(device, non_blocking=True) for each in tensors]

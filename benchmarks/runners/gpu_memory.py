"""How fast a GPU moves its memory, which bounds the speed of one stream."""

from collections.abc import Callable

import torch

from benchmarks.pairing import Turn, timed

_REPEATS = 50
_ROW = 4096


class GpuMemory:
    """`size` bytes should be far more than the card's cache holds."""

    def __init__(self, device: str, size: int) -> None:
        self._values = torch.randn(size // 4 // _ROW, _ROW, device=device)
        self._copy = torch.empty_like(self._values)

    def sweep(self) -> Turn:
        """The fastest of four ways. A copy counts what it writes too."""
        values, size = self._values, self._values.nbytes
        turns = (
            _repeat(values.sum, size),
            _repeat(lambda: values.sum(1), size),
            _repeat(lambda: values @ values[0], size),
            _repeat(lambda: self._copy.copy_(values), 2 * size),
        )
        return max(turns, key=lambda turn: turn.rate)


def _repeat(work: Callable[[], torch.Tensor], size: int) -> Turn:
    @timed
    def repeated(count: int) -> int:
        for _ in range(count):
            result = work()
        result.view(-1)[0].item()  # waits for all that was queued
        return count * size

    repeated(1)
    return repeated(_REPEATS)

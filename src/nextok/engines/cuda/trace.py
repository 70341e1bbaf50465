"""Copies what a pass computes for some rows, for `explain`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nextok.engines.protocol import Floats, Observation


class Trace:
    """With no rows, it is false and does nothing."""

    def __init__(self, rows: Sequence[int] = (), device: torch.device | None = None) -> None:
        self.rows = torch.tensor(list(rows), dtype=torch.int64, device=device)
        self.observations: list[Observation] = []
        self.weights: Tensor | None = None
        self._parts: dict[str, Floats] = {}

    def __bool__(self) -> bool:
        return len(self.rows) > 0

    def note(self, part: str, values: Tensor) -> Tensor:
        if self:
            self._parts[part] = values[self.rows].flatten(1).float().cpu().numpy()
        return values

    def report(self, name: str) -> None:
        if self:
            weights = None if self.weights is None else self.weights.cpu().numpy()
            self.observations.append(Observation(name, self._parts, weights))
            self._parts, self.weights = {}, None


UNOBSERVED = Trace()

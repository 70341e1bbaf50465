"""How much an explanation holds: what the caller chose, within bounds, and what was left out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from nextok.checks import integer, refuse

MOST_CANDIDATES = 100
MOST_CHOSEN = 256  # layers, or steps
MOST_SEQUENCES = 64

# Unless the caller chooses:
FIRST_STEPS, LAST_STEPS = 32, 16  # are looked into
LISTED_STEPS = 512  # have their candidates, as well as those
LAYERS = 32


@dataclass(frozen=True)
class Focus:
    top: int
    layers: list[int] | None
    steps: list[int] | None

    def chosen_steps(self, count: int) -> list[int]:
        if self.steps is not None:
            return [step for step in self.steps if step < count]
        return [step for step in range(count) if not FIRST_STEPS <= step < count - LAST_STEPS]

    def chosen_layers(self, count: int) -> list[int]:
        if self.layers is not None:
            return [layer for layer in self.layers if layer < count]
        return spread(range(count), LAYERS)


def checked_focus(top: object, layers: object, steps: object, depth: int) -> Focus:
    """`depth` is how many layers the model has."""
    focus = Focus(
        integer(1, MOST_CANDIDATES)("top", top),
        _indices("layers", layers),
        _indices("steps", steps),
    )
    if focus.layers and focus.layers[-1] >= depth:
        wanted = f"from 0 to {depth - 1}" if depth else "left out for a model that has none"
        refuse("layers", focus.layers[-1], wanted)
    return focus


def _indices(name: str, value: object) -> list[int] | None:
    if value is None:
        return None
    if isinstance(value, np.ndarray):
        value = value.tolist()
    many = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    values = list(islice(value, MOST_CHOSEN + 1)) if many else [value]  # type: ignore[call-overload]
    if len(values) > MOST_CHOSEN:
        refuse(name, value, f"at most {MOST_CHOSEN} numbers")
    return sorted({integer(0)(f"Each of {name}", each) for each in values})


def spread(items: Sequence[int], count: int) -> list[int]:
    """At most `count` of the items, evenly spaced, with the last and if possible the first."""
    if len(items) <= count:
        return list(items)
    return [items[round(index)] for index in np.linspace(len(items) - 1, 0, count)[::-1]]


class Omissions:
    """For each kind of thing that was cut short, how many are shown and how many there were."""

    def __init__(self) -> None:
        self.counts: dict[str, dict[str, int]] = {}

    def note(self, what: str, shown: int, total: int) -> None:
        if shown < total:
            self.counts.setdefault(what, {"shown": shown, "total": total})

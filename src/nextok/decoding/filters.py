"""From scores to the probabilities that a token is drawn with."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextok.decoding.options import Options
from nextok.engines._native import nucleus
from nextok.engines.protocol import Floats, top

Ids = NDArray[np.intp]


class Survivors(NamedTuple):
    """The tokens still in the running, with weights in proportion to their probabilities."""

    ids: Ids | None  # None for the whole vocabulary
    weights: Floats

    def keep(self, chosen: Ids) -> "Survivors":
        return Survivors(chosen if self.ids is None else self.ids[chosen], self.weights[chosen])

    def draw(self, uniform: float) -> int:
        cumulative = self.weights.cumsum(dtype=np.float64)
        index = int(cumulative.searchsorted(uniform * cumulative[-1], side="right"))
        return index if self.ids is None else int(self.ids[index])


def coldness(temperature: float) -> float:
    """1 / temperature, within float32. Beyond these limits the result no longer changes."""
    return 1 / min(max(temperature, 1e-30), 1e30)


def survivors(scores: Floats, options: Options) -> Survivors | None:
    """Temperature, top-k, top-p and min-p. None if every token is forbidden."""
    peak = scores.max()
    if peak == -np.inf:
        return None

    def weigh(ids: Ids | None, temperature: float) -> Survivors:
        with np.errstate(over="ignore", under="ignore"):
            weights = (scores if ids is None else scores[ids]) - peak
            weights *= coldness(temperature)
            return Survivors(ids, np.exp(weights, out=weights))

    # A temperature never changes the order, so top-k can go first and save the rest their work.
    ids = np.array(top(scores, options.top_k)) if 0 < options.top_k < len(scores) else None
    kept = weigh(ids, 1 if options.temperature_last else options.temperature)
    if options.top_p < 1:
        kept = kept.keep(nucleus(kept.weights, options.top_p))
    if options.min_p:
        kept = kept.keep(np.flatnonzero(kept.weights >= options.min_p))  # the best weighs 1
    return weigh(kept.ids, options.temperature) if options.temperature_last else kept

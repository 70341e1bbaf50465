"""Temperature, top-k, top-p and min-p: from scores to the distribution that is sampled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nextok.checks import refuse
from nextok.decoding.params import DecodingParams, checked
from nextok.engines import _native as native
from nextok.engines.protocol import Floats, top
from nextok.engines.sampler import Filters

Ids = NDArray[np.intp]


class Distribution(NamedTuple):
    """The tokens that the filters have kept, with weights in proportion to their probabilities."""

    ids: Ids | None  # ascending; None for the whole vocabulary
    weights: Floats

    def keep(self, chosen: Ids) -> "Distribution":
        return Distribution(chosen if self.ids is None else self.ids[chosen], self.weights[chosen])

    def nucleus(self, share: float) -> "Distribution":
        chosen, weights = np.empty(len(self.weights), np.intp), np.empty_like(self.weights)
        count = native.nucleus(self.weights, share, chosen, weights)
        chosen = chosen[:count]
        return Distribution(chosen if self.ids is None else self.ids[chosen], weights[:count])

    def sample(self, uniform: float) -> int:
        index = native.draw(self.weights, uniform)
        return index if self.ids is None else int(self.ids[index])


def inverse_temperature(temperature: float) -> float:
    """Within float32: beyond these limits the result no longer changes."""
    return 1 / min(max(temperature, 1e-30), 1e30)


def device_filters(options: DecodingParams) -> Filters:
    """What `apply_filters` does, for an engine that samples by itself."""
    last = inverse_temperature(options.temperature)
    first = 1 if options.temperature_last else last
    return Filters(first, options.top_k, options.top_p, options.min_p, last)


def softmax_weights(
    scores: Floats, ids: Ids | None, temperature: float, peak: float | None = None
) -> Distribution:
    """A softmax in which the best of these tokens weighs 1. `peak` is its score, if known."""
    scores = scores if ids is None else scores[ids]
    weights, peak = np.empty(len(scores), np.float32), scores.max() if peak is None else peak
    native.softmax_weights(scores, float(peak), inverse_temperature(temperature), weights)
    return Distribution(ids, weights)


def apply_filters(
    scores: Floats,
    options: DecodingParams,
    on_filter: Callable[[str, Distribution], None] | None = None,
) -> Distribution | None:
    """Temperature, top-k, top-p and min-p. None if every token is forbidden.

    `on_filter` is given the name and the result of each stage that is in force.
    """
    if not (best := top(scores, 1)):
        return None

    def after(stage: str, kept: Distribution) -> Distribution:
        if on_filter:
            on_filter(stage, kept)
        return kept

    first = 1 if options.temperature_last else options.temperature
    if on_filter and first != 1:
        on_filter("temperature", softmax_weights(scores, None, first))
    # A temperature never changes the order, so top-k can go first and save the rest their work.
    if 0 < options.top_k < len(scores):
        kept = after("top_k", softmax_weights(scores, np.sort(top(scores, options.top_k)), first))
    else:
        kept = softmax_weights(scores, None, first, scores.item(best[0]))
    if options.top_p < 1:
        kept = after("top_p", kept.nucleus(options.top_p))
    if options.min_p:
        kept = after("min_p", kept.keep(np.flatnonzero(kept.weights >= options.min_p)))
    if first != options.temperature:
        kept = after("temperature", softmax_weights(scores, kept.ids, options.temperature))
    return kept


_FILTERS = ("temperature", "top_k", "top_p", "min_p", "temperature_last")


def distribution(logits: ArrayLike, **options: Any) -> NDArray[np.float64]:
    """The probability that sampling gives each token, 0 for those that a filter removes.

    The options are `temperature`, `top_k`, `top_p`, `min_p` and `temperature_last`.
    """
    given = checked(options, _FILTERS)
    if given.get("temperature") == 0:
        given["top_k"] = 1
    try:
        values = np.asarray(logits, np.float64)
    except (TypeError, ValueError, OverflowError):
        values = np.empty(0)
    if values.ndim != 1 or not np.isfinite(values.max(initial=-np.inf)):
        refuse("logits", logits, "a flat list of finite numbers, of which some may be -inf")
    with np.errstate(over="ignore"):
        kept = apply_filters((values - values.max()).astype(np.float32), DecodingParams(**given))
    assert kept
    probabilities = np.zeros(len(values))
    probabilities[slice(None) if kept.ids is None else kept.ids] = kept.weights
    probabilities /= probabilities.sum()
    return probabilities

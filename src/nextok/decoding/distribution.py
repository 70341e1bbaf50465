"""The sampling filters, applied to logits that the caller supplies."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nextok.checks import refuse
from nextok.decoding.filters import survivors
from nextok.decoding.options import Options, checked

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
        kept = survivors((values - values.max()).astype(np.float32), Options(**given))
    assert kept
    probabilities = np.zeros(len(values))
    probabilities[slice(None) if kept.ids is None else kept.ids] = kept.weights
    probabilities /= probabilities.sum()
    return probabilities

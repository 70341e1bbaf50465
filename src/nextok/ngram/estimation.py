"""From a corpus to probabilities: counting, with one sort for each order, and then smoothing.

Every method here is an interpolation, and so can be stored exactly as a back-off model:

    p(token | context) = kept(context, token) / total(context) + rest(context) * p(token | shorter)

where rest is whatever share of the total the context's n-grams do not keep. Below the unigrams
lies the uniform distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from nextok.errors import notices
from nextok.ngram.model import END, START, Floats, Ids, Level, starts_of
from nextok.threads import parallel_map

Method = Literal["kneser-ney", "mle", "add-k"]
METHODS: tuple[Method, ...] = get_args(Method)
Doubles = NDArray[np.float64]

# Occurrences are sorted about this many at a time, which keeps the work in the processor's cache.
_AT_ONCE = 1 << 15

# What an n-gram gives up if it was counted no times, once, twice, or more often.
_NO_DISCOUNTS = np.zeros(4)
_FALLBACK_DISCOUNTS = np.array([0, 0.5, 1, 1.5])  # lmplz's


@dataclass
class Counts:
    """The distinct n-grams of one order, sorted by context and then by last token."""

    contexts: Ids  # each n-gram less its last token, as an index into the order below
    suffixes: Ids  # each less its first token, likewise
    tokens: Ids
    occurrences: Ids


def count_ngrams(text: Ids, vocab_size: int, order: int) -> list[Counts]:
    """`text` is whole sentences, each between START and END."""
    occurrences = np.bincount(text, minlength=vocab_size).astype(np.uint32)
    occurrences[START] = 0  # it is never predicted
    root = np.zeros(vocab_size, np.uint32)
    levels = [Counts(root, root, np.arange(vocab_size, dtype=np.uint32), occurrences)]
    ngram_at = text  # the index of the n-gram that ends at each position
    keys = text.astype(np.uint64) << 32
    keys |= np.arange(len(text), dtype=np.uint32)
    keys.sort()
    ends = keys.astype(np.uint32)  # the positions where n-grams end, with equal n-grams together
    del keys
    for _ in range(1, order):
        level, ngram_at, ends = _extend(text, ngram_at, ends[text[ends] != END])
        levels.append(level)
    return levels


def _extend(text: Ids, context_at: Ids, ends: Ids) -> tuple[Counts, Ids, Ids]:
    """Lengthen each occurrence by the token after it."""
    all_contexts, ngram_at = context_at[ends], np.empty_like(text)

    def sort(part: slice) -> tuple[Ids, Ids, tuple[NDArray[np.integer], ...]]:
        """The new ends, the n-gram at each, counted within the part, and the fields of Counts."""
        contexts, positions = all_contexts[part], ends[part] + 1
        keys = contexts.astype(np.uint64) << 32 | text[positions]
        order = keys.argsort()
        keys, positions = keys[order], positions[order]
        ends[part] = positions
        is_new = np.concatenate([[True], keys[1:] != keys[:-1]])
        firsts = np.flatnonzero(is_new)
        occurrences = np.diff(firsts, append=len(keys))
        fields = contexts[firsts], context_at[positions[firsts]], keys[firsts], occurrences
        indices = np.cumsum(is_new, dtype=np.uint32) - 1
        return positions, indices, fields

    cuts = np.unique(all_contexts.searchsorted(all_contexts[::_AT_ONCE])).tolist()
    parts = starmap(slice, pairwise([*cuts, len(all_contexts)]))  # none cuts through a context
    columns, found = [[text[:0]] for _ in range(4)], 0
    for positions, indices, fields in parallel_map(sort, parts):
        ngram_at[positions] = indices + found
        found += len(fields[0])
        for column, field in zip(columns, fields, strict=True):
            column.append(field.astype(np.uint32))  # a copy, so that workers' heaps stay small
    return Counts(*(np.concatenate(columns.pop(0)) for _ in range(4))), ngram_at, ends


@dataclass(frozen=True)
class Smoothing:
    method: Method
    k: float  # what add-k adds to every count
    thresholds: Sequence[int]  # for each order: n-grams that occur no more often are pruned


def estimate(counted: list[Counts], smoothing: Smoothing) -> list[Level]:
    """Empties `counted` as it goes, to make room for the result."""
    outcomes = len(counted[0].tokens) - 1  # every token but START
    below = np.array([1 / outcomes])  # the probabilities of the order below
    stored_below = np.array([True])
    levels: list[Level] = []
    opening = slice(START, START + 1)  # the n-grams that begin with START
    undefined = []
    for order, threshold in enumerate(smoothing.thresholds, 1):
        level = counted.pop(0)
        if order > 1:
            bounds = np.array([opening.start, opening.stop], np.uint32)
            opening = slice(*level.contexts.searchsorted(bounds))
        counts = _counts_to_use(level, counted[0] if counted else None, opening, smoothing.method)
        discounts = _discounts(counts) if smoothing.method == "kneser-ney" else _NO_DISCOUNTS
        if discounts is None:
            undefined.append(order)
            discounts = _FALLBACK_DISCOUNTS
        stored = level.occurrences > threshold if order > 1 else np.ones(len(counts), bool)
        kept = counts - discounts[np.minimum(counts, 3)]
        kept *= stored
        below, rests = _interpolate(level, counts, kept, smoothing.k * outcomes, below)
        if levels:
            levels[-1] = levels[-1]._replace(backoffs=_log10(rests)[stored_below])
        else:
            below[START] = 0
        starts = starts_of(level.contexts[stored], len(stored_below))
        starts = starts[np.append(stored_below, True)]
        logprobs = np.minimum(_log10(below)[stored], 0)  # rounding may have passed 1
        levels.append(Level(starts, level.tokens[stored], logprobs, logprobs[:0]))
        stored_below = stored
    if undefined:
        notices.warning(
            "The Kneser-Ney discounts of order %s are undefined for this corpus, as is usual for "
            "small, repeated or character-level text; using 0.5, 1 and 1.5.",
            ", ".join(map(str, undefined)),
        )
    return levels


def _counts_to_use(level: Counts, above: Counts | None, opening: slice, method: Method) -> Ids:
    """An n-gram's own count, wherever no longer n-gram could have been used in its place."""
    if above is None or method == "mle":
        return level.occurrences
    # Kneser-Ney counts the distinct tokens before it. Add-k has only the uniform to fall back on.
    suffixes = above.suffixes if method == "kneser-ney" else above.suffixes[:0]
    counts = np.bincount(suffixes, minlength=len(level.tokens)).astype(np.uint32)
    counts[opening] = level.occurrences[opening]
    return counts


def _discounts(counts: Ids) -> Doubles | None:
    """Chen and Goodman's three, from how many n-grams were counted one to four times."""
    times = np.bincount(np.minimum(counts, 5), minlength=6)[1:5]
    if not times[:3].all():
        return None
    ranks = np.arange(1, 4)
    discounts = ranks - (ranks + 1) * times[0] / (times[0] + 2 * times[1]) * times[1:] / times[:3]
    return np.append(0, discounts) if (discounts > 0).all() else None


def _interpolate(
    level: Counts, counts: Ids, kept: Doubles, added: float, below: Doubles
) -> tuple[Doubles, Doubles]:
    """Each n-gram's probability, and each context's rest. Overwrites `kept`."""
    rests, totals = np.full(len(below), added), np.full(len(below), added)
    rests += np.bincount(level.contexts, counts - kept, len(below))
    totals += np.bincount(level.contexts, counts, len(below))
    unseen = totals == 0
    rests[unseen] = totals[unseen] = 1
    rests /= totals
    kept /= totals[level.contexts]
    del totals
    inherited = rests[level.contexts]
    inherited *= below[level.suffixes]
    kept += inherited
    return kept, rests


def _log10(values: Doubles) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log10(values, out=np.empty(len(values), np.float32))

"""Counts every n-gram of a corpus, with one sort for each order."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nextok.ngram.storage import Ids
from nextok.ngram.tokenizer import END, START
from nextok.threads import parallel_map

# Occurrences are sorted about this many at a time, which keeps the work in the processor's cache.
_AT_ONCE = 1 << 15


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

    columns, found = [[text[:0]] for _ in range(4)], 0
    for positions, indices, fields in parallel_map(sort, _whole_contexts(all_contexts)):
        ngram_at[positions] = indices + found
        found += len(fields[0])
        for column, field in zip(columns, fields, strict=True):
            column.append(field.astype(np.uint32))  # a copy, so that workers' heaps stay small
    return Counts(*(np.concatenate(columns.pop(0)) for _ in range(4))), ngram_at, ends


def _whole_contexts(contexts: Ids) -> Iterator[slice]:
    """Cuts a sorted array into parts without cutting a run of equal values."""
    cuts = np.unique(contexts.searchsorted(contexts[::_AT_ONCE])).tolist()
    return (slice(start, end) for start, end in pairwise([*cuts, len(contexts)]))

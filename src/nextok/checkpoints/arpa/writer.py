"""Writes ARPA in the strict layout that KenLM asks for."""

import gzip
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nextok._ngram import Vocabulary, format_entries
from nextok.checkpoints.arpa.preamble import preamble_lines, written_tokens
from nextok.checkpoints.ngrams import Ids, Level, Ngrams, starts_of
from nextok.parallel import parallel_map

_ENTRIES_AT_ONCE = 1 << 15


def write_arpa(model: Ngrams, path: Path) -> None:
    levels = model.levels if len(model.levels) > 1 else _with_no_bigrams(model.levels[0])
    vocabulary = Vocabulary(written_tokens(model.tokenizer))
    counts = [f"ngram {order}={len(level.tokens)}" for order, level in enumerate(levels, 1)]
    zipped = path.suffix.lower() == ".gz"
    with gzip.GzipFile(path, "wb", compresslevel=4, mtime=0) if zipped else path.open("wb") as file:
        file.write("\n".join([*preamble_lines(model.tokenizer), "\\data\\", *counts, ""]).encode())
        for order, level in enumerate(levels, 1):
            file.write(b"\n\\%d-grams:\n" % order)
            starts = range(0, len(level.tokens), _ENTRIES_AT_ONCE)
            file.writelines(parallel_map(partial(_entries, vocabulary, levels[:order]), starts))
        file.write(b"\n\\end\\\n")


def _with_no_bigrams(unigrams: Level) -> list[Level]:
    """The same model, for KenLM, which reads nothing below order 2."""
    size, nothing = len(unigrams.tokens), unigrams.tokens[:0]
    bigrams = Level(starts_of(nothing, size), nothing, unigrams.backoffs, unigrams.backoffs)
    return [unigrams._replace(backoffs=np.zeros(size, np.float32)), bigrams]


def _entries(vocabulary: Vocabulary, levels: list[Level], start: int) -> bytes:
    """The lines of some entries of the last level."""
    level, part = levels[-1], slice(start, start + _ENTRIES_AT_ONCE)
    ngrams = _spelled_out(levels, start + np.arange(len(level.tokens[part])))
    return format_entries(vocabulary, ngrams, level.logprobs[part], level.backoffs[part])


def _spelled_out(levels: list[Level], indices: NDArray[np.integer]) -> Ids:
    """Their tokens, as entries x order."""
    ngrams = np.empty((len(indices), len(levels)), np.uint32)
    for column, level in reversed(list(enumerate(levels))):
        ngrams[:, column] = level.tokens[indices]
        # The indices ascend, so one run of contexts covers them all.
        low, high = bounds = indices[[0, -1]].astype(np.uint32)
        first, last = level.starts.searchsorted(bounds, "right") - 1
        sizes = np.diff(level.starts[first : last + 2].clip(low, high + 1))
        indices = np.arange(first, last + 1).repeat(sizes)[indices - low]
    return ngrams

"""Writes ARPA in the strict layout that KenLM asks for."""

import gzip
from pathlib import Path

import numpy as np

from nextok._ngram import Vocabulary, format_entries
from nextok.checkpoints.arpa.preamble import preamble_lines, written_tokens
from nextok.checkpoints.ngrams import Ids, Level, Ngrams, starts_of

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
            for start in range(0, len(level.tokens), _ENTRIES_AT_ONCE):
                part = slice(start, min(start + _ENTRIES_AT_ONCE, len(level.tokens)))
                ngrams = _spelled_out(levels[:order], part)
                file.write(
                    format_entries(vocabulary, ngrams, level.logprobs[part], level.backoffs[part])
                )
        file.write(b"\n\\end\\\n")


def _with_no_bigrams(unigrams: Level) -> list[Level]:
    """The same model, for KenLM, which reads nothing below order 2."""
    size, nothing = len(unigrams.tokens), unigrams.tokens[:0]
    bigrams = Level(starts_of(nothing, size), nothing, unigrams.backoffs, unigrams.backoffs)
    return [unigrams._replace(backoffs=np.zeros(size, np.float32)), bigrams]


def _spelled_out(levels: list[Level], part: slice) -> Ids:
    """Some entries of the last level, as entries x order."""
    indices = np.arange(part.start, part.stop, dtype=np.uint32)
    ngrams = np.empty((len(indices), len(levels)), np.uint32)
    for column, level in reversed(list(enumerate(levels))):
        ngrams[:, column] = level.tokens[indices]
        indices = (level.starts.searchsorted(indices, "right") - 1).astype(np.uint32)
    return ngrams

"""Writes ARPA in the strict layout that KenLM asks for, and the tokenizer in comments before it."""

import gzip
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nextok._ngram import Vocabulary, format_entries
from nextok.errors import NextokError, notices
from nextok.ngram.storage import Ids, Level, Ngrams, starts_of
from nextok.text.tokenizers.trained import (
    SPECIAL_TOKENS,
    CharTokenizer,
    TrainedTokenizer,
    make_tokenizer,
)
from nextok.text.words import is_chinese
from nextok.threads import parallel_map

SIGNATURE = "# nextok tokenizer: "

_KIND = re.compile(rf"{SIGNATURE}(\S+)")
_MERGE = re.compile(r"# nextok merge: ([^ ]+) ([^ ]+)")
# Characters that would end a field or a line go by a name, which no single character can be.
_NAMES = {" ": "<space>", **{each: f"<U+{ord(each):04X}>" for each in "\0\t\n\v\f\r"}}
_CHARACTERS = {name: character for character, name in _NAMES.items()}


def preamble_lines(tokenizer: TrainedTokenizer) -> Iterator[str]:
    yield SIGNATURE + tokenizer.kind
    for first, second in tokenizer.merges:
        yield f"# nextok merge: {first} {second}"


def written_tokens(tokenizer: TrainedTokenizer) -> list[str]:
    names = _NAMES if tokenizer.kind == "char" else {}
    return [names.get(token, token) for token in tokenizer.tokens]


@dataclass
class Preamble:
    kind: str | None = None  # None in another tool's file
    merges: list[tuple[str, str]] = field(default_factory=list)
    intermediate: bool = False  # IRSTLM's iARPA, whose values lack the lower orders' share

    def read(self, line: str) -> None:
        if line == "iARPA":
            self.intermediate = True
        elif match := _KIND.fullmatch(line):
            self.kind = match[1]
        elif match := _MERGE.fullmatch(line):
            self.merges.append((match[1], match[2]))

    def tokenizer(self, name: str, tokens: list[str], asked: str | None) -> TrainedTokenizer:
        kind = self.kind or asked or "word"
        if kind == "char":
            tokens = [_CHARACTERS.get(token, token) for token in tokens]
        if not self.kind and kind == "bpe":
            raise NextokError(
                f"{name} records no BPE merges; load it with the word tokenizer, and separate "
                "the pieces of a text with spaces."
            )
        if not self.kind and not asked and _are_chinese_characters(tokens[len(SPECIAL_TOKENS) :]):
            notices.warning(
                "The words of %s are mostly single Chinese characters; unless your text has "
                "spaces between them, load it with the char tokenizer.",
                name,
            )
        try:
            if kind == "char" and not self.kind:
                return CharTokenizer(tokens, skips_spaces=" " not in tokens)
            return make_tokenizer(kind, tokens, self.merges)
        except ValueError as error:
            raise NextokError(
                f"{name} does not fit its {kind:.20} tokenizer ({error}); correct the file."
            ) from None


def _are_chinese_characters(tokens: list[str]) -> bool:
    singles = [token for token in tokens if len(token) == 1]
    return 2 * len(singles) > len(tokens) and 2 * sum(map(is_chinese, singles)) > len(tokens)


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

"""ARPA files: read as any tool writes them, and written in the strict layout that KenLM asks for.

Comments before `\\data\\` record the tokenizer, so that our own files load back whole.
"""

import gzip
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from nextok._ngram import NONE, Trie, Vocabulary, format_entries, parse_entries
from nextok.checkpoints.files import open_file
from nextok.errors import NextokError, Option, notices
from nextok.files.reading import TextFile
from nextok.ngram.model import (
    SPECIAL_TOKENS,
    START,
    Floats,
    Ids,
    Level,
    Ngrams,
    NgramTokenizer,
    starts_of,
)
from nextok.text.tokenizers.trained import NGRAM, TrainedVocab
from nextok.text.words import is_chinese
from nextok.threads import parallel_map

_MOST_ORDERS = 32
_MOST_PREAMBLE_LINES = 1 << 21  # room for a BPE tokenizer's merges
_ENTRIES_AT_ONCE = 1 << 15  # that a thread formats
_ABSENT_LOGPROB = -100  # KenLM's, for a file without <unk>
_LOG_ZERO = -99

_COUNT = re.compile(r"ngram\s+(\d{1,9})\s*=\s*(\d{1,19})", re.ASCII)
_KIND, _MERGE = "# nextok tokenizer: ", "# nextok merge: "
_COMMENT = re.compile(rf"{_KIND}(\S+)|{_MERGE}([^ ]+) ([^ ]+)")
# Characters that would end a field or a line go by a name, which no single character can be.
_NAMES = {" ": "<space>", **{each: f"<U+{ord(each):04X}>" for each in "\0\t\n\v\f\r"}}
_CHARACTERS = {name: character for character, name in _NAMES.items()}


def write_arpa(model: Ngrams, path: Path) -> None:
    levels = model.levels if len(model.levels) > 1 else _with_no_bigrams(model.levels[0])
    vocab = model.tokenizer.vocab
    names = _NAMES if vocab.kind == "char" else {}
    vocabulary = Vocabulary([names.get(token, token) for token in vocab.tokens])
    comments = [_KIND + vocab.kind, *(f"{_MERGE}{a} {b}" for a, b in vocab.merges)]
    counts = [f"ngram {order}={len(level.tokens)}" for order, level in enumerate(levels, 1)]
    zipped = path.suffix.lower() == ".gz"
    with gzip.GzipFile(path, "wb", compresslevel=4, mtime=0) if zipped else path.open("wb") as file:
        file.write("\n".join([*comments, "\\data\\", *counts, ""]).encode())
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
    ngrams = _token_ids(levels, start + np.arange(len(level.tokens[part])))
    return format_entries(vocabulary, ngrams, level.logprobs[part], level.backoffs[part])


def _token_ids(levels: list[Level], indices: NDArray[np.integer]) -> Ids:
    """The n-grams at these indices of the last level, as entries x order."""
    ngrams = np.empty((len(indices), len(levels)), np.uint32)
    for column, level in reversed(list(enumerate(levels))):
        ngrams[:, column] = level.tokens[indices]
        # The indices ascend, so one run of contexts covers them all.
        low, high = bounds = indices[[0, -1]].astype(np.uint32)
        first, last = level.starts.searchsorted(bounds, "right") - 1
        sizes = np.diff(level.starts[first : last + 2].clip(low, high + 1))
        indices = np.arange(first, last + 1).repeat(sizes)[indices - low]
    return ngrams


def read_arpa(path: Path, tokenizer: str | None = None) -> Ngrams:
    """`tokenizer` is the kind to assume if the file does not name one."""
    with TextFile(path, _text_encoding(path) or False) as file:
        parser = _Parser(file)
        sections = parser.parse()
    if parser.kind:  # in other tools' files -99 is a number, as it is to KenLM
        for section in sections:
            for values in (section.logprobs, section.backoffs):
                values[values == _LOG_ZERO] = -np.inf
    _cap_probabilities(file.name, sections)
    while len(sections) > 1 and not len(sections[-1].lines) and not sections[-2].backoffs.any():
        sections.pop()
    tokens = _put_special_tokens_first(file.name, parser.vocabulary.tokens(), sections)
    levels = _levels(file.name, tokens, sections, parser.intermediate)
    return Ngrams(levels, _tokenizer(file.name, parser, tokens, tokenizer))


def _text_encoding(path: Path) -> str | None:
    """Refuses a binary file. None leaves the encoding to be detected."""
    with open_file(path) as file:
        head = file.read(4096)
    with suppress(zlib.error):  # it is not gzip
        head = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, len(head))
    if head.startswith(_KIND.encode()) and b"\0" in head:
        return "utf-8"  # the words hold control characters
    if head.startswith(b"mmap lm "):
        raise NextokError(f"{path} is in KenLM's binary format; name the ARPA file it came from.")
    if re.match(rb"Q?blmtI? \d", head):
        raise NextokError(
            f"{path} is in IRSTLM's binary format; name the ARPA file it came from or, unless it "
            "is quantised, make one with `compile-lm --text=yes`."
        )
    text = head.replace(b"\0", b"")  # as UTF-16 spells ASCII
    if text != head and not re.search(rb"\\data\\|^.{0,2}#|^\x1f\x8b", text):
        raise NextokError(f"{path} is a binary file; name an ARPA file, or a model's folder.")
    return None


@dataclass
class _Section:
    """The entries of one order, as the file lists them."""

    ngrams: Ids  # entries x order
    logprobs: Floats
    backoffs: Floats
    lines: NDArray[np.int64]

    def append(self, ngrams: Ids, logprob: float) -> None:
        """Add entries that the file lacks."""
        added = (0, len(ngrams))
        self.ngrams = np.concatenate([self.ngrams, ngrams])
        self.logprobs = np.pad(self.logprobs, added, constant_values=logprob)
        self.backoffs, self.lines = np.pad(self.backoffs, added), np.pad(self.lines, added)


class _Parser:
    def __init__(self, file: TextFile) -> None:
        self._name, self._blocks = file.name, file.checked(drop="")  # a word may hold U+FEFF
        self._block, self._offset = b"", 0  # what is at hand, and how much of it has been read
        self._line = 0  # the number of the last line read
        self.kind: str | None = None  # of tokenizer; None in another tool's file
        self.merges: list[tuple[str, str]] = []
        self.intermediate = False  # IRSTLM's iARPA, whose values lack the lower orders' share
        self.vocabulary = Vocabulary([])

    def parse(self) -> list[_Section]:
        self._read_preamble()
        counts: list[tuple[int, int]] = []  # each with its line
        while match := _COUNT.fullmatch(line := self._next_line("the list of counts")):
            if int(match[1]) != len(counts) + 1:
                self._refuse(f"expected the count of {len(counts) + 1}-grams, not {line!r}")
            if len(counts) == _MOST_ORDERS:
                self._refuse(f"the order is above {_MOST_ORDERS}, the highest that nextok reads")
            counts.append((int(match[2]), self._line))
        if not counts:
            self._refuse(f"expected a count such as 'ngram 1=100', not {line!r:.60}")
        sections = []
        for order, (count, count_line) in enumerate(counts, 1):
            if line != f"\\{order}-grams:":
                if count == 0 and order > 1:  # some tools leave an empty section out
                    sections.append(_joined([], order))
                    continue
                self._refuse(f"expected \\{order}-grams:, not {line!r:.60}")
            sections.append(self._read_section(order))
            found = len(sections[-1].lines)
            line = self._next_line(f"the {order}-grams, after {found:,} of {count:,}")
            if not line.startswith("\\"):
                self._refuse(self._fault(line, order))
            if found != count:
                self._refuse(
                    f"the {order}-grams end after {found:,}, but line {count_line} counts {count:,}"
                )
        if line != "\\end\\":
            self._refuse(f"expected \\end\\, not {line!r:.60}")
        for _ in self._blocks:  # gzip checks its sum at the very end
            pass
        return sections

    def _read_preamble(self) -> None:
        while self._line < _MOST_PREAMBLE_LINES and (line := self._read_line()) is not None:
            if line == "\\data\\":
                return
            if re.fullmatch(r"qARPA[\d \t]*", line):
                raise NextokError(
                    f"{self._name} is in IRSTLM's quantised format, which even its compile-lm "
                    "cannot undo; name the ARPA file that quantize-lm was given."
                )
            if line == "iARPA":
                self.intermediate = True
            elif (comment := _COMMENT.fullmatch(line)) and comment[1]:
                self.kind = comment[1]
            elif comment:
                self.merges.append((comment[2], comment[3]))
        raise NextokError(
            f"{self._name} has no \\data\\ by line {max(self._line, 1)}, so it is no ARPA file; "
            "name one, or a model's folder."
        )

    def _read_section(self, order: int) -> _Section:
        parts = []
        while self._has_more():
            arrays, self._block, next_line = parse_entries(
                self._block[self._offset :], order, self.vocabulary, self._line + 1
            )
            self._offset, self._line = 0, next_line - 1
            parts.append(arrays)
            if self._block:
                break
        return _joined(parts, order)

    def _fault(self, line: str, order: int) -> str:
        """Why a line is not an entry."""
        if not self._has_more():
            return f"the file is truncated in the {order}-grams, at {line!r:.60}"
        fields, known = re.split("[ \t]+", line), set(self.vocabulary.tokens())
        unlisted = [token for token in fields[1 : order + 1] if token not in known]
        if order > 1 and unlisted and len(fields) - order in (1, 2):
            return f"{unlisted[0]!r:.60} is in a {order}-gram, but not among the 1-grams"
        return f"{line!r:.60} is not a log-probability, a {order}-gram and perhaps a back-off"

    def _next_line(self, place: str) -> str:
        """The next line that is not blank."""
        while (line := self._read_line()) == "":
            pass
        if line is None:
            self._refuse(f"the file is truncated in {place}")
        return line

    def _read_line(self) -> str | None:
        if not self._has_more():
            return None
        start = self._offset
        self._offset = self._block.find(b"\n", start) + 1 or len(self._block)
        self._line += 1
        return self._block[start : self._offset].strip(b" \t\n").decode()

    def _has_more(self) -> bool:
        if self._offset == len(self._block):
            self._block, self._offset = next(self._blocks, "").encode(), 0
        return bool(self._block)

    def _refuse(self, fault: str) -> NoReturn:
        _refuse_line(self._name, self._line, fault)


def _joined(parts: list[tuple[Ids, Floats, Floats, NDArray[np.int64]]], order: int) -> _Section:
    empty = (np.empty(0, each) for each in (np.uint32, np.float32, np.float32, np.int64))
    tokens, *rest = map(np.concatenate, zip(empty, *parts, strict=True))
    return _Section(tokens.reshape(-1, order), *rest)


def _refuse_line(name: str, line: int, fault: str) -> NoReturn:
    raise NextokError(f"{name}, line {line}: {fault}; correct the file, or make or copy it again.")


def _cap_probabilities(name: str, sections: list[_Section]) -> None:
    """Some tools' rounding passes 1."""
    lines = np.concatenate([section.lines[section.logprobs > 0] for section in sections])
    if len(lines):
        notices.warning(
            "%s has log-probabilities above 0 (%d, from line %d), which are read as 0.",
            name,
            len(lines),
            lines[0],
        )
        for section in sections:
            np.minimum(section.logprobs, 0, out=section.logprobs)


def _put_special_tokens_first(name: str, tokens: list[str], sections: list[_Section]) -> list[str]:
    """Renumbers the sections, and adds the special tokens that they lack."""
    specials = []
    for special in SPECIAL_TOKENS:
        spellings = [each for each in (special, special.upper()) if each in tokens]
        specials.append(tokens.index(spellings[0]) if spellings else len(tokens))
        if not spellings:
            sections[0].append(np.array([[len(tokens)]], np.uint32), _ABSENT_LOGPROB)
            tokens = [*tokens, special]
            if special != SPECIAL_TOKENS[START]:
                notices.warning(
                    "%s has no %s, which therefore gets a log10 probability of %d.",
                    name,
                    special,
                    _ABSENT_LOGPROB,
                )
    others = np.delete(np.arange(len(tokens)), specials)
    new_ids = np.argsort(np.concatenate([specials, others])).astype(np.uint32)
    for section in sections:
        section.ngrams = new_ids[section.ngrams]
    return [*SPECIAL_TOKENS, *(tokens[old] for old in others.tolist())]


def _levels(
    name: str, tokens: list[str], sections: list[_Section], intermediate: bool
) -> list[Level]:
    levels: list[Level] = []
    while len(levels) < len(sections):
        section = sections[len(levels)]
        ngrams = section.ngrams
        contexts = np.zeros(len(ngrams), np.uint32)
        if levels:
            contexts = Trie(levels).find(np.ascontiguousarray(ngrams[:, :-1]))
        if (orphans := contexts == NONE).any():  # pruning may drop a context and keep its n-grams
            levels.pop()
            sections[len(levels)].append(np.unique(ngrams[orphans, :-1], axis=0), np.nan)
            continue
        keys = contexts.astype(np.uint64) << 32 | ngrams[:, -1]
        order = keys.argsort()
        if (repeats := np.flatnonzero(np.diff(keys[order]) == 0)).size:
            first, second = sorted(section.lines[order[repeats[0] :][:2]])
            words = " ".join(tokens[token] for token in ngrams[order[repeats[0]]])
            _refuse_line(name, second, f"{words!r:.60} is listed twice, first on line {first}")
        starts = starts_of(contexts, len(levels[-1].tokens) if levels else 1)
        backoffs = section.backoffs[order[:0] if section is sections[-1] else order]
        logprobs = _interpolated(section, levels) if intermediate and levels else section.logprobs
        levels.append(Level(starts, ngrams[order, -1], logprobs[order], backoffs))
    return levels


def _interpolated(section: _Section, lower: list[Level]) -> Floats:
    """Adds to each n-gram's own share what backing off would give it, as `compile-lm` does."""
    trie = Trie(lower)

    def stored(ngrams: Ids, column: str, absent: float) -> Floats:
        indices = trie.find(np.ascontiguousarray(ngrams))
        values, found = np.full(len(ngrams), absent, np.float32), indices != NONE
        values[found] = getattr(lower[ngrams.shape[1] - 1], column)[indices[found]]
        return values

    backed_off, backoff = np.full(len(section.ngrams), np.nan), np.zeros(len(section.ngrams))
    for start in range(len(lower)):
        backoff += stored(section.ngrams[:, start:-1], "backoffs", 0)
        shorter = backoff + stored(section.ngrams[:, start + 1 :], "logprobs", np.nan)
        backed_off = np.where(np.isnan(backed_off), shorter, backed_off)
    with np.errstate(all="ignore"):
        sums = np.log10(10 ** section.logprobs.astype(np.float64) + 10**backed_off)
    return np.asarray(sums.clip(max=0), np.float32)


def _tokenizer(name: str, parser: _Parser, tokens: list[str], asked: str | None) -> NgramTokenizer:
    words = [_CHARACTERS.get(token, token) for token in tokens[len(SPECIAL_TOKENS) :]]
    singles = [word for word in words if len(word) == 1]
    is_chinese_model = not (parser.kind or asked) and 2 * sum(map(is_chinese, singles)) > len(words)
    # `char` could never find a longer word, so a model that has one is left to `word`.
    guess = "char" if is_chinese_model and len(singles) == len(words) else "word"
    kind: Any = parser.kind or asked or guess
    if kind == "char":
        tokens = [_CHARACTERS.get(token, token) for token in tokens]
    if not parser.kind and kind == "bpe":
        raise NextokError(
            f"{name} records no BPE merges; load it with ",
            Option("tokenizer", "word"),
            ", and separate the pieces of a text with spaces.",
        )
    if is_chinese_model and kind == "word":
        notices.warning(
            "The words of %s are mostly single Chinese characters; unless your text has spaces "
            "between them, load it with %s.",
            name,
            Option("tokenizer", "char"),
        )
    vocab = TrainedVocab(kind, NGRAM, tokens, parser.merges if kind == "bpe" else ())
    try:
        return NgramTokenizer(vocab, kind == "char" and not parser.kind and " " not in tokens)
    except ValueError as error:
        raise NextokError(
            f"{name} does not fit its {kind:.20} tokenizer ({error}); correct the file."
        ) from None

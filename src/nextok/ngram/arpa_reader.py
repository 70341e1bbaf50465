"""Reads ARPA as any tool writes it."""

import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from nextok._ngram import NONE, Trie, Vocabulary, parse_entries
from nextok.checkpoints.files import reading
from nextok.errors import NextokError, notices
from nextok.files.reading import TextFile
from nextok.ngram.arpa_writer import SIGNATURE, Preamble
from nextok.ngram.storage import Floats, Ids, Level, Ngrams, starts_of
from nextok.text.tokenizers.trained import SPECIAL_TOKENS, START

MOST_ORDERS = 32
_MOST_PREAMBLE_LINES = 1 << 21  # room for a BPE tokenizer's merges

_COUNT = re.compile(r"ngram\s+(\d{1,9})\s*=\s*(\d{1,19})", re.ASCII)


@dataclass
class Section:
    ngrams: Ids  # entries x order
    logprobs: Floats
    backoffs: Floats
    lines: NDArray[np.int64]


def refuse_line(name: str, line: int, fault: str) -> NoReturn:
    raise NextokError(f"{name}, line {line}: {fault}; correct the file, or make or copy it again.")


class Parser:
    def __init__(self, file: TextFile) -> None:
        self._name, self._blocks = file.name, file.checked(drop="")  # a word may hold U+FEFF
        self._block, self._offset = b"", 0  # what is at hand, and how much of it has been read
        self._line = 0  # the number of the last line read
        self.preamble = Preamble()
        self.vocabulary = Vocabulary([])

    def parse(self) -> list[Section]:
        self._read_preamble()
        counts: list[tuple[int, int]] = []  # each with its line
        while match := _COUNT.fullmatch(line := self._next_line("the list of counts")):
            if int(match[1]) != len(counts) + 1:
                self._refuse(f"expected the count of {len(counts) + 1}-grams, not {line!r}")
            if len(counts) == MOST_ORDERS:
                self._refuse(f"the order is above {MOST_ORDERS}, the highest that nextok reads")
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
            self.preamble.read(line)
        raise NextokError(
            f"{self._name} has no \\data\\ by line {max(self._line, 1)}, so it is no ARPA file; "
            "name one, or a model's folder."
        )

    def _read_section(self, order: int) -> Section:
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
        refuse_line(self._name, self._line, fault)


def _joined(parts: list[tuple[Ids, Floats, Floats, NDArray[np.int64]]], order: int) -> Section:
    empty = (np.empty(0, each) for each in (np.uint32, np.float32, np.float32, np.int64))
    tokens, *rest = map(np.concatenate, zip(empty, *parts, strict=True))
    return Section(tokens.reshape(-1, order), *rest)


_ABSENT_LOGPROB = -100  # KenLM's, for a file without <unk>
_LOG_ZERO = -99


def read_arpa(path: Path, tokenizer: str | None = None) -> Ngrams:
    """`tokenizer` is the kind to assume if the file does not name one."""
    with TextFile(path, _text_encoding(path)) as file:
        parser = Parser(file)
        sections = parser.parse()
    if parser.preamble.kind:  # in other tools' files -99 is a number, as it is to KenLM
        for section in sections:
            for values in (section.logprobs, section.backoffs):
                values[values == _LOG_ZERO] = -np.inf
    _cap_probabilities(file.name, sections)
    while len(sections) > 1 and not len(sections[-1].lines) and not sections[-2].backoffs.any():
        sections.pop()
    tokens = _put_special_tokens_first(file.name, parser.vocabulary.tokens(), sections)
    levels = _levels(file.name, tokens, sections, parser.preamble.intermediate)
    return Ngrams(levels, parser.preamble.tokenizer(file.name, tokens, tokenizer))


def _text_encoding(path: Path) -> str | None:
    """Refuses a binary file. None leaves the encoding to be detected."""
    with reading(path) as file:
        head = file.read(4096)
    with suppress(zlib.error):  # it is not gzip
        head = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, len(head))
    if head.startswith(SIGNATURE.encode()) and b"\0" in head:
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


def _cap_probabilities(name: str, sections: list[Section]) -> None:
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


def _put_special_tokens_first(name: str, tokens: list[str], sections: list[Section]) -> list[str]:
    """Renumbers the sections, and adds the special tokens that they lack."""
    specials = []
    for special in SPECIAL_TOKENS:
        spellings = [each for each in (special, special.upper()) if each in tokens]
        specials.append(tokens.index(spellings[0]) if spellings else len(tokens))
        if not spellings:
            _append(sections[0], np.array([[len(tokens)]], np.uint32), _ABSENT_LOGPROB)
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
    name: str, tokens: list[str], sections: list[Section], intermediate: bool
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
            _append(sections[len(levels)], np.unique(ngrams[orphans, :-1], axis=0), np.nan)
            continue
        keys = contexts.astype(np.uint64) << 32 | ngrams[:, -1]
        order = keys.argsort()
        if (repeats := np.flatnonzero(np.diff(keys[order]) == 0)).size:
            first, second = sorted(section.lines[order[repeats[0] :][:2]])
            words = " ".join(tokens[token] for token in ngrams[order[repeats[0]]])
            refuse_line(name, second, f"{words!r:.60} is listed twice, first on line {first}")
        starts = starts_of(contexts, len(levels[-1].tokens) if levels else 1)
        backoffs = section.backoffs[order[:0] if section is sections[-1] else order]
        logprobs = _interpolated(section, levels) if intermediate and levels else section.logprobs
        levels.append(Level(starts, ngrams[order, -1], logprobs[order], backoffs))
    return levels


def _interpolated(section: Section, lower: list[Level]) -> Floats:
    """Adds to each n-gram's own share what backing off would give it, as `compile-lm` does."""
    trie = Trie(lower)

    def stored(ngrams: Ids, column: str, absent: float) -> Floats:
        indices = trie.find(np.ascontiguousarray(ngrams))
        values, found = np.full(len(ngrams), absent, np.float32), indices != NONE
        values[found] = getattr(lower[ngrams.shape[1] - 1], column)[indices[found]]
        return values

    backed_off, price = np.full(len(section.ngrams), np.nan), np.zeros(len(section.ngrams))
    for start in range(len(lower)):
        price += stored(section.ngrams[:, start:-1], "backoffs", 0)
        shorter = price + stored(section.ngrams[:, start + 1 :], "logprobs", np.nan)
        backed_off = np.where(np.isnan(backed_off), shorter, backed_off)
    with np.errstate(all="ignore"):
        sums = np.log10(10 ** section.logprobs.astype(np.float64) + 10**backed_off)
    return np.asarray(sums.clip(max=0), np.float32)


def _append(section: Section, ngrams: Ids, logprob: float) -> None:
    """Add entries that the file lacks."""
    added = (0, len(ngrams))
    section.ngrams = np.concatenate([section.ngrams, ngrams])
    section.logprobs = np.pad(section.logprobs, added, constant_values=logprob)
    section.backoffs, section.lines = np.pad(section.backoffs, added), np.pad(section.lines, added)

"""The text of an ARPA file, as a list of entries for each order."""

import re
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from nextok._ngram import Vocabulary, parse_entries
from nextok.checkpoints.arpa.preamble import Preamble
from nextok.checkpoints.ngrams import Floats, Ids
from nextok.errors import NextokError
from nextok.files.reading import TextFile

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

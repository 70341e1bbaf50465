"""A file to train on: whether it holds text, pairs or conversations, and in which columns."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from string import whitespace
from typing import Any, Literal, NamedTuple, TypeVar

from nextok.errors import NextokError, notices
from nextok.files.reading import BAD_BYTE
from nextok.files.records import FORMATS, Record, Source, find_column, format_suffix, listing
from nextok.files.tables import Header, Row, fold, read_header, read_rows
from nextok.text.chat import checked_messages

T = TypeVar("T")
Shape = Literal["text", "pairs", "chat"]

_SOURCES = ("source", "src", "prompt", "input", "question", "instruction")
_TARGETS = ("target", "tgt", "trg", "completion", "output", "answer", "response", "translation")
_WHOLES = ("messages", "text")
_NAME = re.compile(r"[^\W\d][\w -]{0,23}")
_QUOTED_CHAT = re.compile(r"""\s*\[\s*\{\s*["']""")
_ROWS_COMPARED = 20
_BLOCK_CHARACTERS = 1 << 16


class Example(NamedTuple):
    shape: Shape
    value: Any  # whole lines, (source, target), or messages
    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"

    @property
    def characters(self) -> int:
        if self.shape == "chat":
            return len(str(self.value))
        return len(self.value) if self.shape == "text" else sum(map(len, self.value))


class Dataset(Source):
    """Of a pair, the source is a record's context and the target is its text."""

    def __init__(
        self,
        path: str,
        shapes: tuple[Shape, ...],
        encoding: str | None,
        column: str | None,
        target_column: str | None,
    ) -> None:
        """`shapes` are those that the caller can use, and settle what the file leaves open."""
        self._shapes, self._asked, self._asked_target = shapes, column, target_column
        self._lines: Iterator[str] = iter(())
        super().__init__(path, encoding=encoding)

    def examples(self) -> Iterator[Example]:
        if self.format == "lines":
            yield from self._blocks()
        for record in self:
            if record.fields.get(self.column or "", "") is None:  # JSON's null is an empty cell
                record.error = None
            if not record.error and not any(map(is_filled, record.fields.values())):
                continue  # a blank line or row is no record
            if self.context_column is not None:
                yield Example("pairs", self._pair(record), self.name, record.line)
            elif isinstance(record.text, list):
                yield Example("chat", self._messages(record), self.name, record.line)
            elif text := self.string(record):
                if _QUOTED_CHAT.match(text) and fold(self.column or "") == "messages":
                    raise NextokError(
                        f"{self.name}, line {record.line} has its messages in a string; "
                        'give JSON Lines like {"messages": [...]}.'
                    )
                yield Example("text", text.removesuffix("\n") + "\n", self.name, record.line)

    def _blocks(self) -> Iterator[Example]:
        line = 1
        for lines in batches(self._lines, len, _BLOCK_CHARACTERS):
            block = "\n".join([*lines, ""])
            if (bad := block.find(BAD_BYTE)) >= 0:
                raise NextokError(self.file.undecodable(line + block.count("\n", 0, bad)))
            yield Example("text", block, self.name, line)
            line += len(lines)

    def _pair(self, record: Record) -> tuple[str, str]:
        if isinstance(record.context, list):
            raise self._not_a_string(record)
        target = self.string(record)
        return record.context or "", target

    def _messages(self, record: Record) -> list[dict[str, Any]]:
        try:
            return checked_messages(record.text)
        except NextokError as error:
            raise NextokError(f"{self.name}, line {record.line}: {error}") from None

    def _wanted(self) -> tuple[str, ...]:
        asked = tuple(name for name in (self._asked, self._asked_target) if name is not None)
        return asked or _WHOLES + _SOURCES + _TARGETS

    def _open(self) -> Iterator[Record]:
        lines = self.file.marked_lines()
        if format_suffix(self.name) in FORMATS or self._asked or self._asked_target:
            return self._open_structured(lines)
        start = list(islice(lines, _ROWS_COMPARED))
        filled, lines = [line for line in start if line.strip()], chain(start, lines)
        if filled and self._is_json_record(filled[0]):
            self.format = "jsonl"
            return self._open_json(lines)
        if filled and _names_a_pair(filled[0]):
            return self._open_structured(lines)
        if "text" not in self._shapes and 2 * sum("\t" in line for line in filled) > len(filled):
            self.format = "tsv"
            return self._open_table(lines, by_content=False)
        self._lines = lines
        return iter(())

    def _suffice(self, keys: Collection[str]) -> bool:
        return False  # a first record that lacks its target must not make pairs pass for text

    def _is_json_record(self, line: str) -> bool:
        if line.lstrip().startswith("["):
            return '"role"' in line and bool(self._json_fields(line))
        keys = self._json_fields(line) if line.lstrip().startswith("{") else {}
        return bool(keys and "text" not in self._shapes) or bool(_among(self._wanted(), keys))

    def _open_table(self, lines: Iterator[str], by_content: bool) -> Iterator[Record]:
        usual = "\t" if self.format == "tsv" else ","
        header, lines = read_header(lines, self._wanted(), usual)
        if header is None:
            return iter(())
        below = list(islice(lines, _ROWS_COMPARED))
        rows = [row for row in read_rows(iter(below), header) if row.filled]
        if self._is_header(header.row, rows):
            return self._open_below(header, chain(below, lines), by_content)
        if header.has_titles:
            notices.warning(
                "Taking line %d of %s as its first row.", len(header.above) + 1, self.name
            )
        # The rows are read as if under a header of empty names, quoted as the first row is.
        width, quoted = len(header.row.cells), f'"{header.delimiter}"' in header.row.lines[0]
        unnamed = Row([header.delimiter.join(['""' * quoted] * width)], [""] * width)
        self.delimiter = header.delimiter
        self.header = "".join(line + "\n" for line in header.above)
        blank = Header(unnamed, header.delimiter, header.above, has_titles=False)
        self.columns = blank.columns
        used = {
            n for row in [header.row, *rows] for n, cell in enumerate(row.cells) if cell.strip()
        }
        # One column in use may be a pair's side whose other begins further down.
        named = [name for n, name in enumerate(self.columns) if n in used or len(used) < 2]
        self._choose_columns(named)
        return self._table_records(chain(header.row.lines, below, lines), blank)

    def _is_header(self, first: Row, rows: list[Row]) -> bool:
        """Whether a row has a known name, or looks like names where the rows below do not."""
        if _among(self._wanted(), first.cells):
            return True
        if any(re.fullmatch(r"column \d+", fold(name)) for name in self._wanted()):
            return False
        asked = bool(self._asked or self._asked_target)
        return asked or (_all_names(first) and 2 * sum(map(_all_names, rows)) <= len(rows))

    def _choose_columns(self, named: list[str]) -> None:
        source = self._asked and self._required(self._asked, "--column", named)
        target = self._asked_target and self._required(self._asked_target, "--target-column", named)
        sources, targets = _among(_SOURCES, named), _among(_TARGETS, named)
        wholes = [source] if source else _among(_WHOLES, named) or (named if len(named) < 2 else [])
        if "pairs" not in self._shapes and not target:
            paired = False
        elif "text" in self._shapes:
            by_name = not source and sources and targets and not _among(["messages"], named)
            paired = bool(target or by_name or (not wholes and len(named) == 2))
        else:
            paired = len(named) > 1 and not (_among(["messages"], named) and not source)
        if paired:
            self._choose_pair(
                named, [source] if source else sources, [target] if target else targets
            )
        elif wholes:
            self.column = wholes[0]
        else:
            pair = ", and for pairs --target-column another" * ("pairs" in self._shapes)
            raise NextokError(
                f"{self.name} has no obvious text column; give --column one of "
                f"{listing(named)}{pair}."
            )

    def _choose_pair(self, named: list[str], sources: list[str], targets: list[str]) -> None:
        if self._asked_target and not self._asked:
            sources = [name for name in sources if name not in targets]
        elif not self._asked_target:
            targets = [name for name in targets if name not in sources]
        guessed = not (sources and targets)
        if len(named) == 2:
            sources = sources or [name for name in named if name not in targets][:1]
            targets = targets or [name for name in named if name not in sources]
        if len(sources) != 1 or len(targets) != 1:
            raise NextokError(
                f"{self.name} has no obvious source and target; give --column and "
                f"--target-column one each of {listing(named)}."
            )
        self.context_column, self.column = sources[0], targets[0]
        if guessed:
            notices.warning(
                "Reading %r of %s as the source and %r as the target; --column and "
                "--target-column choose others.",
                self.context_column,
                self.name,
                self.column,
            )

    def _required(self, name: str, flag: str, named: list[str]) -> str:
        if (found := find_column(name, self.columns)) is None:
            raise NextokError(
                f"{self.name} has no column {name!r}; give {flag} one of {listing(named)}."
            )
        return found


def batches(items: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Lists that close when their items' sizes reach `most`."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item) + 1) >= most:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _among(names: Iterable[str], columns: Iterable[str]) -> list[str]:
    return [found for name in names if (found := find_column(name, columns)) is not None]


def _names_a_pair(line: str) -> bool:
    """Whether a line is a header with a source and a target, and no sentence with those words."""
    if len(line) >= 200 or re.search(r"[,;] .*[.!?:]$", line.rstrip()):
        return False
    names = [cell.strip(' "') for cell in re.split(r"[,;\t]", line)]
    return bool(_among(_SOURCES, names) and _among(_TARGETS, names))


def _all_names(row: Row) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in row.cells if cell.strip())


def is_filled(value: object) -> bool:
    return bool(value.strip(whitespace) if isinstance(value, str) else value)

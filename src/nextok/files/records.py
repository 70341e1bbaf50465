"""Records from lines of text, JSON Lines, CSV or TSV."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any, Literal, Self

from nextok.errors import NextokError, notices
from nextok.files.reading import BAD_BYTE, StrPath, TextFile
from nextok.files.tables import Header, Row, fold, read_header, read_rows

Format = Literal["lines", "jsonl", "csv", "tsv"]
Text = str | list[dict[str, Any]] | list[int]

FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
}
_OBVIOUS_COLUMNS = ("text", "prompt", "messages")
_LINE_COLUMN = "input"  # what a text without a name is called in the output
_LOOK_AHEAD = 100  # JSON lines searched for the wanted key
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class Record:
    index: int  # among the records, from 0
    line: int  # where it starts in the file, from 1
    raw: str  # as the input has it, without the last line end
    bytes_read: int  # of the file, roughly, up to this record's end
    fields: dict[str, Any] = field(default_factory=dict)
    text: Text = ""
    context: Text | None = None
    error: str | None = None  # a whole sentence that names the file and the line


class _BadRecord(Exception):
    """What is wrong with a record, and the remedy, worded to follow "line 3"."""


class Source:
    """An iterator over a file's records. Opening it checks the file and the columns."""

    def __init__(
        self,
        path: StrPath,
        *,
        encoding: str | None = None,
        column: str | None = None,
        context_column: str | None = None,
        stream: IO[bytes] | None = None,
    ) -> None:
        self.path = path
        self.file = TextFile(path, encoding, stream)
        self.name = self.file.name
        self.column, self.context_column = column, context_column
        self.columns = [_LINE_COLUMN]
        self.delimiter = ","
        self.header = ""  # a table's text above its first record
        self.format: Format = "lines"
        self._returned: list[Record] = []
        try:
            self._records = self._open()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Record:
        return self._returned.pop() if self._returned else next(self._records)

    @property
    def bytes_read(self) -> int:
        return self.file.bytes_read

    @property
    def total_bytes(self) -> int | None:
        """The file's size, or None for a pipe."""
        return self.file.total_bytes

    def close(self) -> None:
        self.file.close()

    def put_back(self, record: Record) -> None:
        self._returned.append(record)

    def string(self, record: Record) -> str:
        """A record's text, for a reader that takes no lists and passes over no bad record."""
        if record.error:
            raise NextokError(record.error)
        if not isinstance(record.text, str):
            raise self._not_a_string(record)
        return record.text

    def all_columns(self) -> list[str]:
        """`columns`, and the keys that appear only further down a file of JSON Lines."""
        columns = dict.fromkeys(self.columns)
        if self.format == "jsonl" and self.file.status and os.fspath(self.path) != "-":
            with TextFile(self.path, self.file.encoding) as file:
                for line in file.marked_lines():
                    columns.update(dict.fromkeys(self._json_fields(line)))
        return list(columns)

    def _open(self) -> Iterator[Record]:
        lines = self.file.marked_lines()
        unnamed = self.column is None and self.context_column is None
        if unnamed and format_suffix(self.name) not in FORMATS:
            first = list(islice(lines, 1))
            return self._line_records(chain(first, lines))
        return self._open_structured(lines)

    def _open_structured(self, lines: Iterator[str]) -> Iterator[Record]:
        suffix = format_suffix(self.name)
        start: list[str] = []
        for line in lines:
            start.append(line)
            if line.strip(" \t"):
                break
        opening, lines = "".join(start).strip(" \t"), chain(start, lines)
        self.format = FORMATS.get(suffix) or ("jsonl" if opening.startswith("{") else "csv")
        if self.format != "jsonl":
            if opening.startswith("```"):
                raise NextokError(
                    f"{self.name} starts with a Markdown fence; remove the lines with ``` at its "
                    "start and end."
                )
            return self._open_table(lines, by_content=suffix not in FORMATS)
        if opening in ("[", "{") or (suffix == ".json" and opening.startswith("[")):
            raise NextokError(
                f"{self.name} is one JSON document, not JSON Lines; "
                "put one record on each line, as `jq -c '.[]'` does."
            )
        return self._open_json(lines)

    def _wanted(self) -> tuple[str, ...]:
        return _OBVIOUS_COLUMNS if self.column is None else (self.column,)

    def _choose_columns(self, named: list[str]) -> None:
        if self.context_column is not None:
            found = find_column(self.context_column, self.columns)
            if found is None:
                raise NextokError(
                    f"{self.name} has no column {self.context_column!r}; "
                    f"give --context-column one of {listing(named)}."
                )
            self.context_column = found
        others = [name for name in named if name != self.context_column]
        pool = others if self.column is None else self.columns
        matches = [
            match for name in self._wanted() if (match := find_column(name, pool)) is not None
        ]
        if not matches and (self.column is not None or len(others) != 1):
            lacking = "obvious text column" if self.column is None else f"column {self.column!r}"
            raise NextokError(
                f"{self.name} has no {lacking}; give --column one of {listing(named)}."
            )
        self.column = (matches or others)[0]
        if len(matches) > 1:
            notices.warning(
                "Reading the column %r of %s; --column chooses another.", self.column, self.name
            )

    def _not_a_string(self, record: Record) -> NextokError:
        return NextokError(
            f"{self.name}, line {record.line} has a list where a string is needed; write the text."
        )

    def _record(self, index: int, line: int, raw: str) -> Record:
        error = self.file.undecodable(line) if BAD_BYTE in raw else None
        return Record(index, line, raw.replace(BAD_BYTE, ""), self.bytes_read, error=error)

    def _fail(self, record: Record, problem: _BadRecord) -> None:
        record.text, record.context = "", None
        record.error = record.error or f"{self.name}, line {record.line} {problem}."

    def _line_records(self, lines: Iterable[str]) -> Iterator[Record]:
        for index, line in enumerate(lines):
            record = self._record(index, index + 1, line)
            record.fields[_LINE_COLUMN] = record.raw
            record.text = "" if record.error else line
            yield record

    def _open_json(self, lines: Iterator[str]) -> Iterator[Record]:
        # The first lines may be the bad ones, so they cannot decide alone that a key is missing.
        start: list[str] = []
        keys: dict[str, None] = {}
        for line in islice(lines, _LOOK_AHEAD):
            start.append(line)
            keys.update(dict.fromkeys(self._json_fields(line)))
            if self._suffice(keys):
                break
        if keys:
            self.columns = list(keys)
            self._choose_columns(self.columns)
        return self._json_records(chain(start, lines))

    def _suffice(self, keys: Collection[str]) -> bool:
        has_context = self.context_column is None or find_column(self.context_column, keys)
        return bool(has_context) and any(find_column(name, keys) for name in self._wanted())

    def _json_fields(self, line: str) -> dict[str, Any]:
        try:
            return self._parse_json(line.replace(BAD_BYTE, "\\"))
        except _BadRecord:
            return {}

    def _parse_json(self, line: str) -> dict[str, Any]:
        try:
            # Files joined end to end leave byte-order marks at the starts of lines.
            value = json.loads(line.removeprefix("\ufeff"), strict=False)
        except (ValueError, RecursionError) as error:
            cause = "too deep or too large"
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg.removesuffix(' at')} at character {error.colno}"
            raise _BadRecord(f"is not valid JSON ({cause}); repair or remove it") from None
        return value if isinstance(value, dict) else {self.column or _LINE_COLUMN: value}

    def _json_records(self, lines: Iterable[str]) -> Iterator[Record]:
        for index, line in enumerate(lines):
            record = self._record(index, index + 1, line)
            if record.error:
                record.fields = self._json_fields(line)
            elif line.strip(" \t"):
                try:
                    record.fields = self._parse_json(line)
                    record.text = _json_text(record.fields, self.column or _LINE_COLUMN)
                    context = self.context_column
                    if context is not None and record.fields.get(context, "") is not None:
                        record.context = _json_text(record.fields, context)
                except _BadRecord as problem:
                    self._fail(record, problem)
            yield record

    def _open_table(self, lines: Iterator[str], by_content: bool) -> Iterator[Record]:
        self.delimiter = "\t" if self.format == "tsv" else ","
        header, lines = read_header(lines, self._wanted(), self.delimiter)
        return iter(()) if header is None else self._open_below(header, lines, by_content)

    def _open_below(
        self, header: Header, lines: Iterator[str], by_content: bool
    ) -> Iterator[Record]:
        self.delimiter, self.columns = header.delimiter, header.columns
        if by_content and self.delimiter == "\t":
            self.format = "tsv"
        self.header = "".join(line + "\n" for line in header.above + header.row.lines)
        line = len(header.above) + 1
        if (bad := self.header.find(BAD_BYTE)) >= 0:
            raise NextokError(self.file.undecodable(self.header.count("\n", 0, bad) + 1))

        cells = dict(zip(self.columns, header.row.cells, strict=True))
        wanted = {fold(name) for name in self._wanted()}
        self._choose_columns([name for name, cell in cells.items() if cell.strip()])
        chosen = fold(self.column or "")
        if header.has_titles or chosen not in wanted:
            notices.warning("Taking line %d of %s as its header.", line, self.name)
        if sum(fold(cell) == chosen for cell in cells.values()) > 1:
            notices.warning(
                "%s has several columns named %r; --column chooses among %s.",
                self.name,
                self.column,
                ", ".join(repr(name) for name, cell in cells.items() if fold(cell) == chosen),
            )
        return self._table_records(lines, header)

    def _table_records(self, lines: Iterator[str], header: Header) -> Iterator[Record]:
        line, width = self.header.count("\n") + 1, len(self.columns)
        for index, row in enumerate(read_rows(lines, header)):
            record = self._record(index, line, "\n".join(row.lines))
            line += len(row.lines)
            cells = [cell.replace(BAD_BYTE, "") for cell in row.cells]
            cells += [""] * (width - len(cells))
            if problem := _row_problem(row, width):
                cells[width - 1] = self.delimiter.join(cells[width - 1 :])  # keep the surplus
                self._fail(record, problem)
            record.fields = dict(zip(self.columns, cells, strict=False))
            if not record.error:
                record.text = record.fields[self.column or ""]
                record.context = record.fields.get(self.context_column or "")
            yield record


def format_suffix(name: str) -> str:
    """The extension that names an input's format."""
    return PurePath(name.lower().removesuffix(".gz")).suffix


def listing(names: list[str]) -> str:
    return ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """The column of this very name, else the first that differs only in case and spacing."""
    matches = [column for column in columns if fold(column) == fold(name)]
    return name if name in matches else next(iter(matches), None)


def _row_problem(row: Row, width: int) -> _BadRecord | None:
    if not row.well_quoted:
        return _BadRecord("has an unbalanced quote; quote the whole cell and double those inside")
    if any(cell.strip(" ") for cell in row.cells[width:]):
        return _BadRecord(
            f"has {len(row.cells)} cells under a header of {width}; "
            "quote any cell that holds the delimiter, or name the extra columns"
        )
    return None


def _json_text(fields: dict[str, Any], name: str) -> Text:
    key = name if name in fields else find_column(name, fields)
    if key is None:
        raise _BadRecord(f"has no key {name!r}; add it, or choose another column")
    value = fields[key]
    is_list = isinstance(value, list) and {type(item) for item in value} in ({int}, {dict}, set())
    if not (is_list or isinstance(value, str)):
        raise _BadRecord(
            f"has {json.dumps(value)[:40]} for {key!r}; "
            "give a string, a list of chat messages or a list of token ids"
        )
    if _SURROGATE.search(json.dumps(value, ensure_ascii=False) if is_list else value):
        raise _BadRecord("has half a character (a lone surrogate escape); complete or remove it")
    text: Text = value
    return text

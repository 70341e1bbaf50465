"""Records from lines of text, JSON, tables or Parquet, and the texts in their columns."""

import json
import os
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice, starmap, tee
from pathlib import PurePath
from typing import IO, Any, Literal

from nextok.errors import NextokError, Option, notices
from nextok.files.output import cell_text
from nextok.files.reading import BAD_BYTE, BOM, MOST_RECORD_BYTES, StrPath, TextFile
from nextok.files.tables import Row, Table, fold, unknown_column

Format = Literal["lines", "jsonl", "csv", "tsv"]
Text = str | list[dict[str, Any]] | list[int]

FORMATS: dict[str, Format] = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
FORMATS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl")
WORKBOOKS = ".xlsx", ".xlsm", ".xls", ".ods"
_OBVIOUS = "text", "prompt", "messages", "conversations"
_UNNAMED = "input"  # what a text without a name is called in the output
# An array of anything but a chat's messages, or a value that is laid out over several lines.
_DOCUMENT = re.compile(r'[\[{] *\n|\[\s*\{\s*"(?!(role|content|from|value)")|\{.*,\n\s*"')
_TEXT_LIST = re.compile(r'\[\s*(\d|\{\s*"role")')  # token ids, or a chat's messages
_VALUE_START = re.compile(r"[^\s,]|\Z")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES = {"human": "user"} | {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")


@dataclass(slots=True)
class Record:
    file: str
    line: int  # where it starts in the file, from 1
    raw: str  # as the input has it, without the last line end
    fields: dict[str, Any]  # none for an empty row, or a blank line of JSON
    error: NextokError | None  # it names the file and the line
    texts: list[Text] = field(default_factory=list)  # one for each of `Source.columns`
    context: Text | None = None
    group: tuple[str, ...] = ()  # its cells in the group columns
    index: int = 0  # among the records of all files, from 0
    bytes_read: int = 0  # of all files, roughly, up to this record's end
    checksum: int = 0  # of the records up to and including this one

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"


def format_suffix(name: StrPath) -> str:
    return PurePath(os.fspath(name).lower().removesuffix(".gz")).suffix


def named_format(name: StrPath) -> Format | None:
    """The format that an input's extension stands for, if it does."""
    suffix = format_suffix(name)
    return "csv" if suffix in WORKBOOKS else FORMATS.get(suffix.replace("parquet", "json"))


def format_by_content(file: TextFile) -> Format:
    return "jsonl" if re.match(r"\{|\[\s*[\[{]|\[\n", file.head()) else "csv"


class RecordFile:
    """One file's `records`, before any column is chosen.

    `wanted` names tell the header; they were `asked` for by the user, or are the obvious ones.
    `columns` are the keys of the records' fields, and `names` are what can be chosen.
    """

    def __init__(self, file: TextFile, format: Format, wanted: list[str], asked: bool) -> None:
        self.file, self.format, self.suffix = file, format, format_suffix(file.name)
        self.columns = self.names = [_UNNAMED]
        self.delimiter, self.header = ",", ""
        self.bare_key = wanted[0] if asked else _UNNAMED  # for a JSON value that is no object
        self.records: Iterator[Record]
        head = "" if format == "lines" or self.suffix in (*WORKBOOKS, ".parquet") else file.head()
        if head.startswith("```"):
            raise NextokError(f"{file.name} is in a Markdown fence; remove the lines with ```.")
        if format == "lines":
            lines = enumerate(file.lines(), 1)
            first = list(islice(lines, 1))  # so that an unreadable file fails on opening
            self.records = starmap(self._line_record, chain(first, lines))
        elif format == "jsonl":
            self._open_json(head, wanted, asked)
        else:
            self._open_table(wanted, asked)

    def find(self, *names: str) -> list[str]:
        found = (_find(name, self.names) for name in names)
        return [column for column in found if column is not None]

    def require(self, name: str, option: str) -> str:
        if (found := _find(name, self.names + self.columns)) is None and self.names:
            raise unknown_column(f"{self.file.name} has no column {name!r}", self.names, option)
        return found or name

    def text(self, record: Record, name: str, *, optional: bool = False) -> Text:
        """A column's text. In an `optional` one, as in any of Parquet, null is the empty text."""
        value = _value(record, name)
        kinds = {type(item) for item in value} if isinstance(value, list) else None
        if value is None and (optional or self.suffix == ".parquet"):
            return ""
        if kinds == {str}:
            value = "\n".join(line.removesuffix("\n") for line in value)
        elif kinds == {dict}:
            value = [_usual_message(message) for message in value]
        elif not isinstance(value, str) and kinds not in ({int}, set()):
            remedy = "give a string, or a list of lines, of chat messages or of token ids"
            raise NextokError(f"{record.place} has {json.dumps(value):.40} for {name!r}; {remedy}.")
        if "\\u" in record.raw and _SURROGATE.search(json.dumps(value, ensure_ascii=False)):
            raise NextokError(f"{record.place} has half a character (a lone surrogate); remove it.")
        return value  # type: ignore[no-any-return]

    def all_columns(self) -> list[str]:
        """`columns`, and the keys that appear only further down a file of JSON."""
        columns, file = dict.fromkeys(self.columns), self.file
        if self.format == "jsonl" and file.path != "-" and file.total_bytes:
            with TextFile(file.path, file.encoding) as again, suppress(NextokError):
                for record in RecordFile(again, "jsonl", [self.bare_key], asked=True).records:
                    columns |= record.fields
        return list(columns)

    def _record(self, line: int, raw: str, fields: dict[str, Any], problem: str | None) -> Record:
        error = NextokError(f"{self.file.name}, line {line} {problem}.") if problem else None
        if BAD_BYTE in raw:
            error, raw = self.file.undecodable(line), raw.replace(BAD_BYTE, "")
            fields |= {k: v.replace(BAD_BYTE, "") for k, v in fields.items() if isinstance(v, str)}
        return Record(self.file.name, line, raw.replace(BOM, ""), fields, error)

    def _line_record(self, line: int, raw: str) -> Record:
        return self._record(line, raw, {_UNNAMED: raw.replace(BOM, "")}, None)

    def _row_record(self, row: Row) -> Record:
        fields = dict(zip(self.columns, row.cells, strict=True)) if any(row.cells) else {}
        return self._record(row.line, row.raw, fields, row.problem)

    def _json_record(self, line: int, raw: str) -> Record:
        text = raw.replace(BOM, "").replace(BAD_BYTE, "\\")
        try:
            value = json.loads(text, strict=False) if text.strip(" \t\r") else {}
        except (ValueError, RecursionError) as error:
            return self._record(line, raw, {}, _invalid_json(error))
        fields = value if isinstance(value, dict) else {self.bare_key: value}
        return self._record(line, raw, fields, None)

    def _open_json(self, head: str, wanted: list[str], asked: bool) -> None:
        def suffice(top: list[str]) -> bool:
            objects = [self._json_record(0, line).fields for line in top]
            leaves = (k for each in objects for k, v in _flattened(each) if not isinstance(v, dict))
            self.names, self.columns = [*dict.fromkeys(leaves)], [*dict.fromkeys(chain(*objects))]
            return len(self.find(*wanted)) >= (len(wanted) if asked else 1)

        lines: Iterator[tuple[int, str]] = enumerate(self.file.lines(), 1)
        if self.suffix == ".parquet":
            lines = _parquet_lines(self.file)
        elif _DOCUMENT.match(head) or (
            self.suffix == ".json" and head.startswith("[") and not _TEXT_LIST.match(head)
        ):
            lines = _document_lines(self.file)
        # The first lines may be the bad ones, so they cannot decide alone that a key is missing.
        lines, ahead = tee(lines)
        suffice(self.file.look_ahead((text for _, text in ahead), suffice))
        self.records = starmap(self._json_record, lines)

    def _open_table(self, wanted: list[str], asked: bool) -> None:
        lines, delimiters = self.file.lines(), "\t,;|" if self.format == "tsv" else ",;\t|"
        if self.suffix in WORKBOOKS:
            lines, delimiters = _workbook_lines(self.file, wanted), ","
        table = Table(self.file, lines, delimiters, wanted, asked)
        self.columns, self.names, self.header = table.columns, table.names, table.header
        self.delimiter, self.records = table.delimiter, map(self._row_record, table)
        if self.delimiter == "\t" and self.suffix not in FORMATS:
            self.format = "tsv"


class Source(AbstractContextManager["Source"]):
    """The `records` of some files in turn, with their texts. Opening checks files and columns.

    A table's empty rows and JSON's blank lines are no records, unless the file is `aligned` with
    another. `streams` stand in for some of the paths. With `as_cells`, a number, a null or any
    other value of JSON is read as a table would show it.
    """

    def __init__(
        self,
        *paths: StrPath,
        encoding: str | None = None,
        columns: Sequence[str] = (),
        context_column: str | None = None,
        group_columns: Sequence[str] = (),
        streams: Mapping[Any, IO[bytes]] = {},
        aligned: bool = False,
        as_cells: bool = False,
        option: str = "column",  # that named the columns
    ) -> None:
        if paths.count("-") > 1:
            raise NextokError("Standard input can be read only once; give - once.")
        self.files: list[RecordFile] = []
        asked = [*columns, *filter(None, [context_column]), *group_columns]
        chosen: list[tuple[Any, ...]] = []  # each file, and its own spelling of the columns
        wanted = asked if columns else [*_OBVIOUS, *asked]
        with ExitStack() as exits:
            for path in paths:
                file = exits.enter_context(TextFile(path, encoding, streams.get(path)))
                format = named_format(path) or (format_by_content(file) if asked else "lines")
                part = RecordFile(file, format, wanted, bool(columns))
                context = context_column and part.require(context_column, "context_column")
                keys = [part.require(name, "group") for name in group_columns]
                texts = [part.require(name, option) for name in columns]
                chosen.append(
                    (part, texts or [_obvious_column(part, [context, *keys])], context, keys)
                )
                self.files.append(part)
            self._exits = exits.pop_all()
        self.name = ", ".join(part.file.name for part in self.files)
        self.columns: list[str] = chosen[0][1]  # a name for each of a record's texts
        self.may_wait = False  # for a pipe, before the next record
        sizes = [part.file.total_bytes for part in self.files]
        self.total_bytes = None if None in sizes else sum(filter(None, sizes))
        self.records = self._read(chosen, aligned, as_cells)

    def __exit__(self, *exception: object) -> None:
        self._exits.close()

    def _read(
        self, chosen: list[tuple[Any, ...]], aligned: bool, as_cells: bool
    ) -> Iterator[Record]:
        index = checksum = before = 0
        for part, columns, context, keys in chosen:
            part.bare_key, read = columns[0], _cell if as_cells else part.text
            for record in (r for r in part.records if r.fields or r.error or aligned):
                record.texts = [""] * len(columns)
                try:
                    if record.fields:
                        record.group = tuple(_key(record, key) for key in keys)
                    if record.fields and not record.error:
                        record.context = context and part.text(record, context, optional=True)
                        record.texts = [read(record, column) for column in columns]
                except NextokError as error:
                    record.error = record.error or error.with_traceback(None)
                checksum = zlib.crc32(f"{record.raw}\n".encode(errors="surrogatepass"), checksum)
                record.index, record.checksum, index = index, checksum, index + 1
                record.bytes_read, self.may_wait = before + part.file.bytes_read, part.file.may_wait
                yield record
            before += part.file.bytes_read


def _obvious_column(part: RecordFile, taken: Sequence[str | None]) -> str:
    others = [name for name in part.names if name not in taken]
    found = [name for name in part.find(*_OBVIOUS) if name in others]
    if part.names and not found and len(others) != 1:
        raise unknown_column(f"{part.file.name} has no obvious text column", part.names, "column")
    if found[1:] or (found and any(re.fullmatch(rf"{found[0]}(_\d+)+", name) for name in others)):
        notice = "Reading the column %r of %s; %s chooses another."
        notices.warning(notice, found[0], part.file.name, Option("column"))
    return [*found, *others, _UNNAMED][0]


def _find(name: str, columns: Iterable[str]) -> str | None:
    """The column of this very name, else the first that differs only in case and spacing."""
    matches = [column for column in columns if fold(column) == fold(name)]
    return name if name in matches else next(iter(matches), None)


def _value(record: Record, name: str) -> Any:
    fields = record.fields if name in record.fields else dict(_flattened(record.fields))
    if (key := name if name in fields else _find(name, fields)) is None:
        raise NextokError(f"{record.place} has no key {name!r}; add it, or choose another column.")
    return fields[key]


def _cell(record: Record, name: str) -> Text:
    return cell_text(_value(record, name))


def _key(record: Record, name: str) -> str:
    if (value := _value(record, name)) in (None, ""):  # as under a merged cell
        raise NextokError(f"{record.place} has no {name!r}, so its group is unknown; fill it in.")
    return unicodedata.normalize("NFKC", str(value))  # a Chinese keyboard types 1 as U+FF11


def _flattened(fields: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Every value, a nested one under a name such as `translation.en`."""
    for key, value in fields.items():
        yield path + key, value
        if isinstance(value, dict) and path.count(".") < 16:
            yield from _flattened(value, f"{path}{key}.")


def _usual_message(message: dict[str, Any]) -> dict[str, Any]:
    """With the keys and roles that chat templates know, where ShareGPT has others."""
    if "role" not in message and "from" in message:
        message = {"role": message["from"], "content": message.get("value")}
    role = _ROLES.get(fold(str(message.get("role"))))
    return message | {"role": role} if role else message


# JSON documents, Parquet and workbooks, each turned into lines of JSON or of CSV.


def _document_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    """The items of an array, or values laid out over several lines, and where each starts."""
    # A character for each byte, since one emoji would make a string take four times as much.
    pieces = (piece.encode().decode("latin-1") for piece in file.checked(file.pieces))
    decode = json.JSONDecoder(strict=False).raw_decode
    text, end, line, in_array, ended = "", 0, 1, False, False
    while True:
        start = next(_VALUE_START.finditer(text, end)).start()
        line += text.count("\n", end, start)
        if text.startswith("]" if in_array else "[", start):
            in_array, end = not in_array, start + 1
            continue
        try:
            end = decode(text, start)[1]
            value = decode(text[start:end].encode("latin-1").decode())[0]
            yield line, json.dumps(value, ensure_ascii=False)
            line += text.count("\n", start, end)
        except (ValueError, RecursionError) as error:
            if ended and start == len(text):
                if not in_array:
                    return
                fault = f"{file.name} ends before its array does"
                raise NextokError(f"{fault}; finish writing it, or add the last ].") from None
            place = getattr(error, "pos", start)
            if ended or (place < len(text) - 16 and "Unterminated" not in str(error)):
                line += text.count("\n", start, place)
                raise NextokError(f"{file.name}, line {line} {_invalid_json(error)}.") from None
            file.limit(len(text) - start, MOST_RECORD_BYTES, "a record", line)
            # The value is cut short. More of it is read each time, so that few attempts are needed.
            more = list(islice(pieces, 1 + ((len(text) - start) >> 22)))
            text, end, ended = "".join([text[start:], *more]), 0, not more


def _invalid_json(error: Exception) -> str:
    cause = "too deep or too large"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at character {error.colno}"
    return f"is not valid JSON ({cause}); repair or remove it"


def _parquet_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    with _reading(file, "a Parquet file"):
        from pyarrow.parquet import ParquetFile

        table = ParquetFile(file.stream, buffer_size=1 << 20)
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            file.bytes_read = (file.total_bytes or 0) * number // table.metadata.num_rows
            yield number, json.dumps(row, ensure_ascii=False, default=_spelled)


def _spelled(value: object) -> str:
    """Some writers of Parquet store text as plain bytes."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _workbook_lines(file: TextFile, wanted: list[str]) -> Iterator[str]:
    """The rows of the first sheet with a wanted name near its top, or else of the longest."""
    with _reading(file, "a workbook"):
        from inspect import signature

        from python_calamine import CalamineWorkbook

        book, names = CalamineWorkbook.from_filelike(file.stream), set(map(fold, wanted))
        # From 0.12 on, python-calamine warns unless it is told this; before, it cannot be told.
        is_recent = "load_merged_cells" in signature(book.get_sheet_by_name).parameters
        options = {"load_merged_cells": False} if is_recent else {}
        sheets = [s for n in book.sheet_names if (s := book.get_sheet_by_name(n, **options)).height]
        named = [s for s in sheets if names & {fold(str(c)) for c in chain(*s.to_python(nrows=20))}]
        sheet = named[0] if named else max(sheets, key=lambda sheet: sheet.height, default=None)
        if sheet and len(sheets) > 1:
            notices.warning("Reading only the sheet %r of %s.", sheet.name, file.name)
        rows = sheet.to_python(skip_empty_area=False) if sheet else []
    for number, row in enumerate(rows, 1):
        file.bytes_read = (file.total_bytes or 0) * number // len(rows)
        cells = (str(c).removesuffix(".0") if isinstance(c, float) else str(c) for c in row)
        yield ",".join('"' + c.replace('"', '""').replace("\r\n", "\n") + '"' for c in cells)


@contextmanager
def _reading(file: TextFile, kind: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise NextokError(
            f'Reading {file.name} needs the tables extra; install it with `pip install ".[tables]"`'
            " in nextok's folder (nextok[tables]), or save the file as CSV."
        ) from None
    except Exception as error:  # each library has errors of its own
        remedy = "save it again, or as CSV"
        raise NextokError(f"Cannot read {file.name} as {kind} ({error!s:.99}); {remedy}.") from None

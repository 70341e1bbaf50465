"""Write results as they come, in any format, and go on where a run over records stopped."""

import json
import os
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from nextok.errors import NextokError, notices
from nextok.files.output import Output, Position, cell_text, json_text, table_row
from nextok.files.reading import BOM, StrPath, TextFile
from nextok.files.records import FORMATS, WORKBOOKS, Format, Record, Source, format_suffix

Result = Mapping[str, Any]

_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
_SLOT = struct.Struct("<5Q")  # a `Mark` in the journal
_lines = re.compile(".*\n|.+").findall
_UNRECORDED = (
    "it is not this command's finished output, and has no .resume file beside it; if an earlier "
    "version of nextok began it, finish it with that version; else choose another name"
)


def output_format(path: StrPath | None, source: Source | None, as_json: bool = False) -> Format:
    """The format that the output's extension names, else that of --json, else the input's."""
    suffix = format_suffix(path or "-")
    if suffix in (*WORKBOOKS, ".parquet", ".npy", ".zip", ".bz2", ".xz", ".zst"):
        raise NextokError(f"Cannot write {suffix} files; use .txt, .jsonl, .json, .csv or .tsv.")
    if suffix in FORMATS or as_json:
        return FORMATS.get(suffix, "jsonl")
    return "lines" if suffix == ".txt" or source is None else source.files[0].format


def no_results(output: StrPath) -> NextokError:
    """For a file that holds something. The empty input may come from a command that has failed."""
    return NextokError(f"There is no result, so {output} is left as it is; is the input empty?")


class _Results(Output):
    """In a .json file that is to hold `several`, the lines of JSON become the items of an array."""

    def __init__(self, path: StrPath | None, inputs: Iterable[StrPath], several: bool) -> None:
        self._is_array = several and format_suffix(path or "-") == ".json"
        self._separator = ",\n"  # before the next text, unless that goes on with an item
        super().__init__(path, inputs)

    def emit(self, text: str) -> None:
        if self._is_array and text:
            lead = self._separator if self.position.length else "[\n"
            self._separator = ",\n" * text.endswith("\n")
            text = lead + text.removesuffix("\n").replace("\n", ",\n")
        super().emit(text)

    def spare(self) -> None:
        """For a run without results: refuses to replace what the file holds."""
        if self.is_file and not (self.started or self.position.offset) and self._stream.tell():
            raise no_results(self.name)

    def _finish(self) -> None:
        self.spare()
        if self._is_array:
            super().emit("\n]\n" if self.position.length else "[]\n")
        super()._finish()

    def _abandon(self) -> None:
        if self._is_array and self.started and self.position.length and self._separator:
            self.started = False  # so that a write which was cut short is removed first
            super().emit("\n]\n")
        super()._abandon()


class Report(_Results):
    """The output for prompts or texts. Its format is "lines" if a person is to read it."""

    def __init__(
        self,
        as_json: bool,
        path: str | None = None,
        inputs: Sequence[str] = (),
        several: bool = False,
    ) -> None:
        self.format = output_format(path, None, as_json)
        super().__init__(path, inputs, several)

    def rows(self, results: Iterable[Mapping[str, Any]]) -> None:
        """A JSON object for each result, or a row of a table."""
        if self.format == "jsonl":
            self.emit("".join(json_text(result) + "\n" for result in results))
            return
        for result in results:
            self.begin_table(result)
            self._table_row(result.values())

    def begin_table(self, names: Iterable[str]) -> None:
        if not self.started:
            self.emit(BOM)  # for Excel
            self._table_row(names)

    def facts(self, facts: Mapping[str, object]) -> None:
        width = max(map(len, facts))
        self.emit("".join(f"{name:{width}}  {value}\n" for name, value in facts.items()))

    def _table_row(self, values: Iterable[object]) -> None:
        self.emit(table_row(values, "\t" if self.format == "tsv" else ","))


class Writer(_Results):
    """The output for the records of `source`; None or `-` is standard output.

    `fields` names the results. With none, the writer is a filter, and copies the records it is
    given. `several_rows` allows many results for a record. `run` is what the results depend on,
    besides the input. `resume` advances `source` past the `covered` records that the file holds.
    """

    _when_full = "make room and run again with --resume"

    def __init__(
        self,
        path: StrPath | None,
        source: Source,
        fields: Sequence[str] = (),
        *,
        as_json: bool = False,
        several_rows: bool = False,
        resume: bool = False,
        run: Mapping[str, object] | None = None,
    ) -> None:
        self.format, self.covered = output_format(path, source, as_json), 0
        self._fields, self._several_rows = fields, several_rows and bool(fields)
        self._header = self._lay_out(source)
        self._start: Mark | None = None  # of a resumed run
        self._is_frozen = False  # its maker is unknown, so nothing may be added to it
        super().__init__(path, [part.file.path for part in source.files], several=True)
        file = source.files[0].file
        is_plain_copy = self._copies and not file.has_mark and file.encoding in (None, "utf-8")
        if self.path and self._delimiter and not is_plain_copy:
            self._header = BOM + self._header  # or Excel reads it in the system's code page
        with self._opening():
            run = {**(run or {}), "set of columns": [self._header, *fields]}
            self._journal = Journal(Path(self.name), run) if self.is_file else None
            if resume:
                self._resume(source)

    def write(self, record: Record, *results: Result) -> None:
        """Write and flush a row for each result, or one empty row if there is none."""
        self.write_group([(record, results)])

    def write_group(self, group: Sequence[tuple[Record, Sequence[Result]]]) -> None:
        """As `write`, for consecutive records among which a run must not be resumed."""
        rows = (self._row(record, each) for record, results in group for each in results or [{}])
        self._commit("".join(rows), group[-1][0])

    def skip(self, record: Record) -> None:
        """Stand in for a record that has no result. A filter leaves it out."""
        self._commit(self._row(record, {}) if self._fields else "", record)

    def _commit(self, text: str, last: Record | None) -> None:
        if self._is_frozen:
            if text:
                self._refuse(_UNRECORDED)
            return
        with self._writing():
            if not self.started:
                self.emit("" if self.position.offset else self._header)
                if self._journal:
                    start = self._start or Mark(0, 0, self.position)
                    self._exits.enter_context(self._journal.begin(start))
            self.emit(text)
            if self._journal and last:
                self._journal.add(Mark(last.index + 1, last.checksum, self.position))

    def _finish(self) -> None:
        if not self._is_frozen:
            self.spare()  # before the header replaces anything
            self._commit("", None)
            super()._finish()
            if self._journal:
                self._journal.remove()

    def _lay_out(self, source: Source) -> str:
        """Settles how rows are spelled, and gives the header."""
        first, *others = source.files
        forms = {(part.format, part.header, part.suffix in WORKBOOKS) for part in source.files}
        self._copies = not self._fields and forms == {(self.format, first.header, False)}
        # Where a row comes from, if its place in the output does not tell.
        names_file = others and self._fields and (self._several_rows or self.format != "lines")
        self.origin = ["file"] * bool(names_file) + ["line"] * self._several_rows
        comma = first.delimiter if first.format == "csv" and first.delimiter != "\t" else ","
        self._delimiter = {"csv": comma, "tsv": "\t"}.get(self.format)
        if self._copies or not self._delimiter:
            return first.header if self._copies else ""
        self._columns = dict.fromkeys(name for part in source.files for name in part.all_columns())
        added = _renamed([*self.origin, *self._fields], self._columns, "output_")
        return table_row([*self._columns, *added], self._delimiter)

    def _row(self, record: Record, result: Result) -> str:
        if self._copies:
            return record.raw + "\n"
        origin = {name: getattr(record, name) for name in self.origin}
        results = {name: result.get(name) for name in self._fields}
        if self.format == "jsonl":
            names = _renamed(record.fields, origin | results, "input_")
            inputs = dict(zip(names, record.fields.values(), strict=True))
            return json_text(inputs | origin | results) + "\n"
        if self._delimiter:
            if new := [name for name in record.fields if name not in self._columns]:
                raise NextokError(
                    f"{record.place} has the key {new[0]!r}, which the output has no column for; "
                    "write JSON Lines, or read from a file and not a pipe."
                )
            inputs = {name: record.fields.get(name) for name in self._columns}
            return table_row(chain(inputs.values(), (origin | results).values()), self._delimiter)
        values = [*origin.values(), *(results.values() if results else record.texts)]
        cells = [cell_text(value).translate(_ESCAPES) for value in values]
        if len(cells) > 1:
            cells = [cell.replace("\t", "\\t") for cell in cells]
        return "\t".join(cells if any(cells[len(origin) :]) else cells[: len(origin) + 1]) + "\n"

    def _resume(self, source: Source) -> None:
        if not self._journal:
            raise NextokError(f"--resume cannot read {self.name} back; name a file with --output.")
        if not Path(self.name).stat().st_size:
            return
        if self._journal.exists:
            if isinstance(start := self._journal.resume(source), str):
                self._refuse(f"{start}; use the first run's model, options and input")
            self._start, self.covered, self.position = start, start.records, start.position
        elif self._holds_results(source):
            self._is_frozen = True
            notices.warning("%s has no unfinished run, and is left as it is.", self.name)
        else:
            self._refuse(_UNRECORDED)

    def _holds_results(self, source: Source) -> bool:
        """Whether the file has rows for every record or, as a filter's, only rows of records."""
        with TextFile(self.name, "utf-8") as file:
            rows: Iterator[str] = chain.from_iterable(map(_lines, file.checked()))
            if self._is_array:
                items = (row for row in rows if row not in ("[\n", "]\n", "[]\n"))
                rows = (row.replace(",\n", "\n") for row in items)
            if any(next(rows, "") != line for line in _lines(self._header.lstrip(BOM))):
                return False
            if not self._fields:  # whether more records pass is known once they are scored
                copies = (line for each in source.records for line in _lines(self._row(each, {})))
                return all(row in copies for row in rows)
            rows = _with_quotes_closed(rows) if self._delimiter else rows
            for record in source.records:
                spellings = self._row(record, {}), self._row(record, dict.fromkeys(self._fields, 0))
                lead = os.path.commonprefix(spellings)  # noqa: RUF071 (these are no paths)
                own = islice(rows, None if self._several_rows else 1)
                if not any(row.startswith(lead) and row.endswith("\n") for row in own):
                    return False
            return all(self._several_rows and row.endswith("\n") for row in rows)

    def _refuse(self, reason: str) -> NoReturn:
        remedy = "or leave out --resume to start again"
        raise NextokError(f"Cannot resume {self.name}, because {reason}, {remedy}.")


def _with_quotes_closed(lines: Iterator[str]) -> Iterator[str]:
    for line in lines:
        while line.count('"') % 2:
            line += next(lines, '"')
        yield line


def _renamed(names: Iterable[str], reserved: Iterable[str], prefix: str) -> list[str]:
    """`names`, with the reserved ones prefixed until they are free."""
    renamed, reserved = list(names), set(reserved)
    for position, name in enumerate(renamed):
        if name in reserved:
            while name in reserved or name in renamed:
                name = prefix + name
            renamed[position] = name
    return renamed


class Mark(NamedTuple):
    records: int  # of the input, which are done
    checksum: int  # of those records
    position: Position  # where their results end


class Journal:
    """The .resume file beside an unfinished output: a line of JSON for the run, then marks.

    A power cut can lose the end of the output and keep the last mark, so older ones are kept too,
    ever more thinly: mark n goes to a slot for its lowest set bit, and powers of two stay for good.
    """

    def __init__(self, output: Path, run: Mapping[str, object]) -> None:
        self._output, self._path = output, Path(f"{output.resolve()}.resume")
        self._run = json.dumps({"nextok": 1, **run}, default=str).encode() + b"\n"
        self._stored = self._path.read_bytes() if self._path.exists() else b""
        self.exists, self._count = bool(self._stored), 0
        if self.exists and not self._stored.startswith(b'{"nextok":'):
            raise NextokError(f"{self._path} is not nextok's, but progress goes there; move it.")

    def begin(self, mark: Mark) -> IO[bytes]:
        self._path.touch()
        self._file = self._path.open("r+b", buffering=0)  # so that it is never empty
        self._file.truncate(self._file.write(self._run + _SLOT.pack(*mark[:2], *mark.position)))
        return self._file

    def add(self, mark: Mark) -> None:
        self._count += 1
        lowest = self._count & -self._count
        slot = 2 * lowest.bit_length() - (self._count == lowest)
        self._file.seek(len(self._run) + slot * _SLOT.size)
        self._file.write(_SLOT.pack(*mark[:2], *mark.position))

    def remove(self) -> None:
        self._file.close()
        self._path.unlink(missing_ok=True)

    def resume(self, source: Source) -> Mark | str:
        """The last mark that the output reaches, to which `source` is advanced; or why not."""
        line, _, slots = self._stored.partition(b"\n")
        try:
            stored, run = json.loads(line), json.loads(self._run)
            marks = [Mark(n, crc, Position(*rest)) for n, crc, *rest in _SLOT.iter_unpack(slots)]
        except (ValueError, struct.error):
            return f"{self._path.name} is damaged"
        if changed := [key for key in stored | run if stored.get(key) != run.get(key)]:
            return f"it was begun with another {changed[0]}"
        marks = [mark for mark in marks if mark.position.offset] or marks
        size = self._output.stat().st_size
        mark = max((mark for mark in marks if mark.position.offset <= size), default=None)
        if not mark or self._checksum(mark.position.offset) != mark.position.checksum:
            return "it has been changed since it was written"
        last = next(islice(source.records, mark.records - 1, None), None) if mark.records else None
        if (last.checksum if last else 0) != mark.checksum:
            return f"its {mark.records:,} records are not the first of the input, {source.name}"
        return mark

    def _checksum(self, size: int) -> int | None:
        """Of the text in the output's first `size` bytes."""
        is_gzip, inflate, crc = self._output.suffix.lower() == ".gz", zlib.decompressobj(31), 0
        with self._output.open("rb") as file, suppress(zlib.error):
            while data := file.read(min(size - file.tell(), 1 << 16)):
                crc = zlib.crc32(inflate.decompress(data) if is_gzip else data, crc)
            return crc
        return None

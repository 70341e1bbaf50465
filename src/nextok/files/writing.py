"""Write each record's results as they come, to a file or to standard output."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

from nextok.errors import NextokError
from nextok.files.layouts import JsonLines, Layout, Lines, Result, Table, Unchanged
from nextok.files.output import Output, encode
from nextok.files.reading import StrPath
from nextok.files.records import FORMATS, Format, Record, Source
from nextok.files.resuming import Mismatch, skip_filtered, skip_header, skip_results

_UNWRITABLE_SUFFIXES = (".gz", ".zip", ".xls", ".xlsx", ".parquet")


def output_format(path: StrPath | None, source: Source | None, as_json: bool = False) -> Format:
    """The format that the output's extension names, else that of --json, else the input's."""
    suffix = Path(path or "-").suffix.lower()
    if suffix in _UNWRITABLE_SUFFIXES:
        raise NextokError(f"Cannot write {suffix} files; use .txt, .jsonl, .csv or .tsv.")
    if suffix in FORMATS:
        return FORMATS[suffix]
    if as_json:
        return "jsonl"
    return "lines" if suffix == ".txt" or source is None else source.format


class Writer(Output):
    """The output for the records of `source`; None or `-` is standard output.

    `fields` names the results. With none, the writer is a filter, and copies the records it is
    given. `several_rows` allows many results for a record. `resume` advances `source` past the
    `covered` records that the file already holds. Otherwise a file keeps its old content until
    the first record is written, or the writer is closed after a run without records.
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
    ) -> None:
        self.format = output_format(path, source, as_json)
        self.covered = 0
        self._is_filter, self._several_rows = not fields, several_rows and bool(fields)
        self._layout = self._choose_layout(source, fields)
        super().__init__(path, source.file)
        mark = "\ufeff" if self._needs_byte_order_mark(source) else ""
        self._header = encode(mark + self._layout.header)
        try:
            if resume:
                self._resume(source)
        except BaseException:
            self._release()
            raise

    def write(self, record: Record, *results: Result) -> None:
        """Write and flush a row for each result, or one empty row if there is none."""
        self.emit("".join(self._layout.row(record, result) for result in results or [{}]))

    def skip(self, record: Record) -> None:
        """Stand in for a record that failed. A filter leaves it out."""
        if not self._is_filter:
            self.write(record)

    def _choose_layout(self, source: Source, fields: Sequence[str]) -> Layout:
        if self._is_filter and self.format == source.format:
            return Unchanged(source)
        if self.format == "lines":
            return Lines(fields, self._several_rows)
        if self.format == "jsonl":
            return JsonLines(fields, self._several_rows)
        keeps_delimiter = source.format == "csv" and source.delimiter != "\t"
        delimiter = "\t" if self.format == "tsv" else source.delimiter if keeps_delimiter else ","
        return Table(fields, self._several_rows, source, delimiter)

    def _needs_byte_order_mark(self, source: Source) -> bool:
        """Without one, Excel reads a table in the system's own code page."""
        if self._path is None or self.format not in ("csv", "tsv"):
            return False
        return not (isinstance(self._layout, Unchanged) and source.file.encoding in (None, "utf-8"))

    def _resume(self, source: Source) -> None:
        if self._path is None or not self._is_file:
            raise NextokError(f"--resume cannot read {self.name} back; name a file with --output.")
        try:
            with self._path.open("rb") as output:
                if skip_header(output, self._header):
                    self.covered, self._kept = self._skip_records(output, source)
        except OSError as error:
            self._fail(error)
        except Mismatch as reason:
            raise NextokError(
                f"Cannot resume {self.name}, because {reason}; "
                "use the first run's input and options, or leave out --resume to start again."
            ) from None

    def _skip_records(self, output: IO[bytes], source: Source) -> tuple[int, int]:
        layout = self._layout
        if self._is_filter:
            return skip_filtered(output, source, lambda record: encode(layout.row(record, {})))
        return skip_results(
            output,
            source,
            lambda record: encode(layout.lead(record)),
            quoted=isinstance(layout, Table),
            several_rows=self._several_rows,
        )

"""The result of one prompt or text, for a person or a program to read."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nextok.files.output import Output, json_text, table_row
from nextok.files.reading import BOM
from nextok.files.writing import output_format


class Report(Output):
    """The format is "lines", for a person, unless --json or the file's extension says otherwise."""

    def __init__(self, as_json: bool, path: str | None = None, inputs: Sequence[str] = ()) -> None:
        self.format = output_format(path, None, as_json)
        super().__init__(path, inputs)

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


class Columns:
    """Numbers aligned under their headings, then a text, whose width therefore never matters."""

    def __init__(self, *headings: str) -> None:
        self._widths = [max(len(heading), 7) for heading in headings[:-1]]
        self.heading = self.row(headings)

    def row(self, cells: Sequence[object]) -> str:
        return f"{self.start(cells[:-1])}{cells[-1]}\n"

    def start(self, numbers: Sequence[object]) -> str:
        """A row up to its text."""
        return "".join(f"{n!s:>{width}}  " for n, width in zip(numbers, self._widths, strict=True))


def quoted(token: str) -> str:
    """A token with its spaces in view. Byte escapes, which its label already has, are kept."""
    return '"' + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in token) + '"'

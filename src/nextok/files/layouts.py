"""How a record and its results are spelled in each output format."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from nextok.errors import NextokError
from nextok.files.records import Record, Source

Result = Mapping[str, Any]

LINE_FIELD = "line"  # ties the several rows of one record together


class Layout(Protocol):
    header: str

    def row(self, record: Record, result: Result) -> str:
        """One row, with its line end."""

    def lead(self, record: Record) -> str:
        """How the record's rows begin, whatever its result."""


class Lines:
    """The results alone, with tabs between several."""

    header = ""

    def __init__(self, fields: Sequence[str], numbered: bool) -> None:
        self._fields, self._numbered = fields, numbered
        escapes = {"\\": "\\\\", "\n": "\\n", "\r": "\\r"}
        if numbered or len(fields) > 1:
            escapes["\t"] = "\\t"
        self._escapes = str.maketrans(escapes)

    def row(self, record: Record, result: Result) -> str:
        values = [result.get(name) for name in self._fields] if self._fields else [record.text]
        cells = [_cell(value).translate(self._escapes) for value in values]
        return self.lead(record) + ("\t".join(cells) if any(cells) else "") + "\n"

    def lead(self, record: Record) -> str:
        return f"{record.line}\t" if self._numbered else ""


class JsonLines:
    """The input's keys, then the results. In a collision the input's key gives way."""

    header = ""

    def __init__(self, fields: Sequence[str], numbered: bool) -> None:
        self._fields, self._numbered = fields, numbered
        self._reserved = {*fields, LINE_FIELD} if numbered else set(fields)

    def row(self, record: Record, result: Result) -> str:
        return (
            json_text(self._inputs(record) | {key: result.get(key) for key in self._fields}) + "\n"
        )

    def lead(self, record: Record) -> str:
        first_field = dict.fromkeys(self._fields[:1])
        return json_text(self._inputs(record) | first_field).removesuffix("null}")

    def _inputs(self, record: Record) -> dict[str, Any]:
        names = _renamed(record.fields, self._reserved, "input_")
        inputs = dict(zip(names, record.fields.values(), strict=True))
        return inputs | {LINE_FIELD: record.line} if self._numbered else inputs


class Table:
    """The input's columns, then the results. In a collision the result's name gives way."""

    def __init__(
        self, fields: Sequence[str], numbered: bool, source: Source, delimiter: str
    ) -> None:
        self._fields, self._numbered = fields, numbered
        self._source_name, self._delimiter = source.name, delimiter
        self._columns = dict.fromkeys(source.all_columns())
        added = _renamed([LINE_FIELD, *fields] if numbered else fields, self._columns, "output_")
        self.header = self._join([*self._columns, *added]) + "\n"

    def row(self, record: Record, result: Result) -> str:
        values = [*self._inputs(record), *(result.get(name) for name in self._fields)]
        return (self._join(values) or '""') + "\n"  # many readers pass over a blank line

    def lead(self, record: Record) -> str:
        return self._join([*self._inputs(record), ""])

    def _inputs(self, record: Record) -> list[Any]:
        if new := [name for name in record.fields if name not in self._columns]:
            raise NextokError(
                f"{self._source_name}, line {record.line} has the key {new[0]!r}, which the "
                "output has no column for; write JSON Lines, or read from a file and not a pipe."
            )
        inputs = [record.fields.get(name) for name in self._columns]
        return [*inputs, record.line] if self._numbered else inputs

    def _join(self, values: Iterable[Any]) -> str:
        return table_row(values, self._delimiter)


class Unchanged:
    """Records as the input has them."""

    def __init__(self, source: Source) -> None:
        self.header = source.header

    def row(self, record: Record, result: Result) -> str:
        return record.raw + "\n"

    def lead(self, record: Record) -> str:
        return record.raw


def _renamed(names: Iterable[str], reserved: Iterable[str], prefix: str) -> list[str]:
    """`names`, with the reserved ones prefixed until they are free."""
    renamed, reserved = list(names), set(reserved)
    for position, name in enumerate(renamed):
        if name in reserved:
            while name in reserved or name in renamed:
                name = prefix + name
            renamed[position] = name
    return renamed


def table_row(values: Iterable[Any], delimiter: str) -> str:
    # Before Python 3.13, csv.writer leaves a CR unquoted when rows end in LF.
    return delimiter.join(
        '"' + cell.replace('"', '""') + '"'
        if delimiter in cell or '"' in cell or "\n" in cell or "\r" in cell
        else cell
        for cell in map(_cell, values)
    )


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)  # as JSON spells it, many times sooner
    text = json_text(value)
    return "" if text == "null" else text


def json_text(value: Any) -> str:
    """Strict JSON, with null for a figure that is not finite."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_from_numpy)
    except ValueError:  # a figure is not finite: rare enough to pay for a second pass
        lenient = json.dumps(value, default=_from_numpy)
        return json.dumps(json.loads(lenient, parse_constant=lambda _: None), ensure_ascii=False)


def _from_numpy(value: Any) -> Any:
    return value.tolist()

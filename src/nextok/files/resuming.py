"""Find where an unfinished output stops, from nothing but its bytes and the input."""

from collections.abc import Callable, Iterator
from typing import IO

from nextok.files.records import Record, Source

Spelling = Callable[[Record], bytes]


class Mismatch(Exception):
    """Why an output cannot be the start of this run's."""


def skip_header(output: IO[bytes], header: bytes) -> bool:
    """Move past the header, and say whether all of it is there."""
    found = output.read(len(header))
    if not header.startswith(found):
        raise Mismatch("it has another header")
    return found == header


def skip_results(
    output: IO[bytes], source: Source, lead: Spelling, *, quoted: bool, several_rows: bool
) -> tuple[int, int]:
    """Advance `source` past the finished records. Returns their number and their end in bytes."""
    covered, end = 0, output.tell()
    rows = _rows(output, quoted)
    row, whole = next(rows, (b"", False))
    while row:
        record = next(source, None)
        if record is None:
            raise Mismatch(f"it has more records than the {covered} of {source.name}")
        start, size = lead(record), 0
        if not (row.startswith(start) or start.startswith(row)):
            raise Mismatch(f"its record {covered + 1} is not from line {record.line} of the input")
        while whole and row.startswith(start) and (several_rows or not size):
            size += len(row)
            row, whole = next(rows, (b"", False))
        # A record of several rows is known to be finished only when another's row follows.
        if not size or (several_rows and (row.startswith(start) or start.startswith(row))):
            source.put_back(record)
            break
        covered, end = covered + 1, end + size
    return covered, end


def skip_filtered(output: IO[bytes], source: Source, spell: Spelling) -> tuple[int, int]:
    """As `skip_results`, for an output that holds some of the input's records.

    Equal records pass or fail together, so the first match is always the right one.
    """
    covered, end = 0, output.tell()
    while output.read(1):
        record = next(source, None)
        if record is None:
            raise Mismatch(f"it holds a record that {source.name} does not have in that place")
        expected = spell(record)
        output.seek(end)
        found = output.read(len(expected))
        if found == expected:
            end += len(found)
        elif expected.startswith(found):  # the output stops inside this record
            source.put_back(record)
            break
        covered += 1
        output.seek(end)
    return covered, end


def _rows(output: IO[bytes], quoted: bool) -> Iterator[tuple[bytes, bool]]:
    """Each row, and whether it is whole. Under `quoted`, a line end between quotes ends no row."""
    lines: list[bytes] = []
    quotes = 0
    for line in output:
        lines.append(line)
        quotes += line.count(b'"') if quoted else 0
        if quotes % 2 == 0 and line.endswith(b"\n"):
            yield b"".join(lines), True
            lines.clear()
    if lines:
        yield b"".join(lines), False

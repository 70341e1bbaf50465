"""JSON documents, Parquet and workbooks, each turned into lines of JSON or of CSV."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice

from nextok.errors import NextokError, notices
from nextok.files.reading import MOST_RECORD_BYTES, TextFile
from nextok.files.tables import fold

_VALUE_START = re.compile(r"[^\s,]|\Z")


def document_lines(file: TextFile) -> Iterator[tuple[int, str]]:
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
            if ended and start == len(text) and not in_array:
                return
            place = getattr(error, "pos", start)
            if ended or (place < len(text) - 16 and "Unterminated" not in str(error)):
                line += text.count("\n", start, place)
                raise NextokError(f"{file.name}, line {line} {invalid_json(error)}.") from None
            file.limit(len(text) - start, MOST_RECORD_BYTES, "a record", line)
            # The value is cut short. More of it is read each time, so that few attempts are needed.
            more = list(islice(pieces, 1 + ((len(text) - start) >> 22)))
            text, end, ended = "".join([text[start:], *more]), 0, not more


def invalid_json(error: Exception) -> str:
    cause = "too deep or too large"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at character {error.colno}"
    return f"is not valid JSON ({cause}); repair or remove it"


def parquet_lines(file: TextFile) -> Iterator[tuple[int, str]]:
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


def workbook_lines(file: TextFile, wanted: list[str]) -> Iterator[str]:
    """The rows of the first sheet with a wanted name near its top, or else of the longest."""
    with _reading(file, "a workbook"):
        from python_calamine import CalamineWorkbook

        book, names = CalamineWorkbook.from_filelike(file.stream), set(map(fold, wanted))
        sheets = [sheet for sheet in map(book.get_sheet_by_name, book.sheet_names) if sheet.height]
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
            f"Reading {file.name} needs the tables extra; install it with `pip install '.[tables]'`"
            " in nextok's folder (nextok[tables]), or save the file as CSV."
        ) from None
    except Exception as error:  # each library has errors of its own
        remedy = "save it again, or as CSV"
        raise NextokError(f"Cannot read {file.name} as {kind} ({error!s:.99}); {remedy}.") from None

"""CSV and TSV as spreadsheets and scripts save them: find the header, then read the rows."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, tee, zip_longest

_DELIMITERS = ",;\t|"
_HEADER_ROWS = 20  # how far down the header is sought
_HEADER_LINES = 200  # ends that search where a wrong delimiter leaves a quote open
_FIELD_LIMIT = 1 << 27


@dataclass(frozen=True, slots=True)
class Row:
    lines: list[str]
    cells: list[str]
    well_quoted: bool = True

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip(" ")) for cell in self.cells)


@dataclass(frozen=True, slots=True)
class Header:
    row: Row
    delimiter: str
    above: list[str]  # a `sep=` line and title rows
    has_titles: bool

    @property
    def columns(self) -> list[str]:
        """The names, unpadded and made unique."""
        names = [cell.strip() for cell in self.row.cells]
        columns: dict[str, None] = {}
        for number, name in enumerate(names, 1):
            column = name or f"column_{number}"
            while column in columns or (column != name and column in names):
                column += f"_{number}"
            columns[column] = None
        return list(columns)


def fold(name: str) -> str:
    """A column name without the differences of case and spacing that people do not mean."""
    return " ".join(re.split(r"[\s_-]+", name.casefold())).strip()


def read_header(
    lines: Iterator[str], names: Sequence[str], usual_delimiter: str
) -> tuple[Header | None, Iterator[str]]:
    """The header, which holds one of `names` if any row can, and the lines below it."""
    csv.field_size_limit(max(csv.field_size_limit(), _FIELD_LIMIT))
    first = list(islice(lines, 1))
    stated = re.fullmatch(r'"?sep=(.)"?[,;\t]*', "".join(first), re.IGNORECASE)
    delimiters = [stated[1]] if stated else list(dict.fromkeys(usual_delimiter + _DELIMITERS))
    lines, *copies = tee(lines if stated else chain(first, lines), len(delimiters) + 1)
    readings = {
        delimiter: _rows(islice(copy, _HEADER_LINES), delimiter)
        for delimiter, copy in zip(delimiters, copies, strict=True)
    }
    found = _find_header(readings, {fold(name) for name in names})
    if found is None:
        return None, iter(())
    delimiter, (*titles, row) = found
    above = list(islice(lines, sum(len(title.lines) for title in titles)))
    has_titles = any(title.filled for title in titles)
    header = Header(row, delimiter, first + above if stated else above, has_titles)
    return header, islice(lines, len(row.lines), None)


def read_rows(lines: Iterator[str], header: Header) -> Iterator[Row]:
    delimiter, width, written = header.delimiter, len(header.row.cells), header.row.lines[0]
    padded = width > 1 and written.count(delimiter + " ") == width - 1
    for row in _rows(lines, delimiter, padded, width if '"' not in written else None):
        # Which delimiter a single column was saved for is unknown, so none splits it.
        if width == 1 and (len(row.cells) > 1 or not row.well_quoted):
            yield Row(row.lines, ["\n".join(row.lines)])
        else:
            yield row


def _find_header(
    readings: dict[str, Iterator[Row]], names: set[str]
) -> tuple[str, list[Row]] | None:
    """The delimiter, and the rows down to the header. Reads no further than it must."""
    seen: dict[str, list[Row]] = {delimiter: [] for delimiter in readings}
    for rows in islice(zip_longest(*readings.values()), _HEADER_ROWS):
        found = []
        for delimiter, row in zip(seen, rows, strict=True):
            if row is not None:
                above = seen[delimiter]
                if names & set(map(fold, row.cells)) and _could_head(above, row, len(names) == 1):
                    found.append((delimiter, [*above, row]))
                above.append(row)
        if found:
            return max(found, key=lambda reading: len(reading[1][-1].cells))
    guesses = [(delimiter, _guess_header(rows, delimiter)) for delimiter, rows in seen.items()]
    return max(
        (guess for guess in guesses if guess[1]),
        key=lambda guess: _plausibility(guess[0], seen[guess[0]][len(guess[1]) - 1 :]),
        default=None,
    )


def _plausibility(delimiter: str, rows: list[Row]) -> tuple[bool, bool, int]:
    """A first row of prose has commas too, but the rows below it have other numbers of them."""
    widths = [len(row.cells) for row in rows if row.filled]
    regular = rows[0].filled > 1 and widths.count(widths[0]) > 0.8 * len(widths)
    return regular, regular and delimiter == "\t", rows[0].filled


def _could_head(above: list[Row], row: Row, asked_for: bool) -> bool:
    """Titles are narrower than the header, commented out, or set off by an empty row.

    In a single column nothing tells a title from a record, unless the column was asked for.
    """
    if not above or not above[-1].filled:
        return True
    width = max(row.filled, 2 if asked_for else 1)
    return all(title.filled < width or title.lines[0].startswith("#") for title in above)


def _guess_header(rows: list[Row], delimiter: str) -> list[Row]:
    """The rows down to the first of several cells if a table follows, else to the first filled."""
    filled = [number for number, row in enumerate(rows) if row.filled]
    if not filled:
        return []
    wide = [number for number in filled if rows[number].filled > 1]
    short = sum(len(rows[n].cells) < 2 for n in filled if wide and n > wide[0])
    # Many lines of prose have a comma, but few have a tab.
    is_table = len(wide) > 1 and short < (len(wide) if delimiter == "\t" else 1)
    return rows[: (wide if is_table else filled)[0] + 1]


def _rows(
    lines: Iterator[str], delimiter: str, padded: bool = False, bare_width: int | None = None
) -> Iterator[Row]:
    """Rows in order. A row with broken quotes takes one line, never the rows after it.

    `bare_width` is the width of a table whose header is unquoted.
    """
    returned: deque[str] = deque()

    def following(taken: list[str]) -> Iterator[str]:
        yield taken[0] + "\n"
        while (line := returned.popleft() if returned else next(lines, None)) is not None:
            taken.append(line)
            yield line + "\n"

    while (first := returned.popleft() if returned else next(lines, None)) is not None:
        taken = [first]
        reader = csv.reader(
            following(taken), delimiter=delimiter, skipinitialspace=padded, strict=True
        )
        try:
            cells = next(reader)
        except csv.Error:
            cells = None
        if cells is not None and not (delimiter == "\t" and _quotes_are_text(taken, bare_width)):
            yield Row(taken, cells)
        else:
            returned.extendleft(reversed(taken[1:]))
            yield Row([first], first.split(delimiter), well_quoted=delimiter == "\t")


def _quotes_are_text(lines: Iterable[str], width: int | None) -> bool:
    """Whether these TSV lines are whole rows with quotes that no spreadsheet would have added."""
    rows = [line.split("\t") for line in lines]
    if any(len(cells) != width for cells in rows):
        return False
    quoted = [cell for cells in rows for cell in cells if cell[:1] == '"' or cell[-1:] == '"']
    if any('""' in cell for cell in quoted):
        return False
    if len(rows) > 1:  # unless they are the lines of one cell, perhaps indented
        return width != 1 and all(cells[0] for cells in rows[1:])
    return not any("," in cell for cell in quoted)  # Excel quotes commas even between tabs

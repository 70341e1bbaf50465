"""CSV and TSV as spreadsheets and scripts save them: find the header, then read the rows."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from nextok.errors import NextokError, Option, notices
from nextok.files.output import FORMULA
from nextok.files.reading import BAD_BYTE, BOM, MOST_RECORD_BYTES, TextFile

_NAME = re.compile(r"[^\W\d][\w ().-]{0,31}(?<!\.)")
_WORD = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*|\w{1,4}")  # not a sentence, in any script
_USUAL_NAME = re.compile(
    r"(\w+ )?(text|id)|sentence|word|line|review|comment|tweet|title|headline|body|content|message"
    r"|prompt|input|output|question|query|answer|source|target|label|item|name|stimulus|utterance"
    r"|phrase|caption|summary|description|document|english|chinese|german|french|spanish|japanese"
    r"|文本|句子|内容|评论|问题|标题|中文|英文"
)
_STATED = re.compile(r'^"?sep=([^"\r])"?[,;\t]*$', re.IGNORECASE)  # Excel's first line
# The apostrophe that keeps a spreadsheet from computing a text, as opposed to one that quotes.
_TEXT_MARK = re.compile(rf"\A'(?!.*'(?!\w))(?={FORMULA.pattern})", re.DOTALL)
_RETURN = "\udc0d"  # stands for a stray CR, at which the csv module would end the row
_UNBALANCED = "has an unbalanced quote; quote the whole cell and double those inside"
_AMBIGUOUS = (
    "opens a quote that a later line closes, so these are either one row or several; save the "
    "table as CSV, or for a record a line, as .txt"
)

Cells = list[str]


class Row(NamedTuple):
    line: int
    raw: str
    cells: Cells  # without their padding
    problem: str | None  # worded to follow "line 3"

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


Readings = dict[str, list[Row]]  # the first rows, under each delimiter


def fold(name: str) -> str:
    """A column name without the differences of case and spacing that people do not mean."""
    return " ".join(re.split(r"[\s_-]+", name[:1000].casefold())).strip()


def listing(names: list[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:30]) + (", ..." if len(names) > 30 else "")


def unknown_column(problem: str, names: list[str], *options: str) -> NextokError:
    """An error whose remedy is to choose among the `names`."""
    if options == ("template",):
        return NextokError(
            f"{problem}; in ", Option("template"), f", name one of {listing(names)}."
        )
    named = [part for option in options for part in (" and ", Option(option))][1:]
    return NextokError(f"{problem}; set ", *named, f" to one of {listing(names)}.")


class Table:
    """The header is a row with one of `names`, which the user gave if they were `asked` for, or
    else with a usual name. Without either, every row is a record."""

    def __init__(
        self, file: TextFile, lines: Iterator[str], delimiters: str, names: list[str], asked: bool
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MOST_RECORD_BYTES))
        wanted = set(map(fold, names))
        by_position = any(re.fullmatch(r"column \d+", name) for name in wanted)

        def is_wanted(row: Row) -> bool:
            return not wanted.isdisjoint(map(fold, _unique(row) if _are_names(row) else row.filled))

        top = file.look_ahead(lines, lambda top: _header(_read(top, delimiters), is_wanted, asked))
        found = _header(readings := _read(top, delimiters), is_wanted, asked)
        even = _first_even_row(readings)
        if not found and not by_position:
            found = _header(readings, _has_usual_name, False, len(even[1].cells))
        self.delimiter, first = found or even
        rows = [row for row in readings[self.delimiter] if row.filled]
        self._header = first.cells if found else None
        self.columns = _unique(first if found else first._replace(cells=[""] * len(first.cells)))
        # The columns in use.
        used = {n for row in ([first] if found else rows) for n, c in enumerate(row.cells) if c}
        self.names = [name for n, name in enumerate(self.columns) if n in used]
        if found and rows[0] != first:
            notices.warning("Taking line %d of %s as its header.", first.line, file.name)
        elif not found and rows and not by_position:
            if _are_names(first) and (asked or _stands_out(first, rows[1:])):
                raise NextokError(
                    f"Line {first.line} of {file.name} is either its header or a record; set ",
                    Option("column"),
                    f" to one of {listing(first.filled)} for a header, or one of "
                    f"{listing(self.names)} for a record.",
                )
            notice = "Reading %s without a header; %s can name one."
            notices.warning(notice, file.name, Option("column"))
        above = (
            first.line + first.raw.count("\n") if found else len(_STATED.findall("".join(top[:1])))
        )
        self.header = "".join(line.replace(BOM, "") + "\n" for line in top[:above])
        if (bad := self.header.find(BAD_BYTE)) >= 0:
            raise file.undecodable(self.header.count("\n", 0, bad) + 1)
        is_bare = self.delimiter == "\t" and re.search('(^|\t)[^"\t]', first.raw)
        bare_width = len(self.columns) if is_bare else None
        self._rows = split_rows(chain(top[above:], lines), self.delimiter, above + 1, bare_width)

    def __iter__(self) -> Iterator[Row]:
        """Each row has a cell for each column."""
        width = len(self.columns)
        for line, raw, cells, problem in self._rows:
            if cells == self._header and (width > 1 or raw.startswith(BOM)):
                continue  # the header of a file that was joined on
            if width == 1 and any(cells) and (len(cells) > 1 or problem == _UNBALANCED):
                # Which delimiter a single column was saved for is unknown, so none splits it.
                cells, problem = [raw.replace(BOM, "").strip(" \t")], None
            elif any(cells[width:]):
                surplus = f"has {len(cells)} cells in a table of {width}"
                problem = problem or f"{surplus}; quote any cell that holds the delimiter"
                cells[width - 1 :] = [self.delimiter.join(cells[width - 1 :])]
            elif width > 1 and self._header and sorted(cells) == sorted(self._header):
                problem = "repeats the header in another order; give each table as a file"
            if "'" in raw:
                cells = [_TEXT_MARK.sub("", cell) for cell in cells]
            yield Row(line, raw, (cells + [""] * width)[:width], problem)


def split_rows(
    lines: Iterator[str], delimiter: str, line: int = 1, bare_width: int | None = None
) -> Iterator[Row]:
    """Rows in order. A row with broken quotes takes one line, never the rows after it.

    `bare_width` is the width of a TSV whose header is unquoted, so that its quotes may be text.
    """
    returned: deque[str] = deque()
    padded_quote = re.compile(rf'(?<!")((?:"")*+") +(?={re.escape(delimiter)}|$)')
    reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True, strict=True)

    def following(taken: list[str]) -> Iterator[str]:
        size = 0
        while size <= MOST_RECORD_BYTES:
            yield padded_quote.sub(r"\1", taken[-1].replace(BOM, "")).replace("\r", _RETURN) + "\n"
            if (more := returned.popleft() if returned else next(lines, None)) is None:
                return
            taken.append(more)
            size += len(more) + 64  # what even an empty line takes in memory

    while (first := returned.popleft() if returned else next(lines, None)) is not None:
        taken, problem = [first], None
        try:
            cells = next(reader(following(taken))) if '"' in first else None
        except csv.Error:
            cells, problem = None, None if delimiter == "\t" else _UNBALANCED
        if cells and bare_width:
            cells, problem = _between_tabs(taken, cells, bare_width)
        if cells is None:
            returned.extendleft(reversed(taken[1:]))
            taken, cells = [first], first.replace(BOM, "").split(delimiter)
        cells = [cell.replace(_RETURN, "\r").strip(" \t") for cell in cells]
        yield Row(line, "\n".join(taken), cells, problem)
        line += len(taken)


def _between_tabs(lines: list[str], cells: Cells, width: int) -> tuple[Cells | None, str | None]:
    """The cells of TSV lines, if a spreadsheet would have added their quotes, and any doubt."""
    rows, doubled = [line.split("\t") for line in lines], any('""' in line for line in lines)
    if any(len(row) != width for row in rows):
        has_tab = len(rows) > 1 and not doubled and any("\t" in cell for cell in cells)
        return (None, _AMBIGUOUS) if has_tab else (cells, None)
    if len(rows) > 1:  # each line is a whole row, unless they are the indented lines of one cell
        return None, None if width > 1 and not doubled and all(r[0] for r in rows) else _AMBIGUOUS
    has_comma = any(cell.startswith('"') and "," in cell for cell in rows[0])  # Excel quotes those
    return cells if doubled or has_comma else None, None


def _read(top: list[str], delimiters: str) -> Readings:
    stated = _STATED.findall("".join(top[:1]))
    return {d: [*islice(split_rows(iter(top), d), len(stated), 20)] for d in stated or delimiters}


def _header(
    readings: Readings, test: Callable[[Row], bool], asked: bool, width: int = 0
) -> tuple[str, Row] | None:
    """The delimiter and the first row, of `width` if any, that passes and has only titles above."""
    found = [
        (delimiter, row)
        for delimiter, rows in readings.items()
        for number, row in enumerate(rows)
        if test(row) and ((asked and len(row.filled) == 1) or _are_titles(rows[:number], row))
    ]
    found = [each for each in found if len(each[1].cells) == width > 1] or found
    return min(found, key=lambda each: (each[1].line, -len(each[1].cells)), default=None)


def _are_titles(above: list[Row], header: Row) -> bool:
    """Titles are narrower than the header, commented out, or few and set off by an empty row."""
    width = len(header.filled)
    wide = [row for row in above if len(row.filled) >= width and not row.raw.startswith("#")]
    if not wide or len(wide) > 2 or not above[-1].filled:
        return len(wide) <= 2
    title = wide[-1].filled[0]  # a word or a sentence above a single column is likelier a record
    return width == 1 and not (_WORD.fullmatch(title) or title[-1] in ".!?。！？")


def _first_even_row(readings: Readings) -> tuple[str, Row]:
    """The delimiter that splits the rows evenly, and the first row that it splits so."""
    tables = []
    for delimiter, reading in readings.items():
        rows = [row for row in reading if row.filled] or [Row(1, "", [""], None)]
        widths = [len(row.cells) for row in rows]
        start = widths.index(width := max(sorted(widths, reverse=True), key=widths.count))
        below = widths[start:] if _are_names(rows[start]) else widths
        # Many lines of prose have a comma, but few have a tab.
        if width > 1 and below.count(width) >= (0.5 if delimiter == "\t" else 0.8) * len(below):
            tables.append((delimiter, rows[start]))
        else:
            tables.append((delimiter, rows[0]._replace(cells=[delimiter.join(rows[0].cells)])))
    return max(tables, key=lambda t: (t[0] == "\t" and len(t[1].cells) > 1, len(t[1].cells)))


def _are_names(row: Row) -> bool:
    return bool(row.filled) and all(map(_NAME.fullmatch, row.filled))


def _has_usual_name(row: Row) -> bool:
    languages = len(row.filled) > 1 and all(re.fullmatch("[a-z]{2}", cell) for cell in row.filled)
    return _are_names(row) and (languages or any(map(_USUAL_NAME.fullmatch, map(fold, row.filled))))


def _stands_out(row: Row, below: list[Row]) -> bool:
    """Whether a row is one word, or is of a word or two a cell above rows that are no names."""
    words = [cell.split(" ") for cell in row.filled]
    is_brief = all(len(cell) <= 2 and all(map(_WORD.fullmatch, cell)) for cell in words)
    return is_brief and (sum(map(len, words)) == 1 or 2 * sum(map(_are_names, below)) < len(below))


def _unique(row: Row) -> list[str]:
    """The cells as names of columns."""
    names: dict[str, None] = {}
    for number, cell in enumerate(row.cells, 1):
        name = cell or f"column_{number}"
        while name in names or (name != cell and name in row.cells):
            name += f"_{number}"
        names[name] = None
    return list(names)

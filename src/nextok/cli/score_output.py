"""How `nextok score` shows its results: as fields, as tables, or as text shaded by surprisal."""

import math
from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

from nextok.cli.messages import Columns, counted, quoted, remark
from nextok.files.output import Output, harmless, json_text
from nextok.files.records import Format, Record
from nextok.files.writing import Report, Writer
from nextok.scoring.results import METRICS, Score, detail_of, joined, metrics

if TYPE_CHECKING:
    from rich.console import Console

PSEUDO = "A masked model gives pseudo-log-likelihood, which does not compare with log-probability."

Row = dict[str, Any]

# From each number of bits upwards. Backgrounds show a space too, and suit light and dark themes.
_SHADES = {
    0: "",
    3: "black on color(230)",
    6: "black on color(222)",
    10: "black on color(215)",
    15: "black on color(203)",
}


class _View:
    def __init__(self, arguments: Namespace) -> None:
        self.unit = "tokens" if arguments.tokens else "words" if arguments.words else ""
        self._extras = ["entropy", "rank"] * arguments.entropy
        self._span_fields = ["token_id", "text", "start", "end", "logprob", "bits", *self._extras]

    def _rows(self, score: Score, offset: int = 0) -> list[Row]:
        """One for each token or word."""
        return [
            {name: getattr(span, name) for name in self._span_fields}
            | {"start": span.start + offset, "end": span.end + offset}
            for span in getattr(score, self.unit)
        ]


class TextView(_View):
    """For whole texts, in flat memory. `in_place` allows shading the text instead of a table."""

    def __init__(self, report: Report, arguments: Namespace, in_place: bool) -> None:
        super().__init__(arguments)
        self._report, self._in_place = report, in_place and not self._extras
        self._painter = _painter(report) if self.unit else None
        self.shows_progress = bool(self.unit) and report.is_terminal

    def show(self, parts: Iterator[Score], label: Row) -> Score:
        """Shows a text as its parts come, and gives their total. `label` names the file, if any."""
        report = self._report
        if label and report.format == "lines":
            report.emit("\n" * report.started + f"{label['file']}\n")
        total = joined(self._showing(parts, label) if self.unit else parts, detail=False)
        if report.format == "lines":
            report.emit("\n" if self.unit else "")
            report.facts(_readable(total))
        elif not self.unit:
            report.rows([label | metrics(total)])
        elif report.format == "jsonl":
            report.emit(f"], {json_text(metrics(total)).removeprefix('{')}\n")
        return total

    def _showing(self, parts: Iterator[Score], label: Row) -> Iterator[Score]:
        """Passes the parts on, showing their tokens or words on the way."""
        parts = chain([next(parts)], parts)  # a text that is refused outright writes nothing
        report, offset, comma = self._report, 0, ""
        if report.format == "lines" and self._in_place and self._painter:
            for part in parts:
                self._painter.paint_text(part, self.unit)
                yield part
            report.emit("\n")
            self._painter.paint_key()
            return
        columns = Columns("start", "end", "bits", *self._extras, self.unit[:-1])
        if report.format == "lines":
            report.emit(columns.heading)
        elif report.format == "jsonl":  # the start of an object, which `show` completes
            report.emit(json_text({**label, self.unit: []}).removesuffix("]}"))
        else:
            report.begin_table([*label, *self._span_fields])
        for part in parts:
            rows = self._rows(part, offset)
            if report.format == "lines":
                self._table(columns, rows)
            elif report.format != "jsonl":
                report.rows(label | row for row in rows)
            elif rows:
                report.emit(comma + json_text(rows)[1:-1])
                comma = ", "
            offset += len(detail_of(part).text)
            yield part

    def _table(self, columns: Columns, rows: list[Row]) -> None:
        pieces: list[tuple[str, float | None]] = []
        for row in rows:
            cells = [row["start"], row["end"], _rounded(row["bits"], 2)]
            cells += [_rounded(row[name], 0 if name == "rank" else 2) for name in self._extras]
            pieces += (columns.start(cells), None), (quoted(row["text"]), row["bits"]), ("\n", None)
        if self._painter:
            self._painter.paint(pieces)
        else:
            self._report.emit("".join(text for text, _ in pieces))


class RecordView(_View):
    """For records, each with a score for each column. Without `names`, it copies them."""

    def __init__(self, arguments: Namespace, columns: list[str], format: Format) -> None:
        super().__init__(arguments)
        self._columns, self._prefixes = columns, prefixes(columns)
        self._table: Columns | None = None  # on a terminal: the main metrics beside each text
        if arguments.max_perplexity:
            self.names = []
        elif self.unit:
            self.names = [*["column"] * (len(columns) > 1), *self._span_fields]
        else:
            own = (*METRICS, "pseudo") if format == "jsonl" else METRICS
            self.names = [prefix + name for prefix in self._prefixes for name in own]

    def begin(self, writer: Writer) -> None:
        self._writer = writer
        if writer.format != "lines" or not self.names:
            return
        self._painter = _painter(writer) if self.unit and not self._extras else None
        if self._painter:
            self._painter.paint_key()
        if self._painter or (writer.is_terminal and not self.unit):
            self._table = Columns("log-prob.", "tokens", "perplexity", "bits/char", "text")
            writer.emit(self._table.heading)
        else:  # lines have no header
            remark(f"Columns: {', '.join([*writer.origin, *self.names])}")

    def show(self, record: Record, scores: list[Score]) -> None:
        if self._table:
            for text, score in zip(record.texts, scores, strict=True):
                self._show_in_table(self._table, str(text), score)
        elif self.unit:
            named = zip(self._columns, map(self._rows, scores), strict=True)
            self._writer.write(record, *({"column": c} | row for c, rows in named for row in rows))
        else:
            each = zip(self._prefixes, map(metrics, scores), strict=True)
            self._writer.write(record, {p + name: own[name] for p, own in each for name in own})

    def notes(self, totals: list[Score]) -> Iterator[str]:
        for column, total in zip(self._columns, totals, strict=True):
            label = f"{column}: " if len(totals) > 1 else ""
            if total.count:
                yield (
                    f"{label}perplexity {_rounded(total.perplexity, 2)}, "
                    f"{_rounded(total.bits_per_char, 3)} bits per character"
                )
            if total.unknown:
                yield counted(total.unknown, "unknown token")

    def _show_in_table(self, table: Columns, text: str, score: Score) -> None:
        cells = [_rounded(score.logprob, 2), score.count, _rounded(score.perplexity, 2)]
        self._writer.emit(table.start([*cells, _rounded(score.bits_per_char, 3)]))
        if self._painter:
            self._painter.paint_text(score, self.unit)
        else:
            self._writer.emit(text)
        self._writer.emit(f"  [{score.unknown} unknown]\n" if score.unknown else "\n")


def show_ranking(totals: list[tuple[str, Score]], report: Report) -> None:
    """Each model's total, best first."""
    totals = sorted(totals, key=lambda each: (math.isnan(bits := each[1].bits_per_char), bits))
    if report.format != "lines":
        report.rows({"model": name, **metrics(total)} for name, total in totals)
        return
    columns = Columns("bits/char", "bits/byte", "perplexity", "   tokens", "model")
    report.emit(columns.heading)
    for name, total in totals:
        notes = ["pseudo-log-likelihood"] if total.pseudo else []
        notes += [f"{total.unknown:,} unknown"] if total.unknown else []
        cells = [_rounded(total.bits_per_char, 3), _rounded(total.bits_per_byte, 3)]
        cells += [_rounded(total.perplexity, 2), f"{total.count:,}"]
        report.emit(columns.row([*cells, f"{name}  [{', '.join(notes)}]" if notes else name]))
    remark("Ranked by bits per character; perplexities under different tokenizers do not compare.")


def prefixes(columns: list[str]) -> list[str]:
    """What each column's fields start with."""
    return [f"{column}_" for column in columns] if len(columns) > 1 else [""]


def _readable(score: Score) -> dict[str, str]:
    kind = "pseudo-" if score.pseudo else ""
    unknown = f" ({score.unknown:,} unknown)" if score.unknown else ""
    return {
        "pseudo-log-likelihood" if score.pseudo else "log-probability": _rounded(score.logprob, 3),
        "tokens scored": f"{score.count:,}{unknown}",
        f"{kind}perplexity": _rounded(score.perplexity, 2),
        "bits per character": _rounded(score.bits_per_char, 3),
        "bits per byte": _rounded(score.bits_per_byte, 3),
    }


def _rounded(value: float | None, digits: int) -> str:
    if value is None or math.isnan(value):
        return "-"
    return f"{value:,.{digits}f}" if abs(value) < 1e9 else f"{value:.3g}"


def _painter(output: Output) -> "_Painter | None":
    """One for a terminal that has colours."""
    if not output.is_terminal:
        return None
    from rich.console import Console

    console = Console(soft_wrap=True)
    return _Painter(console) if console.color_system and not console.no_color else None


class _Painter:
    """Shades text by its surprisal."""

    def __init__(self, console: "Console") -> None:
        self._console = console

    def paint(self, pieces: Iterable[tuple[str, float | None]]) -> None:
        """Each piece is a text and its bits."""
        from rich.text import Text

        styled = [(harmless(text), _shade(bits or 0)) for text, bits in pieces]
        self._console.print(Text.assemble(*styled), end="")

    def paint_text(self, score: Score, unit: str) -> None:
        """The scored text itself. Tokens that share a character share their shade."""
        text, done = detail_of(score).text, 0
        pieces: list[tuple[str, float | None]] = []
        for span in getattr(score, unit):
            if span.start < done:
                shown, bits = pieces.pop()
                pieces.append((shown + text[done : span.end], (bits or 0) + (span.bits or 0)))
            else:
                pieces.append((text[done : span.end], span.bits))
            done = max(done, span.end)
        self.paint([*pieces, (text[done:], None)])

    def paint_key(self) -> None:
        shades = [(f" {bits}+ ", bits) for bits in _SHADES]
        self.paint([("Surprisal in bits:", None), *shades, ("\n", None)])


def _shade(bits: float) -> str:
    return next((style for least, style in reversed(_SHADES.items()) if bits >= least), "")

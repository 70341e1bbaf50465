"""Scoring each record of a file, or filtering the records by their scores."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from time import perf_counter

from nextok.cli.figures import (
    FIGURES,
    PSEUDO,
    SPAN_FIELDS,
    Painter,
    Unit,
    figures,
    rounded,
    span_fields,
)
from nextok.cli.messages import counted, remark, speed
from nextok.cli.report import Columns
from nextok.cli.score_input import ScoreInput, score_call
from nextok.errors import notices
from nextok.files.layouts import LINE_FIELD
from nextok.files.records import Record
from nextok.files.writing import Writer, output_format
from nextok.scoring.results import Score, joined

Show = Callable[[Record, Score], None]


def score_records(subject: ScoreInput, arguments: Namespace) -> None:
    unit, limit = arguments.unit, arguments.max_perplexity
    with subject.open_records() as source:
        batch = subject.batch(score_call(arguments), source)
        format = output_format(arguments.output, source, arguments.json)
        names = SPAN_FIELDS if unit else (*FIGURES, "pseudo") if format == "jsonl" else FIGURES
        writer = Writer(
            arguments.output,
            source,
            names if limit is None else (),
            as_json=arguments.json,
            several_rows=bool(unit),
            resume=arguments.resume,
        )
        if writer.covered:
            remark(f"Resuming after {counted(writer.covered, 'record')}, which the totals omit.")
        show = _choose_view(writer, unit) if limit is None else _copying(writer)
        kept = 0

        def shown(results: Iterator[tuple[Record, Score | None]]) -> Iterator[Score]:
            nonlocal kept
            for record, score in results:
                if score is None:
                    writer.skip(record)
                    continue
                if limit is None or score.perplexity <= limit:
                    show(record, score)
                    kept += 1
                yield score

        started = perf_counter()
        with writer, closing(batch.results(show_progress=not writer.is_terminal)) as results:
            total = joined(shown(results), detail=False)
    notes = [f"{batch.summary()}, {speed(total.count, perf_counter() - started)}"]
    if total.count:
        notes.append(
            f"perplexity {rounded(total.perplexity, 2)}, "
            f"{rounded(total.bits_per_char, 3)} bits per character"
        )
    if total.unknown:
        notes.append(counted(total.unknown, "unknown token"))
    if limit is not None:
        notes.append(f"kept {kept:,}")
    remark("; ".join(notes))
    if total.pseudo:
        notices.warning("A masked model gives %s.", PSEUDO)


def _copying(writer: Writer) -> Show:
    return lambda record, _: writer.write(record)


def _choose_view(writer: Writer, unit: Unit | None) -> Show:
    if writer.is_terminal and writer.format == "lines":
        painter = Painter() if unit else None
        if painter is None or painter.has_colour:
            return _TerminalTable(writer, unit, painter).show
    if writer.format == "lines":  # which have no header
        remark(f"Columns: {', '.join((LINE_FIELD, *SPAN_FIELDS) if unit else FIGURES)}")
    if unit is None:
        return lambda record, score: writer.write(record, figures(score))
    return lambda record, score: writer.write(record, *map(span_fields, getattr(score, unit)))


class _TerminalTable:
    """The main figures beside each line, which is shaded by token or word if that was asked."""

    def __init__(self, writer: Writer, unit: Unit | None, painter: Painter | None) -> None:
        self._writer, self._unit, self._painter = writer, unit, painter
        self._columns = Columns("log-prob.", "tokens", "perplexity", "bits/char", "text")
        if painter:
            painter.paint_key()
        writer.emit(self._columns.heading)

    def show(self, record: Record, score: Score) -> None:
        cells = (
            rounded(score.logprob, 2),
            score.count,
            rounded(score.perplexity, 2),
            rounded(score.bits_per_char, 3),
        )
        flag = f"  [{score.unknown} unknown]" if score.unknown else ""
        if self._painter and self._unit:
            self._writer.emit(self._columns.row((*cells, ""))[:-1] + "  ")
            self._painter.paint_text(score, self._unit)
            self._writer.emit(flag + "\n")
        else:
            self._writer.emit(self._columns.row((*cells, f"{record.text}{flag}")))

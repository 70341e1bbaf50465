"""Scoring one text, of any length, in flat memory."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from itertools import chain

from nextok.cli.figures import (
    PSEUDO,
    SPAN_FIELDS,
    Painter,
    SpanTable,
    Unit,
    figures,
    readable,
    span_fields,
)
from nextok.cli.report import Report
from nextok.cli.score_input import ScoreInput, score_call
from nextok.errors import notices
from nextok.files.layouts import json_text
from nextok.scoring.results import Score, joined

Parts = Iterator[Score]


def score_text(subject: ScoreInput, arguments: Namespace) -> None:
    unit = arguments.unit
    with subject.open_file() as file:
        call = score_call(arguments)
        with Report(arguments.json, arguments.output, file) as report:
            show_progress = not (unit and report.is_terminal)
            with closing(subject.parts(call, file, show_progress)) as parts:
                shown = _showing(parts, unit, report, subject.text is None) if unit else parts
                total = joined(shown, detail=False)
            if report.format == "lines":
                report.emit("\n" if unit else "")
                report.facts(readable(total))
            elif not unit:
                report.rows([figures(total)])
            elif report.format == "jsonl":
                report.emit(f"], {json_text(figures(total)).removeprefix('{')}\n")
    if total.pseudo:
        notices.warning("A masked model gives %s.", PSEUDO)
    elif not total.count:
        notices.warning("No token was scored; a first token needs --bos or --context before it.")


def _showing(parts: Parts, unit: Unit, report: Report, is_file: bool) -> Parts:
    """Passes the parts on, showing their tokens or words on the way."""
    parts = chain([next(parts)], parts)  # nothing is written for a text that is refused outright
    if report.format == "jsonl":
        return _as_json(parts, unit, report)
    if report.format != "lines":
        return _as_rows(parts, unit, report)
    if report.is_terminal and is_file and (painter := Painter()).has_colour:
        return _as_shaded_text(parts, unit, painter)
    return _as_table(parts, unit, report)


def _as_json(parts: Parts, unit: Unit, report: Report) -> Parts:
    """The start of an object, which the figures will complete."""
    report.emit(f'{{"{unit}": [')
    separator = ""
    for part, offset in _with_offsets(parts):
        if spans := [span_fields(span, offset) for span in getattr(part, unit)]:
            report.emit(separator + json_text(spans)[1:-1])
            separator = ", "
        yield part


def _as_rows(parts: Parts, unit: Unit, report: Report) -> Parts:
    report.begin_table(SPAN_FIELDS)
    for part, offset in _with_offsets(parts):
        report.rows(span_fields(span, offset) for span in getattr(part, unit))
        yield part


def _as_shaded_text(parts: Parts, unit: Unit, painter: Painter) -> Parts:
    for part in parts:
        painter.paint_text(part, unit)
        yield part
    painter.paint([("\n", None)])
    painter.paint_key()


def _as_table(parts: Parts, unit: Unit, report: Report) -> Parts:
    table = SpanTable(report, unit)
    for part, offset in _with_offsets(parts):
        table.add(getattr(part, unit), offset)
        yield part


def _with_offsets(parts: Parts) -> Iterator[tuple[Score, int]]:
    offset = 0
    for part in parts:
        yield part, offset
        offset += len(part._text)

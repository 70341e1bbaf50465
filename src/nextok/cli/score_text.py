"""Scoring one text, or each file as one, of any length, in flat memory."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain

from nextok.cli.figures import (
    PSEUDO,
    Painter,
    SpanTable,
    Unit,
    figures,
    readable,
    span_fields,
    span_names,
)
from nextok.cli.report import Report
from nextok.cli.score_input import ScoreInput, score_call
from nextok.errors import notices
from nextok.files.output import json_text
from nextok.files.reading import TextFile
from nextok.scoring.calls import ScoreCall
from nextok.scoring.results import Score, joined

Parts = Iterator[Score]
Label = dict[str, str]  # names the file, if there are several


def score_text(subject: ScoreInput, arguments: Namespace) -> None:
    with ExitStack() as exits:
        files = [exits.enter_context(subject.open_file(path)) for path in subject.paths]
        call = score_call(arguments)
        report = exits.enter_context(Report(arguments.json, arguments.output, subject.inputs))
        for file in files:
            _score_file(subject, call, file, report)


def _score_file(subject: ScoreInput, call: ScoreCall, file: TextFile, report: Report) -> None:
    unit = subject.arguments.unit
    label = {"file": file.name} if len(subject.paths) > 1 else {}
    if label and report.format == "lines":
        report.emit(("\n" if report.started else "") + f"{file.name}\n")
    with closing(subject.parts(call, file, not (unit and report.is_terminal))) as parts:
        shown = _showing(parts, subject, report, label) if unit else parts
        total = joined(shown, detail=False)
    if report.format == "lines":
        report.emit("\n" if unit else "")
        report.facts(readable(total))
    elif not unit:
        report.rows([label | figures(total)])
    elif report.format == "jsonl":
        report.emit(f"], {json_text(figures(total)).removeprefix('{')}\n")
    if total.pseudo:
        notices.warning("A masked model gives %s.", PSEUDO)
    elif not total.count:
        notices.warning("No token was scored: the text is empty, or one token with nothing before.")


def _showing(parts: Parts, subject: ScoreInput, report: Report, label: Label) -> Parts:
    """Passes the parts on, showing their tokens or words on the way."""
    unit, entropy = subject.arguments.unit, subject.arguments.entropy
    parts = chain([next(parts)], parts)  # nothing is written for a text that is refused outright
    if report.format == "jsonl":
        return _as_json(parts, unit, entropy, report, label)
    if report.format != "lines":
        return _as_rows(parts, unit, entropy, report, label)
    shades = report.is_terminal and subject.text is None and not entropy
    if shades and (painter := Painter()).has_colour:
        return _as_shaded_text(parts, unit, painter)
    return _as_table(parts, unit, entropy, report)


def _as_json(parts: Parts, unit: Unit, entropy: bool, report: Report, label: Label) -> Parts:
    """The start of an object, which the figures will complete."""
    report.emit(json_text({**label, unit: []}).removesuffix("]}"))
    separator = ""
    for part, offset in _with_offsets(parts):
        if spans := [span_fields(span, entropy, offset) for span in getattr(part, unit)]:
            report.emit(separator + json_text(spans)[1:-1])
            separator = ", "
        yield part


def _as_rows(parts: Parts, unit: Unit, entropy: bool, report: Report, label: Label) -> Parts:
    report.begin_table([*label, *span_names(entropy)])
    for part, offset in _with_offsets(parts):
        report.rows(label | span_fields(span, entropy, offset) for span in getattr(part, unit))
        yield part


def _as_shaded_text(parts: Parts, unit: Unit, painter: Painter) -> Parts:
    for part in parts:
        painter.paint_text(part, unit)
        yield part
    painter.paint([("\n", None)])
    painter.paint_key()


def _as_table(parts: Parts, unit: Unit, entropy: bool, report: Report) -> Parts:
    table = SpanTable(report, unit, entropy)
    for part, offset in _with_offsets(parts):
        table.add(getattr(part, unit), offset)
        yield part


def _with_offsets(parts: Parts) -> Iterator[tuple[Score, int]]:
    offset = 0
    for part in parts:
        yield part, offset
        offset += len(part._text)

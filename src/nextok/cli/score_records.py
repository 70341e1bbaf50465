"""Scoring each record of a file, or filtering the records by their scores."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from time import perf_counter

from nextok.cli.batches import open_writer
from nextok.cli.figures import (
    FIGURES,
    PSEUDO,
    Painter,
    Unit,
    column_prefixes,
    figures,
    rounded,
    span_fields,
    span_names,
)
from nextok.cli.messages import counted, remark, speed
from nextok.cli.report import Columns
from nextok.cli.score_input import ScoreInput, score_call
from nextok.errors import notices
from nextok.files.records import Format, Record, Text
from nextok.files.writing import Writer, output_format
from nextok.scoring.results import Score, joined

Show = Callable[[Record, list[Score]], None]  # a score for each column


def score_records(subject: ScoreInput, arguments: Namespace) -> None:
    unit, limit = arguments.unit, arguments.max_perplexity
    with subject.open_records() as source:
        batch, columns = subject.batch(score_call(arguments), source), source.columns
        format = output_format(arguments.output, source, arguments.json)
        names = _field_names(arguments, columns, format) if limit is None else []
        totals, kept = [joined([], detail=False)] * len(columns), 0
        with open_writer(arguments, source, names, several_rows=bool(unit)) as writer:
            if writer.covered:
                done = counted(writer.covered, "record")
                remark(f"Resuming after {done}, which the totals omit.")
            show = _choose_view(writer, arguments, columns, names) if names else _copying(writer)
            started = perf_counter()
            with closing(batch.results(show_progress=not writer.is_terminal)) as results:
                for record, scores in results:
                    if scores and (limit is None or all(_passes(s, limit) for s in scores)):
                        show(record, scores)
                        kept += 1
                    else:
                        writer.skip(record)
                    if scores:
                        totals = [
                            joined(two, detail=False) for two in zip(totals, scores, strict=True)
                        ]
    tokens = sum(total.count for total in totals)
    notes = [f"{batch.summary()}, {speed(tokens, perf_counter() - started)}"]
    for column, total in zip(columns, totals, strict=True):
        label = f"{column}: " if len(columns) > 1 else ""
        if total.count:
            notes.append(
                f"{label}perplexity {rounded(total.perplexity, 2)}, "
                f"{rounded(total.bits_per_char, 3)} bits per character"
            )
        if total.unknown:
            notes.append(counted(total.unknown, "unknown token"))
    if limit is not None:
        notes.append(f"kept {kept:,}")
    remark("; ".join(notes))
    if any(total.pseudo for total in totals):
        notices.warning("A masked model gives %s.", PSEUDO)


def _passes(score: Score, limit: float) -> bool:
    """`<unk>` can be a likely word, and so can the end of an empty line."""
    is_known = 2 * score.unknown < score.count and 2 * score._unknown_bytes < score._bytes
    return is_known and score.perplexity <= limit


def _field_names(arguments: Namespace, columns: list[str], format: Format) -> list[str]:
    if arguments.unit:
        return [*["column"] * (len(columns) > 1), *span_names(arguments.entropy)]
    names = (*FIGURES, "pseudo") if format == "jsonl" else FIGURES
    return [prefix + name for prefix in column_prefixes(columns) for name in names]


def _copying(writer: Writer) -> Show:
    return lambda record, _: writer.write(record)


def _choose_view(
    writer: Writer, arguments: Namespace, columns: list[str], names: list[str]
) -> Show:
    unit, entropy = arguments.unit, arguments.entropy
    if writer.is_terminal and writer.format == "lines" and not entropy:
        painter = Painter() if unit else None
        if painter is None or painter.has_colour:
            return _TerminalTable(writer, unit, painter).show
    if writer.format == "lines":  # which have no header
        remark(f"Columns: {', '.join([*writer.origin, *names])}")

    def show_figures(record: Record, scores: list[Score]) -> None:
        prefixed = zip(column_prefixes(columns), map(figures, scores), strict=True)
        writer.write(record, {p + name: own[name] for p, own in prefixed for name in own})

    def show_spans(record: Record, scores: list[Score]) -> None:
        rows = (
            {"column": column, **span_fields(span, entropy)}
            for column, score in zip(columns, scores, strict=True)
            for span in getattr(score, str(unit))
        )
        writer.write(record, *rows)

    return show_spans if unit else show_figures


class _TerminalTable:
    """The main figures beside each line, which is shaded by token or word if that was asked."""

    def __init__(self, writer: Writer, unit: Unit | None, painter: Painter | None) -> None:
        self._writer, self._unit, self._painter = writer, unit, painter
        self._columns = Columns("log-prob.", "tokens", "perplexity", "bits/char", "text")
        if painter:
            painter.paint_key()
        writer.emit(self._columns.heading)

    def show(self, record: Record, scores: list[Score]) -> None:
        for text, score in zip(record.texts, scores, strict=True):
            self._show_text(text, score)

    def _show_text(self, text: Text, score: Score) -> None:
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
            self._writer.emit(self._columns.row((*cells, f"{text}{flag}")))

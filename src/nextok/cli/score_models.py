"""Scoring one input with several models, and ranking them."""

import gc
import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import IO

from nextok.checkpoints.hub import ngram_path
from nextok.cli.figures import PSEUDO, figures, rounded
from nextok.cli.info import describe
from nextok.cli.messages import remark, reworded
from nextok.cli.report import Columns, Report
from nextok.cli.score_input import ScoreInput, score_call
from nextok.errors import NextokError, notices
from nextok.scoring.results import Score, joined


def compare_models(subject: ScoreInput, arguments: Namespace) -> None:
    if arguments.unit or arguments.group or arguments.max_perplexity or arguments.resume:
        raise NextokError(
            "Several models give one table of totals; use --tokens, --words, --group, "
            "--max-perplexity and --resume with one model at a time."
        )
    with _rereadable(subject) as subject:
        # A misspelt last name must not waste the others' work, nor an ARPA file be read twice.
        kinds = [
            "n-gram" if ngram_path(name) else describe(name, arguments.revision)["kind"]
            for name in arguments.model
        ]
        scores_ends = {kind in ("n-gram", "encoder-decoder") for kind in kinds}
        if subject.by_record and arguments.eos is None and len(scores_ends) > 1:
            arguments.eos = False  # so that all pay for the same text
        with Report(arguments.json, arguments.output, subject.inputs) as report:
            totals = [(name, _total(subject, arguments, name)) for name in arguments.model]
            totals.sort(key=lambda entry: _rank(entry[1]))
            if report.format == "lines":
                _show(totals, report)
            else:
                report.rows({"model": name, **figures(total)} for name, total in totals)
    if any(total.pseudo for _, total in totals):
        notices.warning("A masked model gives %s.", PSEUDO)


@contextmanager
def _rereadable(subject: ScoreInput) -> Iterator[ScoreInput]:
    from tempfile import TemporaryFile

    copies: dict[str, IO[bytes]] = {}
    with ExitStack() as exits:
        for path in subject.inputs:
            with subject.open_file(path) as file:
                try:
                    if path == "-" or file.total_bytes is None:
                        copies[path] = exits.enter_context(TemporaryFile())
                        copies[path].writelines(file.chunks())
                        copies[path].flush()
                except OSError as error:
                    raise NextokError(
                        f"Cannot keep a copy of {file.name} for each model to read "
                        f"({error.strerror}); name a file with --input."
                    ) from None
        yield replace(subject, copies=copies)


def _total(subject: ScoreInput, arguments: Namespace, name: str) -> Score:
    gc.collect()  # one model in memory at a time
    try:
        call = score_call(arguments, name)
        if not subject.by_record:
            totals = []
            for path in subject.paths:
                with subject.open_file(path) as file:
                    totals.append(joined(subject.parts(call, file, True), detail=False))
            return joined(totals, detail=False)
        with (
            subject.open_records() as source,
            closing(subject.batch(call, source).results(show_progress=True)) as results,
        ):
            return joined((each for _, scores in results for each in scores or ()), detail=False)
    except NextokError as error:
        raise NextokError(f"With {name}: {reworded(error)}") from None


def _rank(total: Score) -> float:
    return math.inf if math.isnan(total.bits_per_char) else total.bits_per_char


def _show(totals: list[tuple[str, Score]], report: Report) -> None:
    columns = Columns("bits/char", "bits/byte", "perplexity", "   tokens", "model")
    report.emit(columns.heading)
    for name, total in totals:
        flags = ["pseudo-log-likelihood"] if total.pseudo else []
        flags += [f"{total.unknown:,} unknown"] if total.unknown else []
        cells = (
            rounded(total.bits_per_char, 3),
            rounded(total.bits_per_byte, 3),
            rounded(total.perplexity, 2),
            f"{total.count:,}",
            f"{name}  [{', '.join(flags)}]" if flags else name,
        )
        report.emit(columns.row(cells))
    remark("Ranked by bits per character; perplexities under different tokenizers do not compare.")

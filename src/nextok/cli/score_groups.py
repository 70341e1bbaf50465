"""Scoring a table that has a word a row: the rows of a group are one text."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, islice
from time import perf_counter
from typing import Any

from nextok.cli.batches import open_writer, prefixed
from nextok.cli.figures import PSEUDO, column_prefixes
from nextok.cli.flags import load_model
from nextok.cli.messages import counted, remark, reworded, speed
from nextok.cli.progress import progress
from nextok.cli.score_input import ScoreInput, score_settings
from nextok.errors import NextokError, notices
from nextok.files.records import Record
from nextok.scoring.calls import Pair
from nextok.scoring.results import Score, regions
from nextok.scoring.words import with_separators

Group = list[Record]


def score_groups(subject: ScoreInput, arguments: Namespace) -> None:
    fields = ["logprob", "bits", *["entropy", "rank"] * arguments.entropy]
    with subject.open_records() as source:
        model = load_model(arguments)
        call = model.score_call(**score_settings(arguments))
        prefixes = column_prefixes(source.columns)
        names = [prefix + name for prefix in prefixes for name in fields]

        def pieces(group: Group, column: int) -> list[str]:
            words = [str(record.texts[column]) for record in group]
            return with_separators(model.tokenizer, words, arguments.separator)

        def pairs(group: Group) -> Iterator[Pair | NextokError]:
            context = group[0].context or arguments.context
            context = prefixed(arguments.prefix, context or "") if arguments.prefix else context
            failure = _failure(group) or context
            for column in range(len(prefixes)):
                text = "".join(pieces(group, column))
                yield failure if isinstance(failure, NextokError) else (text, context)

        with open_writer(arguments, source, names) as writer:
            records, started = list(source.records), perf_counter()
            groups = _grouped(records)
            results: dict[int, dict[str, Any]] = {}
            written = end = tokens = shared = 0
            pseudo = False
            with (
                closing(call.each(pair for group in groups for pair in pairs(group))) as outcomes,
                progress(len(records), "record", not writer.is_terminal) as advance,
            ):
                for group in groups:
                    results |= {record.index: {} for record in group}
                    for column, score in enumerate(islice(outcomes, len(prefixes))):
                        if isinstance(score, NextokError):
                            _fail(group, score, arguments.on_error == "skip")
                            continue
                        ends = list(accumulate(map(len, pieces(group, column))))
                        for record, region in zip(group, regions(score, ends), strict=True):
                            for name in fields:
                                own = results[record.index]
                                own[prefixes[column] + name] = getattr(region, name)
                        tokens, shared = tokens + score.count, shared + _straddling(score, ends)
                        pseudo = score.pseudo
                    # Rows are written once no group lies on both sides, so that resuming cuts none.
                    end = max(end, group[-1].index - records[0].index + 1)
                    if written + len(results) == end:
                        done = records[written:end]
                        writer.write_group([(each, [results.pop(each.index)]) for each in done])
                        written = end
                    advance(written + len(results), written + len(results))
    counts = f"{counted(len(records), 'record')} in {counted(len(groups), 'group')}"
    remark(f"{counts}, {speed(tokens, perf_counter() - started)}")
    if shared:
        notices.warning("Rows share %s, each by its characters.", counted(shared, "token"))
    if pseudo:
        notices.warning("A masked model gives %s.", PSEUDO)


def _grouped(records: list[Record]) -> list[Group]:
    """In the order of their first rows. A row whose key is unknown is a group of its own."""
    groups: dict[object, Group] = {}
    for record in records:
        groups.setdefault(record.group or record.index, []).append(record)
    return list(groups.values())


def _failure(group: Group) -> NextokError | None:
    for record in group:
        if not record.error and not all(isinstance(text, str) for text in record.texts):
            record.error = f"{record.place} has a list; --group needs a string in each row."
        if record.error:
            return NextokError(record.error)
    return None


def _fail(group: Group, error: NextokError, skips: bool) -> None:
    placed = any(record.error for record in group)
    message = str(error) if placed else f"The group at {group[0].place}: {reworded(error)}"
    if not skips:
        raise NextokError(message)
    notices.warning("Skipped %s: %s", counted(len(group), "record"), message)


def _straddling(score: Score, ends: list[int]) -> int:
    cuts = set(ends)
    return sum(not cuts.isdisjoint(range(each.start + 1, each.end)) for each in score.tokens)

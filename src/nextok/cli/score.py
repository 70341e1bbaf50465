"""`nextok score`: its flags, and which kind of run they ask for."""

import math
import os
from argparse import BooleanOptionalAction, Namespace

from nextok.checks import number as number_that
from nextok.cli.flags import (
    add_file_flags,
    add_json_flag,
    add_model_flags,
    check_output,
    input_is_piped,
)
from nextok.cli.parser import Parser, integer, number, text
from nextok.cli.score_groups import score_groups
from nextok.cli.score_input import ScoreInput
from nextok.cli.score_models import compare_models
from nextok.cli.score_records import score_records
from nextok.cli.score_text import score_text
from nextok.errors import NextokError, notices
from nextok.files.records import named_format
from nextok.files.writing import output_format
from nextok.scoring.calls import MASKINGS


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("text", nargs="?", type=text, metavar="TEXT", help="- is standard input")
    add("--lines", action="store_true", help="score each line by itself, not the whole text")
    shown = parser.add_mutually_exclusive_group()
    for unit in "tokens", "words":
        shown.add_argument(
            f"--{unit}",
            dest="unit",
            action="store_const",
            const=unit,
            help=f"show each {unit[:-1]}'s span and surprisal in bits",
        )
    shown.add_argument(
        "--group",
        action="append",
        type=text,
        metavar="NAME",
        help="for a table with a word a row: rows alike in this column are one text (repeatable)",
    )
    shown.add_argument(
        "--max-perplexity", type=number, metavar="X", help="copy the records that score at most X"
    )
    add("--entropy", action="store_true", help="show each token's or word's entropy and rank too")
    add(
        "--word-correction",
        action=BooleanOptionalAction,
        help="give the probability of each whole word (the default), or the sum of its tokens'",
    )
    add("--masking", choices=MASKINGS, help="what a masked model hides at once (default: word)")

    group = parser.add_argument_group("context")
    add = group.add_mutually_exclusive_group().add_argument
    add("--context", type=text, metavar="TEXT", help="read first, or as the source; not scored")
    add("--context-column", type=text, metavar="NAME", help="holds each record's own context")
    add = group.add_argument
    add(
        "--prefix",
        type=text,
        default="",
        metavar="TEXT",
        help="put this before the context or source, as T5's task needs; not scored",
    )
    add(
        "--separator",
        type=text,
        metavar="TEXT",
        help="between context and text, or a group's rows (default: a space between words)",
    )
    add("--bos", action=BooleanOptionalAction, help="start from the start token (the default)")
    add("--eos", action=BooleanOptionalAction, help="score an end token after the text")
    add("--window", type=integer, metavar="N", help="tokens read at once (default: the context)")
    add("--stride", type=integer, metavar="N", help="tokens between windows (default: half of one)")
    add_json_flag(parser)
    add_model_flags(parser, several=True)
    add_file_flags(parser, several_columns=True)


def run(arguments: Namespace) -> None:
    if arguments.max_perplexity is not None:
        check = number_that("a finite number of at least 1", lambda value: 1 <= value < math.inf)
        check("--max-perplexity", arguments.max_perplexity)
    if arguments.entropy and not (arguments.unit or arguments.group):
        raise NextokError("--entropy is of tokens or words; add --tokens, --words or --group.")
    output_format(arguments.output, None)
    subject = _subject(arguments)
    check_output(arguments.output, arguments)
    if len(arguments.model or ()) > 1:
        compare_models(subject, arguments)
    else:
        arguments.model = arguments.model[0] if arguments.model else None
        by_record = score_groups if arguments.group else score_records
        (by_record if subject.by_record else score_text)(subject, arguments)


def _subject(arguments: Namespace) -> ScoreInput:
    paths, typed = arguments.input, arguments.text
    if paths and typed is not None:
        raise NextokError("Give a TEXT or --input, not both; --context goes before each text.")
    if not paths and typed is None and not input_is_piped():
        raise NextokError("There is nothing to score; give a TEXT, or a file with --input.")
    if typed == "-":
        typed = None
    if typed is not None and os.path.isfile(typed):  # noqa: PTH113 (Path's raises for a long text)
        notices.warning("Scoring the name %r itself; --input scores the file.", typed)
    paths = paths or ["-" if typed is None else "TEXT"]
    for flag, values in ("--input", paths), ("--column", arguments.column or []):
        if twice := [value for value in values if values.count(value) > 1]:
            raise NextokError(f"{flag} names {twice[0]!r} twice; name it once.")
    implying = arguments.column, arguments.context_column, arguments.group, arguments.max_perplexity
    by_record = (
        arguments.lines
        or any(map(named_format, paths))
        or any(value is not None for value in implying)
    )
    if not by_record and (arguments.resume or arguments.on_error == "skip"):
        raise NextokError("--resume and --on-error work record by record; add --lines.")
    return ScoreInput(arguments, paths, typed, by_record)

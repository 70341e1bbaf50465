"""`nextok fill`: the likeliest tokens for each mask."""

from argparse import Namespace

from nextok.cli.candidates import add_top_flag, checked_top, table
from nextok.cli.flags import add_json_flag, add_model_flags, given_text, load_model
from nextok.cli.parser import Parser, text
from nextok.cli.report import Report
from nextok.errors import NextokError
from nextok.model import Model


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "text", type=text, metavar="TEXT", help="with a [MASK] or more; - is all of standard input"
    )
    add_top_flag(parser)
    add_json_flag(parser)
    add_model_flags(parser, default=None)


def run(arguments: Namespace) -> None:
    top = checked_top(arguments)
    if arguments.model is None:
        raise NextokError(
            "fill needs a masked model; name one, as in -m google-bert/bert-base-uncased."
        )
    masked = given_text(arguments.text)
    masks = Model(load_model(arguments)).fill(masked, top)
    with Report(arguments.json) as report:
        for index, candidates in enumerate(masks):
            if arguments.json:
                report.rows({"mask": index, **vars(each)} for each in candidates)
                continue
            title = f"Mask {index + 1} of {len(masks)}\n" if len(masks) > 1 else ""
            report.emit(("\n" if index else "") + title + table(candidates))

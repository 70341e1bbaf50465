"""`nextok predict`: the likeliest next tokens."""

from argparse import Namespace

from nextok.cli.candidates import add_top_flag, checked_top, table
from nextok.cli.decoding_flags import add_decoding_flag, decoding_options
from nextok.cli.flags import add_json_flag, add_model_flags, given_text, load_model
from nextok.cli.parser import Parser, text
from nextok.cli.report import Report
from nextok.model import Model


def add_arguments(parser: Parser) -> None:
    parser.add_argument("prompt", type=text, metavar="PROMPT", help="- is all of standard input")
    add_top_flag(parser)
    for name in "bos", "truncate", "token_healing", "split_sentences":  # its prompt is no chat
        add_decoding_flag(parser, name)
    add_json_flag(parser)
    add_model_flags(parser)


def run(arguments: Namespace) -> None:
    top, prompt = checked_top(arguments), given_text(arguments.prompt)
    candidates = Model(load_model(arguments)).predict(prompt, top, **decoding_options(arguments))
    with Report(arguments.json) as report:
        if arguments.json:
            report.rows(map(vars, candidates))
        else:
            report.emit(table(candidates))

"""`nextok predict` and `nextok fill`: the likeliest next tokens, or those for each mask."""

from argparse import Namespace

from nextok import checks
from nextok.cli import flags
from nextok.cli.messages import Columns, quoted
from nextok.cli.parser import Parser, text
from nextok.decoding.request import Candidate
from nextok.errors import NextokError
from nextok.files.writing import Report
from nextok.loading import DEFAULT_MODEL
from nextok.model import Model
from nextok.text.languages import OPTIONS as LANGUAGE_OPTIONS


def add_arguments(parser: Parser) -> None:
    add, fills = parser.add_argument, parser.command == "fill"
    if fills:
        summary = "with a [MASK] or more; - is all of standard input"
        add("masked", type=text, help=summary)
    else:
        add("prompt", type=text, metavar="PROMPT", help="- is all of standard input")
        for name in "bos", "truncate", "token_healing", "split_sentences", *LANGUAGE_OPTIONS:
            flags.add_decoding_flag(parser, name)
    add("--top", type=int, default=5, help="how many tokens to list (default: 5)")
    flags.add_json_flag(parser)
    flags.add_model_flags(parser, default=None if fills else DEFAULT_MODEL)


def run(arguments: Namespace) -> None:
    checks.integer(1)("top", arguments.top)
    (_fill if "masked" in arguments else _predict)(arguments)


def _predict(arguments: Namespace) -> None:
    prompt, options = flags.given_text(arguments.prompt), flags.decoding_options(arguments)
    candidates = Model(flags.load_model(arguments)).predict(prompt, arguments.top, **options)
    with Report(arguments.json) as report:
        if arguments.json:
            report.rows(map(vars, candidates))
        else:
            report.emit(_table(candidates))


def _fill(arguments: Namespace) -> None:
    if arguments.model is None:
        raise NextokError(
            "fill needs a masked model; name one, as in -m google-bert/bert-base-uncased."
        )
    masked = flags.given_text(arguments.masked)
    masks = Model(flags.load_model(arguments)).fill(masked, arguments.top)
    with Report(arguments.json) as report:
        for index, candidates in enumerate(masks):
            if arguments.json:
                report.rows({"mask": index, **vars(each)} for each in candidates)
                continue
            title = f"Mask {index + 1} of {len(masks)}\n" if len(masks) > 1 else ""
            report.emit(("\n" if index else "") + title + _table(candidates))


def _table(candidates: list[Candidate]) -> str:
    columns = Columns("probability", "id", "token")
    rows = [(_percent(each.probability), each.token_id, quoted(each.text)) for each in candidates]
    return columns.heading + "".join(map(columns.row, rows))


def _percent(probability: float) -> str:
    return f"{probability:.2%}" if probability >= 1e-4 else f"{100 * probability:.1e}%"

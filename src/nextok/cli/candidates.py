"""Likely tokens, as `predict` and `fill` list them."""

from argparse import Namespace

from nextok.checks import integer as integer_from
from nextok.cli.parser import Parser, integer
from nextok.cli.report import Columns, quoted
from nextok.decoding.request import Candidate


def add_top_flag(parser: Parser) -> None:
    parser.add_argument(
        "--top", type=integer, default=5, metavar="N", help="how many tokens to list (default: 5)"
    )


def checked_top(arguments: Namespace) -> int:
    return integer_from(1)("--top", arguments.top)


def table(candidates: list[Candidate]) -> str:
    columns = Columns("probability", "id", "token")
    rows = [(_percent(each.probability), each.token_id, quoted(each.text)) for each in candidates]
    return columns.heading + "".join(map(columns.row, rows))


def _percent(probability: float) -> str:
    return f"{probability:.2%}" if probability >= 1e-4 else f"{100 * probability:.1e}%"

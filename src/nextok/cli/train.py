"""`nextok train`."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

from nextok.cli.figures import figures
from nextok.cli.flags import add_json_flag
from nextok.cli.messages import counted, is_terminal
from nextok.cli.parser import Parser, integer, number
from nextok.cli.report import Report
from nextok.engines.ngram.engine import NgramEngine
from nextok.text.tokenizers.learning import BPE_VOCAB_SIZE
from nextok.text.tokenizers.trained import TrainedTokenizer
from nextok.training.ngram.recipe import DEFAULT_ORDER, MOST_ORDER
from nextok.training.train import held_out_summary, run_training


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "corpus",
        nargs="+",
        metavar="CORPUS",
        help="text files, a sentence a line; - is standard input",
    )
    add("-o", "--out", required=True, metavar="PATH", help="a folder, or an .arpa or .arpa.gz file")
    add("--arch", metavar="NAME", help="the kind of model: ngram")
    add("--valid", metavar="FILE", help="report the perplexity of this held-out text")
    add("--encoding", metavar="NAME", help="of the text files (default: detected)")
    add("--overwrite", action="store_true", help="replace a model that is already at --out")
    add_json_flag(parser)

    add = parser.add_argument_group("tokens").add_argument
    add(
        "--tokenizer", metavar="NAME", help="word, char or bpe (default: word, or char for Chinese)"
    )
    add(
        "--vocab-size",
        type=integer,
        metavar="N",
        help=f"keep the commonest N tokens (default: all; {BPE_VOCAB_SIZE} for bpe)",
    )

    add = parser.add_argument_group("n-gram").add_argument
    add("--order", type=integer, metavar="N", help=f"1 to {MOST_ORDER} (default: {DEFAULT_ORDER})")
    add("--smoothing", metavar="NAME", help="kneser-ney (the default), mle or add-k")
    add("--add-k", type=number, metavar="K", help="what add-k adds to each count (default: 1)")
    add(
        "--prune",
        type=_counts,
        metavar="N",
        help="drop n-grams seen at most N times; or a count for each order, as in 0,0,1",
    )


def run(arguments: Namespace) -> None:
    settings = {name: value for name, value in vars(arguments).items() if name != "json"}
    started = perf_counter()
    with _stages() as announce:
        outcome = run_training(**settings, announce=announce)
    engine, tokenizer = outcome.model._engine, outcome.model.tokenizer
    assert isinstance(engine, NgramEngine) and isinstance(tokenizer, TrainedTokenizer)
    with Report(arguments.json) as report:
        if arguments.json:
            facts = {
                "model": arguments.out,
                "tokenizer": tokenizer.kind,
                "tokens": outcome.tokens,
                "ngrams": engine.counts,
                "valid": outcome.valid and figures(outcome.valid),
            }
            report.rows([facts])
            return
        report.emit(
            f"Saved {arguments.out}: {counted(sum(engine.counts), 'n-gram')} up to order "
            f"{engine.order}, from {counted(outcome.tokens, f'{tokenizer.kind} token')} in "
            f"{perf_counter() - started:.1f} s.\n"
        )
        if outcome.valid:
            report.emit(held_out_summary(outcome.valid) + "\n")


def _counts(word: str) -> int | list[int]:
    counts = [integer(each) for each in word.split(",")]
    return counts if len(counts) > 1 else counts[0]


@contextmanager
def _stages() -> Iterator[Callable[[str], None]]:
    """Shows what is being done, on a terminal."""
    if not is_terminal(sys.stderr):
        yield lambda stage: None
        return
    from rich.console import Console

    with Console(stderr=True).status("") as status:
        yield status.update

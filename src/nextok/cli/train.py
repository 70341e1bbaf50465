"""`nextok train`."""

import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from nextok.cli.messages import counted, is_terminal
from nextok.cli.parser import Parser
from nextok.cli.report import Report
from nextok.cli.train_flags import add_train_flags
from nextok.ngram.engine import NgramEngine
from nextok.ngram.tokenizer import NgramTokenizer
from nextok.scoring.results import metrics
from nextok.training.ngram import held_out_summary, run_training
from nextok.training.train import gathered, train_neural

_BLEU = "bleu", "chrf", "pairs", "bleu_tokenizer"

Result = tuple[dict[str, Any], str]  # for a program, and for a person


def add_arguments(parser: Parser) -> None:
    add_train_flags(parser)


def run(arguments: Namespace) -> None:
    given = vars(arguments).copy()
    corpus, as_json = given.pop("corpus"), given.pop("json")
    out, arch, settings = gathered(given.pop("out"), given.pop("arch"), given.pop("config"), given)
    if arch == "ngram":
        result: Result | None = _ngram(corpus, out, settings)
    else:
        result = _neural(corpus, out, arch, settings)
    if result:
        with Report(as_json) as report:
            report.rows([result[0]]) if as_json else report.emit(result[1])


def _neural(corpus: list[str], out: str, arch: str | None, given: dict[str, Any]) -> Result | None:
    # OpenMP's threads spin for milliseconds by default, which is ruinous on cores that are shared.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    outcome = train_neural(corpus, out, arch, given)
    if not outcome.leads:
        return None
    record, last = outcome.record, outcome.record.metrics[-1] if outcome.record.metrics else {}
    facts: dict[str, Any] = {
        "model": out,
        "arch": outcome.arch,
        "parameters": outcome.parameters,
        "steps": record.step,
        "tokens": record.tokens,
        "seconds": record.seconds,
        "best_step": record.best_step,
        "valid_loss": record.best_loss,
        **{name: last[name] for name in _BLEU if name in last},
    }
    text = (
        f"Saved {out}: {outcome.arch} with {outcome.parameters:,} parameters, after "
        f"{counted(record.step, 'step')} in {record.seconds:,.0f} s.\n"
    )
    if (loss := record.best_loss) is not None:
        perplexity = math.exp(min(loss, 100))
        text += f"Held-out loss {loss:.3f} (perplexity {perplexity:,.2f})"
        text += f" at step {record.best_step:,}, which is kept.\n"
    if "bleu" in last:
        pairs = counted(last["pairs"], "held-out pair")
        text += f"BLEU {last['bleu']} and chrF {last['chrf']} on {pairs}"
        named = last.get("bleu_tokenizer")
        text += f" (sacreBLEU's tokenizer: {named}).\n" if named else ".\n"
    return facts, text


def _ngram(corpus: list[str], out: str, given: dict[str, Any]) -> Result:
    started = perf_counter()
    with _stages() as announce:
        outcome = run_training(corpus, out, given, announce)
    engine, tokenizer = outcome.runtime.engine, outcome.runtime.tokenizer
    assert isinstance(engine, NgramEngine) and isinstance(tokenizer, NgramTokenizer)
    facts = {
        "model": out,
        "tokenizer": tokenizer.kind,
        "tokens": outcome.tokens,
        "ngrams": engine.counts,
        "valid": outcome.valid and metrics(outcome.valid),
    }
    text = (
        f"Saved {out}: {counted(sum(engine.counts), 'n-gram')} up to order {engine.order}, from "
        f"{counted(outcome.tokens, f'{tokenizer.kind} token')} in "
        f"{perf_counter() - started:.1f} s.\n"
    )
    return facts, text + (held_out_summary(outcome.valid) + "\n" if outcome.valid else "")


@contextmanager
def _stages() -> Iterator[Callable[[str], None]]:
    """Shows what is being done, on a terminal."""
    if not is_terminal(sys.stderr):
        yield lambda stage: None
        return
    from rich.console import Console

    with Console(stderr=True).status("") as status:
        yield status.update

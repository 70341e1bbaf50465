"""The speed of scoring, and how it grows with a file's length."""

import sys
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.conversion import cached
from benchmarks.inputs import GPT2, Run, checkpoint
from benchmarks.pairing import THREADS, Worker, alternate
from benchmarks.report import Row, figure, speed_row, verdict
from benchmarks.runners.ours import Nextok
from benchmarks.runners.pytorch import Transformers
from benchmarks.usage import Usage, measure


def score(run: Run) -> Iterator[Row]:
    """Scoring 1,000 sentences with GPT-2, against transformers."""
    count = run.size(1000, 16)
    rounds = run.sentences(count)
    with Worker(Nextok, GPT2, "full") as nextok, Worker(Transformers, GPT2) as peer:
        ours, theirs = alternate(
            run.pairs,
            lambda number: nextok.score(rounds[number]),
            lambda number: peer.score(rounds[number]),
        )
    work = f"GPT-2, scoring {count:,} sentences, full"
    yield speed_row(work, "tokens", ours, "transformers, sorted and batched", theirs, 1.2)


def score_length(run: Run) -> Iterator[Row]:
    """`nextok score` on a file and on one ten times as long: time and peak memory, once each."""
    lines = run.lines("multi30k/raw/train.en")
    # GPT-2 reads too little in a minute for a leak to show. A toy model reads megabytes.
    toy = cached("toy-gpt2", lambda path: _save_toy(path, lines))
    for label, model, count in (
        ("GPT-2", GPT2, run.size(150, 5)),
        ("Toy", toy, run.size(10_000, 50)),
    ):
        for mode, flags in ("whole file", []), ("--lines", ["--lines"]):
            _, start, short, long = (  # lines that came again soon would be computed only once
                _score_file(model, list(islice(cycle(lines), length)), flags)
                for length in (1, 1, count, 10 * count)
            )
            work = f"{label}, `nextok score`, {mode}, {10 * count:,} lines, int8"
            against = f"{count:,} lines"
            short_seconds, long_seconds = (usage.seconds - start.seconds for usage in (short, long))
            growth = long_seconds / short_seconds
            yield Row(
                f"{work}: time after start-up",
                f"{figure(long_seconds)} s",
                f"{against}: {figure(short_seconds)} s",
                f"{growth:.1f}x",
                verdict("10x, give or take noise (12x at most)", 0 < growth <= 12),
            )
            growth = long.peak_bytes / short.peak_bytes
            yield Row(
                f"{work}: peak memory",
                f"{figure(long.peak_bytes / 1e6)} MB",
                f"{against}: {figure(short.peak_bytes / 1e6)} MB",
                f"{growth:.2f}x",
                verdict("1x, give or take noise (1.05x at most)", growth <= 1.05),
            )


def _score_file(model: str | Path, lines: list[str], flags: list[str]) -> Usage:
    with TemporaryDirectory() as folder:
        path = Path(folder, "input.txt")
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        options = "-m", model, "--precision", "int8", "--threads", THREADS, "--input", path
        # A first window costs less than the rest, so even the short file must hold many.
        return measure(sys.executable, "-m", "nextok", "score", *options, "--window", 128, *flags)


def _save_toy(path: Path, lines: list[str]) -> None:
    """A GPT-2 of one narrow layer, with random weights and a small vocabulary."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    original = transformers.AutoTokenizer.from_pretrained(checkpoint(GPT2))
    tokenizer = original.train_new_from_iterator(lines, 2000, show_progress=False)
    tokenizer.save_pretrained(path)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_positions=128, n_embd=64, n_layer=1, n_head=1, **ends
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(path)

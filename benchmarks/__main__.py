"""Run the chosen cases, and print a Markdown table."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks import (
    beams,
    explain,
    footprint,
    generation,
    ngram,
    quality,
    scoring,
    serving,
    serving_checks,
    training,
)
from benchmarks.inputs import ROOT, Run
from benchmarks.pairing import BenchmarkError
from benchmarks.report import HEADER, machine
from nextok import NextokError

# A case is a function from a Run to rows. Its name and docstring are its entry in the help.
GROUPS = {
    "speed": [
        generation.stream_int8,
        generation.stream_full,
        generation.stream_gpt2,
        generation.stream_long,
        generation.prompt,
        generation.batch,
        generation.sampling,
        footprint.launch,
        beams.beam,
        beams.translate_one,
        beams.translate_file,
        scoring.score,
        explain.explain,
    ],
    "resources": [footprint.memory, scoring.score_length],
    "ngram": [ngram.ngram_train, ngram.ngram_use, ngram.ngram_growth],
    "serving": [serving.serve_one, serving.serve_many],
    "training": [
        training.shakespeare,
        training.ptb_lstm,
        training.multi30k,
        training.luxun,
        training.luxun_bert,
        training.tatoeba,
    ],
    "quality": [
        quality.logprobs,
        quality.int8_divergence,
        quality.beam_tokens,
        quality.int8_bleu,
        quality.summaries,
        serving_checks.serve_soak,
        serving_checks.serve_harness,
    ],
}
NAMES = {case: case.__name__.replace("_", "-") for group in GROUPS.values() for case in group}
CHOICES = {"all": list(NAMES)} | GROUPS | {name: [case] for case, name in NAMES.items()}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure nextok beside its peers. Run nothing else meanwhile.",
        epilog="\n\n".join(
            f"{name}:" + "".join(f"\n  {NAMES[case]:17}{case.__doc__}" for case in group)
            for name, group in GROUPS.items()
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", default=["speed"], metavar="CASE", help="a case, a group, or all")
    add("--pairs", type=int, default=5, metavar="N", help="timed turns a side (5)")
    add("--quick", action="store_true", help="tiny sizes, only to see that the cases run")
    add("--reuse", action="store_true", help="score or resume the models trained earlier")
    add(
        "--data",
        type=Path,
        default=ROOT.parent / "shared" / "data",
        metavar="FOLDER",
        help="holds the data sets that docs/benchmarks.md lists (../shared/data)",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CHOICES]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(CHOICES)}")
    if arguments.pairs < 1:
        parser.error("--pairs must be at least 1")
    if not arguments.data.is_dir():
        parser.error(
            f"{arguments.data} is missing; give --data a folder that holds the data sets that "
            "docs/benchmarks.md lists"
        )
    return arguments


def main() -> int:
    arguments = parse()
    run = Run(arguments.pairs, arguments.data, arguments.quick, arguments.reuse)
    caveat = " These quick sizes measure nothing." if run.quick else ""
    print(f"{machine()}\nPairs: {run.pairs}, after a warm-up.{caveat}\n\n{HEADER}", flush=True)
    status = 0
    for case in dict.fromkeys(case for name in arguments.cases for case in CHOICES[name]):
        start = time.perf_counter()
        try:
            for row in case(run):
                print(row, flush=True)
            outcome = f"took {time.perf_counter() - start:.0f} s"
        except ImportError as error:
            status, outcome = 1, f"failed: {error}; run `pip install --group bench`."
        except (BenchmarkError, NextokError) as error:
            status, outcome = 1, f"failed: {error}"
        print(f"{NAMES[case]} {outcome}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())

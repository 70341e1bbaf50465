"""Results as rows of a Markdown table, and the machine that gave them."""

import platform
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

import nextok
from benchmarks.pairing import THREADS, BenchmarkError, Turn
from nextok.engines.cpu.weights import instruction_set

HEADER = "| Work | nextok | Against | Ratio (range) | Target |\n| --- | --- | --- | --- | --- |"
_PEERS = (
    "llama-cpp-python",
    "ctranslate2",
    "onnxruntime-genai",
    "transformers",
    "torch",
    "triton",
    "kenlm",
)


class Row(NamedTuple):
    work: str
    ours: str
    against: str = ""
    ratio: str = ""
    target: str = ""

    def __str__(self) -> str:
        return f"| {' | '.join(self)} |"


def figure(value: float) -> str:
    """Three significant digits, or the whole number."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def spread(ratios: Sequence[float]) -> str:
    return f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def rate(turns: Iterable[Turn], unit: str) -> str:
    return f"{figure(median(turn.rate for turn in turns))} {unit}/s"


def rate_ratios(ours: Sequence[Turn], theirs: Sequence[Turn]) -> list[float]:
    """For sides that do different amounts of work. An answer of one token has no rate."""
    return [a.rate / b.rate for a, b in zip(ours, theirs, strict=True) if a.units and b.units]


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def ratio_row(
    work: str, ours: str, against: str, ratios: Sequence[float], least: float | None
) -> Row:
    target = verdict(f"{least:g}x", median(ratios) >= least) if least else ""
    return Row(work, ours, against, spread(ratios), target)


def speed_row(
    work: str,
    unit: str,
    ours: Sequence[Turn],
    peer: str,
    theirs: Sequence[Turn],
    least: float | None = None,
) -> Row:
    """Median rates in `unit` a second, or median times if `unit` is empty, and the pairs' ratio."""
    ratios = []
    for our, their in zip(ours, theirs, strict=True):
        if our.units != their.units:
            raise BenchmarkError(f"{work}: nextok did {our.units}, but {peer} did {their.units}.")
        ratios.append(their.seconds / our.seconds)

    def typical(turns: Iterable[Turn]) -> str:
        return rate(turns, unit) if unit else f"{figure(median(turn.seconds for turn in turns))} s"

    return ratio_row(work, typical(ours), f"{peer}: {typical(theirs)}", ratios, least)


def bandwidth_row(
    work: str, ours: Sequence[Turn], weight_bytes: int, reads: Sequence[Turn], least: float | None
) -> Row:
    """One stream reads all the weights for each token."""
    achieved = [turn.rate * weight_bytes for turn in ours]
    return ratio_row(
        f"{work}: weights read",
        f"{figure(median(achieved) / 1e9)} GB/s",
        f"memory bandwidth: {figure(median(read.rate for read in reads) / 1e9)} GB/s",
        [rate / read.rate for rate, read in zip(achieved, reads, strict=True)],
        least,
    )


def machine() -> str:
    installed = [name for name in _PEERS if any(metadata.distributions(name=name))]
    return (
        f"{_processor()}, {psutil.cpu_count()} logical cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} "
        f"{platform.machine()}; {THREADS} threads a side in the CPU's cases.\n"
        f"Python {platform.python_version()}, nextok {nextok.__version__} ({instruction_set()})"
        + "".join(f", {name} {metadata.version(name)}" for name in installed)
        + "."
    )


def _processor() -> str:
    description = Path("/proc/cpuinfo")  # on Linux, `platform` knows only the architecture
    lines = description.read_text().splitlines() if description.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.processor())

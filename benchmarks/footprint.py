"""What a fresh process costs: the wait for its first token, and its peak memory."""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory, TemporaryFile
from unittest import mock

from benchmarks import conversion
from benchmarks.inputs import CACHE, GPT2, LABELS, SMOLLM2, Run, checkpoint, tokenizer
from benchmarks.pairing import THREADS, BenchmarkError, Turn, Worker, alternate
from benchmarks.report import Row, figure, speed_row, verdict
from benchmarks.runners.llama import LlamaBench
from benchmarks.runners.ours import Nextok
from benchmarks.settings import describe
from benchmarks.usage import measure

_TRANSFORMERS = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
name, threads, prompt = sys.argv[1:]
torch.set_num_threads(int(threads))
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="auto")
ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(ids[0, -1]), flush=True)
"""
_GENERATE = """
import sys, nextok
name, precision, threads, *prompt = sys.argv[1:]
model = nextok.load(name, precision=precision, threads=int(threads))
pieces = model.stream(list(map(int, prompt)), min_new_tokens=16, max_new_tokens=16)
engine = model._runtime.engine
print(engine.weight_bytes, max(engine.cache_bytes_in_use for _ in pieces))
"""
_LOAD = """
import sys, nextok
nextok.load(sys.argv[1], precision="int4", threads=int(sys.argv[2]))
"""
_ALLOWANCE, _QUANTISING_ALLOWANCE = 150e6, 500e6  # bytes


def launch(run: Run) -> Iterator[Row]:
    """From launch to the first token, against a transformers script."""
    checkpoint(SMOLLM2)  # both sides run offline
    prompts = _short_prompts(run)
    ours, theirs = alternate(
        run.pairs,
        lambda number: _first_token(SMOLLM2, "full", prompts[number]),
        lambda number: _first_output(
            sys.executable, "-c", _TRANSFORMERS, SMOLLM2, THREADS, prompts[number]
        ),
    )
    yield speed_row("SmolLM2, launch to first token, full", "", ours, "transformers", theirs, 10)


def launch_large(run: Run) -> Iterator[Row]:
    """From a second launch of the 1.7B in int4 to the first token, against llama.cpp Q4_0."""
    model, run = run.large, run.for_large()
    path, prompts = conversion.gguf(model, "q4_0"), _short_prompts(run)
    lengths = [len(encoding) for encoding in tokenizer(model).encode_batch(prompts)]
    # Repacking costs time at launch and saves it in the prefill.
    ways = [{"load-mode": "mmap", "repack": repack} for repack in "01"]

    def llama(settings: dict[str, str], number: int) -> Turn:
        # It loads, prefills and prints: less than any other of llama.cpp's programs has to do.
        command = LlamaBench(path, settings).command
        return _first_output(*command, "--no-warmup", "-p", lengths[number], "-n", 0)

    ours, *theirs = alternate(
        run.pairs,
        lambda number: _first_token(model, "int4", prompts[number]),
        *(partial(llama, way) for way in ways),
    )
    way, turns = min(zip(ways, theirs, strict=True), key=lambda x: median(t.seconds for t in x[1]))
    work = f"{LABELS[model]}, second launch to first token, int4"
    yield speed_row(work, "", ours, f"llama.cpp Q4_0, {describe(way)}", turns, 0.5)


def quantise(run: Run) -> Iterator[Row]:
    """The first load of the 1.7B in int4: its time, and peak memory against int8 + 500 MB."""
    with Worker(Nextok, run.large, "int8") as int8:
        weights = int8.weight_bytes()
    with TemporaryDirectory() as empty, mock.patch.dict(os.environ, NEXTOK_CACHE=empty):
        usage = measure(sys.executable, "-c", _LOAD, run.large, THREADS)
    work, limit = f"{LABELS[run.large]}, quantising to int4", weights + _QUANTISING_ALLOWANCE
    yield Row(f"{work}: time", f"{figure(usage.seconds)} s")
    parts = f"int8 weights {weights / 1e6:,.0f}"
    yield _memory_row(f"{work}: peak memory", usage.peak_bytes, limit, parts)


def memory(run: Run) -> Iterator[Row]:
    """Peak resident memory, loading included, against packed weights + cache + 150 MB."""
    longest = {SMOLLM2: run.size(4096, 64), GPT2: run.size(1000, 64)}
    for model, precision in itertools.product(longest, ("full", "int8")):
        for length in 16, longest[model]:
            (prompt,) = run.windows(model, length, 1)
            usage = measure(sys.executable, "-c", _GENERATE, model, precision, THREADS, *prompt)
            weights, cache = map(int, usage.output.split())
            yield _memory_row(
                f"{LABELS[model]}, peak memory, {length:,}-token prompt, {precision}",
                usage.peak_bytes,
                weights + cache + _ALLOWANCE,
                f"weights {weights / 1e6:.0f}, cache {cache / 1e6:.0f}",
            )


def _memory_row(work: str, peak: int, limit: float, parts: str) -> Row:
    return Row(
        work,
        f"{figure(peak / 1e6)} MB",
        f"{figure(limit / 1e6)} MB, with {parts}",
        f"{peak / limit:.2f}x",
        verdict("under 1x", peak < limit),
    )


def _short_prompts(run: Run) -> list[str]:
    return [" ".join(texts[0].split()[:5]) for texts in run.sentences(1)]


def _first_token(model: str, precision: str, prompt: str) -> Turn:
    options = "-m", model, "--precision", precision, "--threads", THREADS, "--max-new-tokens", 1
    return _first_output(sys.executable, "-m", "nextok", "generate", *options, prompt)


def _first_output(*words: object) -> Turn:
    """The wait for a command's first byte. The warm-up fills every cache, int4's included."""
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode"),
    }
    command = list(map(str, words))
    with TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=environment)
        first = process.stdout.read(1)
        seconds = time.perf_counter() - start
        process.communicate()
        if process.returncode or not first:
            errors.seek(0)
            raise BenchmarkError(f"A launch gave no token:\n{errors.read()[-2000:]}")
    return Turn(1, seconds)

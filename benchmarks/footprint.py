"""What a fresh process costs: the wait for its first token, and its peak memory."""

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from tempfile import TemporaryFile

from benchmarks.inputs import CACHE, GPT2, LABELS, SMOLLM2, Run, checkpoint
from benchmarks.pairing import THREADS, BenchmarkError, Turn, alternate
from benchmarks.report import Row, figure, speed_row, verdict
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
_ALLOWANCE = 150e6  # bytes


def launch(run: Run) -> Iterator[Row]:
    """From launch to the first token, against a transformers script."""
    checkpoint(SMOLLM2)  # both sides run offline
    prompts = [" ".join(texts[0].split()[:5]) for texts in run.sentences(1)]
    command = "-m", "nextok", "generate", "-m", SMOLLM2, "--threads", THREADS
    ours, theirs = alternate(
        run.pairs,
        lambda number: _first_output(*command, "--max-new-tokens", 1, prompts[number]),
        lambda number: _first_output("-c", _TRANSFORMERS, SMOLLM2, THREADS, prompts[number]),
    )
    yield speed_row("SmolLM2, launch to first token, full", "", ours, "transformers", theirs, 10)


def memory(run: Run) -> Iterator[Row]:
    """Peak resident memory, loading included, against packed weights + cache + 150 MB."""
    longest = {SMOLLM2: run.size(4096, 64), GPT2: run.size(1000, 64)}
    for model, precision in itertools.product(longest, ("full", "int8")):
        for length in 16, longest[model]:
            (prompt,) = run.windows(model, length, 1)
            usage = measure(sys.executable, "-c", _GENERATE, model, precision, THREADS, *prompt)
            weights, cache = map(int, usage.output.split())
            limit = weights + cache + _ALLOWANCE
            yield Row(
                f"{LABELS[model]}, peak memory, {length:,}-token prompt, {precision}",
                f"{figure(usage.peak_bytes / 1e6)} MB",
                f"{limit / 1e6:.0f} MB, with weights {weights / 1e6:.0f}, cache {cache / 1e6:.0f}",
                f"{usage.peak_bytes / limit:.2f}x",
                verdict("under 1x", usage.peak_bytes < limit),
            )


def _first_output(*arguments: object) -> Turn:
    """The wait for Python's first byte. The warm-up fills the file and bytecode caches."""
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode"),
    }
    command = [sys.executable, *map(str, arguments)]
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

"""The speed of generation on a GPU."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median

from benchmarks.beams import BEAMS
from benchmarks.generation import SHORT_PROMPT
from benchmarks.gpu.device import empty_caches
from benchmarks.gpu.models import LLAMA, SMOLLM2, Shape
from benchmarks.inputs import Run
from benchmarks.pairing import Turn, Worker, alternate
from benchmarks.report import Row, bandwidth_row, speed_row
from benchmarks.runners.ours import NextokOnGpu

_GPT_FAST = "torch.compile in a CUDA graph"
_BATCH = 32
_FIRST_TOKENS = 4  # the prompt gives the very first, and only those after it need the decode step
_MOST_COLD_PAIRS = 3  # in each, the peer compiles for about a minute


def gpu_stream(run: Run) -> Iterator[Row]:
    """One stream, against torch.compile in a CUDA graph, which is gpt-fast's method."""
    from benchmarks.runners.gpt_fast import GptFast

    shape, count = SMOLLM2.sized(run), _stream_length(run)
    with (
        Worker(NextokOnGpu, shape.checkpoint(), run.device) as nextok,
        Worker(GptFast, shape.checkpoint(), run.device, SHORT_PROMPT + count) as peer,
    ):
        prompts = _prompts(shape, run.pairs + 1)
        ours, theirs = alternate(
            run.pairs,
            lambda number: nextok.decode(prompts[number], count),
            lambda number: peer.decode(prompts[number], count),
        )
    yield speed_row(f"{shape}, one stream", "tokens", ours, _GPT_FAST, theirs, 2)


def gpu_sampling(run: Run) -> Iterator[Row]:
    """Top-p sampling in one stream, against greedy search."""
    shape, count = SMOLLM2.sized(run), _stream_length(run)
    with Worker(NextokOnGpu, shape.checkpoint(), run.device) as nextok:
        sampled, greedy = alternate(
            run.pairs,
            lambda number: nextok.decode(shape.prompt(SHORT_PROMPT), count, top_p=0.9, seed=number),
            lambda _: nextok.decode(shape.prompt(SHORT_PROMPT), count),
        )
    yield speed_row(f"{shape}, top-p 0.9", "tokens", sampled, "nextok greedy", greedy, 0.85)


def gpu_first_use(run: Run) -> Iterator[Row]:
    """From launch to the first decoded tokens with nothing compiled, against gpt-fast's method."""
    from benchmarks.runners.gpt_fast import GptFast

    shape = SMOLLM2.sized(run)
    given = shape.checkpoint(), run.device
    sides = (NextokOnGpu, *given), (GptFast, *given, SHORT_PROMPT + _stream_length(run))
    cold, warm = [], []
    for prompt in _prompts(shape, min(run.pairs, _MOST_COLD_PAIRS)):
        for side in sides:
            with empty_caches():
                cold.append(_launch(prompt, *side))
                if len(warm) < len(sides):
                    warm.append(_launch(prompt, *side))
    work = f"{shape}, launch to the first {_FIRST_TOKENS} tokens"
    yield speed_row(f"{work}, empty caches", "", cold[::2], _GPT_FAST, cold[1::2], 4)
    yield speed_row(f"{work}, warm caches, one pair", "", warm[:1], _GPT_FAST, warm[1:])


def gpu_beam(run: Run) -> Iterator[Row]:
    """Beam 4, against transformers with a dynamic cache and with a static one, compiled."""
    shape, count = SMOLLM2.sized(run), run.size(128, 8)
    prompts = _prompts(shape, run.pairs + 1)
    yield from _against_transformers(
        run,
        shape,
        f"beam {BEAMS}, {count} steps",
        "steps",
        lambda side, number: side.search(prompts[number], count, BEAMS),
    )


def gpu_batch(run: Run) -> Iterator[Row]:
    """A batch of 32 prompts, against transformers in the same two ways."""
    shape, count = SMOLLM2.sized(run), run.size(128, 8)
    batches = [_prompts(shape, _BATCH) for _ in range(run.pairs + 1)]
    yield from _against_transformers(
        run,
        shape,
        f"batch of {_BATCH}, {count} new tokens each",
        "tokens",
        lambda side, number: side.generate(batches[number], count),
    )


def gpu_bandwidth(run: Run) -> Iterator[Row]:
    """One stream of a larger model, against the GPU's memory bandwidth."""
    from benchmarks.runners.gpu_memory import GpuMemory

    shape, count = LLAMA.sized(run), _stream_length(run)
    with (
        Worker(NextokOnGpu, shape.checkpoint(), run.device) as nextok,
        Worker(GpuMemory, run.device, run.size(1 << 31, 1 << 20)) as memory,
    ):
        ours, reads = alternate(
            run.pairs,
            lambda _: nextok.decode(shape.prompt(SHORT_PROMPT), count),
            lambda _: memory.sweep(),
        )
    # The embeddings are the head too, so a step reads every weight once.
    weight_bytes = (shape.checkpoint() / "model.safetensors").stat().st_size
    work = f"{shape}, one stream at {median(turn.rate for turn in ours):,.0f} tokens/s"
    yield bandwidth_row(work, ours, weight_bytes, reads, 0.5)


def _against_transformers(
    run: Run, shape: Shape, work: str, unit: str, turn: Callable[[Worker, int], Turn]
) -> Iterator[Row]:
    """A row for each of its settings. The faster one decides the target."""
    from benchmarks.runners.gpu_transformers import Compiled, Dynamic

    given = shape.checkpoint(), run.device
    with (
        Worker(NextokOnGpu, *given) as nextok,
        Worker(Dynamic, *given) as dynamic,
        Worker(Compiled, *given) as compiled,
    ):
        sides = (partial(turn, side) for side in (nextok, dynamic, compiled))
        ours, *theirs = alternate(run.pairs, *sides)
    fastest = min(theirs, key=_median_seconds)
    for setting, turns in zip(("dynamic cache", "static cache, compiled"), theirs, strict=True):
        least = 5 if turns is fastest else None
        yield speed_row(f"{shape}, {work}", unit, ours, f"transformers, {setting}", turns, least)


def _launch(prompt: list[int], runner: type, *arguments: object) -> Turn:
    """Starting Python, importing, loading and compiling are all counted."""
    started = time.time()  # the one clock that processes are sure to share
    with Worker(runner, *arguments) as side:
        return Turn(1, side.clock_after(prompt, _FIRST_TOKENS) - started)


def _stream_length(run: Run) -> int:
    return run.size(256, 8)


def _prompts(shape: Shape, count: int) -> list[list[int]]:
    return [shape.prompt(SHORT_PROMPT) for _ in range(count)]


def _median_seconds(turns: Sequence[Turn]) -> float:
    return median(turn.seconds for turn in turns)

"""The speed of greedy search and sampling."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import conversion, settings
from benchmarks.bandwidth import read_memory
from benchmarks.inputs import GPT2, LABELS, SMOLLM2, Run
from benchmarks.pairing import Turn, Worker, alternate
from benchmarks.report import Row, bandwidth_row, rate, speed_row
from benchmarks.runners.ctranslate import CTranslate2
from benchmarks.runners.llama import LlamaBench, LlamaCpp
from benchmarks.runners.ours import Nextok

SHORT_PROMPT, LONG_CONTEXT = 16, 4096


def stream_large(run: Run) -> Iterator[Row]:
    """One stream of the 1.7B in int4, against llama.cpp Q4_0."""
    yield from stream_against_llama(
        run.for_large(), run.large, "int4", "q4_0", least=1.35, count=64
    )


def stream_int4(run: Run) -> Iterator[Row]:
    """One stream in int4, against llama.cpp Q4_0."""
    yield from stream_against_llama(run, SMOLLM2, "int4", "q4_0", least=1.9)


def stream_int8(run: Run) -> Iterator[Row]:
    """One stream in int8, against llama.cpp Q8_0 and against memory bandwidth."""
    yield from stream_against_llama(run, SMOLLM2, "int8", "q8_0", least=1.4, least_bandwidth=0.75)


def stream_full(run: Run) -> Iterator[Row]:
    """One stream in full precision, against llama.cpp F16."""
    yield from stream_against_llama(run, SMOLLM2, "full", "f16", least=1.1)


def stream_gpt2(run: Run) -> Iterator[Row]:
    """One stream of GPT-2 in both precisions, against llama.cpp Q8_0 and F32."""
    yield from stream_against_llama(run, GPT2, "int8", "q8_0")
    yield from stream_against_llama(run, GPT2, "full", "f32")


def stream_long(run: Run) -> Iterator[Row]:
    """One stream at 4,096 tokens of context, against llama.cpp Q8_0."""
    length, count = run.size(LONG_CONTEXT, 600), run.size(64, 8)
    # Only the steps after the prompt are timed, so the rounds may share all but its end.
    (context,) = run.windows(SMOLLM2, length - SHORT_PROMPT, 1)
    prompts = [context + end for end in run.windows(SMOLLM2, SHORT_PROMPT, run.pairs + 1)]
    path = conversion.gguf(SMOLLM2, "q8_0")
    best = settings.llama_cpp(SMOLLM2, "q8_0", "decode", LONG_CONTEXT).best()
    with (
        Worker(Nextok, SMOLLM2, "int8") as nextok,
        Worker(LlamaCpp, path, length + count, best) as peer,
    ):
        ours, theirs = alternate(
            run.pairs,
            lambda number: nextok.decode(prompts[number], count),
            lambda number: peer.decode(prompts[number], count),
        )
    work = f"SmolLM2, one stream after {length:,} tokens, int8"
    yield speed_row(work, "tokens", ours, "llama.cpp Q8_0", theirs)


def prefill_large(run: Run) -> Iterator[Row]:
    """A 256-token prompt to the 1.7B in int4, against llama.cpp Q4_0."""
    yield prefill_against_llama(run, "int4", "q4_0", 2.2)


def prefill_against_llama(run: Run, ours: str | Path, kind: str, least: float) -> Row:
    """Of the 1.7B. `ours` is a precision, or the GGUF file that both sides load."""
    model, length, run = run.large, run.size(256, 32), run.for_large()
    prompts = run.windows(model, length, run.pairs + 1)
    path, best = conversion.gguf(model, kind), settings.llama_cpp(model, kind, "prefill").best()
    with _nextok(model, ours) as nextok, Worker(LlamaCpp, path, length, best) as peer:
        turns, direct, benched = alternate(
            run.pairs,
            lambda number: nextok.prefill(prompts[number]),
            lambda number: peer.prefill(prompts[number]),
            lambda number: LlamaBench(path, best).prefill(prompts[number]),
        )
    work = f"{LABELS[model]}, {length}-token prompt, {_label(ours)}"
    return _llama_row(work, turns, kind, direct, benched, least)


def prefill(run: Run) -> Iterator[Row]:
    """A 512-token prompt, against CTranslate2."""
    length = run.size(512, 64)
    prompts = run.windows(SMOLLM2, length, run.pairs + 1)
    with (
        Worker(Nextok, SMOLLM2, "int8") as nextok,
        Worker(CTranslate2, SMOLLM2, conversion.ctranslate2(SMOLLM2)) as peer,
    ):
        ours, theirs = alternate(
            run.pairs,
            lambda number: nextok.prefill(prompts[number]),
            lambda number: peer.prefill(prompts[number]),
        )
    work = f"SmolLM2, {length}-token prompt, int8"
    yield speed_row(work, "tokens", ours, "CTranslate2 int8", theirs, 1.1)


def batch(run: Run) -> Iterator[Row]:
    """A batch of 16 prompts, against CTranslate2."""
    size, count = 16, run.size(64, 4)
    prompts = run.windows(SMOLLM2, SHORT_PROMPT, size * (run.pairs + 1))
    with (
        Worker(Nextok, SMOLLM2, "int8") as nextok,
        Worker(CTranslate2, SMOLLM2, conversion.ctranslate2(SMOLLM2)) as peer,
    ):
        ours, theirs = alternate(
            run.pairs,
            lambda number: nextok.generate(prompts[number * size :][:size], count),
            lambda number: peer.generate(prompts[number * size :][:size], count),
        )
    work = f"SmolLM2, batch of {size}, {count} new tokens each, int8"
    yield speed_row(work, "tokens", ours, "CTranslate2 int8", theirs, 1.5)


def sampling(run: Run) -> Iterator[Row]:
    """Top-p with a repetition penalty and 100 banned words, against greedy search."""
    count = run.size(128, 8)
    prompts = run.windows(SMOLLM2, SHORT_PROMPT, run.pairs + 1)
    # The commonest words are the hardest to ban, because the model keeps proposing them.
    words = Counter(word for line in run.paragraphs() for word in line.split() if word.isalpha())
    banned = [word for word, _ in words.most_common(100)]
    options = {"top_p": 0.9, "repetition_penalty": 1.2, "bad_words": banned}
    with Worker(Nextok, SMOLLM2, "int8") as sampler, Worker(Nextok, SMOLLM2, "int8") as greedy:
        sampled, plain = alternate(
            run.pairs,
            lambda number: sampler.generate([prompts[number]], count, seed=number, **options),
            lambda number: greedy.generate([prompts[number]], count),
        )
    work = "SmolLM2, top-p 0.9, repetition penalty, 100 banned words, int8"
    yield speed_row(work, "tokens", sampled, "nextok greedy", plain, 0.95)


def stream_against_llama(
    run: Run,
    model: str,
    precision: str | Path,
    kind: str,
    least: float | None = None,
    least_bandwidth: float | None = None,
    count: int = 128,
) -> Iterator[Row]:
    count = run.size(count, 8)
    path, best = conversion.gguf(model, kind), settings.llama_cpp(model, kind, "decode").best()
    prompts = run.windows(model, SHORT_PROMPT, run.pairs + 1)
    probes = [lambda _: read_memory()] if least_bandwidth or isinstance(precision, Path) else []
    with (
        _nextok(model, precision) as nextok,
        Worker(LlamaCpp, path, SHORT_PROMPT + count, best) as peer,
    ):
        weight_bytes = nextok.weight_bytes()
        ours, direct, benched, *probed = alternate(
            run.pairs,
            lambda number: nextok.decode(prompts[number], count),
            lambda number: peer.decode(prompts[number], count),
            lambda number: LlamaBench(path, best).decode(prompts[number], count),
            *probes,
        )
    work = f"{LABELS[model]}, one stream, {_label(precision)}"
    yield _llama_row(work, ours, kind, direct, benched, least)
    for reads in probed:
        yield bandwidth_row(work, ours, weight_bytes, reads, least_bandwidth)


def _nextok(model: str, precision: str | Path) -> Worker:
    return Worker(
        Nextok, *((precision, "full") if isinstance(precision, Path) else (model, precision))
    )


def _label(precision: str | Path) -> str:
    return "the same file" if isinstance(precision, Path) else precision


def _llama_row(
    work: str,
    ours: list[Turn],
    kind: str,
    direct: list[Turn],
    benched: list[Turn],
    least: float | None,
) -> Row:
    """Against the faster of llama.cpp's C interface and llama-bench, with the other in brackets."""
    sides = {"C interface": direct, "llama-bench": benched}
    slower, faster = sorted(sides, key=lambda name: median(turn.rate for turn in sides[name]))
    row = speed_row(work, "tokens", ours, f"llama.cpp {kind.upper()}", sides[faster], least)
    return row._replace(against=f"{row.against} ({slower}: {rate(sides[slower], 'tokens')})")

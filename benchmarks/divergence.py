"""What quantising costs: the mean KL divergence of the predictions from those in float32."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks import conversion, settings
from benchmarks.inputs import GPT2, LABELS, SMOLLM2, Run
from benchmarks.pairing import Worker
from benchmarks.report import Row, figure, verdict
from benchmarks.runners.llama import LlamaCpp
from benchmarks.runners.ours import Nextok

MOST_DIVERGENCE, MOST_SIZE = 0.6, 1.05  # int4's, over Q4_0's


def int8_divergence(run: Run) -> Iterator[Row]:
    """int8's mean KL divergence from float32, on WikiText-2."""
    length, count = run.size(512, 64), run.size(8, 1)
    for model, most in (SMOLLM2, 0.003), (GPT2, 0.02):
        reference = _Reference(model, {"English": run.windows(model, length, count)})
        with Worker(Nextok, model, "int8") as nextok:
            mean = reference.divergences(nextok)["English"]
        yield Row(
            f"{LABELS[model]}, int8 mean KL divergence, {count} windows of {length} tokens",
            f"{mean:.4f} nats",
            "nextok full",
            target=verdict(f"{most} at most", mean <= most),
        )


def int4_divergence(run: Run) -> Iterator[Row]:
    """int4's divergence in English and Chinese, and its size, against llama.cpp Q4_0 and Q4_K_M."""
    yield from _int4(run, SMOLLM2, run.size(8, 1))


def int4_divergence_large(run: Run) -> Iterator[Row]:
    """The same for the 1.7B."""
    yield from _int4(run, run.large, run.size(4, 1))


def _int4(run: Run, model: str, count: int) -> Iterator[Row]:
    length = run.size(512, 32)
    texts = {"English": run.paragraphs(), "Chinese": run.lines("luxun/test.txt")}
    windows = {name: run.windows(model, length, count, lines) for name, lines in texts.items()}
    reference, means, sizes = _Reference(model, windows), {}, {}
    for precision in "int4", "int8":
        with Worker(Nextok, model, precision) as nextok:
            means[precision], sizes[precision] = (
                reference.divergences(nextok),
                nextok.weight_bytes(),
            )
    for kind in "q4_0", "q4_k_m":
        path, best = conversion.gguf(model, kind), settings.llama_cpp(model, kind, "prefill").best()
        with Worker(LlamaCpp, path, length, best) as peer:
            means[kind], sizes[kind] = reference.divergences(peer), _tensor_bytes(path)

    def rows(work: str, values: dict[str, float], unit: str, most: float) -> Iterator[Row]:
        for kind in "q4_0", "q4_k_m":
            ratio = values["int4"] / values[kind]
            yield Row(
                f"{LABELS[model]}, int4 {work}",
                f"{figure(values['int4'])} {unit}",
                f"llama.cpp {kind.upper()}: {figure(values[kind])} {unit}",
                f"{ratio:.3f}x",
                verdict(f"{most}x at most", ratio <= most) if kind == "q4_0" else "",
            )
        yield Row(f"{LABELS[model]}, int8 {work}", f"{figure(values['int8'])} {unit}")

    for language in texts:
        work = f"mean KL divergence, {language}, {count} windows of {length} tokens"
        yield from rows(
            work, {k: mean[language] for k, mean in means.items()}, "nats", MOST_DIVERGENCE
        )
    yield from rows("packed weights", {k: size / 1e6 for k, size in sizes.items()}, "MB", MOST_SIZE)


class _Reference:
    """nextok's logits in full precision, which the `logprobs` case holds to transformers'."""

    def __init__(self, model: str, windows: dict[str, list[list[int]]]) -> None:
        with Worker(Nextok, model, "full") as full:
            self._logits = {
                language: [(ids, full.logits(ids)) for ids in each]
                for language, each in windows.items()
            }

    def divergences(self, runner: Worker) -> dict[str, float]:
        return {
            language: float(np.mean([divergence(full, runner.logits(ids)) for ids, full in each]))
            for language, each in self._logits.items()
        }


def divergence(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> float:
    """KL(reference || logits) in nats, averaged over the positions."""
    rows = zip(map(log_softmax, reference), map(log_softmax, logits), strict=True)
    return float(np.mean([(np.exp(full) * (full - other)).sum() for full, other in rows]))


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _tensor_bytes(path: Path) -> int:
    import gguf

    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)

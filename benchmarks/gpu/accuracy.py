"""Whether the GPU's results are right: against the float32 engine, beside transformers' error."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

import nextok
from benchmarks.beams import BEAMS
from benchmarks.gpu.models import LLAMA, SMOLLM2, Shape
from benchmarks.inputs import Run
from benchmarks.pairing import Worker
from benchmarks.report import Row, verdict
from benchmarks.runners.ours import NextokOnGpu

# Beside the powers of two, where pages and tiles end. Each run adds one length at random.
_LENGTHS = 1, 15, 16, 17, 33, 63, 65, 127, 257
_NEW_TOKENS = 40
# Of transformers' error in bfloat16. TF32, which has only three bits more, would miss the second.
_MOST_ERROR = {"bf16": 1.5, "full": 0.01}


def gpu_logits(run: Run) -> Iterator[Row]:
    """Logits of prompts, and log-probabilities while decoding, against the CPU's float32."""
    from benchmarks.runners.gpu_transformers import Dynamic

    lengths = *_LENGTHS, random.randint(2, 400)
    for shape in SMOLLM2.sized(run), LLAMA.sized(run):
        folder = shape.checkpoint()
        exact = nextok.load(folder)
        with Worker(Dynamic, folder, run.device) as peer:
            for precision, most in _MOST_ERROR.items():
                # The CPU has no bf16, so a rehearsal rounds in the one way that it can.
                used = "int8" if run.rehearsal and precision == "bf16" else precision
                with Worker(NextokOnGpu, folder, run.device, used) as ours:
                    for work, (error, usual) in _errors(shape, lengths, exact, ours, peer):
                        yield Row(
                            f"{shape}, {used}, largest {work}",
                            f"{error:.1e}",
                            f"transformers bf16: {usual:.1e}",
                            f"{error / usual:.2g}x",
                            verdict(f"{most}x at most", error <= most * usual),
                        )


def _errors(
    shape: Shape, lengths: tuple[int, ...], exact: nextok.Model, ours: Worker, peer: Worker
) -> Iterator[tuple[str, np.ndarray]]:
    """nextok's and transformers' worst cases: a mean would hide a fault at one page's end."""
    errors = [_logit_errors(shape.prompt(length), exact, ours, peer) for length in lengths]
    yield "relative error in a prompt position's logits", np.max(errors, 0)

    # A prompt takes other kernels than the steps after it, and so may each size of batch.
    ways: dict[str, tuple[bool, dict[str, Any]]] = {
        "one stream": (False, {"do_sample": True}),
        f"a batch of {len(lengths)}": (True, {"do_sample": True}),
        f"beam {BEAMS}": (False, {"num_beams": BEAMS}),
    }
    for way, (together, options) in ways.items():
        prompts, errors = [shape.prompt(length) for length in lengths], []
        for batch in [prompts] if together else [[prompt] for prompt in prompts]:
            answers = ours.continuations(batch, _NEW_TOKENS, **options)
            for prompt, (ids, logprobs) in zip(batch, answers, strict=True):
                expected = [token.logprob for token in exact.score(ids, context=prompt).tokens]
                found = np.array([logprobs, peer.logprobs(prompt, ids)])
                errors.append(np.abs(found - expected).max(1))
        yield f"error in a new token's log-probability, {way}", np.max(errors, 0)


def _logit_errors(prompt: list[int], exact: nextok.Model, *sides: Worker) -> list[float]:
    expected = exact.logits(prompt)
    sizes = np.linalg.norm(expected, axis=1)
    return [
        (np.linalg.norm(side.logits(prompt) - expected, axis=1) / sizes).max() for side in sides
    ]

"""The speed of beam search."""

from collections.abc import Iterator

from benchmarks import conversion
from benchmarks.generation import SHORT_PROMPT
from benchmarks.inputs import SMOLLM2, T5, Run, to_german
from benchmarks.pairing import Turn, Worker, alternate
from benchmarks.report import Row, speed_row
from benchmarks.runners.ctranslate import CTranslate2
from benchmarks.runners.onnx import OnnxRuntime
from benchmarks.runners.ours import Nextok

BEAMS = 4
FILE_BATCH = 32  # CTranslate2's


def beam(run: Run) -> Iterator[Row]:
    """Beam 4 on SmolLM2 for 64 steps, against ONNX Runtime GenAI."""
    count = run.size(64, 8)
    prompts = run.windows(SMOLLM2, SHORT_PROMPT, run.pairs + 1)
    with (
        Worker(Nextok, SMOLLM2, "int8") as nextok,
        Worker(OnnxRuntime, conversion.onnx(SMOLLM2)) as peer,
    ):
        ours, theirs = alternate(
            run.pairs,
            lambda number: nextok.search(prompts[number], count, BEAMS),
            lambda number: peer.search(prompts[number], count, BEAMS),
        )
    work = f"SmolLM2, beam {BEAMS}, {count} steps, int8"
    yield speed_row(work, "steps", ours, "ONNX Runtime GenAI int8", theirs, 2.2)


def translate_one(run: Run) -> Iterator[Row]:
    """Beam 4 on t5-small, a sentence at a time, against CTranslate2."""
    rounds = [[[text] for text in to_german(texts)] for texts in run.sentences(run.size(20, 2))]
    ours, theirs = _translate(run, rounds, replicas=1, batch_size=1)
    work = f"t5-small, beam {BEAMS}, one sentence at a time, int8"
    yield speed_row(work, "sentences", ours, "CTranslate2 int8", theirs, 2)


def translate_file(run: Run) -> Iterator[Row]:
    """Beam 4 on t5-small, a file of sentences, against CTranslate2."""
    count, size = run.size(192, 8), FILE_BATCH
    rounds = [[to_german(texts)] for texts in run.sentences(count)]
    ours, theirs = _translate(run, rounds, replicas=2, batch_size=size)
    work = f"t5-small, beam {BEAMS}, a file of {count} sentences, int8"
    yield speed_row(work, "sentences", ours, f"CTranslate2 int8, batches of {size}", theirs, 1.3)


def _translate(
    run: Run, rounds: list[list[list[str]]], replicas: int, batch_size: int
) -> list[list[Turn]]:
    with (
        Worker(Nextok, T5, "int8") as nextok,
        Worker(CTranslate2, T5, conversion.ctranslate2(T5), replicas, batch_size) as peer,
    ):
        return alternate(
            run.pairs,
            lambda number: nextok.translate(rounds[number], BEAMS),
            lambda number: peer.translate(rounds[number], BEAMS),
        )

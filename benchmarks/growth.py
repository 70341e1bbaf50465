"""Whether ten times the text takes ten times as long, where the model's step does not grow."""

import io
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.inputs import SMOLLM2, Run, checkpoint
from benchmarks.pairing import BenchmarkError, Turn, alternate
from benchmarks.report import Row, figure, spread, verdict
from nextok.cli.chat import Conversation
from nextok.engines.protocol import STEP_TOKENS, UNBOUNDED, Feed, Logits, Tokens
from nextok.files.writing import Report
from nextok.model import Model
from nextok.runtime import Runtime
from nextok.text.tokenizers.loading import load_tokenizer

MOST_RATIO = 12

_PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5}
_TEXT = {"stop": ["\n\nUser:", "<|im_start|>user"], "bad_words": ["cat", "New York"]}
_DECODING = {
    "Greedy search": {},
    "The three penalties": _PENALTIES,
    "The three penalties, window 256": _PENALTIES | {"repetition_window": 256},
    "no_repeat_ngram_size 3": {"no_repeat_ngram_size": 3},
    "Beam 4": {"num_beams": 4},
    "Beam 4 with no_repeat_ngram_size, stops and bans": {
        "num_beams": 4,
        "no_repeat_ngram_size": 3,
        **_TEXT,
    },
}


def growth(run: Run) -> Iterator[Row]:
    """Decoding options and a chat at ten times the length, on a model with a constant step."""
    tokenizer = load_tokenizer(checkpoint(SMOLLM2))
    engine = _ConstantEngine(tokenizer.size)

    def row(work: str, unit: str, size: int, job: Callable[[Model, int], None]) -> Row:
        def turn(size: int, _: int) -> Turn:
            model = Model(Runtime(SMOLLM2, "decoder", engine, tokenizer, {"eos_token_id": []}))
            start = time.process_time()
            job(model, size)
            return Turn(size, time.process_time() - start)

        turns = alternate(run.pairs, partial(turn, size), partial(turn, 10 * size))
        small, large = (figure(median(each.seconds for each in side)) for side in turns)
        ratios = [b.seconds / a.seconds for a, b in zip(*turns, strict=True)]
        return Row(
            f"{work}, {10 * size:,} {unit}: CPU time",
            f"{large} s",
            f"{size:,} {unit}: {small} s",
            spread(ratios),
            verdict(f"{MOST_RATIO}x at most", median(ratios) <= MOST_RATIO),
        )

    for work, options in _DECODING.items():
        yield row(work, "streamed tokens", run.size(1000, 10), partial(_stream, options))
    yield row("A chat", "turns", run.size(30, 2), _chat)


def _stream(options: dict[str, Any], model: Model, count: int) -> None:
    pieces = model.stream("Once", min_new_tokens=count, max_new_tokens=count, **options)
    if (written := sum(len(piece.token_ids) for piece in pieces)) != count:
        raise BenchmarkError(f"{options} ended after {written} of {count} tokens.")


def _chat(model: Model, turns: int) -> None:
    with (
        TemporaryDirectory() as scratch,
        Report(True, str(Path(scratch, "chat.jsonl"))) as report,
        redirect_stderr(io.StringIO()),
    ):
        options = {"min_new_tokens": 16, "max_new_tokens": 16}
        chat = Conversation(model._runtime, options, None, report)
        for number in range(turns):
            chat.answer(f"Question {number}: what happened next, and why did it matter?")


@dataclass(slots=True)
class _State:
    length: int = 0
    last: int = 0

    def fork(self, length: int | None = None) -> "_State":
        return _State(self.length, self.last) if length is None else _State(length)

    def close(self) -> None:
        """There is nothing to free."""


class _ConstantEngine:
    """Its logits are noise, so nearly every token is new: the worst case for the penalties."""

    context_length, step_tokens = UNBOUNDED, STEP_TOKENS
    cache_bytes_per_token = 1  # so that prompts are reused, as a Transformer's are
    state_bytes, undoable = 0, UNBOUNDED

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        noise = np.random.default_rng(0).normal(0, 2, vocab_size).astype(np.float32)
        self._noise, self._normaliser = np.tile(noise, 2), float(np.logaddexp.reduce(noise))

    def open(self, source: Tokens = ()) -> _State:
        return _State()

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        rows = []
        for state, tokens, wanted in batch:
            state.length, state.last = state.length + len(tokens), tokens[-1]
            start = hash((state.length, state.last)) % self.vocab_size
            values = self._noise[start : start + self.vocab_size]
            rows += [Logits(values.copy(), self._normaliser) for _ in wanted]
        return rows

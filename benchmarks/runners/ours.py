"""nextok."""

import time
from itertools import chain
from pathlib import Path
from typing import Any

import nextok
from benchmarks.pairing import THREADS, Answer, Turn, timed


class Nextok:
    """Only `answer` and `answer_all` speculate: the other prompts get text that repeats itself."""

    def __init__(self, name: str, precision: str, **loading: Any) -> None:
        self._model = nextok.load(name, precision=precision, threads=THREADS, **loading)

    def weight_bytes(self) -> int:
        return self._model._runtime.engine.weight_bytes

    def decode(self, prompt: list[int], count: int, **options: Any) -> Turn:
        pieces = self._model.stream(prompt, **self._exactly(count + 1), **options)
        next(pieces)
        start = time.perf_counter()
        tokens = sum(len(piece.token_ids) for piece in pieces)
        return Turn(tokens, time.perf_counter() - start)

    def answer(self, prompt: list[int], count: int, **options: Any) -> Answer:
        stream = self._model.stream(prompt, max_new_tokens=count, **options)
        first = next(stream).token_ids
        start = time.perf_counter()
        steps = [piece.token_ids for piece in stream]  # a step yields one piece
        turn = Turn(sum(map(len, steps)), time.perf_counter() - start)
        return Answer(turn, len(steps), list(chain(first, *steps)))

    @timed
    def answer_all(self, prompts: list[list[int]], count: int, **options: Any) -> int:
        results = self._model.generate(prompts, max_new_tokens=count, **options)
        return sum(len(result.token_ids) for result in results)

    def logits(self, prompt: list[int]) -> Any:
        return self._model.logits(prompt)

    @timed
    def prefill(self, prompt: list[int]) -> int:
        self._model.generate(prompt, **self._exactly(1))
        return len(prompt)

    @timed
    def generate(self, prompts: list[list[int]], count: int, **options: Any) -> int:
        results = self._model.generate(prompts, **self._exactly(count), **options)
        return sum(len(result.token_ids) for result in results)

    @timed
    def search(self, prompt: list[int], count: int, beams: int) -> int:
        return len(self._model.generate(prompt, num_beams=beams, **self._exactly(count)).token_ids)

    @timed
    def translate(self, batches: list[list[str]], beams: int) -> int:
        # CTranslate2's rule: a search ends when as many hypotheses as beams have ended.
        options = {"num_beams": beams, "early_stopping": True}
        return sum(len(self._model.generate(batch, **options)) for batch in batches)

    @timed
    def score(self, texts: list[str]) -> int:
        return sum(score.count for score in self._model.score(texts))

    @timed
    def embed(self, texts: list[str]) -> int:
        return len(self._model.embed(texts, pooling="auto"))

    def _exactly(self, count: int) -> dict[str, Any]:
        return {"min_new_tokens": count, "max_new_tokens": count, "speculate": False}


class NextokOnGpu(Nextok):
    """For the checkpoints with random weights. Without a precision, it has the device's default."""

    def __init__(self, folder: Path, device: str, precision: str | None = None) -> None:
        chosen = {"precision": precision} if precision else {}
        self._model = nextok.load(folder, device=device, **chosen)

    def clock_after(self, prompt: list[int], count: int) -> float:
        self.generate([prompt], count)
        return time.time()

    def continuations(
        self, prompts: list[list[int]], count: int, **options: Any
    ) -> list[tuple[list[int], list[float]]]:
        results = self._model.generate(prompts, **self._exactly(count), **options)
        return [(result.token_ids, result.logprobs) for result in results]

    def _exactly(self, count: int) -> dict[str, Any]:
        """These models never choose their end token, so no side has to ban it."""
        return {"max_new_tokens": count}

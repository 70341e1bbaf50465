"""nextok."""

import time
from typing import Any

import nextok
from benchmarks.pairing import THREADS, Turn, timed


class Nextok:
    def __init__(self, name: str, precision: str) -> None:
        self._model = nextok.load(name, precision=precision, threads=THREADS)

    def weight_bytes(self) -> int:
        return self._model._engine.weight_bytes

    def decode(self, prompt: list[int], count: int) -> Turn:
        pieces = self._model.stream(prompt, **_exactly(count + 1))
        next(pieces)
        start = time.perf_counter()
        tokens = sum(len(piece.token_ids) for piece in pieces)
        return Turn(tokens, time.perf_counter() - start)

    @timed
    def read(self, prompt: list[int]) -> int:
        self._model.generate(prompt, **_exactly(1))
        return len(prompt)

    @timed
    def generate(self, prompts: list[list[int]], count: int, **options: Any) -> int:
        results = self._model.generate(prompts, **_exactly(count), **options)
        return sum(len(result.token_ids) for result in results)

    @timed
    def search(self, prompt: list[int], count: int, beams: int) -> int:
        return len(self._model.generate(prompt, num_beams=beams, **_exactly(count)).token_ids)

    @timed
    def translate(self, batches: list[list[str]], beams: int) -> int:
        # CTranslate2's rule: a search ends when as many hypotheses as beams have ended.
        options = {"num_beams": beams, "early_stopping": True}
        return sum(len(self._model.generate(batch, **options)) for batch in batches)

    @timed
    def score(self, texts: list[str]) -> int:
        return sum(score.count for score in self._model.score(texts))


def _exactly(count: int) -> dict[str, Any]:
    return {"min_new_tokens": count, "max_new_tokens": count}

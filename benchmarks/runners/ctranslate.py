"""CTranslate2, in int8."""

import os
from pathlib import Path

from benchmarks import inputs
from benchmarks.pairing import THREADS, timed
from benchmarks.runners import TUNED_ALLOCATOR
from benchmarks.settings import Settings, ctranslate


class CTranslate2:
    """`replicas` share the threads, and each takes batches of its own."""

    ENVIRONMENT = TUNED_ALLOCATOR

    def __init__(
        self,
        name: str,
        path: Path,
        replicas: int = 1,
        batch_size: int = 0,
        settings: Settings | None = None,
    ) -> None:
        os.environ.update(ctranslate(name).best() if settings is None else settings)
        import ctranslate2

        kind = ctranslate2.Translator if name == inputs.T5 else ctranslate2.Generator
        self._model = kind(
            str(path),
            compute_type="int8",
            inter_threads=replicas,
            intra_threads=THREADS // replicas,
        )
        self._tokenizer = inputs.tokenizer(name)
        self._batch_size = batch_size  # a longer list is sorted by length, then cut up

    @timed
    def prefill(self, prompt: list[int]) -> int:
        self.generate([prompt], 1)
        return len(prompt)

    @timed
    def generate(self, prompts: list[list[int]], count: int) -> int:
        results = self._model.generate_batch(
            [[self._tokenizer.id_to_token(token) for token in prompt] for prompt in prompts],
            max_batch_size=self._batch_size,
            min_length=count,
            max_length=count,
            include_prompt_in_result=False,
        )
        return sum(len(result.sequences_ids[0]) for result in results)

    @timed
    def translate(self, batches: list[list[str]], beams: int) -> int:
        return sum(len(self._translations(batch, beams)) for batch in batches)

    def _translations(self, texts: list[str], beams: int) -> list[str]:
        results = self._model.translate_batch(
            [self._tokenizer.encode(text).tokens for text in texts],
            max_batch_size=self._batch_size,
            beam_size=beams,
        )
        return [self._tokenizer.decoder.decode(result.hypotheses[0]) for result in results]

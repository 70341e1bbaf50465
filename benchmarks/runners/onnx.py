"""ONNX Runtime GenAI, in int8."""

import json
from pathlib import Path

import numpy as np

from benchmarks.conversion import NO_TELEMETRY
from benchmarks.pairing import THREADS, timed
from benchmarks.runners import TUNED_ALLOCATOR


class OnnxRuntime:
    ENVIRONMENT = TUNED_ALLOCATOR | NO_TELEMETRY

    def __init__(self, path: Path) -> None:
        import onnxruntime_genai as genai

        config = genai.Config(str(path))
        session = {"intra_op_num_threads": THREADS, "inter_op_num_threads": 1}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self._genai, self._model = genai, genai.Model(config)

    @timed
    def search(self, prompt: list[int], count: int, beams: int) -> int:
        length = len(prompt) + count
        settings = self._genai.GeneratorParams(self._model)
        settings.set_search_options(num_beams=beams, min_length=length, max_length=length)
        generator = self._genai.Generator(self._model, settings)
        generator.append_tokens(np.array(prompt, np.int32))
        steps = 0
        while not generator.is_done():
            generator.generate_next_token()
            steps += 1
        return steps

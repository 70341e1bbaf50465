"""transformers on a GPU, in bfloat16 with SDPA, in the two ways that may be its fastest."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from benchmarks.pairing import timed


class Dynamic:
    """Its default: a cache that grows, and no compilation."""

    def __init__(self, folder: Path, device: str, dtype: torch.dtype = torch.bfloat16) -> None:
        transformers.logging.disable_progress_bar()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._model.to(device)

    @timed
    def generate(self, prompts: list[list[int]], count: int) -> int:
        return sum(map(len, self.new_tokens(prompts, count)))

    @timed
    def search(self, prompt: list[int], count: int, beams: int) -> int:
        return len(self.new_tokens([prompt], count, beams)[0])

    @torch.no_grad()
    def new_tokens(self, prompts: list[list[int]], count: int, beams: int = 1) -> list[list[int]]:
        ids = torch.tensor(prompts, device=self._model.device)
        options = self._prepare(len(ids), beams, ids.shape[1] + count)
        rows = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            num_beams=beams,
            **options,
        )
        return rows[:, ids.shape[1] :].tolist()

    def logits(self, ids: list[int]) -> np.ndarray:
        return self._logits(ids).cpu().numpy()

    def logprobs(self, prompt: list[int], ids: list[int]) -> list[float]:
        rows = self._logits(prompt + ids[:-1])[-len(ids) :].log_softmax(-1)
        return rows[range(len(ids)), ids].tolist()

    @torch.no_grad()
    def _logits(self, ids: list[int]) -> Tensor:
        return self._model(torch.tensor([ids], device=self._model.device)).logits[0].float()

    def _prepare(self, prompts: int, beams: int, length: int) -> dict[str, Any]:
        """More options for generate."""
        return {}


class Compiled(Dynamic):
    """A static cache, and the steps after the prompt compiled into a CUDA graph."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._caches: dict[tuple[int, int], _SteadyCache] = {}
        self._compilation = transformers.CompileConfig()
        self._compilation._compile_all_devices = True  # so that a rehearsal compiles too
        plain = self._model.forward
        compiled = torch.compile(plain, **self._compilation.to_dict())

        @functools.wraps(plain)
        def compiled_after_the_prompt(**inputs: Any) -> Any:
            return (compiled if inputs["input_ids"].shape[1] == 1 else plain)(**inputs)

        self._forward_for_beams = compiled_after_the_prompt

    def _prepare(self, prompts: int, beams: int, length: int) -> dict[str, Any]:
        """A cache is used again, since one at new addresses would need a new graph."""
        if (size := (prompts * beams, length)) not in self._caches:
            self._caches[size] = _SteadyCache(self._model.config, length)
        self._caches[size].reset()
        if beams > 1:  # generate compiles greedy search and sampling, but not this
            self._model.forward = self._forward_for_beams
        return {"cache": self._caches[size], "compile_config": self._compilation}


class _SteadyCache(transformers.StaticCache):
    """Beams are reordered in place. StaticCache makes new tensors, which rules a CUDA graph out."""

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for layer in self.layers:
            for tensor in layer.keys, layer.values:
                tensor.copy_(tensor.index_select(0, beam_idx))

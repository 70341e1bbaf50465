"""llama.cpp, through its C interface: a step is one call and one argmax, with no detokenising."""

import os
import platform
import time
from pathlib import Path

import numpy as np

from benchmarks.pairing import THREADS, BenchmarkError, Turn
from benchmarks.runners import TUNED_ALLOCATOR
from nextok.text.prompts import shared_length

_BATCH = 512


class LlamaCpp:
    ENVIRONMENT = TUNED_ALLOCATOR

    def __init__(self, path: Path, context_length: int, flash_attention: bool = True) -> None:
        import llama_cpp as llama

        system = llama.llama_print_system_info().decode()
        if platform.machine().lower() in ("x86_64", "amd64") and "AVX2 = 1" not in system:
            raise BenchmarkError("llama.cpp lacks AVX2; build llama-cpp-python on this machine.")
        self._silence = llama.llama_log_callback(lambda *_: None)
        llama.llama_log_set(self._silence, None)
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = 0
        loading.load_mode = llama.LLAMA_LOAD_MODE_NONE  # a mapped file gets no huge pages
        model = llama.llama_model_load_from_file(os.fsencode(path), loading)
        if not model:
            raise BenchmarkError(f"llama.cpp cannot load {path}; delete it to have it rebuilt.")
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_batch = context_length, _BATCH
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.flash_attn_type = int(flash_attention)
        settings.no_perf = True
        self._llama = llama
        self._context = llama.llama_init_from_model(model, settings)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._prompt: list[int] = []

    def decode(self, prompt: list[int], count: int) -> Turn:
        # Reading is not timed, so a long prompt may reuse the start of the last one.
        kept = shared_length([self._prompt, prompt[:-1]])
        self._llama.llama_memory_seq_rm(self._llama.llama_get_memory(self._context), 0, kept, -1)
        self._prompt = prompt
        for first in range(kept, len(prompt), _BATCH):
            token = self._next(prompt[first : first + _BATCH])
        start = time.perf_counter()
        for _ in range(count):
            token = self._next([token])
        return Turn(count, time.perf_counter() - start)

    def _next(self, tokens: list[int]) -> int:
        llama = self._llama
        ids = (llama.llama_token * len(tokens))(*tokens)
        if status := llama.llama_decode(self._context, llama.llama_batch_get_one(ids, len(ids))):
            raise BenchmarkError(f"llama_decode returned {status}.")
        logits = llama.llama_get_logits_ith(self._context, -1)
        return int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())

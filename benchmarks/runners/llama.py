"""llama.cpp: its C interface, its own benchmark, and its server."""

import json
import os
import platform
import time
from http.client import HTTPConnection
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from benchmarks.conversion import execute, llama_program
from benchmarks.pairing import SETTLING_SECONDS, THREADS, Answer, BenchmarkError, Turn, timed
from benchmarks.runners import TUNED_ALLOCATOR
from benchmarks.settings import Settings, flags
from nextok.text.prompts import shared_length

_BATCH = 512


class LlamaCpp:
    """A step is one call and one argmax, with no detokenising."""

    ENVIRONMENT = TUNED_ALLOCATOR

    def __init__(self, path: Path, context_length: int, settings: Settings) -> None:
        import llama_cpp as llama

        system = llama.llama_print_system_info().decode()
        if platform.machine().lower() in ("x86_64", "amd64") and "AVX2 = 1" not in system:
            raise BenchmarkError("llama.cpp lacks AVX2; build llama-cpp-python on this machine.")
        LlamaCpp._silence = llama.llama_log_callback(lambda *_: None)  # it outlives any one model
        llama.llama_log_set(self._silence, None)
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = 0
        loading.load_mode = getattr(llama, f"LLAMA_LOAD_MODE_{settings['load-mode'].upper()}")
        loading.use_extra_bufts = settings["repack"] == "1"
        model = llama.llama_model_load_from_file(os.fsencode(path), loading)
        if not model:
            raise BenchmarkError(f"llama.cpp cannot load {path}; delete it to have it rebuilt.")
        running = llama.llama_context_default_params()
        running.n_ctx, running.n_batch = context_length, _BATCH
        running.n_threads = running.n_threads_batch = THREADS
        running.flash_attn_type = int(settings["flash-attn"] == "on")
        running.no_perf = True
        self._llama, self._context = llama, llama.llama_init_from_model(model, running)
        self._vocab = llama.llama_model_get_vocab(model)
        self._vocab_size = llama.llama_vocab_n_tokens(self._vocab)
        self._prompt: list[int] = []

    def decode(self, prompt: list[int], count: int) -> Turn:
        token = self._prefill(prompt)
        start = time.perf_counter()
        for _ in range(count):
            token = self._next([token])
        return Turn(count, time.perf_counter() - start)

    def answer(self, prompt: list[int], count: int) -> Answer:
        tokens = [self._prefill(prompt)]
        start = time.perf_counter()
        while len(tokens) < count and not self._llama.llama_vocab_is_eog(self._vocab, tokens[-1]):
            tokens.append(self._next(tokens[-1:]))
        return Answer(Turn(len(tokens) - 1, time.perf_counter() - start), len(tokens) - 1, tokens)

    @timed
    def prefill(self, prompt: list[int]) -> int:
        self._prompt = []
        self._prefill(prompt)
        return len(prompt)

    def logits(self, prompt: list[int]) -> NDArray[np.float32]:
        """positions x vocabulary, for a prompt that fits one batch."""
        llama = self._llama
        self._keep([], 0)
        ids = (llama.llama_token * len(prompt))(*prompt)
        batch = llama.llama_batch_get_one(ids, len(ids))
        batch.logits = np.ctypeslib.as_ctypes(np.ones(len(ids), np.int8))
        self._run(batch)
        logits = llama.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(ids), self._vocab_size)).copy()

    def _prefill(self, prompt: list[int]) -> int:
        """Where it is not timed, a long prompt may reuse the start of the last one."""
        self._keep(prompt, kept := shared_length([self._prompt, prompt[:-1]]))
        for first in range(kept, len(prompt), _BATCH):
            token = self._next(prompt[first : first + _BATCH])
        return token

    def _keep(self, prompt: list[int], length: int) -> None:
        self._llama.llama_memory_seq_rm(self._llama.llama_get_memory(self._context), 0, length, -1)
        self._prompt = prompt

    def _next(self, tokens: list[int]) -> int:
        llama = self._llama
        ids = (llama.llama_token * len(tokens))(*tokens)
        self._run(llama.llama_batch_get_one(ids, len(ids)))
        logits = llama.llama_get_logits_ith(self._context, -1)
        return int(np.ctypeslib.as_array(logits, (self._vocab_size,)).argmax())

    def _run(self, batch: object) -> None:
        if status := self._llama.llama_decode(self._context, batch):
            raise BenchmarkError(f"llama_decode returned {status}.")


class LlamaBench:
    """A process for each turn, which warms itself up. It feeds random tokens, and chooses none."""

    def __init__(self, path: Path, settings: Settings) -> None:
        options = "--model", path, "--threads", THREADS, "--repetitions", 1, "--output", "jsonl"
        self.command = llama_program("llama-bench"), *options, *flags(settings)

    def decode(self, prompt: list[int], count: int) -> Turn:
        return Turn(count, self._seconds("--n-depth", len(prompt), "-p", 0, "-n", count))

    def prefill(self, prompt: list[int]) -> Turn:
        return Turn(len(prompt), self._seconds("-p", len(prompt), "-n", 0))

    def _seconds(self, *test: object) -> float:
        with mock.patch.dict(os.environ, TUNED_ALLOCATOR):
            return json.loads(execute(*self.command, *test))["avg_ns"] / 1e9


class LlamaServer:
    """A greedy client of a running server. The times are the server's own, without HTTP."""

    def __init__(self, url: str) -> None:
        self._address = urlsplit(url).netloc

    def answer(self, prompt: list[int], count: int) -> Answer:
        body = {"prompt": prompt, "n_predict": count, "return_tokens": True}
        body |= {"samplers": ["top_k"], "top_k": 1, "temperature": 0}
        connection = HTTPConnection(self._address)
        connection.request("POST", "/completion", json.dumps(body))
        response = connection.getresponse()
        result = json.load(response)
        connection.close()
        if response.status != 200:
            raise BenchmarkError(f"llama-server answered {result}")
        time.sleep(SETTLING_SECONDS)
        timings = result["timings"]
        turn = Turn(timings["predicted_n"] - 1, timings["predicted_ms"] / 1000)
        return Answer(turn, turn.units - timings.get("draft_n_accepted", 0), result["tokens"])

"""The speed of the server, as its clients see it: prompts, HTTP and streaming included."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from benchmarks import conversion, settings
from benchmarks.generation import SHORT_PROMPT
from benchmarks.inputs import SMOLLM2, Run
from benchmarks.pairing import SETTLING_SECONDS, BenchmarkError, Turn, Worker, alternate, total
from benchmarks.report import Row, figure, rate, rate_ratios, ratio_row, speed_row
from benchmarks.runners.ours import Nextok
from benchmarks.serving_processes import llama_server, nextok_server

CLIENTS = 16
PEER = "llama-server Q8_0"


def serve_one(run: Run) -> Iterator[Row]:
    """One client of the server, against the library and against llama.cpp's server."""
    count = run.size(128, 8)
    rounds = _rounds(run, run.size(3, 1))

    def in_turn(prompts: list[list[int]]) -> Turn:
        return total([library.generate([prompt], count) for prompt in prompts])

    with (
        nextok_server(SMOLLM2, "int8") as our_url,
        _peer(1) as their_url,
        Worker(Nextok, SMOLLM2, "int8") as library,
    ):
        client = Clients(our_url, 1, count, min_new_tokens=count, speculate=False)
        peer = Clients(their_url, 1, count, ignore_eos=True)
        ours, direct, theirs = alternate(
            run.pairs,
            lambda number: client.ask(rounds[number]),
            lambda number: in_turn(rounds[number]),
            lambda number: peer.ask(rounds[number]),
        )
    work = f"SmolLM2, one client, {count} new tokens a request, int8"
    yield speed_row(work, "tokens", ours, "nextok's library", direct, 0.9)
    yield speed_row(work, "tokens", ours, PEER, theirs)
    yield _waits_row("SmolLM2, one client", client, peer)


def serve_many(run: Run) -> Iterator[Row]:
    """16 clients of the server, against one and against llama.cpp's server with 16 slots."""
    count, each = run.size(64, 4), run.size(2, 1)
    rounds = _rounds(run, (CLIENTS + 1) * each)
    with (
        nextok_server(SMOLLM2, "int8") as our_url,
        _peer(CLIENTS) as their_url,
    ):
        clients = Clients(our_url, CLIENTS, count, min_new_tokens=count, speculate=False)
        client = Clients(our_url, 1, count, min_new_tokens=count, speculate=False)
        peer = Clients(their_url, CLIENTS, count, ignore_eos=True)
        alone, ours, theirs = alternate(
            run.pairs,
            lambda number: client.ask(rounds[number][:each]),
            lambda number: clients.ask(rounds[number][each:]),
            lambda number: peer.ask(rounds[number][each:]),
        )
    work = f"SmolLM2, {CLIENTS} clients, {count} new tokens a request, int8"
    yield ratio_row(
        work,
        rate(ours, "tokens"),
        f"one client: {rate(alone, 'tokens')}",
        rate_ratios(ours, alone),
        2.2,
    )
    yield speed_row(work, "tokens", ours, f"{PEER}, {CLIENTS} slots", theirs, 1.5)
    yield _waits_row(f"SmolLM2, {CLIENTS} clients", clients, peer)


class Clients:
    """They start together, and each streams one greedy completion after another."""

    def __init__(self, url: str, clients: int, tokens: int, **fields: object) -> None:
        self._url, self._clients = f"{url}/v1/completions", clients
        self._fields = {"max_tokens": tokens, "temperature": 0, "stream": True, **fields}
        self._fields["stream_options"] = {"include_usage": True}
        self._waits: list[list[float]] = []  # for each first token, by round

    def ask(self, prompts: list[list[int]]) -> Turn:
        self._waits.append([])
        turn = asyncio.run(self._ask(iter(prompts)))
        time.sleep(SETTLING_SECONDS)
        return turn

    def waits(self) -> str:
        middle, tail = np.percentile(np.concatenate(self._waits[1:]), [50, 99]) * 1000
        return f"{figure(middle)} ms, {figure(tail)} ms"

    async def _ask(self, prompts: Iterator[list[int]]) -> Turn:
        import aiohttp

        async def complete(prompt: list[int]) -> int:
            start, events = time.perf_counter(), []
            async with session.post(self._url, json=self._fields | {"prompt": prompt}) as response:
                if response.status != 200:
                    raise BenchmarkError(f"{self._url} answered {await response.text()}")
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        events.append(json.loads(line.removeprefix(b"data: ")))
                        if len(events) == 1:
                            self._waits[-1].append(time.perf_counter() - start)
            return events[-1]["usage"]["completion_tokens"]

        async def client() -> int:
            return sum([await complete(prompt) for prompt in prompts])

        # llama.cpp may close a connection after a stream, and a request sent into it is lost.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True)
        ) as session:
            start = time.perf_counter()
            tokens = await asyncio.gather(*(client() for _ in range(self._clients)))
            return Turn(sum(tokens), time.perf_counter() - start)


def _peer(slots: int) -> AbstractContextManager[str]:
    best = settings.llama_cpp(SMOLLM2, "q8_0", "decode").best()
    return llama_server(conversion.gguf(SMOLLM2, "q8_0"), slots, 256, best)


def _rounds(run: Run, size: int) -> list[list[list[int]]]:
    prompts = run.windows(SMOLLM2, SHORT_PROMPT, size * (run.pairs + 1))
    return [prompts[start : start + size] for start in range(0, len(prompts), size)]


def _waits_row(work: str, ours: Clients, theirs: Clients) -> Row:
    work += ": time to first token, median and 99th percentile"
    return Row(work, ours.waits(), f"{PEER}: {theirs.waits()}")

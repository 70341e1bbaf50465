"""The speed of the server, as its clients see it: prompts, HTTP and streaming included."""

import asyncio
import json
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack

import numpy as np

from benchmarks import conversion, settings
from benchmarks.generation import SHORT_PROMPT
from benchmarks.inputs import SMOLLM2, Run
from benchmarks.pairing import SETTLING_SECONDS, BenchmarkError, Turn, Worker, alternate, total
from benchmarks.report import Row, figure, rate, rate_ratios, ratio_row, speed_row, spread, verdict
from benchmarks.runners.ours import Nextok
from benchmarks.serving_processes import HOST, llama_server, nextok_server, post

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


def serve_newcomer(run: Run) -> Iterator[Row]:
    """A newcomer's first token, behind a 4,000-token prompt and behind 64 samples."""
    length, short = run.size(4000, 300), run.windows(SMOLLM2, SHORT_PROMPT, 2 * run.pairs + 2)
    prompts = run.windows(SMOLLM2, length, run.pairs + 1)
    loads = {
        f"a {length:,}-token prompt": {"max_tokens": 1},
        "64 samples of 64 tokens": {
            "prompt": "Once",
            "n": 64,
            "max_tokens": 64,
            "ignore_eos": True,
        },
    }

    def seconds(**fields: object) -> float:
        start, response = time.perf_counter(), post(url, "/v1/completions", **fields)
        if response.status != 200 or not response.read():
            raise BenchmarkError(f"The server answered {response.status}.")
        return time.perf_counter() - start

    with nextok_server(SMOLLM2, "int8") as url, ThreadPoolExecutor(1) as other_client:
        for name, fields in loads.items():
            times = []
            for prompt in prompts:
                first = other_client.submit(seconds, **{"prompt": prompt} | fields)
                time.sleep(0.1)
                times.append((seconds(prompt=short.pop(), max_tokens=1), first.result()))
            wait, whole = np.median(times[1:], axis=0)
            yield Row(
                f"SmolLM2, int8, a newcomer's first token behind {name}",
                f"{figure(wait)} s",
                f"that request: {figure(whole)} s",
                spread([own / other for own, other in times[1:]]),
                verdict("1 s and 0.25x at most", wait <= min(1, whole / 4)),
            )


def serve_idle(run: Run) -> Iterator[Row]:
    """Requests beside 1,000 connections that are silent, or have stalled in a header or a body."""
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"
    count, answered = run.size(1000, 9), 0
    with nextok_server(SMOLLM2, "int8") as url, ExitStack() as idle:
        for number in range(count):
            connection = socket.create_connection((HOST, int(url.rpartition(":")[2])))
            idle.enter_context(connection).sendall(head[: [0, 30, len(head)][number % 3]])
        start = time.perf_counter()
        for _ in range(20):
            answered += (
                b'"text"' in post(url, "/v1/completions", prompt="Once", max_tokens=1).read()
            )
        each = (time.perf_counter() - start) / 20
    yield Row(
        f"SmolLM2, int8, beside {count:,} idle connections: requests answered",
        f"{answered} of 20, in {figure(each * 1000)} ms each",
        target=verdict("all", answered == 20),
    )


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

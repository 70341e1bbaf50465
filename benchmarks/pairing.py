"""The method: each side has a process of its own, and the sides take turns."""

import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, Self
from unittest import mock

THREADS = 2
SETTLING_SECONDS = 0.2  # for a server's threads to stop spinning


class BenchmarkError(Exception):
    """A case cannot be measured, or not fairly."""


class Turn(NamedTuple):
    units: float  # of work done: tokens, sentences or bytes
    seconds: float

    @property
    def rate(self) -> float:
        return self.units / self.seconds


class Answer(NamedTuple):
    """To one prompt. Its turn and its steps are those after the first token."""

    turn: Turn
    steps: int
    tokens: list[int]


def total(turns: Sequence[Turn]) -> Turn:
    return Turn(sum(turn.units for turn in turns), sum(turn.seconds for turn in turns))


def timed(work: Callable[..., float]) -> Callable[..., Turn]:
    """Time a function that returns how much work it did."""

    @functools.wraps(work)
    def turn(*arguments: Any, **keywords: Any) -> Turn:
        start = time.perf_counter()
        units = work(*arguments, **keywords)
        return Turn(units, time.perf_counter() - start)

    return turn


def alternate(pairs: int, *sides: Callable[[int], Turn]) -> list[list[Turn]]:
    """Each side's turns. A side is told the round's number, so that it can change its input.

    Round 0 is the warm-up, and is dropped.
    """
    rounds = [[side(number) for side in sides] for number in range(pairs + 1)]
    return [list(turns) for turns in zip(*rounds[1:], strict=True)]


class Worker:
    """`runner(*arguments, **keywords)`, built in a fresh process. Its methods are called there.

    Libraries that share a process disturb each other's thread pools and allocators. A call returns
    only when the process has gone idle, so no thread still spins during the next side's turn.
    A runner's `ENVIRONMENT` is set from launch, because some libraries read it only then.
    """

    def __init__(self, runner: type, *arguments: Any, **keywords: Any) -> None:
        environment: Mapping[str, str] = getattr(runner, "ENVIRONMENT", {})
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, environment):
            self._process.submit(_build, runner, arguments, keywords).result()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self._process.submit(
            _call, method, arguments, keywords
        ).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.shutdown()


_runner: object = None  # in a worker's process


def _build(runner: type, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    global _runner
    _runner = runner(*arguments, **keywords)


def _call(method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    result = getattr(_runner, method)(*arguments, **keywords)
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.002:
            return result
    raise BenchmarkError(f"{type(_runner).__name__} keeps spinning, and would slow its rival.")

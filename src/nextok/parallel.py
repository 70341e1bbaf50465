"""A few threads for bulk work that releases the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from nextok.cores import default_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 4  # beyond this they wait for the GIL

_limit: ContextVar[int | None] = ContextVar("threads", default=None)


@contextmanager
def at_most(threads: int | None) -> Iterator[None]:
    """Limits `parallel_map` within the block."""
    before = _limit.set(threads)
    try:
        yield
    finally:
        _limit.reset(before)


def parallel_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Unlike an executor's own `map`, this runs only a little ahead of its reader."""
    threads = min(MOST_THREADS, _limit.get() or default_threads())
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            try:
                pending.append(pool.submit(work, item))
            except RuntimeError as error:  # there is no room for a thread's stack
                raise MemoryError from error
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

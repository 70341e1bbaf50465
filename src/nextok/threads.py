"""How many threads this process can run at once, and a few of them for bulk work."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

MOST_THREADS = 1024


def default_threads(root: Path = Path("/")) -> int:
    """The smaller of the CPU affinity and any container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min([cores or 1, MOST_THREADS, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """The limits, in cores, on this process's control group and on each group above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # version 2
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents):
            with suppress(OSError, ValueError):  # no such file, or "max" for no limit
                words = b" ".join((mount / folder / name).read_bytes() for name in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota / period


Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 4  # beyond this they wait for the GIL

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
    threads = min(_MOST_WORKERS, _limit.get() or default_threads())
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

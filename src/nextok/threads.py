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

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS = 1024
_MOST_WORKERS = 4  # beyond this they wait for the GIL

_limit: ContextVar[int | None] = ContextVar("threads", default=None)


def default_threads(root: Path = Path("/")) -> int:
    """The smaller of the CPU affinity and any container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits: list[float] = [cores or 1, MOST_THREADS]
    for version, folder in cgroups("cpu", root):
        files = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # no such file, or "max" for no limit
            quota, period = map(int, b" ".join((folder / f).read_bytes() for f in files).split())
            if quota > 0:
                limits.append(quota / period)
    return max(1, math.floor(min(limits)))


def cgroups(controller: str, root: Path = Path("/")) -> Iterator[tuple[int, Path]]:
    """The version and folder of this process's control group, and of each group above it."""
    with suppress(OSError):
        for membership in (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controllers, group = membership.split(":", 2)
            version, path = 1 if controllers else 2, Path(group.lstrip("/"))
            if version == 2 or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if version == 1 else "")
                yield from ((version, mount / each) for each in (path, *path.parents))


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

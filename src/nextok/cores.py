"""How many threads this process can really run at once."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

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

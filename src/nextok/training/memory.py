"""How much memory training may still take."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nextok.errors import NextokError, Option


def require_memory(needed: float, purpose: str, *remedy: str | Option) -> None:
    if needed > (available := available_bytes()):
        raise NextokError(
            f"{purpose} needs about {_size(needed)} of memory, and {_size(available)} is "
            "available; ",
            *remedy,
            ".",
        )


def available_bytes(root: Path = Path("/")) -> float:
    """The tightest of the limits that this system reports."""
    limits = [*_machine(root), *_containers(root), *_address_space(root)]
    return max(0, min(limits, default=float("inf")))


def _machine(root: Path) -> Iterator[int]:
    if free := _figure(root / "proc/meminfo", "MemAvailable:"):
        yield 1024 * free
    else:
        with suppress(AttributeError, ValueError, OSError):
            yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _containers(root: Path) -> Iterator[int]:
    """What this process's control group, and each group above it, has left."""
    with suppress(OSError):
        for membership in (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controllers, group = membership.split(":", 2)
            if not controllers:  # version 2
                mount, limit, used = root / "sys/fs/cgroup", "memory.max", "anon "
            elif "memory" in controllers.split(","):
                mount, limit, used = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes", "rss "
            else:
                continue
            path = Path(group.lstrip("/"))
            for folder in (mount / each for each in (path, *path.parents)):
                if most := _figure(folder / limit):
                    yield most - _figure(folder / "memory.stat", used)


def _address_space(root: Path) -> Iterator[int]:
    with suppress(ImportError):
        import resource

        if (most := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            yield most - 1024 * _figure(root / "proc/self/status", "VmSize:")


def _figure(path: Path, label: str = "") -> int:
    """The number after a label that starts a line of a file, or 0."""
    with suppress(OSError):
        if match := re.search(rf"^{label}\s*(\d+)".encode(), path.read_bytes(), re.MULTILINE):
            return int(match[1])
    return 0


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"

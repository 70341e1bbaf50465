"""A lock that survives `fork`."""

import os
import threading
import weakref


class Lock:
    """Re-entrant, and held across a fork, so that a child never inherits half-done work.

    A fork takes the newest lock first: make a lock after any that is taken while it is held.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        with _registry:
            _all[:] = [*(each for each in _all if each()), weakref.ref(self)]

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_registry = threading.RLock()
_all: list[weakref.ref[Lock]] = []
_held: list[Lock] = []


def _hold_all() -> None:
    _registry.acquire()
    for reference in reversed(_all):
        if lock := reference():
            lock._lock.acquire()
            _held.append(lock)


def _release_all() -> None:
    while _held:
        _held.pop()._lock.release()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_release_all)

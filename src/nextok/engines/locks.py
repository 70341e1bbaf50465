"""The lock that lets threads share a model."""

import os
import threading
import weakref


class Lock:
    """Re-entrant, taken in turns, and held across `fork` so that no child inherits half a step.

    A fork takes the newest lock first: make a lock after any that is taken while it is held.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Whoever is next holds this. Without it, a thread that loops would starve the others.
        self._turnstile = threading.RLock()
        self._owners: list[int] = []  # once for each time the holder has taken it
        with _registry:
            _all[:] = [*(each for each in _all if each()), weakref.ref(self)]

    def acquire(self, wait: bool = True) -> bool:
        thread = threading.get_ident()
        if wait and thread not in self._owners:
            with self._turnstile:
                self._lock.acquire()
        elif not self._lock.acquire(blocking=False):
            return False
        self._owners.append(thread)
        return True

    def release(self) -> None:
        self._owners.pop()
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()


_registry = threading.RLock()
_all: list[weakref.ref[Lock]] = []
_held: list[Lock] = []


def _before_fork() -> None:
    _registry.acquire()
    for reference in reversed(_all):
        if lock := reference():
            lock.acquire()
            _held.append(lock)


def _after_fork() -> None:
    while _held:
        _held.pop().release()
    _registry.release()


def _after_fork_in_child() -> None:
    for lock in _held:  # threads that the child lacks may have been queueing
        lock._turnstile = threading.RLock()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )

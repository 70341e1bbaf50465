"""The lock that lets threads share a model."""

import os
import threading
import weakref
from contextvars import ContextVar

_FORK_PATIENCE = 1.0  # seconds

# Lets another thread stop a long call: once the event is set, the call gets no further turn.
abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class Abandoned(BaseException):
    """Nobody waits for the call's result any longer."""


def stop_if_abandoned() -> None:
    # Under a lock the thread may be in mid-step, on behalf of other callers.
    if (event := abandoned.get()) and event.is_set() and not _holds_any():
        raise Abandoned


class Lock:
    """Re-entrant, taken in turns, and held across `fork` so that no child inherits half a step."""

    def __init__(self) -> None:
        self.raw = threading.RLock()
        # Whoever is next holds this. Without it, a thread that loops would starve the others.
        self._turnstile = threading.Lock()
        with _registry:
            _all[:] = [*(each for each in _all if each()), weakref.ref(self)]

    def turn(self) -> "threading.RLock":
        """Use as `with lock.turn():`. Ctrl-C cannot land inside a built-in lock's `__exit__`."""
        if not self.is_held():
            stop_if_abandoned()
            with self._turnstile, self.raw:
                pass
        return self.raw

    def is_held(self) -> bool:
        return bool(self.raw._is_owned())  # type: ignore[attr-defined]  # noqa: SLF001

    def acquire_for_fork(self) -> bool:
        queued = self._turnstile.acquire(timeout=_FORK_PATIENCE)
        try:
            return self.raw.acquire(timeout=_FORK_PATIENCE)
        finally:
            if queued:
                self._turnstile.release()

    def forget_waiters(self) -> None:
        self._turnstile = threading.Lock()


_registry = threading.RLock()
_all: list[weakref.ref[Lock]] = []
_held: list[Lock] = []


def _holds_any() -> bool:
    return any(lock.is_held() for reference in _all if (lock := reference()))


def _before_fork() -> None:
    # A busy lock's holder may be waiting for one taken here, so let go and try the busy one first.
    _registry.acquire()
    order = [lock for reference in reversed(_all) if (lock := reference())]
    while len(_held) < len(order):
        if (lock := order[len(_held)]).acquire_for_fork():
            _held.append(lock)
        else:
            order.insert(0, order.pop(len(_held)))
            _release()


def _release() -> None:
    while _held:
        _held.pop().raw.release()


def _after_fork() -> None:
    _release()
    _registry.release()


def _after_fork_in_child() -> None:
    for lock in _held:  # threads that the child lacks may have been queueing
        lock.forget_waiters()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )

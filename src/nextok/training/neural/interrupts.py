"""Holds Ctrl-C and SIGTERM back until a step has ended and the run is saved."""

import signal
import threading
from time import monotonic
from typing import Any, NoReturn

_ECHO_SECONDS = 1  # torchrun passes on a Ctrl-C that the terminal has already sent


class Interrupts:
    """A second signal acts at once. The last whole checkpoint is safe even so."""

    def __init__(self) -> None:
        self._signal: int | None = None
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._receive)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @property
    def pending(self) -> bool:
        return self._signal is not None

    def deliver(self) -> NoReturn:
        if self._signal == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)
        raise KeyboardInterrupt

    def _receive(self, number: int, frame: object) -> None:
        if not self.pending:
            self._signal, self._received_at = number, monotonic()
        elif monotonic() > self._received_at + _ECHO_SECONDS:
            self.deliver()

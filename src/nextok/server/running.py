"""Listening on a socket, with uvicorn, until a signal comes."""

import asyncio
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

STALLED_SECONDS = 60.0
# Longer than clients keep an idle connection, so that none sends into one that is being closed.
_KEEP_ALIVE_SECONDS = 120


class Server(uvicorn.Server):
    """SIGTERM lets the requests in hand finish. Ctrl-C drops them."""

    def __init__(self, app: ASGIApp, announce: Callable[[], object] = lambda: None) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            lifespan="on",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._announce = announce
        self.interrupted = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        if sig == signal.SIGINT:
            self.interrupted = True
            asyncio.get_running_loop().call_soon_threadsafe(self._drop_clients)

    def _drop_clients(self) -> None:
        for server in getattr(self, "servers", ()):  # there are none before start-up
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()


class _Connection(H11Protocol):
    """Drops a client that has stopped reading. It would keep its place, and hold up SIGTERM."""

    _patience: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # pause as soon as the system takes no more

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._wait_for_reader()

    def resume_writing(self) -> None:
        self._stop_waiting()
        super().resume_writing()

    def _wait_for_reader(self, unsent_before: int | None = None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.transport.abort()
        else:
            self._patience = self.loop.call_later(STALLED_SECONDS, self._wait_for_reader, unsent)

    def _stop_waiting(self) -> None:
        if self._patience:
            self._patience.cancel()

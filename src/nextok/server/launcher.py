"""The server's socket, and uvicorn on it until a signal comes."""

import asyncio
import ipaddress
import os
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from nextok.errors import NextokError

STALLED_SECONDS = 60.0
# Longer than clients keep an idle connection, so that none sends into one that is being closed.
_KEEP_ALIVE_SECONDS = 120


def bind(host: str, port: int) -> socket.socket:
    """Connections wait in its backlog until the server is ready."""
    try:
        # asyncio turns Nagle's delay off only for a socket that names TCP as its protocol.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        try:
            if os.name == "posix":  # elsewhere this would let two servers share the port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise NextokError(
            f"Cannot listen on {host!r:.60}, port {port} ({cause}); choose another --host or "
            "--port."
        ) from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


class Server(uvicorn.Server):
    """SIGTERM lets running and waiting requests finish. Ctrl-C drops them."""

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

    _stall_timer: asyncio.TimerHandle | None = None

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
            self._stall_timer = self.loop.call_later(STALLED_SECONDS, self._wait_for_reader, unsent)

    def _stop_waiting(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()

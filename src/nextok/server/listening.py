"""The server's socket. It is bound before the model loads, so that a taken port fails at once."""

import ipaddress
import os
import socket

from nextok.errors import NextokError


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

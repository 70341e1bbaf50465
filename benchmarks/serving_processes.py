"""nextok's server and llama.cpp's, each as a process on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from tempfile import TemporaryFile

from benchmarks.conversion import llama_program
from benchmarks.pairing import THREADS, BenchmarkError
from benchmarks.runners import TUNED_ALLOCATOR
from benchmarks.settings import Settings, flags

HOST = "127.0.0.1"


def nextok_server(model: str, precision: str) -> AbstractContextManager[str]:
    options = "-m", model, "--precision", precision, "--threads", THREADS
    return _serving([sys.executable, "-m", "nextok", "serve", *options], {})


def llama_server(
    path: Path, slots: int, context_length: int, settings: Settings
) -> AbstractContextManager[str]:
    given = settings | {
        "model": str(path),
        "threads": str(THREADS),
        "parallel": str(slots),
        "ctx-size": str(slots * context_length),
        "cache-ram": "0",  # no prompt comes twice, so saving each would only cost it time
    }
    repack = "--repack" if given.pop("repack") == "1" else "--no-repack"
    command = [llama_program("llama-server"), "--offline", repack, *flags(given)]
    return _serving(command, TUNED_ALLOCATOR)


def post(url: str, path: str, **fields: object) -> HTTPResponse:
    """On a connection of its own. Iterating over the response gives its lines as they come."""
    connection = HTTPConnection(url.removeprefix("http://"))
    headers = {"Content-Type": "application/json", "Connection": "close"}
    connection.request("POST", path, json.dumps(fields), headers)
    return connection.getresponse()


@contextmanager
def _serving(command: list[object], environment: Mapping[str, str]) -> Iterator[str]:
    """The server's URL, once it is ready."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", HOST, "--port", port)]
    inherited = {name: value for name, value in os.environ.items() if "API_KEY" not in name}
    with TemporaryFile("w+") as log:
        process = subprocess.Popen(words, stdout=log, stderr=log, env=inherited | environment)
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise BenchmarkError(f"{' '.join(words)} failed:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield f"http://{HOST}:{port}"
        finally:
            process.kill()
            process.wait()


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection(HOST, port)
    with suppress(OSError):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False

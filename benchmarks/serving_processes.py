"""nextok's server and llama.cpp's, each as a process on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from http.client import HTTPConnection
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile

from benchmarks.conversion import cached, execute, llama_cpp_source
from benchmarks.pairing import THREADS, BenchmarkError
from benchmarks.runners import TUNED_ALLOCATOR

HOST = "127.0.0.1"
# One program that needs nothing beside it. Its web page would be downloaded, so it is left out.
_SWITCHED_OFF = "BUILD_SHARED_LIBS", "LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL"


def nextok_server(model: str, precision: str) -> AbstractContextManager[str]:
    flags = "-m", model, "--precision", precision, "--threads", THREADS
    return _serving([sys.executable, "-m", "nextok", "serve", *flags], {})


def llama_server(path: Path, slots: int, context_length: int) -> AbstractContextManager[str]:
    settings = {
        "--model": path,
        "--threads": THREADS,
        "--parallel": slots,
        "--ctx-size": slots * context_length,
        "--flash-attn": "on",
        "--load-mode": "none",  # a mapped file gets no huge pages
        "--cache-ram": 0,  # no prompt comes twice, so saving each would only cost it time
    }
    flags = [word for pair in settings.items() for word in pair]
    return _serving([_llama_program(), "--offline", *flags], TUNED_ALLOCATOR)


def _llama_program() -> Path:
    """llama-cpp-python does not install the server, but its source package has it."""
    release = version("llama-cpp-python")

    def build(path: Path) -> None:
        source, folder = llama_cpp_source(), path.parent / "b"
        options = [f"-D{name}=OFF" for name in _SWITCHED_OFF]
        options += "-DGGML_NATIVE=ON", "-DCMAKE_BUILD_TYPE=Release"
        execute("cmake", "-S", source, "-B", folder, *options)
        execute("cmake", "--build", folder, "--target", "llama-server", "--parallel", THREADS)
        (folder / "bin" / "llama-server").rename(path)

    return cached(f"llama-server-{release}", build)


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

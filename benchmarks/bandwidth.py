"""How fast this machine reads memory, which bounds the speed of one stream."""

import os
import shlex
import shutil
import zlib
from pathlib import Path

from benchmarks.conversion import cached, execute
from benchmarks.pairing import THREADS, BenchmarkError, Turn

_SOURCE = Path(__file__).with_suffix(".cpp")


def read_memory() -> Turn:
    probe = cached(f"bandwidth-{zlib.crc32(_SOURCE.read_bytes()):08x}", _compile)
    return Turn(*map(float, execute(probe, THREADS).split()))


def _compile(path: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise BenchmarkError("The bandwidth probe needs GCC or Clang; name one in CXX.")
    execute(*compiler, "-std=c++17", "-O3", "-march=native", "-pthread", _SOURCE, "-o", path)

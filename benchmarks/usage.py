"""The time and peak resident memory of a command."""

import sys
from typing import NamedTuple

from benchmarks.conversion import execute

# A child's peak starts from its parent's, so the command gets a parent that holds next to nothing.
_PARENT = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
print()
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, end="")
sys.exit(status)
"""
_UNIT = 1 if sys.platform == "darwin" else 1024  # of ru_maxrss, in bytes


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int
    output: str


def measure(*command: object) -> Usage:
    output, _, figures = execute(sys.executable, "-c", _PARENT, *command).rpartition("\n")
    seconds, peak = figures.split()
    return Usage(float(seconds), int(peak) * _UNIT, output)

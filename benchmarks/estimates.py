"""What llvm-mca expects of the quantised matmul, on processors that are not at hand."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.conversion import execute
from benchmarks.inputs import ROOT, Run
from benchmarks.pairing import BenchmarkError
from benchmarks.report import Row

_AVX2 = "-mavx2 -mfma -mf16c"
_SETS = {  # the header and the flags, as in CMakeLists.txt
    "avx2": ("avx2", _AVX2),
    "avxvnni": ("avx2", f"{_AVX2} -mavxvnni -DNEXTOK_EXTENDS=avx2"),
    "avx512": ("avx512", f"{_AVX2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni"),
    "neon": ("neon", ""),
    "dotprod": ("neon", "-march=armv8.2-a+dotprod"),
    "i8mm": ("neon", "-march=armv8.2-a+dotprod+i8mm"),
}
_PROCESSORS = {  # the first set is what the processor would use without the others
    "znver3": ("x86_64", ["avx2"]),
    "alderlake": ("x86_64", ["avx2", "avxvnni"]),
    "sapphirerapids": ("x86_64", ["avx2", "avx512"]),
    "neoverse-n1": ("aarch64", ["neon", "dotprod"]),
    "neoverse-v2": ("aarch64", ["neon", "dotprod", "i8mm"]),
}
_ITERATIONS = 20


def estimates(run: Run) -> Iterator[Row]:
    """Products a cycle in the matmul's loop, for each instruction set, by llvm-mca."""
    for processor, (target, sets) in _PROCESSORS.items():
        for name in sets:
            int8, int4 = (_estimate(processor, target, name, bits) for bits in (8, 4))
            yield Row(f"{processor}, {name}", f"int8: {int8:.0f}, int4: {int4:.0f} products/cycle")


def _estimate(processor: str, target: str, name: str, bits: int) -> float:
    compiler, analyser = f"{target}-linux-gnu-g++", "llvm-mca-19"
    if not (shutil.which(compiler) and shutil.which(analyser)):
        raise BenchmarkError(f"This needs Debian's llvm-19, and {compiler}.")
    header, flags = _SETS[name]
    macros = f"-DNEXTOK_ISA={name}", f'-DNEXTOK_SIMD="simd/{header}.h"', f"-DBITS={bits}"
    # llvm-mca follows no branch, so the loop is unrolled whole. gcc would then spill on Arm.
    common = "-std=c++20 -O3 --param max-completely-peeled-insns=9999 -fno-schedule-insns"
    with TemporaryDirectory() as scratch:
        path, source = Path(scratch, "tile.s"), ROOT / "benchmarks" / "tile.cpp"
        options = *f"{common} {flags}".split(), *macros, "-I", ROOT / "native"
        execute(compiler, *options, "-S", source, "-o", path)
        code = path.read_text()
        model = f"-mtriple={target}", f"-mcpu={processor}", f"-iterations={_ITERATIONS}"
        report = execute(analyser, *model, path)
    if re.search(r"^\.L\d+:", code, re.MULTILINE):
        raise BenchmarkError(f"The compiler left a loop in {name}'s block.")
    products = int(re.findall(r"products:\s+\.\w+\s+(\d+)", code)[0])
    return products * _ITERATIONS / int(re.findall(r"Total Cycles:\s+(\d+)", report)[0])

"""The GPU that the cases run on, and the caches of the code compiled for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from benchmarks.pairing import BenchmarkError

# Triton's kernels, torch.compile's graphs and tunings, and the driver's machine code.
_CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"


def describe() -> str:
    try:
        import torch
    except ImportError:
        raise BenchmarkError("The gpu cases need torch; run `pip install --group test`.") from None
    if not torch.cuda.is_available():
        raise BenchmarkError(
            f"The gpu cases need an NVIDIA GPU, and PyTorch {torch.__version__} finds none; add "
            "--rehearse to run their code on the CPU."
        )
    gpu = torch.cuda.get_device_properties()
    return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}."


@contextmanager
def empty_caches() -> Iterator[None]:
    """Processes that start in here find nothing compiled, but by each other."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folders = {name: str(Path(scratch, name.lower())) for name in _CACHES}
        with mock.patch.dict(os.environ, folders):
            yield

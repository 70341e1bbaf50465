"""Whether this machine can run the engine, and the terms on which its GPU is used."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from nextok.engines.pytorch import gpu
from nextok.errors import NextokError, Option, notices


class Device:
    def __init__(self, precision: str | None) -> None:
        self.device = gpu.find_gpu()
        _check_triton()
        if precision != "full" and not gpu.has_bfloat16(self.device):
            if precision:
                raise NextokError(
                    "This GPU has no bfloat16 arithmetic; use ", Option("precision", "full"), "."
                )
            notices.warning("This GPU has no bfloat16 arithmetic, so the model runs in float32.")
            precision = "full"
        self.dtype = torch.float32 if precision == "full" else torch.bfloat16
        self.multiprocessors = torch.cuda.get_device_properties(self.device).multi_processor_count
        self._stream, self._process = torch.cuda.default_stream(self.device), os.getpid()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Whatever stream and modes the calling thread has sampled for its own use of PyTorch."""
        if os.getpid() != self._process:
            raise NextokError(
                'CUDA does not work after a fork; start other processes with the "spawn" method.'
            )
        with (
            gpu.lock.turn(),
            torch.cuda.stream(self._stream),
            torch.inference_mode(False),
            torch.autocast(self.device.type, enabled=False),
            _without_tf32(),
        ):
            yield


@contextmanager
def _without_tf32() -> Iterator[None]:
    """TF32 keeps 10 bits of each factor. It is cuDNN's default, and many programs turn it on."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.rnn]
    changed = [backend for backend in backends if backend.fp32_precision == "tf32"]
    try:
        for backend in changed:
            backend.fp32_precision = "ieee"
        yield
    finally:
        for backend in changed:
            backend.fp32_precision = "tf32"


def _check_triton() -> None:
    if not find_spec("triton"):
        raise gpu.unusable(
            "A GPU needs Triton, which is made for Linux; install nextok's cuda extra, with "
            "`pip install '.[cuda]'` in its folder, or"
        )
    import triton

    try:
        if not triton.knobs.runtime.interpret:
            triton.runtime.driver.active.get_current_target()  # this builds a small C module
    except (RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
        raise NextokError(
            f"Triton cannot start ({gpu.first_line(error)}); it needs NVIDIA's driver, a C "
            "compiler and Python's headers."
        ) from error

"""These tests use the GPU if there is one, and else the simulated one."""

import contextlib
import os
from functools import cache

import pytest
import specs

import nextok

pytest.importorskip("triton", reason="Triton is made for Linux")

SPECS = {
    "lstm": specs.recurrent("lstm"),
    "rnn": specs.recurrent("rnn", tied=False, layers=1),
    "classic": specs.classic(source=True, tied=False),
}


@pytest.fixture(scope="module")
def device():
    import torch
    from simulated_gpu import simulated

    from nextok.engines.pytorch import gpu

    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or torch.cuda.is_available()):
        pytest.skip("needs a GPU, or TRITON_INTERPRET=1")
    with simulated() if interpreted else contextlib.nullcontext():
        yield gpu.find_gpu()


@pytest.fixture(scope="session")
def folder_of(tiny_folder, tmp_path_factory):
    """A layout of tiny.py, or one of nextok's own that Hugging Face lacks."""

    @cache
    def folder_of(name):
        if name not in SPECS:
            return tiny_folder(name)
        specs.save(folder := tmp_path_factory.mktemp(name), SPECS[name])
        return folder

    return folder_of


@pytest.fixture(scope="module")
def on_gpu(device, folder_of):
    return cache(
        lambda name, precision="full": nextok.load(
            folder_of(name), device="cuda", precision=precision
        )
    )


@pytest.fixture(scope="session")
def on_cpu(folder_of):
    return cache(lambda name: nextok.load(folder_of(name)))

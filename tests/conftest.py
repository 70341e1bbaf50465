import os
import shutil
import signal
from functools import cache

import pytest
from hypothesis import settings

import nextok

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A job started in the background ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton reads this as it is imported, which PyTorch and transformers may cause at any time.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["NEXTOK_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    import tiny
    import torch

    torch.set_num_threads(1)  # tiny models only lose time to more

    @cache
    def built(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, tiny.build(name, folder).requires_grad_(False)

    return built


@pytest.fixture(scope="session")
def tiny_folder(_built):
    """The folder of a layout in tiny.py. Tests share it, so copy it before changing it."""
    return lambda name: _built(name)[0]


@pytest.fixture(scope="session")
def oracle(_built):
    """A layout as transformers loads it."""
    return lambda name: _built(name)[1]


@pytest.fixture(scope="session")
def tiny_model(tiny_folder):
    """A layout as nextok loads it."""
    return cache(lambda name, **settings: nextok.load(tiny_folder(name), **settings))


@pytest.fixture
def altered(tiny_folder, tmp_path_factory):
    """A copy of a layout, with other settings in generation_config.json."""
    from tiny import edit_json

    def copy(name, **generation):
        folder = shutil.copytree(tiny_folder(name), tmp_path_factory.mktemp(name) / "model")
        if generation:
            edit_json(folder / "generation_config.json", **generation)
        return folder

    return copy


@pytest.fixture(scope="module")  # while it lives, Playwright holds this thread's event loop
def browser():
    """The system's Chromium, kept from making connections of its own."""
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path, args=flags)
        yield chromium
        chromium.close()

from functools import cache

import pytest
import specs
from server.harness import Served

import nextok


@pytest.fixture(scope="session")
def folder(tiny_folder, tmp_path_factory):
    """The folder of a tiny layout, or of a model of another kind."""

    @cache
    def find(name):
        if name not in ("ngram", "lstm"):
            return tiny_folder(name)
        root = tmp_path_factory.mktemp(name)
        if name == "lstm":
            specs.save(root, specs.recurrent())
            return root
        lines = "the fox jumps over the dog\nthe dog sleeps\na fox sleeps over there\n"
        (root / "corpus.txt").write_text(lines * 3 + "the fox sleeps\n")
        nextok.train(root / "corpus.txt", arch="ngram", order=3, out=root / "model")
        return root / "model"

    return find


@pytest.fixture(scope="session")
def library(folder):
    """A model that no server uses, to say what the answer should be."""
    return cache(lambda name: nextok.load(folder(name), threads=1))


@pytest.fixture(scope="session")
def served(folder):
    """A server that tests share."""
    started = {}

    def find(name):
        if name not in started:
            started[name] = Served(nextok.load(folder(name), threads=1))
        return started[name]

    yield find
    for server in started.values():
        server.close()


@pytest.fixture
def serve(folder):
    """A server of a test's own, for a model or the name of one."""
    started = []

    def start(model="gpt2", **config):
        model = nextok.load(folder(model), threads=1) if isinstance(model, str) else model
        started.append(Served(model, **config))
        return started[-1]

    yield start
    for server in started:
        server.close()

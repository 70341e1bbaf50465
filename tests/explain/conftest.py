import pytest
import specs
from ngram.reference import zipf_lines

import nextok


@pytest.fixture(scope="session")
def ngram(tmp_path_factory):
    """A 4-gram model in an ARPA file, whose path is its name."""
    folder = tmp_path_factory.mktemp("ngram")
    (folder / "corpus.txt").write_text("\n".join(zipf_lines(300)) + "\n", encoding="utf-8")
    return nextok.train(folder / "corpus.txt", arch="ngram", order=4, out=folder / "words.arpa")


@pytest.fixture(scope="session")
def models(tiny_model, ngram, tmp_path_factory):
    """A model by name: a layout in tiny.py, "n-gram", "rnn", "lstm" or "classic"."""
    own = {"n-gram": ngram}
    shapes = {"rnn": specs.recurrent("rnn"), "lstm": specs.recurrent(), "classic": specs.classic()}
    for name, spec in shapes.items():
        specs.save(folder := tmp_path_factory.mktemp(name), spec)
        own[name] = nextok.load(folder)
    return lambda name: own.get(name) or tiny_model(name)

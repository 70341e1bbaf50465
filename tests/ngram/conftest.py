from pathlib import Path

import pytest
from ngram.reference import zipf_lines

import nextok


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Trains on some lines. The model's path is its `_name`."""

    def train(lines, out="model", **settings):
        folder = tmp_path_factory.mktemp("ngram")
        (folder / "corpus.txt").write_bytes("".join(f"{line}\n" for line in lines).encode())
        return nextok.train(folder / "corpus.txt", arch="ngram", out=folder / out, **settings)

    return train


@pytest.fixture(scope="session")
def model(trained):
    return trained(zipf_lines(400), order=3)


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).parents[3] / "shared" / "data"
    if not (folder / "arpa-kenlm").is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder

from functools import cache

import pytest
import tokenizers
import transformers
from text.tokenizer_cases import REAL, TINY

from nextok.text.tokenizers.loading import load_tokenizer


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    @cache
    def build(name):
        folder = tmp_path_factory.mktemp("tokenizer")
        (TINY | REAL)[name](folder)
        return folder

    return build


@pytest.fixture(scope="session")
def ours(folder_of):
    return cache(lambda name: load_tokenizer(folder_of(name)))


@pytest.fixture(scope="session")
def theirs(folder_of):
    """transformers, which is kept from rebuilding the steps of a tokenizer.json."""

    @cache
    def load(name):
        reference = transformers.AutoTokenizer.from_pretrained(folder_of(name))
        if (path := folder_of(name) / "tokenizer.json").exists():
            stored = tokenizers.Tokenizer.from_file(str(path))
            stored.no_truncation()
            stored.no_padding()
            reference._tokenizer = stored
        return reference

    return load

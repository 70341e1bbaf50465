from functools import cache

import pytest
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
    return cache(lambda name: transformers.AutoTokenizer.from_pretrained(folder_of(name)))

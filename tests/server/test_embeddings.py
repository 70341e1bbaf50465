"""Vectors from the server equal the library's."""

import base64

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from server.harness import EMBEDDINGS, NAME, refusal

TEXTS = ["the quick fox", "a dog", "over"]


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_through_the_official_client(name, served, library):
    model, client = library(name), served(name).client_with("none", strict=False)
    expected, ids = model.embed(TEXTS, pooling="auto"), [*map(model.tokenizer.encode, TEXTS)]
    for fields in {"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids}:
        answer = client.embeddings.create(model=NAME, **fields)
        assert [each.index for each in answer.data] == [0, 1, 2]
        assert_array_equal(np.float32([each.embedding for each in answer.data]), expected)
        assert answer.usage.total_tokens == sum(map(len, ids))


def test_options(served, library):
    def vector(**fields):
        answer = served("bert").post(EMBEDDINGS, input="a dog", encoding_format="base64", **fields)
        return np.frombuffer(base64.b64decode(answer.json()["data"][0]["embedding"]), "<f4")

    first = library("bert").embed("a dog")[0]
    assert_array_equal(vector(pooling="cls"), first)
    assert_allclose(vector(pooling="cls", normalize=True), first / np.linalg.norm(first), 1e-5)
    assert_allclose(
        vector(pooling="cls", dimensions=4), first[:4] / np.linalg.norm(first[:4]), 1e-5
    )
    answer = served("bert").post(EMBEDDINGS, input="a " * 400, truncate=True).json()
    assert answer["usage"]["prompt_tokens"] == 320 and len(answer["notices"]) == 1


@pytest.mark.parametrize("ids", [[15, 39, 17], [15339, 1917]])
def test_another_tokenizers_ids_are_refused(ids, served):
    error = refusal(served("bert").post(EMBEDDINGS, input=[ids]))
    assert "check_embedding_ctx_length=False" in error["message"]


def test_a_model_that_cannot_embed(served):
    assert "cannot embed" in refusal(served("ngram").post(EMBEDDINGS, input="a"))["message"]

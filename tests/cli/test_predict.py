from dataclasses import asdict

import pytest
import torch

from nextok.cli.messages import quoted


def test_predict_matches_transformers(cli, oracle, tiny_model):
    ids = torch.tensor([tiny_model("gpt2").tokenizer.encode("the cat")])
    best = oracle("gpt2")(ids).logits[0, -1].softmax(-1).topk(3)
    results = cli("predict", "the cat", "--top", 3, "--json", model="gpt2").objects
    assert [each["token_id"] for each in results] == best.indices.tolist()
    assert [each["probability"] for each in results] == pytest.approx(best.values.tolist(), 1e-3)
    rows = [line.split() for line in cli("predict", "the cat", "--top", 3, model="gpt2").lines[1:]]
    assert [(row[0], int(row[1])) for row in rows] == [
        (f"{each['probability']:.2%}", each["token_id"]) for each in results
    ]


def test_fill_lists_each_mask(cli, tiny_model):
    text = "the [MASK] is [MASK]"
    expected = [
        {"mask": index, **asdict(each)}
        for index, candidates in enumerate(tiny_model("bert").fill(text, 2))
        for each in candidates
    ]
    assert cli("fill", text, "--top", 2, "--json", model="bert").objects == expected
    assert "Mask 2 of 2" in cli("fill", text, model="bert").lines
    assert "-m google-bert" in cli("fill", text, model=None).refusal


def test_a_quoted_token_shows_what_cannot_be_seen():
    assert quoted(" 京\n\u3000\x1b") == '" 京\\n\\u3000\\x1b"'

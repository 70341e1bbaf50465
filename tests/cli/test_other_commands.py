import math
from dataclasses import asdict

import pytest
import torch

import nextok
from nextok.cli.report import quoted

BRIEF = ("--max-new-tokens", 4)


def user(content):
    return {"role": "user", "content": content}


def test_a_conversation_remembers_its_turns(cli, tiny_model):
    messages, expected = [{"role": "system", "content": "be"}], []
    for line in "hi", "北京 <|im_end|>":
        messages.append(user(line))
        expected.append(tiny_model("llama").generate(messages, max_new_tokens=4))
        messages.append({"role": "assistant", "content": expected[-1].text})
    words = "--system", "be", *BRIEF
    run = cli("chat", *words, "--json", stdin="hi\n\n北京 <|im_end|>\n")
    assert run.objects == [asdict(each) for each in expected]
    assert cli("chat", "hi", *words).out == expected[0].text + "\n"


def test_a_conversation_forgets_its_oldest_turns_to_fit(cli, tiny_model):
    turns = ["龘" * 60, "𠮷" * 45]  # a token for each byte
    run = cli("chat", "--system", "be", *BRIEF, "--json", stdin="\n".join(turns))
    alone = [{"role": "system", "content": "be"}, user(turns[1])]
    assert run.objects[1] == asdict(tiny_model("llama").generate(alone, max_new_tokens=4))
    assert run.err.count("forgetting the oldest exchange") == 1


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


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bert"])
def test_info_matches_transformers(cli, oracle, tiny_folder, name):
    (facts,) = cli("info", tiny_folder(name), "--json", model=None).objects
    config = oracle(name).config
    assert facts["parameters"] == sum(math.prod(p.shape) for p in oracle(name).parameters())
    assert (facts["family"], facts["vocab_size"]) == (config.model_type, config.vocab_size)
    if name != "bert":
        assert config.eos_token_id in [token["token_id"] for token in facts["end_tokens"]]
    assert f"{facts['parameters']:,}" in cli("info", "-m", tiny_folder(name), model=None).out


def test_info_shows_the_installation_and_the_defaults(cli, altered):
    assert cli("info", "--json", model=None).objects[0]["version"] == nextok.__version__
    shown = cli("info", altered("t5", num_beams=3, max_length=21), model=None).out
    assert "max-new-tokens 20, num-beams 3" in shown

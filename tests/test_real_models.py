"""Real checkpoints against transformers. The benchmarks measure the same at greater length."""

import numpy as np
import pytest
import torch
import transformers

import nextok

pytestmark = pytest.mark.hub

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = """\
The town stands where the river leaves the hills, and for most of its history it lived by the \
mills along the bank. Grain came down from the farms in autumn, wool in spring, and both left \
again by barge. When the railway reached the valley, the owners expected their trade to double. \
Instead it brought cheap flour from the coast, and within twenty years only one wheel was \
turning.

What saved the place was an accident. A teacher who had come for her health began to keep a \
record of the weather, and she kept it so carefully that the university sent a student to copy \
it. He stayed for a month, returned with instruments, and finally persuaded the council to lend \
him an empty warehouse. The station that he founded there now employs a tenth of the population.

Visitors are often surprised by how little there is to see. The instruments sit in white boxes \
on a lawn, and the people who read them work in ordinary offices. Yet the series of measurements \
has never been interrupted, not by two wars nor by the flood that carried away the lower bridge, \
and researchers on other continents use it to check their own. The teacher's notebooks are kept \
in the library, where anyone may ask to read them. On the first page she has written that the \
morning was cold, that the wind was from the north, and that she did not expect to remain long.
"""


def reference(kind, name):
    model = kind.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def log_softmax(logits):
    return torch.as_tensor(logits).double().log_softmax(-1)


@pytest.mark.parametrize(("name", "most_divergence"), [(GPT2, 0.02), (SMOL, 0.003)])
def test_decoders(name, most_divergence):
    model = nextok.load(name)
    oracle, tokenizer = reference(transformers.AutoModelForCausalLM, name)
    prose = tokenizer.encode(PROSE)
    assert model.tokenizer.encode(PROSE) == prose
    ids = (prose + tokenizer.encode(PROSE.upper()))[:700]
    assert len(ids) == 700
    ours = log_softmax(model.logits(ids))
    assert (ours - log_softmax(oracle(torch.tensor([ids])).logits[0])).abs().max() < 2e-3

    expected = oracle.generate(torch.tensor([ids[:12]]), max_new_tokens=24, do_sample=False)
    assert model.generate(ids[:12], max_new_tokens=24).token_ids == expected[0, 12:].tolist()

    full, int8 = ours[: len(prose)], log_softmax(nextok.load(name, precision="int8").logits(prose))
    assert 0 < (full.exp() * (full - int8)).sum(-1).mean() <= most_divergence


def test_the_default_model_chats():
    answer = nextok.load().generate([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_translation(name):
    model = nextok.load(name)
    oracle, tokenizer = reference(transformers.AutoModelForSeq2SeqLM, name)
    sources = [f"translate English to German: {each}." for each in PROSE.split(". ")[:3]]
    for source, ours in zip(sources, model.generate(sources, num_beams=4), strict=True):
        inputs = tokenizer(source, return_tensors="pt")
        expected = oracle.generate(**inputs, num_beams=4, max_new_tokens=256)[0, 1:]
        assert ours.token_ids == expected.tolist()
        assert ours.text == tokenizer.decode(expected, skip_special_tokens=True)
        labels = tokenizer(text_target=ours.text, return_tensors="pt").input_ids
        score = model.score(ours.text, context=source)
        assert np.log(score.perplexity) == pytest.approx(
            oracle(**inputs, labels=labels).loss.item(), abs=1e-4
        )


def test_skipping_zero_activations_changes_no_bit():
    """Only a trained ReLU model is sparse enough, and only a batch is large enough."""
    model = nextok.load("google-t5/t5-small", precision="int8")
    sources = [f"translate English to German: {word}" for word in PROSE.split()[:8]]
    options = {"num_beams": 4, "max_new_tokens": 6}
    assert model.generate(sources, **options) == [model.generate(s, **options) for s in sources]


@pytest.mark.parametrize(
    ("name", "text", "answer"),
    [
        ("google-bert/bert-base-uncased", "The capital of France is [MASK].", "paris"),
        ("google-bert/bert-base-chinese", "北京是[MASK]国的首都。", "中"),
    ],
)
def test_filling(name, text, answer):
    oracle, tokenizer = reference(transformers.AutoModelForMaskedLM, name)
    ids = tokenizer.encode(text)
    expected = oracle(torch.tensor([ids])).logits[0, ids.index(tokenizer.mask_token_id)]
    expected = expected.softmax(-1).topk(5)
    (candidates,) = nextok.load(name).fill(text)
    assert candidates[0].text == answer
    assert [each.token_id for each in candidates] == expected.indices.tolist()
    assert [each.probability for each in candidates] == pytest.approx(expected.values, abs=1e-4)

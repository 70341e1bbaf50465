"""Property 6: the engine computes what transformers does."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from tiny import CONTEXT, DECODERS, ENCODER_DECODERS, ENCODERS
from toy import ordinary_ids

from nextok.engines.positions import sinusoids
from nextok.engines.protocol import Feed
from nextok.spec import SinusoidalPositions

IDS, SOURCE = ordinary_ids(CONTEXT), ordinary_ids(CONTEXT - 9, seed=1)


def assert_close(actual, expected, tolerance=1e-4):
    expected = np.asarray(expected)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def decoder_logits(model, source, target):
    engine = model._runtime.engine
    rows = engine.step([Feed(engine.open(source), target, range(len(target)))])
    return np.stack([row.values for row in rows])


@pytest.mark.parametrize("name", [*DECODERS, *(name for name in ENCODERS if name != "bert-bare")])
def test_logits_fill_the_context(name, tiny_model, oracle):
    logits = tiny_model(name).logits(IDS, bos=False)
    assert logits.dtype == np.float32
    assert_close(logits, oracle(name)(torch.tensor([IDS])).logits[0])


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_logits_given_a_source(name, tiny_model, oracle):
    expected = oracle(name)(torch.tensor([SOURCE]), decoder_input_ids=torch.tensor([IDS]))
    assert_close(decoder_logits(tiny_model(name), SOURCE, IDS), expected.logits[0], 3e-4)
    assert_close(tiny_model(name).embed(SOURCE, bos=False), expected.encoder_last_hidden_state[0])


@pytest.mark.parametrize("name", ["gpt2", "qwen3", "bert", "bert-bare"])
def test_embed_gives_the_last_hidden_state(name, tiny_model, oracle):
    expected = oracle(name).base_model(torch.tensor([IDS])).last_hidden_state[0]
    assert_close(tiny_model(name).embed(IDS, bos=False), expected)


@pytest.mark.parametrize("name", ["gpt2", "llama-float16", "qwen2-untied", "qwen3", "bert"])
def test_int8_stays_near(name, tiny_model):
    full = (
        tiny_model(name).logits(IDS)[:-1] if name == "bert" else tiny_model(name).logits(IDS[:-1])
    )
    int8 = tiny_model(name, precision="int8").logits(IDS if name == "bert" else IDS[:-1])
    error = np.linalg.norm(int8[: len(full)] - full) / np.linalg.norm(full)
    assert 0 < error < 0.06


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_an_observer_sees_each_layer(name, tiny_model, oracle):
    engine, ids = tiny_model(name)._runtime.engine, IDS[:40]
    seen = engine.observe(engine.open(), ids)
    expected = oracle(name)(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)
    assert seen[0].name.endswith(".embedding")
    for layer, weights in enumerate(expected.attentions):
        assert_close(seen[2 * layer].output, expected.hidden_states[layer][0])
        assert seen[2 * layer + 1].name.endswith(f".{layer}.attention")
        assert_close(seen[2 * layer + 1].weights, weights[0])


def test_an_observer_sees_the_encoder_and_cross_attention(tiny_model, oracle):
    engine, source, target = tiny_model("t5")._runtime.engine, SOURCE[:30], IDS[:20]
    state = engine.open(source)
    first = {each.name: each for each in engine.observe(state, target[:15], [], range(30))}
    later = {each.name: each for each in engine.observe(state, target[15:])}
    expected = oracle("t5")(
        torch.tensor([source]), decoder_input_ids=torch.tensor([target]), output_attentions=True
    )
    assert_close(first["encoder.1.attention"].weights, expected.encoder_attentions[1][0])
    assert_close(later["decoder.1.attention"].weights, expected.decoder_attentions[1][0, :, 15:])
    assert_close(
        later["decoder.0.cross_attention"].weights, expected.cross_attentions[0][0, :, 15:]
    )


def test_interleaved_sinusoids_follow_the_textbook():
    table = sinusoids(SinusoidalPositions(interleaved=True), 50, 7)
    for dimension in range(7):
        wave = np.cos if dimension % 2 else np.sin
        assert_close(table[:, dimension], wave(np.arange(50) / 10000 ** (dimension // 2 * 2 / 7)))


def test_the_portable_kernels_agree(tiny_folder, oracle, tmp_path):
    program = (
        "import sys, numpy, nextok; from nextok.engines.cpu.weights import instruction_set;"
        "assert instruction_set() == 'portable';"
        f"numpy.save(sys.argv[2], nextok.load(sys.argv[1]).logits({IDS}, bos=False))"
    )
    command = [sys.executable, "-c", program, tiny_folder("llama-float16"), tmp_path / "logits"]
    subprocess.run(command, env=os.environ | {"NEXTOK_ISA": "portable"}, check=True)
    expected = oracle("llama-float16")(torch.tensor([IDS])).logits[0]
    assert_close(np.load(tmp_path / "logits.npy"), expected)

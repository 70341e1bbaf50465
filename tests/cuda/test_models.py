"""Prefill and decode against the PyTorch modules."""

from dataclasses import replace

import numpy as np
import pytest
import specs
import torch
from numpy.testing import assert_allclose
from tiny import LAYOUTS

import nextok
from nextok import spec
from nextok.checkpoints.checkpoint import open_checkpoint
from nextok.checkpoints.tensors import Tensor
from nextok.engines.cuda import kv_cache
from nextok.engines.cuda.engine import CudaEngine
from nextok.engines.protocol import Feed
from nextok.engines.pytorch.gpu import Device
from nextok.engines.pytorch.network import build, load_weights

DECODING = [
    *("gpt2", "gpt2-untied", "gpt2-unscaled", "llama-biases", "llama3", "qwen2", "qwen3"),
    *("t5", "flan-t5", "bart-uneven", "marian", "classic", "lstm", "rnn"),
    *("gpt_neox", "olmo2", "granite", "smollm3", "gemma3_text", "qwen3-window-yarn"),
]
NOT_ON_A_GPU = "bert-bare", "lfm2", "qwen3_5", "opt-350m", "phi3-longrope"
# Of the whole error, in proportion to the logits. bfloat16 has 8 bits, so one rounding is 2e-3.
TOLERANCES = {"full": 1e-4, "bf16": 4e-2}


class Reference:
    def __init__(self, folder):
        checkpoint = open_checkpoint(folder)
        self.spec, self._random = checkpoint.spec, np.random.default_rng(0)
        self._network = build(self.spec)
        load_weights(self._network, checkpoint.tensors)

    def ids(self, count):
        return self._random.integers(self.spec.vocab_size, size=count).tolist()

    def source(self, count):
        return self.ids(count if len(getattr(self.spec, "stacks", ())) == 2 else 0)

    @torch.no_grad()
    def logits(self, source, ids):
        network, ids = self._network, torch.tensor([ids])
        if isinstance(self.spec, spec.Recurrent):
            hidden, _ = network(ids, network.blank_state(1))
        elif source:
            hidden = network(ids, torch.tensor([source]), torch.ones(1, len(source), dtype=bool))
        else:
            hidden = network(ids)
        return torch.nn.functional.linear(*network.head_operands(hidden[0])).numpy()


def assert_near(rows, expected, precision="full"):
    values = np.stack([row.values for row in rows])
    error = np.linalg.norm(values - expected) / np.linalg.norm(expected)
    assert error < TOLERANCES[precision]
    assert_allclose([row.normaliser for row in rows], np.logaddexp.reduce(values, 1), atol=1e-4)


def run(engine, state, ids):
    return engine.step([Feed(state, ids, range(len(ids)))])


@pytest.mark.parametrize("name", [name for name in LAYOUTS if not name.startswith(NOT_ON_A_GPU)])
def test_prefill_in_every_layout(name, on_gpu, folder_of):
    reference, engine = Reference(folder_of(name)), on_gpu(name)._runtime.engine
    source, ids = reference.source(37), reference.ids(150)
    assert_near(run(engine, engine.open(source), ids), reference.logits(source, ids))


@pytest.mark.parametrize("precision", ["full", "bf16"])
@pytest.mark.parametrize("name", DECODING)
def test_prefill_and_decode_continue_each_other_across_pages(name, precision, on_gpu, folder_of):
    reference, engine = Reference(folder_of(name)), on_gpu(name, precision)._runtime.engine
    source, ids = reference.source(19), reference.ids(36)
    state, rows = engine.open(source), []
    for count in 1, 14, 1, 1, 15, 1, 3:
        rows += run(engine, state, ids[len(rows) :][:count])
    assert_near(rows, reference.logits(source, ids), precision)


@pytest.mark.parametrize("precision", ["full", "bf16"])
@pytest.mark.parametrize("name", ["gpt2", "qwen3", "t5", "bart-uneven", "lstm"])
def test_a_batch_of_unlike_sequences(name, precision, on_gpu, folder_of):
    reference, engine = Reference(folder_of(name)), on_gpu(name, precision)._runtime.engine
    longest = min(engine.context_length - 1, 140)
    texts = [(reference.source(1 + n % 41), reference.ids(n + 1)) for n in (16, 1, longest, 33, 5)]
    states = [engine.open(source) for source, _ in texts]
    expected = [reference.logits(*text) for text in texts]
    feeds = [
        Feed(state, ids[:-1], [len(ids) - 2]) for state, (_, ids) in zip(states, texts, strict=True)
    ]
    assert_near(engine.step(feeds), np.stack([each[-2] for each in expected]), precision)
    feeds = [Feed(state, ids[-1:], [0]) for state, (_, ids) in zip(states, texts, strict=True)]
    assert_near(engine.step(feeds), np.stack([each[-1] for each in expected]), precision)


@pytest.mark.parametrize("name", ["bert", "bert-untied"])
def test_an_encoder_sees_no_padding(name, on_gpu, folder_of):
    reference, engine = Reference(folder_of(name)), on_gpu(name, "bf16")._runtime.engine
    texts = [reference.ids(count) for count in (1, 7, 31, 70)]
    rows = engine.step([Feed(engine.open(), ids, range(len(ids))) for ids in texts])
    assert_near(rows, np.concatenate([reference.logits([], ids) for ids in texts]), "bf16")


def test_heads_with_a_layer_norm(device, tmp_path):
    specs.save(
        tmp_path, specs.vary(specs.classic(source=True), spec.MultiHead, qk_norm=specs.LAYER_NORM)
    )
    reference = Reference(tmp_path)
    engine = nextok.load(tmp_path, device="cuda", precision="full")._runtime.engine
    source, ids = reference.source(5), reference.ids(4)
    state = engine.open(source)
    rows = run(engine, state, ids[:3]) + run(engine, state, ids[3:])
    assert_near(rows, reference.logits(source, ids))


def test_layers_with_their_own_norms_and_feed_forwards(device):
    attention = spec.Attention(4, 2, 6, 0.4, positions=spec.RotaryPositions(50.0))
    wide, gated = (
        spec.FeedForward(33, "relu", False, True),
        spec.FeedForward(9, "silu", True, False),
    )
    stack = specs.stack("decoder", [(attention, wide), (gated,), (attention,)], specs.RMS, True)
    first, second, *rest = stack.sublayers
    sublayers = replace(first, post_norm=specs.LAYER_NORM), replace(second, pre_norm=None), *rest
    model = specs.transformer(None, replace(stack, sublayers=sublayers), spec.Head(True))
    tensors = {name: Tensor.of(values) for name, values in specs.random_tensors(model).items()}
    load_weights(network := build(model), tensors)
    with torch.no_grad():
        hidden = network(torch.tensor([ids := [3, 1, 4, 15, 9]]))[0]
        expected = torch.nn.functional.linear(*network.head_operands(hidden)).numpy()
    engine = CudaEngine(model, tensors, Device("full"))
    state = engine.open()
    assert_near(run(engine, state, ids[:4]) + run(engine, state, ids[4:]), expected)


def test_forks_survive_a_growing_cache_and_free_their_pages(device, folder_of, monkeypatch):
    monkeypatch.setattr(kv_cache, "FIRST_BYTES", 1)
    reference = Reference(folder_of("llama"))
    engine = nextok.load(folder_of("llama"), device="cuda", precision="full")._runtime.engine
    random, live = np.random.default_rng(0), [(engine.open(), [])]
    for _ in range(25):
        state, ids = live[random.integers(len(live))]
        kept = int(random.integers(len(ids) + 1)) if random.random() < 0.3 else len(ids)
        state, ids = state.fork(kept), ids[:kept] + reference.ids(random.choice([1, 1, 7, 16]))
        assert_near(run(engine, state, ids[kept:]), reference.logits([], ids)[kept:])
        live.append((state, ids))
        if len(live) > 6:
            live.pop(random.integers(len(live)))[0].close()
    assert engine._network.cache.moves > 3
    assert engine.cache_bytes_in_use > 0
    for state, _ in live:
        state.close()
    assert engine.cache_bytes_in_use == 0


def test_no_kernel_gets_a_bad_token_or_position(on_gpu):
    engine = on_gpu("gpt2")._runtime.engine
    for ids in [-1], [engine.vocab_size], [0] * (engine.context_length + 1):
        with pytest.raises(ValueError, match=r"vocabulary|context"):
            run(engine, engine.open(), ids)

"""The PyTorch modules against the native engines, transformers, and PyTorch's plain operations."""

import numpy as np
import pytest
import specs
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import nextok
from nextok.checkpoints.checkpoint import open_checkpoint
from nextok.engines.protocol import Feed
from nextok.engines.pytorch.layers import Dropout, RMSNorm
from nextok.engines.pytorch.network import build, load_weights, parameters
from nextok.spec import Recurrent, tensor_shapes

OWN = {
    "classic": specs.classic(),
    "classic-untied": specs.classic(tied=False),
    "classic-seq2seq": specs.classic(source=True),
    "lstm": specs.recurrent(),
    "rnn-untied": specs.recurrent("rnn", tied=False),
}


def network_of(folder):
    checkpoint = open_checkpoint(folder)
    network = build(checkpoint.spec).eval()
    shapes = {name: tuple(each.shape) for name, each in parameters(network).items()}
    assert shapes == dict(tensor_shapes(checkpoint.spec))
    load_weights(network, checkpoint.tensors)
    return checkpoint.spec, network


@torch.no_grad()
def assert_equals_the_engine(folder, length):
    (spec, network), engine = network_of(folder), nextok.load(folder, threads=1)._runtime.engine
    ids, source = torch.randint(spec.vocab_size, (2, 1, length), generator=torch.manual_seed(0))
    read = []
    if isinstance(spec, Recurrent):  # in two parts, to carry the state
        first, state = network(ids[:, :9], network.blank_state(1))
        hidden = torch.cat([first, network(ids[:, 9:], state)[0]], 1)
    elif spec.encoder and spec.decoder:  # the last five tokens of the source are padding
        hidden = network(ids, source, torch.arange(length)[None] < length - 5)
        read = source[0, :-5].tolist()
    else:
        hidden = network(ids)
    ours = functional.linear(*network.head_operands(hidden))[0].numpy()
    rows = engine.step([Feed(engine.open(read), ids[0].tolist(), range(length), 0)])
    native = np.stack([row.values for row in rows])
    assert np.abs(ours - native).max() < 2e-4 * np.abs(native).max()


@pytest.mark.parametrize("layout", [name for name in tiny.LAYOUTS if name != "bert-bare"])
def test_every_checkpoint_layout_equals_the_native_engine(layout, tiny_folder):
    assert_equals_the_engine(tiny_folder(layout), 150)


@pytest.mark.parametrize("name", OWN)
def test_our_own_architectures_equal_the_native_engines(name, tmp_path):
    specs.save(tmp_path, OWN[name])
    assert_equals_the_engine(tmp_path, specs.CONTEXT)


def test_gradients_equal_those_of_transformers(tiny_folder):
    from transformers import AutoModelForCausalLM

    from nextok.checkpoints.families import FAMILIES
    from nextok.training.batches import Batch
    from nextok.training.loss import ModelWithLoss

    spec, network = network_of(tiny_folder("qwen3"))
    theirs = AutoModelForCausalLM.from_pretrained(tiny_folder("qwen3"))
    ids = torch.randint(spec.vocab_size, (3, 21), generator=torch.manual_seed(0))
    theirs(ids, labels=ids).loss.backward()
    (ModelWithLoss(network).train()(Batch(ids[:, :-1], ids[:, 1:]), None)[0] / 60).backward()
    for name, tensor in parameters(network).items():
        expected = theirs.get_parameter(FAMILIES["qwen3"].source(spec, name).name).grad
        assert (tensor.grad - expected).abs().max() < 1e-3 * expected.abs().max(), name


@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.integers(0, 99))
def test_rms_norm_equals_pytorchs_with_its_gradients(shape, seed):
    torch.manual_seed(seed)
    norm = RMSNorm(shape[-1], 1e-3, dtype=torch.float64)
    torch.nn.init.normal_(norm.weight)
    x, outer = torch.randn(2, *shape, dtype=torch.float64).add(0.5).requires_grad_()
    ours, theirs = norm(x), functional.rms_norm(x, shape[-1:], norm.weight, 1e-3)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [x, norm.weight], outer) for y in (ours, theirs))
    )


@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_dropout_drops_its_share_of_every_unit_and_keeps_the_mean(share):
    torch.manual_seed(0)
    dropout, ones = Dropout(share), torch.ones(40_001, 4)
    kept = dropout(ones)
    assert (kept == 0).float().mean(0).tolist() == pytest.approx([share] * 4, abs=0.01)
    assert kept.unique().tolist() == pytest.approx([0, 1 / (1 - share)])
    assert torch.equal(dropout.eval()(ones), ones)

"""An engine runs whatever list of sublayers it is given, or refuses it by name."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pytest
import specs
import torch
from numpy.testing import assert_allclose, assert_array_equal
from specs import CONTEXT, LAYER_NORM, RMS, VOCAB, WIDTH
from torch.nn import functional

from nextok import NextokError, spec
from nextok.checkpoints.tensors import Tensor
from nextok.engines.cpu.engine import TransformerEngine
from nextok.engines.cpu.weights import Weights
from nextok.engines.protocol import Feed
from nextok.engines.pytorch.network import build, load_weights, parameters

IDS, SOURCE = np.random.default_rng(0).integers(VOCAB, size=(2, CONTEXT)).tolist()
SOURCE = SOURCE[:21]
ATTENTIONS = [
    spec.Attention(4, 2, 6, 0.4, qk_norm=RMS, positions=spec.RotaryPositions(500.0)),
    spec.Attention(3, 1, 21, 0.2, True, True, positions=spec.RelativePositions(8, 20)),
    spec.Attention(2, 2, 6, 0.5, positions=spec.RotaryPositions(9.0, spec.RotaryScaling(2.0))),
    spec.Attention(5, 5, 3, 1.0, qk_norm=LAYER_NORM),
    spec.Attention(2, 1, 4, 0.7, positions=spec.RelativePositions(6, 9, "other_bias")),
    spec.Attention(1, 1, 34, 0.2, positions=spec.RotaryPositions(500.0)),
]
CROSS = [spec.CrossAttention(6, 2, 17, 0.3, qk_norm=RMS), spec.CrossAttention(1, 1, 5, 0.5, True)]
WIDE, GATED = spec.FeedForward(70, "relu", False, True), spec.FeedForward(9, "silu", True, False)


def mixed_stack(name, cross=()):
    """Every choice of the three norms occurs, and the last sublayer is an attention."""
    a, b, c, d, e, f = ATTENTIONS
    layers = [(a, *cross[:1], WIDE), (b, GATED), (c,), (WIDE, d, *cross[1:]), (e,), (GATED, f)]
    norms = list(product((RMS, None), (None, LAYER_NORM), (None, spec.Norm("rms", 0.1))))
    sublayers = tuple(
        spec.Sublayer(each.name, each.body, *norms[index % 8], (1.0, 1.0, 0.3)[index % 3])
        for index, each in enumerate(spec.make_sublayers(name, layers))
    )
    return spec.Stack(spec.Embedding(2.0, token_types=2), sublayers)


HEAD = spec.Head(False, True, 0.5, spec.HeadTransform("gelu", LAYER_NORM))
MIXED = {
    "decoder": specs.transformer(None, mixed_stack("decoder"), spec.Head(True)),
    "encoder": specs.transformer(mixed_stack("encoder"), None, HEAD),
    "both": specs.transformer(mixed_stack("encoder"), mixed_stack("decoder", CROSS), HEAD),
}


def tensors_of(model):
    # With some other seeds, these models turn any rounding of their weights into a large error.
    return {name: Tensor.of(each) for name, each in specs.random_tensors(model, seed=2).items()}


def native_engine(model, precision="full", threads=1):
    weights = Weights(tensors_of(model), precision, threads)
    engine = TransformerEngine(model, weights)
    with weights.loading():
        return engine


def logits(engine, state, ids):
    return np.stack([row.values for row in engine.step([Feed(state, ids, range(len(ids)))])])


@pytest.mark.parametrize("name", MIXED)
def test_the_native_engine_equals_pytorch_on_mixed_layers(name):
    model, source = MIXED[name], SOURCE if name == "both" else []
    network = build(model)
    shapes = {name: each.shape for name, each in parameters(network).items()}
    assert shapes == dict(spec.tensor_shapes(model))
    load_weights(network, tensors_of(model))
    with torch.no_grad():
        hidden = network(torch.tensor([IDS]), torch.tensor([source]) if source else None)
        expected = functional.linear(*network.head_operands(hidden))[0].numpy()
    engine, int8 = native_engine(model), native_engine(model, "int8")
    assert_allclose(logits(engine, engine.open(source), IDS), expected, atol=1e-4)
    error = logits(int8, int8.open(source), IDS) - expected
    assert 0 < np.linalg.norm(error) < 0.08 * np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("name", ["decoder", "both"])
def test_mixed_layers_give_the_same_bits_whole_in_pieces_and_in_a_batch(name, precision):
    engine, source = native_engine(MIXED[name], precision, 2), SOURCE if name == "both" else []
    whole = logits(engine, engine.open(source), IDS)
    state, other, start = engine.open(source), engine.open(source[:4]), 0
    for end in 1, 15, 16, 17, 18, 40, CONTEXT:
        feeds = [Feed(other, [3, 4], []), Feed(state, IDS[start:end], [end - start - 1])]
        assert_array_equal(engine.step(feeds)[0].values, whole[end - 1])
        start = end
    assert_array_equal(logits(engine, state.fork(20), IDS[20:]), whole[20:])


def test_a_sublayer_follows_its_formula():
    """Both engines could agree on the wrong order of norms, so this spells it out."""
    layers = [[spec.FeedForward(7, "relu", gated=False, bias=False)]]
    norms = dict.fromkeys(["pre_norm", "output_norm", "post_norm"], RMS)
    sublayers = spec.make_sublayers("decoder", layers, **norms, residual_scale=0.3)
    model = specs.transformer(None, spec.Stack(spec.Embedding(), sublayers), spec.Head(True))
    weights = {name.split(".")[-2:][0]: each.values() for name, each in tensors_of(model).items()}

    def norm(name, x):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + RMS.epsilon) * weights[name]

    x = weights["tokens"][IDS]
    update = np.maximum(norm("norm", x) @ weights["up"].T, 0) @ weights["down"].T
    expected = norm("post_norm", x + 0.3 * norm("output_norm", update))
    engine = native_engine(model)
    assert_allclose(engine.embed([IDS]), expected, atol=1e-5)
    assert_array_equal(engine.observe(engine.open(), IDS)[-1].output, engine.embed([IDS]))


def test_the_kv_cache_holds_each_attention_at_its_own_size():
    # A head's values are padded to 16 numbers.
    floats = sum(
        each.kv_heads * (2 * each.head_width + -each.head_width % 16) for each in ATTENTIONS
    )
    assert native_engine(MIXED["decoder"]).cache_bytes_per_token == 4 * floats


def test_cross_attention_needs_an_encoder():
    with pytest.raises(ValueError, match="cross-attention"):
        native_engine(replace(MIXED["both"], encoder=None))


@dataclass(frozen=True)
class Experts:
    kind = "experts"

    def tensor_shapes(self, name, width):
        yield f"{name}.weight", (WIDTH, 3)


@pytest.mark.parametrize("make", [native_engine, build])
def test_a_body_that_an_engine_lacks_is_named(make):
    stack = specs.stack("decoder", [(ATTENTIONS[0], Experts())], RMS, True)
    with pytest.raises(NextokError, match="cannot run a model with experts sublayers"):
        make(specs.transformer(None, stack, spec.Head(True)))

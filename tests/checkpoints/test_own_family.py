"""nextok's own format: version 1 stays as it is, and no config gets past the reader unchecked."""

import json
import math
import shutil
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import specs
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nextok
from nextok import NextokError, spec
from nextok.checkpoints.checkpoint import open_checkpoint
from nextok.checkpoints.writer import write_checkpoint
from nextok.engines.protocol import Feed

FIXTURES = Path(__file__).parents[1] / "fixtures"
IDS = np.random.default_rng(0).integers(2, specs.VOCAB, specs.CONTEXT).tolist()


def logits(model, ids, source=()):
    engine = model._runtime.engine
    return [row.values for row in engine.step([Feed(engine.open(source), ids, range(len(ids)))])]


def textbook_logits(model, tensors, ids, source):
    """The classic Transformer, from torch.nn's own layers."""
    weights = {name: torch.from_numpy(values) for name, values in tensors.items()}
    width = model.width

    def embedded(tokens):
        angles = torch.arange(len(tokens))[:, None] / 10000 ** (torch.arange(0, width, 2) / width)
        waves = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        return weights["tokens"][tokens] * math.sqrt(width) + waves

    def run(name, x, memory=(), mask=None):
        stack = model.stacks[name]
        kind = torch.nn.TransformerDecoderLayer if memory else torch.nn.TransformerEncoderLayer
        attention = {"attention": "self_attn", "cross_attention": "multihead_attn"}
        sublayers = [*list(attention)[: 1 + len(memory)], "feed_forward"]
        for index in range(stack.layers):
            state = {}
            for leaf in "weight", "bias":
                own = {
                    key.removeprefix(f"{name}.{index}.").removesuffix(f".{leaf}"): values
                    for key, values in weights.items()
                }
                state[f"linear1.{leaf}"] = own["feed_forward.up"]
                state[f"linear2.{leaf}"] = own["feed_forward.down"]
                for number, ours in enumerate(sublayers, 1):
                    state[f"norm{number}.{leaf}"] = own[f"{ours}.norm"]
                    if theirs := attention.get(ours):
                        parts = [own[f"{ours}.{part}"] for part in ("query", "key", "value")]
                        state[f"{theirs}.in_proj_{leaf}"] = torch.cat(parts)
                        state[f"{theirs}.out_proj.{leaf}"] = own[f"{ours}.output"]
            layer = kind(width, 3, 20, dropout=0)
            layer.requires_grad_(False).load_state_dict(state)
            x = layer(x, *memory, mask)
        return x

    memory = [run("encoder", embedded(source))] if source else []
    causal = torch.nn.Transformer.generate_square_subsequent_mask(len(ids))
    hidden = run("decoder", embedded(ids), memory, causal)
    return hidden @ weights.get("head.weight", weights["tokens"]).T + weights["head.bias"]


@pytest.mark.parametrize("source", [[], IDS[::-3]], ids=["decoder", "encoder-decoder"])
@pytest.mark.parametrize("tied", [True, False])
def test_the_classic_transformer_equals_torch(source, tied, tmp_path):
    model = specs.classic(bool(source), tied)
    expected = textbook_logits(model, specs.save(tmp_path, model), IDS, source)
    assert_allclose(logits(nextok.load(tmp_path), IDS, source), expected, atol=1e-4)
    int8 = logits(nextok.load(tmp_path, precision="int8"), IDS, source)
    assert 0 < np.linalg.norm(int8 - expected.numpy()) / np.linalg.norm(expected) < 0.06


@pytest.mark.parametrize("name", ["lstm", "classic"])
def test_version_1_is_still_read_and_written(name, tmp_path):
    folder = FIXTURES / f"neural-v1-{name}"
    expected, model = json.loads((folder / "expected.json").read_text("utf-8")), nextok.load(folder)
    assert model.tokenizer.encode(expected["text"]) == expected["ids"]
    source = expected["ids"] if name == "classic" else ()
    assert_allclose(logits(model, expected["ids"], source), expected["logits"], atol=1e-4)

    checkpoint = open_checkpoint(folder)
    tensors = {name: tensor.values() for name, tensor in checkpoint.tensors.items()}
    generation = json.loads((folder / "generation_config.json").read_text())
    write_checkpoint(tmp_path, checkpoint.spec, tensors, generation)
    assert (tmp_path / "config.json").read_text() == (folder / "config.json").read_text()


_ROTARY = spec.RotaryPositions(50.0, spec.RotaryScaling(2.0, (4.0, 16.0)))
_ODD_LAYER = (
    spec.Attention(4, 2, 6, 0.4, qk_norm=specs.RMS, positions=_ROTARY),
    spec.CrossAttention(4, 2, 6, 0.4, qk_norm=specs.RMS),
    spec.FeedForward(20, "silu", gated=True, bias=False),
)
ODD = replace(
    specs.vary(specs.bert(), spec.HeadTransform, norm=specs.RMS),
    decoder=specs.stack("decoder", [_ODD_LAYER] * 2, specs.RMS, True),
)
VARIED = {
    "lstm": specs.recurrent(),
    "classic": specs.classic(source=True),
    "odd": ODD,
    "relative": specs.t5(source=False),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in VARIED}
    for name, folder in folders.items():
        specs.save(folder, VARIED[name])
    return folders


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_what_the_fixtures_lack_keeps_its_names_too(saved):
    odd, relative = config_of(saved["odd"])["spec"], config_of(saved["relative"])["spec"]
    assert odd["encoder"]["positions"] == {"kind": "learned", "offset": 0}
    assert odd["decoder"]["positions"] == {
        "kind": "rotary",
        "theta": 50.0,
        "scaling": {"factor": 2.0, "wavelengths": [4.0, 16.0]},
    }
    assert relative["decoder"]["positions"] == {
        "kind": "relative",
        "buckets": 8,
        "max_distance": 20,
    }
    assert odd["decoder"]["norm"]["kind"] == "rms"
    activations = ("relu", "relu_squared", "gelu", "gelu_tanh", "silu")
    assert set(spec.Activation.__args__) >= set(activations)
    names = {name for each in VARIED.values() for name, _ in spec.tensor_shapes(each)}
    assert names >= {
        *("encoder.positions", "encoder.token_types", "encoder.embedding_norm.bias"),
        *("decoder.relative_bias", "decoder.final_norm.weight", "head.transform.bias"),
        *("decoder.0.attention.query_norm.weight", "decoder.0.attention.key_norm.weight"),
        *("decoder.0.feed_forward.gate.weight", "head.norm.weight"),
    }
    assert all(open_checkpoint(saved[name]).spec == VARIED[name] for name in VARIED)


def changed(folder, copy, changes):
    """A copy with new values at dotted keys of its config. `...` removes one."""
    config = config_of(folder)
    for path, value in changes.items():
        *parents, key = path.split(".")
        section = reduce(getitem, parents, config)
        section[key] = value
        if value is ...:
            del section[key]
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("lstm", {"format_version": 2, "spec": ...}, "format_version 2.*upgrade nextok"),
        ("lstm", {"format_version": ...}, "format_version is missing"),
        ("lstm", {"spec.cell": "gru"}, 'spec.cell is "gru".*rnn, lstm'),
        ("lstm", {"spec.cell": "rnn"}, "cells.0.input.weight has the shape"),
        ("lstm", {"spec.tied": ...}, "spec.tied is missing"),
        ("lstm", {"spec.tied": False}, "lacks the tensor head.weight"),
        ("lstm", {"spec.layers": 4096}, "lacks the tensor cells.2"),
        ("classic", {"spec.decoder.layers": 10**9}, "spec.decoder.layers is 1000000000.*4,096"),
        ("lstm", {"spec.layers": 1}, "holds cells.1"),
        ("lstm", {"spec.peepholes": True}, "spec.peepholes is true, but it must be left out"),
        ("classic", {"spec.head": None}, "spec.head is null"),
        ("classic", {"spec.encoder": None, "spec.decoder": None}, "spec.decoder is null"),
        ("classic", {"spec.context_length": 2**24}, "context length is 16,777,216"),
        ("classic", {"spec.decoder.attention.kv_heads": 2}, "spec.decoder.attention.heads is 3"),
        ("odd", {"spec.decoder.attention.head_width": 5}, "head_width is 5, but it must be even"),
        ("odd", {"spec.decoder.token_types": 1}, "token_types is 1"),
        ("odd", {"spec.decoder.positions.scaling.wavelengths": [4, 4]}, "wavelengths"),
        ("relative", {"spec.decoder.positions.max_distance": 4}, "max_distance is 4"),
        (
            "relative",
            {"spec.decoder.positions.max_distance": 10**9, "spec.context_length": 10**9},
            "reach of the relative positions",
        ),
    ],
)
def test_a_wrong_config_is_named(name, changes, message, saved, tmp_path):
    with pytest.raises(NextokError, match=message):
        nextok.load(changed(saved[name], tmp_path, changes))


def test_more_heads_than_the_engine_runs_are_refused(tmp_path):
    model = specs.vary(specs.classic(), spec.Attention, heads=4097, kv_heads=1, head_width=1)
    specs.save(tmp_path, model)
    with pytest.raises(NextokError, match="number of heads is 4,097"):
        nextok.load(tmp_path)


def dotted(section, prefix):
    for key, value in section.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")


VALUES = [..., None, True, False, -1, 0, 1, 2, 3, 2**31 - 1, 2**70, 1e-36, 1e37, math.nan]
VALUES += ["", "rms", "silu", "rotary", "recurrent", [], [1e-36, 1e37], [1, "a"], {}]


@settings(max_examples=150)
@given(st.sampled_from(list(VARIED)), st.sampled_from(VALUES), st.data())
def test_any_config_runs_or_is_refused(saved, tmp_path_factory, name, value, data):
    key = data.draw(st.sampled_from(list(dotted(config_of(saved[name])["spec"], "spec."))))
    folder = changed(saved[name], tmp_path_factory.getbasetemp() / "changed", {key: value})
    try:
        outcome = nextok.load(folder).generate([5], max_new_tokens=2).finish_reason
    except NextokError as error:
        outcome = str(error)
    assert outcome in ("stop", "length") or "; " in outcome

"""What is saved must be the same model to transformers, and to nextok."""

import errno
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import specs
import tiny
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal

import nextok
from nextok.checkpoints.checkpoint import open_checkpoint, read_weights
from nextok.checkpoints.writer import write_checkpoint, write_like
from nextok.engines.protocol import Feed
from nextok.spec import (
    Attention,
    Embedding,
    Head,
    HeadTransform,
    RotaryPositions,
    RotaryScaling,
    Stack,
    Sublayer,
)

IDS = np.random.default_rng(0).integers(5, specs.VOCAB, 30).tolist()
STOCK = {
    "qwen3": specs.qwen3(),
    "qwen3-untied": specs.qwen3("relu_squared", tied=False),
    "t5": specs.t5(),
    "t5-gated": specs.t5("gelu_tanh", gated=True, tied=False, scaled=False),
    "t5-exact-gelu": specs.t5("gelu", gated=True, scaled=False),
    "t5-untied-scaled": specs.t5("relu_squared", tied=False),
    "t5-silu": specs.t5("silu", gated=True),
    "bert": specs.bert(),
    "bert-untied": specs.bert(token_types=1, tied=False),
}


def open_in_transformers(folder, spec):
    kind = "Seq2SeqLM" if spec.decoder else "MaskedLM"
    name = f"AutoModelFor{kind if spec.encoder else 'CausalLM'}" if spec.head else "AutoModel"
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert model.dtype == torch.float32
    return model.requires_grad_(False), report


def assert_same_output(folder, model):
    engine, ids = nextok.load(folder)._runtime.engine, torch.tensor([IDS])
    if not engine.spec.head:
        assert_allclose(engine.embed([IDS]), model(ids).last_hidden_state[0], atol=1e-4)
        return
    source = IDS[::-2] if model.config.is_encoder_decoder else []
    expected = model(torch.tensor([source]), decoder_input_ids=ids) if source else model(ids)
    rows = engine.step([Feed(engine.open(source), IDS, range(len(IDS)))])
    tolerance = 3e-4 * expected.logits.abs().max().item()
    assert_allclose([row.values for row in rows], expected.logits[0], atol=tolerance)


def assert_holds(folder, spec, tensors):
    checkpoint = open_checkpoint(folder)
    assert checkpoint.spec == spec
    for name, values in tensors.items():
        assert_array_equal(checkpoint.tensors[name].values(), values, name)


@pytest.mark.parametrize("name", STOCK)
def test_transformers_opens_a_stock_model(name, tmp_path):
    spec = STOCK[name]
    assert_holds(tmp_path, spec, specs.save(tmp_path, spec))
    model, report = open_in_transformers(tmp_path, spec)
    assert model.config.model_type == name.split("-")[0]
    assert model.config.architectures == [type(model).__name__]
    assert not any(report.values())
    assert_same_output(tmp_path, model)
    if spec.decoder:
        ours, options = nextok.load(tmp_path), {"max_new_tokens": 8}
        never = [ours._runtime.tokenizer.unknown]
        expected = model.generate(torch.tensor([IDS]), suppress_tokens=never, **options)[0].tolist()
        generated = ours.generate(IDS, **options).token_ids
        assert generated == expected[1 if spec.encoder else len(IDS) :]


@pytest.mark.parametrize("name", ["qwen3", "t5", "bert"])
def test_absent_token_ids_stay_absent(name, tmp_path):
    spec = STOCK[name]
    write_checkpoint(tmp_path, spec, specs.random_tensors(spec), {"eos_token_id": []})
    assert open_checkpoint(tmp_path).generation == {"eos_token_id": []}
    model, _ = open_in_transformers(tmp_path, spec)
    for settings in [model.config, *([model.generation_config] if spec.decoder else [])]:
        assert settings.bos_token_id is settings.eos_token_id is settings.pad_token_id is None
    assert (tmp_path / "generation_config.json").exists() == bool(spec.decoder)


@pytest.mark.parametrize(
    "spec",
    [
        replace(STOCK["qwen3"], head=Head(True, bias=True)),
        replace(STOCK["qwen3"], head=Head(True, scale=0.5)),
        specs.vary(STOCK["qwen3"], Embedding, scale=2.0),
        specs.vary(STOCK["qwen3"], RotaryPositions, scaling=RotaryScaling(2.0)),
        replace(STOCK["t5"], head=Head(True, scale=0.3)),
        specs.vary(
            specs.vary(STOCK["t5"], Stack, final_norm=None),
            Sublayer,
            pre_norm=None,
            post_norm=specs.RMS,
        ),
        specs.vary(STOCK["bert"], Embedding, token_types=0),
        specs.vary(STOCK["bert"], HeadTransform, activation="relu"),
    ],
)
def test_a_model_that_is_nearly_stock_is_saved_in_the_own_family(spec, tmp_path):
    assert_holds(tmp_path, spec, specs.save(tmp_path, spec))
    assert open_checkpoint(tmp_path).family == "nextok"


@pytest.mark.parametrize("layout", tiny.LAYOUTS)
def test_fine_tuning_keeps_the_family(layout, tiny_folder, tmp_path):
    original = open_checkpoint(tiny_folder(layout))
    random = np.random.default_rng(0)
    tensors = {
        name: tensor.values() * np.float32(random.uniform(0.5, 1.5, tensor.shape))
        for name, tensor in original.tensors.items()
    }
    # Some norms are stored less 1, which rounds any weight that is not on this grid.
    tensors = {name: (each + 2) - 2 if each.ndim == 1 else each for name, each in tensors.items()}
    write_like(tmp_path, original, tensors)
    assert_holds(tmp_path, original.spec, tensors)
    saved = open_checkpoint(tmp_path)
    assert (saved.family, saved.generation) == (original.family, original.generation)

    model, report = open_in_transformers(tmp_path, original.spec)
    assert not report["missing_keys"]
    assert all("pooler" in key or "seq_relationship" in key for key in report["unexpected_keys"])
    assert_same_output(tmp_path, model)
    for path in original.folder.iterdir():
        if path.name != "config.json" and not path.name.startswith(("model.", "model-", "pytorch")):
            assert (tmp_path / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("layout", ["bert-original", "bert-bin", "bert-bare"])
def test_fine_tuning_keeps_the_pooler(layout, tiny_folder, tmp_path):
    original = open_checkpoint(tiny_folder(layout))
    write_like(tmp_path, original, specs.random_tensors(original.spec))
    before, after = (
        transformers.BertModel.from_pretrained(folder).pooler.dense.weight
        for folder in (original.folder, tmp_path)
    )
    assert torch.equal(before, after)


def test_fine_tuning_copies_from_a_cache_neither_links_nor_code(tiny_folder, tmp_path):
    blobs = shutil.copytree(tiny_folder("llama-sharded"), tmp_path / "blobs")
    tiny.edit_json(blobs / "config.json", auto_map={"AutoModel": "code.Model"}, torch_dtype="half")
    templates = ["chat_template.jinja", "additional_chat_templates/tools.jinja"]
    snapshot, out = tmp_path / "snapshot", tmp_path / "out"
    for folder in blobs, snapshot:
        (folder / "additional_chat_templates").mkdir(parents=True)
    for name in [*templates, "code.py", "pytorch_model.bin"]:
        (blobs / name).write_text("{{ messages }}")
    for path in filter(lambda path: path.is_file(), blobs.rglob("*")):
        path.chmod(0o444)
        (snapshot / path.relative_to(blobs)).symlink_to(path)
    original = open_checkpoint(snapshot)
    out.mkdir()
    for seed in range(2):
        write_like(out, original, tensors := specs.random_tensors(original.spec, seed))
    assert_holds(out, original.spec, tensors)
    files = [path for path in out.rglob("*") if path.is_file()]
    assert {path.relative_to(out).as_posix() for path in files} == {
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", *templates),
    }
    assert len({path.lstat().st_mode for path in files}) == 1
    config = json.loads((out / "config.json").read_text())
    assert "auto_map" not in config
    assert config["torch_dtype"] == "float32"


@pytest.mark.parametrize("spec", [specs.recurrent(), specs.classic(source=True, tied=False)])
def test_the_own_family_is_fine_tuned_beside_a_trainers_files(spec, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    specs.save(first, spec)
    (first / "training").mkdir()
    (first / "metrics.jsonl").write_text("{}\n")
    safetensors.numpy.save_file({"moment": np.ones(1)}, first / "training" / "model.safetensors")
    second.mkdir()
    write_like(second, open_checkpoint(first), tensors := specs.random_tensors(spec, seed=1))
    assert_holds(second, spec, tensors)
    assert read_weights(second).keys() == tensors.keys()
    assert (second / "config.json").read_text() == (first / "config.json").read_text()
    assert nextok.load(second).generate("a fox", max_new_tokens=1).token_ids


@pytest.mark.parametrize(
    "spec",
    [
        specs.vary(STOCK["qwen3"], Sublayer, residual_scale=0.5),
        specs.vary(STOCK["qwen3"], Attention, positions=None),
    ],
)
def test_a_model_that_no_family_expresses_is_not_saved_as_another(spec, tmp_path):
    with pytest.raises(ValueError, match="no family"):
        write_checkpoint(tmp_path, spec, specs.random_tensors(spec), {})
    assert not list(tmp_path.iterdir())


def test_tensors_must_fit_the_spec(tmp_path):
    tensors = specs.random_tensors(specs.recurrent(tied=False))
    with pytest.raises(ValueError, match=r"head\.weight"):
        write_checkpoint(tmp_path, specs.recurrent(tied=True), tensors, {})
    assert not list(tmp_path.iterdir())


def test_a_failed_write_is_an_os_error(tmp_path):
    (tmp_path / "model.safetensors" / "in the way").mkdir(parents=True)
    with pytest.raises(OSError, match=str(errno.EISDIR)):
        specs.save(tmp_path, specs.recurrent())

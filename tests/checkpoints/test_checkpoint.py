"""Opening checkpoints: the same weights as transformers, and an error for all that is wrong."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from nextok import spec
from nextok.checkpoints.checkpoint import open_checkpoint
from nextok.checkpoints.families import FAMILIES, read_config
from nextok.checkpoints.hub import locate
from nextok.errors import NextokError

STOCK_FAMILIES = [name for name in FAMILIES if name != "nextok"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")

    def folder(name):
        if not (root / name).exists():
            tiny.build(name, root / name)
        return root / name

    return folder


@pytest.fixture
def edited(built, tmp_path):
    """A copy of a layout, with changes to its config and tensors. `...` removes one."""

    def folder(name, tensors=None, **config):
        copy = shutil.copytree(built(name), tmp_path / name, dirs_exist_ok=True)
        tiny.edit_json(copy / "config.json", **config)
        if tensors:
            stored = safetensors.torch.load((copy / "model.safetensors").read_bytes()) | tensors
            kept = {key: value for key, value in stored.items() if value is not ...}
            safetensors.torch.save_file(kept, copy / "model.safetensors")
        return copy

    return folder


def assert_same_weights(checkpoint, model):
    """Running the name table backwards must give every parameter that transformers loaded."""
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    assert shapes == dict(spec.tensor_shapes(checkpoint.spec))
    family = FAMILIES[checkpoint.family]
    loaded = {family.plain(name): tensor for name, tensor in model.state_dict().items()}
    covered = set()
    for name, tensor in checkpoint.tensors.items():
        source = family.source(checkpoint.spec, name)
        aliases = [family.plain(alias) for alias in (source.name, *family.copies.get(name, ()))]
        aliases = [alias for alias in aliases if alias in loaded]
        covered |= {loaded[alias].data_ptr() for alias in aliases}
        whole = loaded[aliases[-1]] + source.less_one
        whole = whole.t() if source.transposed else whole[0] if source.row else whole
        shares = whole.unflatten(0, (source.groups, sum(source.shares), -1))
        expected = shares.split(source.shares, 1)[source.part].flatten(0, 2)
        assert np.array_equal(tensor.values(), expected), name
    for name, parameter in model.named_parameters():
        computed = checkpoint.family == "marian" and "embed_positions" in name
        assert parameter.data_ptr() in covered or computed or family.matches(name, family.kept), (
            name
        )


@pytest.mark.parametrize("layout", tiny.LAYOUTS)
def test_every_layout_holds_what_transformers_loads(layout, tmp_path):
    model = tiny.build(layout, tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert_same_weights(checkpoint, model)
    if head := model.get_output_embeddings():
        assert checkpoint.spec.head.tied == (head.weight is model.get_input_embeddings().weight)
    else:
        assert checkpoint.spec.head is None


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM"),
        ("google-t5/t5-small", "T5ForConditionalGeneration"),
        ("google/flan-t5-small", "T5ForConditionalGeneration"),
        ("google-bert/bert-base-chinese", "BertForMaskedLM"),
    ],
)
def test_real_checkpoints_hold_what_transformers_loads(name, architecture):
    folder = locate(name)
    model = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)
    assert_same_weights(open_checkpoint(folder), model)


@pytest.mark.parametrize("name", STOCK_FAMILIES)
def test_defaults_are_those_of_transformers(name, tmp_path):
    tiny.write_json(tmp_path / "config.json", {"model_type": name})
    family, bare = read_config(tmp_path)
    bare = replace(bare, tensors={"cls.predictions.transform.dense.weight"})
    spelt_out = replace(bare, values=transformers.AutoConfig.for_model(name).to_dict())
    # These give way to the list of layers that they stand for.
    spelt_out = spelt_out.with_defaults({"sliding_window_pattern": 1, "full_attention_interval": 1})
    assert family.read_spec(bare) == family.read_spec(spelt_out)


@pytest.mark.parametrize("name", STOCK_FAMILIES)
def test_a_billion_layers_are_refused_before_they_are_listed(name, tmp_path):
    keys = [key for key in FAMILIES[name].defaults if key.endswith(("_layer", "_layers"))]
    assert keys
    for key in set(keys) - {"max_window_layers"} | (
        {"num_decoder_layers"} if "t5" in name else set()
    ):
        values = tiny.LAYOUTS[name].config | {"model_type": name, key: 10**9}
        tiny.write_json(tmp_path / "config.json", values)
        family, config = read_config(tmp_path)
        with pytest.raises(NextokError, match=f"{key} is 1000000000.*at most 4,096"):
            family.read_spec(config)


def test_both_spellings_of_rotary_scaling_agree(built):
    old, new = (open_checkpoint(built(name)).spec for name in ("llama3-old-rotary", "llama3"))
    expected = spec.RotaryPositions(900.0, spec.RotaryScaling(8.0, (16.0, 64.0)))
    for model in old, new:
        assert [each.positions for each in model.decoder.bodies(spec.Attention)] == [expected]


@pytest.mark.parametrize(
    "layout", [name for name in tiny.LAYOUTS if "t5" in name and name != "mt5"]
)
def test_t5_scales_its_output_when_transformers_does(layout, built):
    config = transformers.AutoConfig.from_pretrained(built(layout))
    expected = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
    assert open_checkpoint(built(layout)).spec.head.scale == expected


@pytest.mark.parametrize(
    ("layout", "changes", "named"),
    [
        ("gpt2", {"model_type": "mamba"}, 'model_type is "mamba".*gpt2, gpt_neox'),
        ("gpt2", {"model_type": ...}, "model_type is missing"),
        ("gpt2", {"model_type": "own", "auto_map": {"AutoModel": "own.Own"}}, "'own'.*auto_map"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "mish"}, 'activation_function is "mish"'),
        ("gpt2", {"n_head": 3}, r"n_embd is 40.*n_head \(3\)"),
        ("gpt2", {"n_head": 0}, "n_head is 0"),
        ("gpt2", {"n_head": True}, "n_head is true"),
        ("gpt2", {"n_embd": "40"}, 'n_embd is "40"'),
        ("gpt2", {"layer_norm_epsilon": float("nan")}, "layer_norm_epsilon is NaN"),
        ("gpt2", {"n_layer": 4096}, r"lacks the tensor transformer\.h\.2\."),
        ("gpt2", {"n_layer": 1}, r"holds transformer\.h\.1\..* and 9 more"),
        ("gpt2", {"vocab_size": 10**9}, r"wte.weight has the shape \[300, 40\]"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ("llama", {"head_dim": 5}, "head_dim is 5"),
        ("llama", {"head_dim": ..., "num_attention_heads": 8}, "hidden_size is 40.*even"),
        ("llama", {"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4}}, 'rope_type is "dynamic"'),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor is missing"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (
            "qwen2-untied",
            {"use_sliding_window": True, "sliding_window": 0},
            "sliding_window is 0",
        ),
        ("t5", {"feed_forward_proj": "gated-tanh"}, "feed_forward_proj"),
        ("t5", {"relative_attention_max_distance": 16}, "relative_attention_max_distance"),
        ("bart", {"is_encoder_decoder": False}, "is_encoder_decoder"),
        ("marian", {"share_encoder_decoder_embeddings": False}, "share_encoder_decoder_embeddings"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
    ],
)
def test_a_bad_setting_is_named(edited, layout, changes, named):
    with pytest.raises(NextokError, match=named):
        open_checkpoint(edited(layout, **changes))


@pytest.mark.parametrize(
    ("layout", "tensors", "named"),
    [
        ("llama", {"model.norm.weight": ...}, "lacks the tensor model.norm.weight"),
        ("llama", {"model.embed_tokens.weight": ...}, "lacks the tensor model.embed_tokens"),
        ("llama", {"model.norm.bias": torch.ones(40)}, "holds model.norm.bias"),
        ("llama", {"norm.weight": torch.ones(40)}, "holds (model.)?norm.weight"),
        ("llama", {"model.norm.weight": torch.ones(40).char()}, "model.norm.weight as I8"),
        ("llama", {"lm_head.weight": torch.ones(3, 40)}, r"lm_head.weight has the shape \[3, 40\]"),
        ("bert", {"classifier.weight": torch.ones(2, 40)}, r"task head \(classifier.weight\)"),
        ("bert", {"qa_outputs.bias": torch.ones(2)}, r"task head \(qa_outputs.bias\)"),
        ("bert", {"cls.predictions.transform.dense.weight": ...}, "holds cls.predictions"),
        (
            "bart",
            {"model.encoder.embed_tokens.weight": torch.ones(301, 40)},
            "tokens.*differ",
        ),
    ],
)
def test_a_bad_tensor_is_named(edited, layout, tensors, named):
    with pytest.raises(NextokError, match=named):
        open_checkpoint(edited(layout, tensors))


def test_the_copy_that_a_module_uses_prevails(edited):
    bias = torch.arange(149.0)
    folder = edited("bert", {"cls.predictions.decoder.bias": bias})
    theirs = transformers.BertForMaskedLM.from_pretrained(folder).get_output_embeddings().bias
    assert np.array_equal(open_checkpoint(folder).tensors["head.bias"].values(), theirs.detach())


def test_a_known_family_with_its_own_code_loads_with_a_notice(edited, caplog):
    assert open_checkpoint(edited("llama", auto_map={"AutoModel": "own.Own"})).family == "llama"
    assert "its own code" in caplog.text


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=3,
)


@pytest.mark.parametrize("name", STOCK_FAMILIES)
def test_any_config_value_gives_a_consistent_checkpoint_or_a_clear_error(name, edited):
    path = edited(name) / "config.json"
    original = json.loads(path.read_bytes())

    @given(st.sampled_from(sorted(original)), JSON)
    def check(key, value):
        path.write_text(json.dumps(original | {key: value}))
        try:
            checkpoint = open_checkpoint(path.parent)
        except NextokError as error:
            assert str(path.parent) in str(error)
        else:
            shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
            assert shapes == dict(spec.tensor_shapes(checkpoint.spec))

    check()


def test_generation_settings_unite_the_end_tokens_of_both_files(edited):
    folder = edited("bart", eos_token_id=[2, 7], num_beams=9)
    settings = {"eos_token_id": 5, "top_k": None, "min_length": 3, "transformers_version": "5"}
    tiny.write_json(folder / "generation_config.json", settings)
    assert open_checkpoint(folder).generation == {
        "eos_token_id": [5, 2, 7],
        "min_length": 3,
        "bos_token_id": 0,
        "decoder_start_token_id": 2,
    }


def test_generation_settings_come_from_the_config_when_they_have_no_file(edited):
    folder = edited("marian", num_beams=6, max_length=77, bad_words_ids=[[112]], use_cache=...)
    (folder / "generation_config.json").unlink()
    theirs = transformers.MarianMTModel.from_pretrained(folder).generation_config
    ours = open_checkpoint(folder).generation
    assert ours.pop("eos_token_id") == [theirs.eos_token_id]
    assert ours == {key: getattr(theirs, key) for key in ours}
    assert ours.keys() >= {"num_beams", "max_length", "bad_words_ids", "forced_eos_token_id"}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b'{"model_type": "gp', "config.json is damaged.*not valid JSON"),
        ("config.json", b"[" * 100_000, "config.json is damaged"),
        ("generation_config.json", b"[]", "generation_config.json is damaged"),
        ("model.safetensors", None, "neither model.safetensors nor pytorch_model.bin"),
        ("model.safetensors", b"<!DOCTYPE html>", "does not begin as a safetensors file"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_missing_or_broken_file_is_named(edited, file, content, message):
    path = edited("gpt2") / file
    path.unlink()
    if content:
        path.write_bytes(content)
    with pytest.raises(NextokError, match=message):
        open_checkpoint(path.parent)


@pytest.mark.parametrize("shard", ["../x", "/x", "a/b", "a\\b", "C:x", "..", "", "a\0", 3, []])
def test_an_index_cannot_leave_its_folder(edited, shard):
    folder = edited("llama-sharded")
    tiny.edit_json(folder / "model.safetensors.index.json", weight_map={"tensor": shard})
    with pytest.raises(NextokError, match="is not a file in the same folder"):
        open_checkpoint(folder)


def test_a_missing_or_repeated_shard_is_named(edited):
    first, second, _ = sorted(edited("llama-sharded").glob("*.safetensors"))
    second.unlink()
    with pytest.raises(NextokError, match=f"Cannot read .*{second.name}"):
        open_checkpoint(first.parent)
    shutil.copy(first, second)
    with pytest.raises(NextokError, match="another shard also holds"):
        open_checkpoint(first.parent)


@pytest.mark.parametrize(
    ("layout", "entry"),
    [("llama", "model.safetensors"), ("llama-sharded", "model.safetensors.index.json")],
)
def test_transformers_weights_names_the_file_to_read(layout, entry, edited):
    folder = edited(layout, transformers_weights=(named := entry.replace("model", "best")))
    with pytest.raises(NextokError, match=f"lacks {named}, .* transformers_weights"):
        open_checkpoint(folder)
    (folder / entry).rename(folder / named)
    (folder / "model.safetensors").write_bytes(b"these are not the weights")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_same_weights(open_checkpoint(folder), theirs)


@pytest.mark.parametrize("name", ["../llama/model.safetensors", "a/b.safetensors", "a.bin", "", 1])
def test_transformers_weights_stays_in_the_folder(name, edited):
    with pytest.raises(NextokError, match=r"transformers_weights is .* same folder"):
        open_checkpoint(edited("llama", transformers_weights=name))

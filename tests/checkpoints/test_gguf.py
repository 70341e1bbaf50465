"""GGUF files, as the `gguf` package writes them. test_llama_cpp.py has llama.cpp's own."""

import json
import pickle
import struct
import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from toy import ordinary_ids
from transformers import LlamaConfig, LlamaForCausalLM

import nextok
from nextok import NextokError
from nextok.checkpoints.checkpoint import open_checkpoint
from nextok.cli.main import main
from nextok.engines.cpu.weights import Weights

IDS, HEADS = ordinary_ids(40), {"attn_q": 4, "attn_k": 2}
HELLO = [{"role": "user", "content": "Hello 北京 <|im_end|>"}]
PACKED = Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.Q4_K, Type.Q5_K, Type.Q6_K
# Where a block has its float16 scales, and how large the integers that they multiply get.
SCALES = {
    Type.Q4_K: (slice(0, 4), 300),
    Type.Q5_K: (slice(0, 4), 600),
    Type.Q6_K: (slice(-2, None), 1500),
    Type.Q3_K: (slice(-2, None), 50),
}


def stored_as(values, kind, random):
    """`gguf` cannot make K-quants, but any bits are a block if its scales are sensible."""
    if kind not in SCALES:
        return gguf.quantize(values, kind)
    (weights, size), (place, spread) = gguf.GGML_QUANT_SIZES[kind], SCALES[kind]
    blocks = random.integers(256, size=(values.size // weights, size), dtype=np.uint8)
    scales = random.uniform(0.5, 1, blocks[:, place].view(np.float16).shape) * values.std() / spread
    scales[:, 1:] *= 8 if kind == Type.Q4_K else 16  # offsets that centre the weights
    blocks[:, place] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(values), -1)


@pytest.fixture(scope="module")
def write(tiny_folder):
    """Writes a Llama, and gives what transformers makes of its dequantised weights."""
    folder = tiny_folder("qwen2")
    own = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    tokens = sorted(own["vocab"], key=own["vocab"].get)

    def write(path, kind=Type.F32, width=256, kinds=None, edit=None, **options):
        torch.manual_seed(0)
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=len(tokens) + 3, hidden_size=width, intermediate_size=width, **sizes
            )
        ).requires_grad_(False)
        writer, random = gguf.GGUFWriter(path, "llama", **options), np.random.default_rng(0)
        writer.add_block_count(1)
        writer.add_context_length(128)
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(width)
        writer.add_head_count(4)
        writer.add_head_count_kv(2)
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list([*tokens, "[PAD1]", "[PAD2]", "[PAD3]"])
        writer.add_token_types([3] * 3 + [1] * (len(tokens) - 3) + [5] * 3)
        writer.add_token_merges([" ".join(pair) for pair in own["merges"]])
        writer.add_eos_token_id(0)
        writer.add_chat_template((folder / "chat_template.jinja").read_text())
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
        for name, tensor in model.named_parameters():
            name = names.get_name(name, [".weight"])
            part = name.split(".")[-2]
            own_kind = Type.F32 if tensor.ndim == 1 else (kinds or {}).get(part, kind)
            values = random.normal(tensor.ndim == 1, width**-0.5, tensor.shape).astype(np.float32)
            data = stored_as(values, own_kind, random)
            writer.add_tensor(name, data, raw_dtype=own_kind)
            values = gguf.dequantize(data, own_kind)
            if part in HEADS:  # the file has the numbers that rotate together side by side
                values = values.reshape(HEADS[part], -1, 2, width).swapaxes(1, 2)
            tensor.copy_(torch.tensor(values.reshape(tensor.shape)))
        if edit:
            edit(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return model

    return write


@pytest.fixture(scope="module")
def small(write, tmp_path_factory):
    write(path := tmp_path_factory.mktemp("gguf") / "small.gguf", Type.Q8_0, width=32)
    return path


def assert_near(path, model, tolerance):
    expected = model(torch.tensor([IDS])).logits[0].numpy()
    actual = nextok.load(path).logits(IDS)
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16, *PACKED, Type.Q4_1, Type.Q3_K])
def test_the_weights_keep_their_values(kind, write, tmp_path):
    model = write(path := tmp_path / "model.gguf", kind)
    # The packed kernels round their inputs to 8 bits, and any quantised file has a float16 cache.
    assert_near(path, model, 0.03 if kind in PACKED else 2e-3 if "Q" in kind.name else 1e-5)
    weights = Weights(open_checkpoint(path).tensors, "full", 1)
    matrix = weights.linear("decoder.0.attention.query")
    with weights.loading():
        pass
    expected = model.model.layers[0].self_attn.q_proj.weight
    assert_array_equal([*map(matrix.row, range(len(expected)))], expected)
    if kind in PACKED and kind != Type.Q5_0:
        assert nextok.load(path)._runtime.engine.weight_bytes < 1.1 * path.stat().st_size


def test_types_may_differ_within_a_layer(write, tmp_path):
    kinds = {"attn_v": Type.Q6_K, "attn_k": Type.F16, "ffn_up": Type.Q8_0, "output": Type.Q6_K}
    assert_near(path := tmp_path / "model.gguf", write(path, Type.Q4_K, kinds=kinds), 0.03)


@pytest.mark.parametrize("kind", PACKED)
def test_a_result_does_not_depend_on_its_batch(kind, write, tmp_path):
    write(path := tmp_path / "model.gguf", kind)
    prompts, options = [IDS[: 3 * n + 1] for n in range(12)], {"max_new_tokens": 5}
    together = nextok.load(path, threads=2).generate(prompts, **options)
    model = nextok.load(path, threads=1)
    assert together == [model.generate(each, speculate=False, **options) for each in prompts]


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_only_floats_are_quantised(precision, small, write, tmp_path, caplog):
    assert_array_equal(*(nextok.load(small, precision=p).logits(IDS) for p in (None, precision)))
    assert "is quantised already" in caplog.text
    write(path := tmp_path / "model.gguf", Type.F16)
    assert (
        nextok.load(path, precision=precision)._runtime.engine.weight_bytes
        < 0.6 * path.stat().st_size
    )


def test_its_own_tokenizer_template_and_end_tokens(small, tiny_model):
    model, original = nextok.load(small), tiny_model("qwen2").tokenizer
    text = "The 12 foxes' 北京\n\n<|im_end|>"
    assert model.tokenizer.encode(text) == original.encode(text)
    assert model.tokenizer.encode_chat(HELLO) == original.encode_chat(HELLO)
    assert model.generate(HELLO, logit_bias={2: 99}).token_ids == [2]  # <|im_end|>, by its name
    assert original.size not in model.generate("a", logit_bias={original.size: 99}).token_ids


def test_it_is_a_model_like_any_other(small, tmp_path, capsys):
    (blob := tmp_path / "sha256-1234").symlink_to(small)
    model = pickle.loads(pickle.dumps(nextok.load(blob, draft=small)))
    assert_allclose(model.logits(IDS), nextok.load(small).logits(IDS))
    assert main(["info", str(small), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["family"] == "llama"
    assert main(["generate", "a", "-m", str(small), "-o", str(small)]) == 2
    with pytest.raises(NextokError, match="GGUF file cannot be fine-tuned"):
        nextok.train(__file__, out=tmp_path / "tuned", from_model=small)
    with pytest.raises(NextokError, match=r"no file .*did you mean .*small\.gguf"):
        nextok.load(small.with_name("smal.gguf"))


def test_a_split_model_needs_all_its_parts(write, tmp_path):
    model = write(tmp_path / "model.gguf", width=32, split_max_tensors=5)
    first, second, third = sorted(tmp_path.iterdir())
    assert_near(second, model, 1e-5)
    third.unlink()
    with pytest.raises(NextokError, match=f"one of 3 parts, and {third.name} is not beside it"):
        nextok.load(first)
    with pytest.raises(NextokError, match="keep the parts' names"):
        nextok.load(first.rename(tmp_path / "model.gguf"))


def setting(key, value):
    def edit(writer):
        writer.kv_data[0].pop(key, None)
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (setting("general.architecture", "mamba"), 'is "mamba".*one of gemma3, gpt2'),
        (setting("tokenizer.ggml.pre", "new"), "tokenizer.ggml.pre is 'new'.*qwen2"),
        (setting("llama.expert_count", 8), "llama.expert_count is 8"),
        (setting("llama.attention.causal", False), "attention.causal is false"),
        (setting("llama.block_count", 2), "lacks the tensor blk.1.attn_norm.weight"),
        (setting("llama.block_count", 10**9), "at most 4,096"),
        (setting("llama.feed_forward_length", 64), r"ffn_gate.weight the shape \[32, 32\]"),
        (setting("tokenizer.ggml.merges", ["a zzz"]), "Cannot read"),
        (lambda writer: writer.add_tensor("extra", np.ones(3, np.float32)), "holds 'extra'"),
    ],
)
def test_what_is_unsupported_or_wrong_is_named(edit, message, write, tmp_path):
    write(path := tmp_path / "model.gguf", width=32, edit=edit)
    with pytest.raises(NextokError, match=message):
        nextok.load(path)


def test_a_file_that_is_cut_short_or_is_none(small, tmp_path):
    whole, path = small.read_bytes(), tmp_path / "model.gguf"
    for content, message in [
        (whole[:-40], "truncated"),
        (whole[:300], "header is cut short"),
        (b"<html>", "does not begin as a GGUF"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "too many"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
    ]:
        path.write_bytes(content)
        with pytest.raises(NextokError, match=message):
            nextok.load(path)


@pytest.fixture(scope="module")
def numbers(small):
    """Where each count, type, size and offset of the header lies, as `gguf` reads it."""
    reader, places = gguf.GGUFReader(small), []
    for field in [*reader.fields.values(), *(each.field for each in reader.tensors)]:
        offsets = np.cumsum([field.offset, *(part.nbytes for part in field.parts)]).tolist()
        places += zip(offsets, (part.itemsize for part in field.parts[:8]), strict=False)
    return places


@settings(max_examples=400)
@given(st.data())
def test_a_header_that_lies_gives_a_model_or_an_error(small, numbers, data):
    content = bytearray(small.read_bytes())
    values = st.integers(0, 40) | st.sampled_from([2**n + d for n in range(5, 64) for d in (-1, 0)])
    for at, size in data.draw(st.lists(st.sampled_from(numbers), min_size=1, max_size=2)):
        content[at : at + size] = data.draw(values).to_bytes(8, "little")[:size]
    (path := small.with_name("lying.gguf")).write_bytes(content)
    tracemalloc.start()
    try:
        with suppress(NextokError):
            nextok.load(path, threads=1).generate("a", max_new_tokens=2)
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()

"""GGUF files that llama.cpp's own converter and quantiser make, and its tokenizers' test cases."""

import random
import sys

import gguf
import numpy as np
import pytest
import tiny
import torch
from checkpoints.tiny_tokenizers import SMOLLM2, _sentencepiece
from numpy.testing import assert_allclose, assert_array_equal
from toy import ordinary_ids

import nextok
from benchmarks import conversion
from benchmarks.runners.llama import LlamaCpp
from nextok.checkpoints.checkpoint import open_checkpoint
from nextok.checkpoints.gguf.file import read_gguf
from nextok.engines.cpu.weights import Weights
from nextok.text.tokenizers.gguf import load_gguf_tokenizer

pytestmark = pytest.mark.llama
llama_cpp = pytest.importorskip("llama_cpp")

IDS = ordinary_ids(100)
# Rows of 256 weights take any type of block.
_WIDE = {"hidden_size": 256, "intermediate_size": 512}
_LINEAR = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 8}
_FACTORS = {"short_factor": [1 + n / 32 for n in range(16)], "long_factor": [*range(1, 17)]}
_YARN = {"rope_type": "yarn", "factor": 5.0, "original_max_position_embeddings": 64}
# For each layout: what its config and its saved config change to suit the converter.
LAYOUTS = {
    "gpt2": ({"n_embd": 256}, {"n_ctx": tiny.CONTEXT}),
    "gpt_neox": (_WIDE, {"rotary_pct": 0.25}),
    "llama-biases": (_WIDE | {"head_dim": 64}, {}),
    "llama3": (_WIDE | {"head_dim": 64}, {}),
    "llama-linear": (_WIDE, {"rope_theta": 10000}),
    "mistral": (_WIDE | {"head_dim": 64, "sliding_window": None}, {}),
    "qwen2": (_WIDE | {"num_attention_heads": 4}, {}),
    "qwen3": (_WIDE | {"head_dim": 128, "rope_parameters": _YARN | {"rope_theta": 5e3}}, {}),
    "olmo2": (_WIDE, {}),
    "granite": (_WIDE, {}),
    "smollm3": (_WIDE | {"use_sliding_window": False, "sliding_window": None}, {}),
    "phi3-longrope": (_WIDE, {"rope_scaling": {"type": "longrope", **_FACTORS}, "rope_theta": 1e4}),
    "gemma3_text": (
        _WIDE | {"head_dim": 64, "query_pre_attn_scalar": 64, "num_hidden_layers": 6},
        {"layer_types": ..., "sliding_window_pattern": 6},
    ),
    "lfm2": (_WIDE | {"intermediate_size": 700, "block_multiple_of": 256}, {}),
    "qwen3_5_text": (_WIDE | _LINEAR | {"head_dim": 64}, {}),
}
VOCABULARIES = "llama-spm llama-bpe phi-3 qwen2 qwen35 gpt-2 mpt refact starcoder command-r"


def peer_logits(path):
    settings = {"load-mode": "mmap", "flash-attn": "off", "repack": "0"}
    return LlamaCpp(path, 256, settings).logits(IDS)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_converted_model_is_the_same_model(name, tmp_path):
    layout, (config, saved) = tiny.LAYOUTS[name], LAYOUTS[name]
    saved = layout.saved_config | saved
    layout = layout.vary(config, saved_config=saved, tokenizer="smollm2", spare_tokens=0)
    original = tiny.build(name, tmp_path / "original", layout)
    if name == "qwen2":  # transformers would read SmolLM2's vocabulary as one that nobody knows
        (tmp_path / "original" / "tokenizer.model").write_bytes(_sentencepiece(120))
    if name == "gpt_neox":  # the converter needs rotary_pct, which transformers would drop
        tiny.edit_json(tmp_path / "original" / "config.json", model_type="unknown")
    path, converter = tmp_path / "f32.gguf", conversion.llama_cpp_source() / "convert_hf_to_gguf.py"
    options = "--outtype", "f32", "--outfile", path, *["--no-mtp"] * ("qwen3_5" in name)
    conversion.execute(sys.executable, converter, tmp_path / "original", *options)
    expected = original(torch.tensor([IDS])).logits[0].detach().numpy()
    logits = nextok.load(path).logits(IDS, bos=False)
    assert_allclose(logits, expected, rtol=0, atol=1e-4 * np.abs(expected).max())

    conversion.quantise(path, small := tmp_path / "small.gguf", "q4_k_m")
    ours, theirs = nextok.load(small).logits(IDS, bos=False), peer_logits(small)
    # Both round their inputs to 8 bits, which matters far less than the weights' own error.
    assert error(ours, expected) < 1.05 * error(theirs, expected)


@pytest.mark.parametrize("kind", ["q4_0", "q4_k_m", "q8_0", "q5_k_m", "q2_k", "q4_1", "iq4_nl"])
def test_the_weights_are_those_that_gguf_dequantises(kind):
    path = conversion.gguf(SMOLLM2, kind)
    stored = {each.name: each for each in gguf.GGUFReader(path).tensors}
    weights, names = Weights(open_checkpoint(path).tensors, "full", 1), {}
    for layer in 0, 1, 14, 29:
        for ours, theirs in ("attention.value", "attn_v"), ("feed_forward.down", "ffn_down"):
            names[f"blk.{layer}.{theirs}.weight"] = weights.linear(f"decoder.{layer}.{ours}")
    names["token_embd.weight"] = weights.embedding("tokens")
    with weights.loading():
        pass
    for name, matrix in names.items():
        expected = gguf.dequantize(stored[name].data, stored[name].tensor_type)[:600]
        assert_array_equal([*map(matrix.row, range(len(expected)))], expected, name)


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_the_tokenizer_gives_llama_cpps_ids(name):
    path = conversion.llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = load_gguf_tokenizer(path, read_gguf(path)[0])
    texts, lines = (
        path.with_suffix(f".gguf.{side}").read_bytes().decode() for side in ("inp", "out")
    )
    cases = zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines.splitlines(), strict=True)
    for text, ids in cases:
        assert tokenizer.encode(text, add_special_tokens=False) == [*map(int, ids.split())], text
        assert tokenizer.decode(map(int, ids.split())) == text

    peer, draw = llama_cpp.Llama(str(path), vocab_only=True, verbose=False), random.Random(0)
    parts = [
        *"a 1.\n\t/-_éÉßİ北，😀▁\u00a0\u0301",
        "the",
        "  ",
        "\r\n",
        "'LL",
        "2024",
        "ABC",
        "ภาษา",
    ]
    for _ in range(3000):
        text = "".join(draw.choices([*parts, "<|endoftext|>"], k=draw.randint(1, 9)))
        assert tokenizer.encode(text) == peer.tokenize(text.encode(), special=True), text

"""Checkpoints with random weights at the shapes of real models, and random prompts for them."""

import json
import random
import string
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.conversion import cached
from benchmarks.inputs import Run

END = 0  # the end token
# Logits this far apart leave about 4% of the vocabulary inside top-p 0.9. The usual initial weights
# would give a flat distribution, which no trained model does.
_LOGIT_DEVIATION = 3
_ALPHABET = "Ġ" + string.ascii_lowercase  # the first is a byte-level tokenizer's space

_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": END,
}
_TINY = {
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "hidden_size": 192,
    "intermediate_size": 256,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}


class Shape(NamedTuple):
    name: str
    config: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.name} shape"

    def sized(self, run: Run) -> "Shape":
        return Shape(f"Shrunken {self.name}", self.config | _TINY) if run.quick else self

    def checkpoint(self) -> Path:
        recipe = zlib.crc32(Path(__file__).read_bytes())
        name = f"random-{self.name.replace(' ', '-')}-{recipe:08x}"
        return cached(name, partial(write_checkpoint, self))

    def prompt(self, length: int) -> list[int]:
        """Different at every call and in every run, so that nothing can have seen it before."""
        return random.choices(range(END + 1, self.config["vocab_size"]), k=length)


SMOLLM2 = Shape(
    "SmolLM2-135M",
    {
        "vocab_size": 49_152,
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "rope_theta": 100_000.0,
    },
)
LLAMA = Shape(
    "Llama-3.2-1B",
    {
        "vocab_size": 128_256,
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
)


def write_checkpoint(shape: Shape, folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, size in _tensor_sizes(shape.config):
        noise = torch.randn(size, generator=generator)
        tensor = 1 + noise / 10 if len(size) == 1 else noise / size[1] ** 0.5
        if "embed_tokens" in name:
            tensor *= _LOGIT_DEVIATION
            tensor[END] = 0  # every side watches for it, and with a logit of 0 it is never chosen
        tensors[name] = tensor.bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_LLAMA | shape.config, indent=2))
    _tokenizer(shape.config["vocab_size"]).save(str(folder / "tokenizer.json"))


def _tensor_sizes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    yield "model.embed_tokens.weight", (config["vocab_size"], width)
    for layer, (name, size) in product(range(config["num_hidden_layers"]), block.items()):
        yield f"model.layers.{layer}.{name}.weight", size
    yield "model.norm.weight", (width,)


def _tokenizer(size: int) -> Tokenizer:
    """BPE with a text and a merge for every id, so that loading and decoding cost what is usual."""
    words = ("".join(word) for length in range(1, 5) for word in product(_ALPHABET, repeat=length))
    pieces = list(islice(words, size - 1))
    vocabulary = {piece: token for token, piece in enumerate(["<end>", *pieces])}
    merges = [(piece[:-1], piece[-1]) for piece in pieces if len(piece) > 1]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer

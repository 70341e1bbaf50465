"""Qwen3: Llama with a norm on each head's query and key."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from nextok.checkpoints.config import ACTIVATION_NAMES, Config
from nextok.checkpoints.families import llama, qwen2
from nextok.checkpoints.families.family import tying
from nextok.spec import RotaryPositions, Transformer


def read_spec(config: Config, stored: Container[str]) -> Transformer:
    qwen2.refuse_sliding_window(config)
    bias = config.flag("attention_bias")
    return llama.llama_like(config, qkv_bias=bias, output_bias=bias, qk_norm=True)


def write_config(spec: Transformer) -> dict[str, Any]:
    decoder = spec.stacks["decoder"]
    positions = decoder.positions
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.width,
        "max_position_embeddings": spec.context_length,
        "num_hidden_layers": decoder.layers,
        "num_attention_heads": decoder.attention.heads,
        "num_key_value_heads": decoder.attention.kv_heads,
        "head_dim": decoder.attention.head_width,
        "attention_bias": decoder.attention.qkv_bias,
        "intermediate_size": decoder.feed_forward.width,
        "hidden_act": ACTIVATION_NAMES[decoder.feed_forward.activation],
        "rms_norm_eps": decoder.norm.epsilon,
        # Both transformers 4 and 5 read this spelling.
        "rope_theta": positions.theta if isinstance(positions, RotaryPositions) else None,
        **(tying(spec.head) if spec.head else {}),
    }


FAMILY = replace(
    qwen2.FAMILY,
    name="qwen3",
    read_spec=read_spec,
    write_config=write_config,
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
)

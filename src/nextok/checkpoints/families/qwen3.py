"""Qwen3: Llama with a norm on each head's query and key."""

from dataclasses import replace
from typing import Any

from nextok import spec
from nextok.checkpoints.config import ACTIVATION_NAMES, Config
from nextok.checkpoints.families import llama, qwen2
from nextok.checkpoints.families.family import tying


def read_spec(config: Config) -> spec.Transformer:
    attention = replace(llama.read_biased_attention(config), qk_norm=llama.read_norm(config))
    return qwen2.qwen_like(config, attention)


def write_config(model: spec.Transformer) -> dict[str, Any]:
    decoder = model.stacks["decoder"]
    attention, feed_forward = decoder.bodies(spec.Attention)[0], decoder.bodies(spec.FeedForward)[0]
    positions = attention.positions
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": model.vocab_size,
        "hidden_size": model.width,
        "max_position_embeddings": model.context_length,
        "num_hidden_layers": decoder.layers,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_width,
        "attention_bias": attention.qkv_bias,
        "intermediate_size": feed_forward.width,
        "hidden_act": ACTIVATION_NAMES[feed_forward.activation],
        "rms_norm_eps": decoder.final_norm and decoder.final_norm.epsilon,
        # Both transformers 4 and 5 read this spelling.
        "rope_theta": positions.theta if isinstance(positions, spec.RotaryPositions) else None,
        **(tying(model.head) if model.head else {}),
    }


FAMILY = replace(
    qwen2.FAMILY,
    name="qwen3",
    read_spec=read_spec,
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
)

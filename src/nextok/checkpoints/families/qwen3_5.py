"""Qwen3.5: linear attention in most layers, and gated attention in the others."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import llama
from nextok.checkpoints.families.family import OTHER_MODALITIES, Names, Source, fused, nested

_LINEAR = {
    "qkv": "in_proj_qkv",
    "filter": "conv1d",
    "gate": "in_proj_z",
    "strength": "in_proj_b",
    "decay": "in_proj_a",
    "decay_bias": "dt_bias",
    "decay_log": "A_log",
    "head_norm": "norm",  # the one norm that is stored as it is
    "output": "out_proj",
}
_NORMS = {
    "attention.norm": "input_layernorm",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "linear_attention.norm": "input_layernorm",
    "feed_forward.norm": "post_attention_layernorm",
}


def read_spec(config: Config) -> spec.Transformer:
    config.require(hidden_act="silu")
    config.quotient("linear_num_value_heads", "linear_num_key_heads")
    norm, attention = llama.read_norm(config), llama.read_biased_attention(config, partial=True)
    kinds: dict[str, spec.Body] = {
        llama.FULL: replace(attention, qk_norm=norm, gated=True),
        "linear_attention": spec.LinearAttention(
            heads=config.size("linear_num_value_heads"),
            key_heads=config.size("linear_num_key_heads"),
            key_width=config.size("linear_key_head_dim"),
            value_width=config.size("linear_value_head_dim"),
            taps=config.size("linear_conv_kernel_dim"),
            norm=norm,
        ),
    }
    is_full = llama.every(config, "full_attention_interval")
    usual = [llama.FULL if each else "linear_attention" for each in is_full]
    return llama.llama_like(config, llama.read_layers(config, kinds, usual))


def _gate_names(model: spec.Transformer) -> Names:
    attention = model.stacks["decoder"].first(spec.Attention)
    both = Source("self_attn.q_proj", groups=attention.heads if attention else 1)
    return llama.in_layers(fused(both, "attention.query", "attention.gate"))


FAMILY = replace(
    llama.FAMILY,
    name="qwen3_5_text",
    multimodal="qwen3_5",
    opens_as_text=True,
    read_spec=read_spec,
    varying_names=_gate_names,
    defaults={
        **llama.FAMILY.defaults,
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    names={
        **llama.FAMILY.names,
        **llama.in_layers(nested("linear_attention", "linear_attn", _LINEAR)),
        **llama.in_layers({ours: Source(name, less_one=True) for ours, name in _NORMS.items()}),
        "decoder.final_norm": Source("model.norm", less_one=True),
    },
    kept=(OTHER_MODALITIES, r"mtp\..+"),  # the second predicts several tokens at once
)

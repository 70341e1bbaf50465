"""Phi-3 and Phi-4: Llama with fused matrices, and perhaps a window and partial rotation."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import llama
from nextok.checkpoints.families.family import QKV, Names, Source, fused


def read_spec(config: Config) -> spec.Transformer:
    key = "rope_scaling" if config.section("rope_scaling") else "rope_parameters"
    rope = config.section(key)
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its earlier names
        config = config.with_values({key: rope | {"rope_type": "longrope"}})
    attention = llama.windowed(config, llama.read_attention(config, partial=True))
    return llama.llama_like(config, attention)


def _fused_names(model: spec.Transformer) -> Names:
    attention = model.stacks["decoder"].first(spec.Attention)
    assert attention
    shares = attention.heads, attention.kv_heads, attention.kv_heads
    qkv = fused(Source("self_attn.qkv_proj", shares=shares), *QKV)
    gate_up = fused(Source("mlp.gate_up_proj"), "feed_forward.gate", "feed_forward.up")
    return llama.in_layers(qkv | gate_up)


FAMILY = replace(
    llama.FAMILY,
    name="phi3",
    read_spec=read_spec,
    varying_names=_fused_names,
    defaults={
        **llama.FAMILY.defaults,
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
)

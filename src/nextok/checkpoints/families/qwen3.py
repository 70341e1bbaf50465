"""Qwen3: Llama with a norm on each head's query and key."""

from collections.abc import Container
from dataclasses import replace

from nextok.checkpoints.config import Config
from nextok.checkpoints.families import llama, qwen2
from nextok.spec import Transformer


def read_spec(config: Config, stored: Container[str]) -> Transformer:
    qwen2.refuse_sliding_window(config)
    bias = config.flag("attention_bias")
    return llama.llama_like(config, qkv_bias=bias, output_bias=bias, qk_norm=True)


FAMILY = replace(
    qwen2.FAMILY,
    name="qwen3",
    read_spec=read_spec,
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
)

"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import llama


def read_spec(config: Config) -> spec.Transformer:
    return qwen_like(config, replace(llama.read_attention(config), qkv_bias=True))


def qwen_like(config: Config, attention: spec.Attention) -> spec.Transformer:
    """Most Qwen configs give a window's size, but turn it on for no layer."""
    kinds, count = {llama.FULL: attention}, config.layers("num_hidden_layers")
    usual = [llama.FULL] * count
    if config.flag("use_sliding_window"):
        kinds[llama.SLIDING] = llama.windowed(config, attention)
        usual = (usual[: config.size("max_window_layers", least=0)] + [llama.SLIDING] * count)[
            :count
        ]
    return llama.llama_like(config, llama.read_layers(config, kinds, usual))


FAMILY = replace(
    llama.FAMILY,
    name="qwen2",
    read_spec=read_spec,
    defaults={
        **llama.FAMILY.defaults,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
)

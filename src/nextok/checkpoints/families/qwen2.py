"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import llama


def read_spec(config: Config) -> spec.Transformer:
    refuse_sliding_window(config)
    return llama.llama_like(config, replace(llama.read_attention(config), qkv_bias=True))


def refuse_sliding_window(config: Config) -> None:
    """Most Qwen configs give a window's size, but turn it on for no layer."""
    if (kinds := config.get("layer_types")) is not None:
        if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
            raise config.unsupported("layer_types", "full_attention throughout")
    elif config.get("sliding_window") is not None:
        full_layers = config.get("max_window_layers")
        if type(full_layers) is not int or full_layers < config.size("num_hidden_layers"):
            config.require(use_sliding_window=False)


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

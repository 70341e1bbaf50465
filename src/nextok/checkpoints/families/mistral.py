"""Mistral: Llama, perhaps with a sliding window in every layer."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import llama
from nextok.checkpoints.families.family import OTHER_MODALITIES


def read_spec(config: Config) -> spec.Transformer:
    attention = llama.read_attention(config)
    kinds = {llama.FULL: attention, llama.SLIDING: llama.windowed(config, attention)}
    usual = [llama.SLIDING] * config.layers("num_hidden_layers")
    return llama.llama_like(config, llama.read_layers(config, kinds, usual))


FAMILY = replace(
    llama.FAMILY,
    name="mistral",
    multimodal="mistral3",
    read_spec=read_spec,
    defaults={
        **llama.FAMILY.defaults,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    kept=(OTHER_MODALITIES,),
)

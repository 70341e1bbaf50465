"""SmolLM3: Llama, but some layers have no positions, and those may have a window."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import llama


def read_spec(config: Config) -> spec.Transformer:
    attention = llama.read_biased_attention(config)
    rotates = [not last for last in llama.every(config, "no_rope_layer_interval")]
    if config.get("no_rope_layers") is not None:  # despite the name, 1 means rotate
        flags = config.each("no_rope_layers", len(rotates), lambda c, key: c.size(key, least=0))
        rotates = [*map(bool, flags)]
    slides = config.flag("use_sliding_window")
    kinds = {llama.FULL: attention, llama.SLIDING: llama.windowed(config, attention)}
    usual = [llama.SLIDING if slides and not each else llama.FULL for each in rotates]
    layers = zip(llama.read_layers(config, kinds, usual), rotates, strict=True)
    mixers = [each if turns else replace(each, positions=None) for each, turns in layers]
    return llama.llama_like(config, mixers, config.flag("mlp_bias"))


FAMILY = replace(
    llama.FAMILY,
    name="smollm3",
    read_spec=read_spec,
    defaults={
        **llama.FAMILY.defaults,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
)

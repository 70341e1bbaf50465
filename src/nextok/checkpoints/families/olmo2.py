"""OLMo 2: Llama with norms on each sublayer's output, and on all heads' queries and keys."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import llama

_NORMS = {
    "attention.output_norm": "post_attention_layernorm",
    "feed_forward.output_norm": "post_feedforward_layernorm",
}


def read_spec(config: Config) -> spec.Transformer:
    norm = llama.read_norm(config)
    attention = replace(llama.read_biased_attention(config), qk_norm=norm, qk_norm_whole=True)
    return llama.varied(llama.llama_like(config, attention), pre_norm=None, output_norm=norm)


FAMILY = replace(
    llama.FAMILY,
    name="olmo2",
    read_spec=read_spec,
    defaults={**llama.FAMILY.defaults, "vocab_size": 50304, "rms_norm_eps": 1e-5},
    names={**llama.FAMILY.names, **llama.in_layers(_NORMS)},
)

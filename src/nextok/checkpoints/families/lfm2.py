"""LFM2: Llama with a short gated convolution in place of most layers' attention."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import llama
from nextok.checkpoints.families.family import OTHER_MODALITIES

_LAYER = {
    "attention.norm": "operator_norm",
    "attention.query_norm": "self_attn.q_layernorm",
    "attention.key_norm": "self_attn.k_layernorm",
    "attention.output": "self_attn.out_proj",
    "convolution.norm": "operator_norm",
    "convolution.input": "conv.in_proj",
    "convolution.filter": "conv.conv",
    "convolution.output": "conv.out_proj",
    "feed_forward.norm": "ffn_norm",
    "feed_forward.gate": "feed_forward.w1",
    "feed_forward.up": "feed_forward.w3",
    "feed_forward.down": "feed_forward.w2",
}


def read_spec(config: Config) -> spec.Transformer:
    as_llama = {
        "intermediate_size": _feed_forward_width(config),
        "hidden_act": "silu",
        "rms_norm_eps": config.number("norm_eps"),
        "tie_word_embeddings": config.flag("tie_embedding", config.flag("tie_word_embeddings")),
    }
    config, layers = config.with_values(as_llama), range(config.layers("num_hidden_layers"))
    kinds: dict[str, spec.Body] = {
        llama.FULL: replace(llama.read_attention(config), qk_norm=llama.read_norm(config)),
        "conv": spec.Convolution(config.size("conv_L_cache"), config.flag("conv_bias")),
    }
    if not isinstance(attending := config.get("full_attn_idxs", layers), list | range):
        raise config.invalid("full_attn_idxs", "a list of layers")
    usual = [llama.FULL if layer in attending else "conv" for layer in layers]
    return llama.llama_like(config, llama.read_layers(config, kinds, usual))


def _feed_forward_width(config: Config) -> int:
    width = config.size("block_ff_dim", config.size("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if config.get("block_ffn_dim_multiplier") is None:
        return width
    width = int(config.number("block_ffn_dim_multiplier") * width)
    return width + -width % config.size("block_multiple_of")


FAMILY = replace(
    llama.FAMILY,
    name="lfm2",
    multimodal="lfm2_vl",
    read_spec=read_spec,
    defaults={
        **llama.FAMILY.defaults,
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": True,
        "tie_word_embeddings": True,
    },
    names={
        **llama.FAMILY.names,
        **llama.in_layers(_LAYER),
        "decoder.final_norm": "model.embedding_norm",
    },
    kept=(OTHER_MODALITIES,),
)

"""GPT-NeoX and Pythia: part of each head rotates, and a layer's two halves run side by side."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import ACTIVATIONS, Config
from nextok.checkpoints.families import llama
from nextok.checkpoints.families.family import QKV, Family, Names, Source, fused, nested

_LAYERS = "decoder.{}", "gpt_neox.layers.{}"
_LAYER = {
    "attention.norm": "input_layernorm",
    "attention.output": "attention.dense",
    "feed_forward.norm": "post_attention_layernorm",
    "feed_forward.up": "mlp.dense_h_to_4h",
    "feed_forward.down": "mlp.dense_4h_to_h",
}


def read_spec(config: Config) -> spec.Transformer:
    attention = llama.read_biased_attention(config, partial=True)
    activation = config.choice("hidden_act", ACTIVATIONS)
    feed_forward = spec.FeedForward(config.size("intermediate_size"), activation, False, bias=True)
    norm = spec.Norm("layer", config.number("layer_norm_eps"))
    layers = [(attention, feed_forward)] * config.layers("num_hidden_layers")
    parallel = config.flag("use_parallel_residual")
    sublayers = tuple(
        replace(each, parallel=parallel and each.body is feed_forward)
        for each in spec.make_sublayers("decoder", layers, pre_norm=norm)
    )
    return spec.Transformer(
        vocab_size=config.size("vocab_size"),
        width=config.size("hidden_size"),
        context_length=config.size("max_position_embeddings"),
        decoder=spec.Stack(spec.Embedding(), sublayers, final_norm=norm),
        head=spec.Head(tied=config.flag("tie_word_embeddings")),
    )


def _qkv_names(model: spec.Transformer) -> Names:
    attention = model.stacks["decoder"].first(spec.Attention)
    assert attention
    return nested(
        *_LAYERS, fused(Source("attention.query_key_value", groups=attention.heads), *QKV)
    )


FAMILY = Family(
    name="gpt_neox",
    read_spec=read_spec,
    defaults={
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "hidden_act": "gelu",
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-5,
        "partial_rotary_factor": 0.25,
        "use_parallel_residual": True,
        "attention_bias": True,
    },
    aliases={"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"},
    prefix="gpt_neox.",
    names={
        "tokens": "gpt_neox.embed_in.weight",
        **nested(*_LAYERS, _LAYER),
        "decoder.final_norm": "gpt_neox.final_layer_norm",
        "head.weight": "embed_out.weight",
    },
    copies={"head.weight": ("lm_head.weight",)},  # its name inside transformers 5
    always_shares=True,
    varying_names=_qkv_names,
    ignored=(r"layers\.\d+\.attention\.((masked_)?bias|rotary_emb\.inv_freq)",),
)

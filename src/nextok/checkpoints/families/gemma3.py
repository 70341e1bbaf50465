"""Gemma 3: most layers have a window and a rotation of their own, and each sublayer two norms."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import ACTIVATIONS, Config
from nextok.checkpoints.families import llama
from nextok.checkpoints.families.family import OTHER_MODALITIES, Source

_NORMS = {
    "attention.norm": "input_layernorm",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention.output_norm": "post_attention_layernorm",
    "feed_forward.norm": "pre_feedforward_layernorm",
    "feed_forward.output_norm": "post_feedforward_layernorm",
}


def read_spec(config: Config) -> spec.Transformer:
    config.require(
        final_logit_softcapping=None, attn_logit_softcapping=None, use_bidirectional_attention=False
    )
    norm, ropes = llama.read_norm(config), replace(config, values=config.section("rope_parameters"))

    def attention(kind: str, theta_key: str, scaling: dict[str, object]) -> spec.Attention:
        own = ropes.section(kind) | scaling
        rope = {"rope_scaling": None, "rope_parameters": own, "rope_theta": config.get(theta_key)}
        body = llama.read_biased_attention(config.with_values(rope))
        return replace(body, qk_norm=norm, scale=config.number("query_pre_attn_scalar") ** -0.5)

    kinds = {  # only the global layers' rotation is scaled
        llama.FULL: attention(llama.FULL, "rope_theta", config.section("rope_scaling")),
        llama.SLIDING: llama.windowed(config, attention(llama.SLIDING, "rope_local_base_freq", {})),
    }
    is_global = llama.every(config, "sliding_window_pattern")
    usual = [llama.FULL if each else llama.SLIDING for each in is_global]
    config = config.with_values({"hidden_act": config.one_of("hidden_activation", *ACTIVATIONS)})
    model = llama.llama_like(config, llama.read_layers(config, kinds, usual))
    return llama.varied(model, model.width**0.5, output_norm=norm)


FAMILY = replace(
    llama.FAMILY,
    name="gemma3_text",
    multimodal="gemma3",
    read_spec=read_spec,
    defaults={
        **llama.FAMILY.defaults,
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "tie_word_embeddings": True,
    },
    names={
        **llama.FAMILY.names,
        **llama.in_layers({ours: Source(name, less_one=True) for ours, name in _NORMS.items()}),
        "decoder.final_norm": Source("model.norm", less_one=True),
    },
    kept=(OTHER_MODALITIES,),
)

"""Llama, and the many models that share its model_type, such as SmolLM2."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import ACTIVATIONS, Config
from nextok.checkpoints.families.family import Family, nested

_LAYER = {
    "attention.norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "feed_forward.norm": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.up": "mlp.up_proj",
    "feed_forward.down": "mlp.down_proj",
}


def read_spec(config: Config) -> spec.Transformer:
    bias = config.flag("attention_bias")
    attention = replace(read_attention(config), qkv_bias=bias, output_bias=bias)
    return llama_like(config, attention, mlp_bias=config.flag("mlp_bias"))


def read_attention(config: Config) -> spec.Attention:
    """Grouped-query attention with rotary positions and no biases, for a family to vary."""
    config.require(is_causal=True)
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of num_attention_heads ({heads})")
    if config.get("head_dim") is None:
        width = config.quotient("hidden_size", "num_attention_heads")
        if width % 2:
            raise config.invalid(
                "hidden_size", f"an even multiple of num_attention_heads ({heads})"
            )
    elif (width := config.size("head_dim")) % 2:
        raise config.invalid("head_dim", "even, as rotary positions turn pairs of numbers")
    return spec.Attention(heads, kv_heads, width, width**-0.5, positions=read_rotary(config))


def read_rotary(config: Config) -> spec.RotaryPositions:
    """As spelt in transformers 4 (rope_theta, rope_scaling) or 5 (rope_parameters)."""
    section = config.section("rope_scaling") or config.section("rope_parameters")
    if any(isinstance(value, dict) for value in section.values()):
        raise config.unsupported("rope_parameters", "the same for every layer")
    rope = replace(config, values={**config.values, **section})
    rope = rope.with_defaults({"rope_type": section.get("type", "default")})
    rope.require(partial_rotary_factor=1.0)
    kind = rope.one_of("rope_type", "default", "linear", "llama3")
    theta, wavelengths = rope.number("rope_theta", 10000.0), None
    if kind == "default":
        return spec.RotaryPositions(theta)
    if kind == "llama3":
        length = rope.size("original_max_position_embeddings", rope.size("max_position_embeddings"))
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise rope.invalid("high_freq_factor", f"above low_freq_factor ({low})")
        wavelengths = length / high, length / low
    return spec.RotaryPositions(theta, spec.RotaryScaling(rope.number("factor"), wavelengths))


def read_norm(config: Config) -> spec.Norm:
    return spec.Norm("rms", config.number("rms_norm_eps"))


def llama_like(
    config: Config, attention: spec.Attention, mlp_bias: bool = False
) -> spec.Transformer:
    feed_forward = spec.FeedForward(
        width=config.size("intermediate_size"),
        activation=config.choice("hidden_act", ACTIVATIONS),
        gated=True,
        bias=mlp_bias,
    )
    norm = read_norm(config)
    layers = [(attention, feed_forward)] * config.layers("num_hidden_layers")
    sublayers = spec.make_sublayers("decoder", layers, pre_norm=norm)
    return spec.Transformer(
        vocab_size=config.size("vocab_size"),
        width=config.size("hidden_size"),
        context_length=config.size("max_position_embeddings"),
        decoder=spec.Stack(spec.Embedding(), sublayers, final_norm=norm),
        head=spec.Head(tied=config.flag("tie_word_embeddings")),
    )


FAMILY = Family(
    name="llama",
    read_spec=read_spec,
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
    },
    prefix="model.",
    names={
        "tokens": "model.embed_tokens.weight",
        **nested("decoder.{}", "model.layers.{}", _LAYER),
        "decoder.final_norm": "model.norm",
        "head.weight": "lm_head.weight",
    },
    ignored=(r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq",),  # follows from the config
)

"""Llama, and the many models that share its model_type, such as SmolLM2.

Most later decoders are variations on it, and build on the functions here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from nextok import spec
from nextok.checkpoints.config import ACTIVATIONS, Config
from nextok.checkpoints.families.family import Family, Names, nested
from nextok.checkpoints.families.rotary import read_rotary

T = TypeVar("T")
FULL, SLIDING = "full_attention", "sliding_attention"


def in_layers(names: Names) -> Names:
    return nested("decoder.{}", "model.layers.{}", names)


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
    return llama_like(config, read_biased_attention(config), mlp_bias=config.flag("mlp_bias"))


def read_attention(config: Config, partial: bool = False) -> spec.Attention:
    """Grouped-query attention with rotary positions and no biases, for a family to vary.

    `partial` says that the family can rotate only part of a head.
    """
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
    positions = read_rotary(config, width, partial)
    return spec.Attention(heads, kv_heads, width, width**-0.5, positions=positions)


def read_biased_attention(config: Config, partial: bool = False) -> spec.Attention:
    bias = config.flag("attention_bias")
    return replace(read_attention(config, partial), qkv_bias=bias, output_bias=bias)


def read_norm(config: Config) -> spec.Norm:
    return spec.Norm("rms", config.number("rms_norm_eps"))


def windowed(config: Config, attention: spec.Attention) -> spec.Attention:
    """With the config's sliding window, unless the whole context fits in that."""
    context = config.size("max_position_embeddings")
    window = config.size("sliding_window", context)
    return replace(attention, window=window if window < context else None)


def read_layers(config: Config, kinds: Mapping[str, T], usual: Sequence[str]) -> list[T]:
    """What `layer_types` chooses for each layer. `usual` stands in if it is absent."""
    if config.get("layer_types") is None:
        return [kinds[kind] for kind in usual]
    return config.each("layer_types", len(usual), lambda each, key: each.choice(key, kinds))


def every(config: Config, interval_key: str) -> list[bool]:
    """For each layer, whether it is the last of an interval."""
    interval = config.size(interval_key)
    return [(layer + 1) % interval == 0 for layer in range(config.layers("num_hidden_layers"))]


def llama_like(
    config: Config, mixers: spec.Attention | Sequence[spec.Body], mlp_bias: bool = False
) -> spec.Transformer:
    """`mixers` come before the feed-forwards: one for all layers, or one for each."""
    feed_forward = spec.FeedForward(
        width=config.size("intermediate_size"),
        activation=config.choice("hidden_act", ACTIVATIONS),
        gated=True,
        bias=mlp_bias,
    )
    if isinstance(mixers, spec.Attention):
        mixers = [mixers] * config.layers("num_hidden_layers")
    norm, layers = read_norm(config), [(mixer, feed_forward) for mixer in mixers]
    sublayers = spec.make_sublayers("decoder", layers, pre_norm=norm)
    return spec.Transformer(
        vocab_size=config.size("vocab_size"),
        width=config.size("hidden_size"),
        context_length=config.size("max_position_embeddings"),
        decoder=spec.Stack(spec.Embedding(), sublayers, final_norm=norm),
        head=spec.Head(tied=config.flag("tie_word_embeddings")),
    )


def varied(model: spec.Transformer, scale: float = 1.0, **changes: object) -> spec.Transformer:
    """With a scale for its embedding, and with these fields of every sublayer changed."""
    decoder = model.stacks["decoder"]
    sublayers = tuple(replace(each, **changes) for each in decoder.sublayers)  # type: ignore[arg-type]
    return replace(model, decoder=spec.Stack(spec.Embedding(scale), sublayers, decoder.final_norm))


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
        **in_layers(_LAYER),
        "decoder.final_norm": "model.norm",
        "head.weight": "lm_head.weight",
    },
    ignored=(r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq",),  # follows from the config
)

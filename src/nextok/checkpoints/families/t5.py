"""T5, and T5 1.1 and Flan-T5, which have a gated feed-forward and a head of their own."""

from typing import Any

from nextok import spec
from nextok.checkpoints.config import ACTIVATIONS, Config
from nextok.checkpoints.families.family import Family, Names, nested, tying

_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "output": "o"}
_ATTENTION, _CROSS_ATTENTION = (
    {"norm": "layer_norm"} | {ours: f"{module}.{theirs}" for ours, theirs in _PROJECTIONS.items()}
    for module in ("SelfAttention", "EncDecAttention")
)
_FEED_FORWARD = {"norm": "layer_norm", "up": "DenseReluDense.wi", "down": "DenseReluDense.wo"}
_GATED = {"gate": "DenseReluDense.wi_0", "up": "DenseReluDense.wi_1"}
_GATED_NAMES = {
    **nested("encoder.{}.feed_forward", "encoder.block.{}.layer.1", _GATED),
    **nested("decoder.{}.feed_forward", "decoder.block.{}.layer.2", _GATED),
}
_RELATIVE_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
_BUCKETS, _MAX_DISTANCE = "relative_attention_num_buckets", "relative_attention_max_distance"

# Each feed_forward_proj as its activation and whether it is gated.
_FEED_FORWARD_KINDS = {
    **{name: (name, False) for name in ACTIVATIONS},
    **{f"gated-{name}": (name, True) for name in ACTIVATIONS},
    "gated-gelu": ("gelu_new", True),
}


def read_spec(config: Config) -> spec.Transformer:
    width, heads = config.size("d_model"), config.size("num_heads")
    positions = read_relative(config, _BUCKETS, _MAX_DISTANCE)
    attention = spec.Attention(heads, heads, config.size("d_kv"), scale=1.0, positions=positions)
    cross, feed_forward = spec.CrossAttention.like(attention), _feed_forward(config)
    norm, count = spec.Norm("rms", config.number("layer_norm_epsilon")), config.layers("num_layers")

    def stack(name: str, count: int, *layer: spec.Body) -> spec.Stack:
        sublayers = spec.make_sublayers(name, [layer] * count, pre_norm=norm)
        return spec.Stack(spec.Embedding(), sublayers, final_norm=norm)

    # Before transformers 5, tie_word_embeddings also said whether to scale. Since then it is always
    # saved as true, and only the stored values tell whether the head is tied.
    tied = config.flag("tie_word_embeddings", True)
    return spec.Transformer(
        vocab_size=config.size("vocab_size"),
        width=width,
        context_length=config.size("n_positions", 512),
        encoder=stack("encoder", count, attention, feed_forward),
        decoder=stack(
            "decoder", config.layers("num_decoder_layers", count), attention, cross, feed_forward
        ),
        head=spec.Head(
            tied=tied or "lm_head.weight" not in config.tensors,
            scale=width**-0.5 if config.flag("scale_decoder_outputs", tied) else 1.0,
        ),
    )


def read_relative(config: Config, buckets_key: str, distance_key: str) -> spec.RelativePositions:
    buckets, max_distance = config.size(buckets_key), config.size(distance_key)
    # Each direction needs exact buckets and logarithmic ones, which begin at half the count.
    if buckets < 4:
        raise config.invalid(buckets_key, "at least 4")
    if max_distance <= buckets // 2:
        raise config.invalid(distance_key, f"above {buckets // 2}")
    return spec.RelativePositions(buckets, max_distance)


def _feed_forward(config: Config) -> spec.FeedForward:
    activation, gated = config.choice("feed_forward_proj", _FEED_FORWARD_KINDS)
    config = config.with_defaults({"dense_act_fn": activation})
    return spec.FeedForward(
        width=config.size("d_ff"),
        activation=config.choice("dense_act_fn", ACTIVATIONS),
        gated=config.flag("is_gated_act", gated),
        bias=False,
    )


def write_config(model: spec.Transformer) -> dict[str, Any]:
    encoder, decoder = model.stacks["encoder"], model.stacks["decoder"]
    attention, layer = encoder.bodies(spec.Attention)[0], encoder.bodies(spec.FeedForward)[0]
    kinds = {
        (ACTIVATIONS[activation], gated): kind
        for kind, (activation, gated) in reversed(_FEED_FORWARD_KINDS.items())
    }
    settings = {
        "architectures": ["T5ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "vocab_size": model.vocab_size,
        "d_model": model.width,
        "n_positions": model.context_length,
        "num_layers": encoder.layers,
        "num_decoder_layers": decoder.layers,
        "num_heads": attention.heads,
        "d_kv": attention.head_width,
        "d_ff": layer.width,
        "feed_forward_proj": kinds[layer.activation, layer.gated],
        "layer_norm_epsilon": encoder.final_norm and encoder.final_norm.epsilon,
        **(_head_settings(model.head) if model.head else {}),
    }
    if isinstance(positions := attention.positions, spec.RelativePositions):
        settings |= {_BUCKETS: positions.buckets, _MAX_DISTANCE: positions.max_distance}
    return settings


def _head_settings(head: spec.Head) -> dict[str, Any]:
    return {**tying(head), "scale_decoder_outputs": head.scale != 1}


def _gated_names(model: spec.Transformer) -> Names:
    feed_forward = model.stacks["encoder"].first(spec.FeedForward)
    return _GATED_NAMES if feed_forward and feed_forward.gated else {}


FAMILY = Family(
    name="t5",
    read_spec=read_spec,
    head_settings=_head_settings,
    defaults={
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        _BUCKETS: 32,
        _MAX_DISTANCE: 128,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "decoder_start_token_id": 0,  # T5 starts from its padding token
    },
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    },
    names={
        "tokens": "shared.weight",
        "encoder.relative_bias": f"encoder.{_RELATIVE_BIAS}",
        **nested("encoder.{}.attention", "encoder.block.{}.layer.0", _ATTENTION),
        **nested("encoder.{}.feed_forward", "encoder.block.{}.layer.1", _FEED_FORWARD),
        "encoder.final_norm": "encoder.final_layer_norm",
        "decoder.relative_bias": f"decoder.{_RELATIVE_BIAS}",
        **nested("decoder.{}.attention", "decoder.block.{}.layer.0", _ATTENTION),
        **nested("decoder.{}.cross_attention", "decoder.block.{}.layer.1", _CROSS_ATTENTION),
        **nested("decoder.{}.feed_forward", "decoder.block.{}.layer.2", _FEED_FORWARD),
        "decoder.final_norm": "decoder.final_layer_norm",
        "head.weight": "lm_head.weight",
    },
    varying_names=_gated_names,
    copies={"tokens": ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")},
    always_shares=True,
    # Early conversions stored a bias for cross-attention, which was never trained or used.
    ignored=(r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",),
)

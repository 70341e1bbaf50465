"""BART."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import ACTIVATIONS, Config
from nextok.checkpoints.families.family import Family, Source, nested

_NORM = spec.Norm("layer", 1e-5)
EMBEDDING = spec.Embedding(positions=spec.LearnedPositions(offset=2), norm=_NORM)
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
LAYER = {
    **nested("attention", "self_attn", _PROJECTIONS),
    "attention.norm": "self_attn_layer_norm",
    **nested("cross_attention", "encoder_attn", _PROJECTIONS),
    "cross_attention.norm": "encoder_attn_layer_norm",
    "feed_forward.up": "fc1",
    "feed_forward.down": "fc2",
    "feed_forward.norm": "final_layer_norm",
}
_STACK = {
    "positions": "embed_positions.weight",
    "embedding_norm": "layernorm_embedding",
    **nested("{}", "layers.{}", LAYER),
    "final_norm": "layer_norm",
}


def read_spec(config: Config) -> spec.Transformer:
    return bart_like(config, encoder=EMBEDDING, decoder=EMBEDDING)


def bart_like(
    config: Config, norm_first: bool = False, **embeddings: spec.Embedding
) -> spec.Transformer:
    config.require(is_encoder_decoder=True)
    if not norm_first:
        config.require(normalize_before=False)
    width = config.size("d_model")

    def stack(name: str) -> spec.Stack:
        heads = config.size(f"{name}_attention_heads")
        head_width = config.quotient("d_model", f"{name}_attention_heads")
        attention = spec.Attention(
            heads, heads, head_width, head_width**-0.5, qkv_bias=True, output_bias=True
        )
        cross = [spec.CrossAttention.like(attention)] if name == "decoder" else []
        feed_forward = spec.FeedForward(
            width=config.size(f"{name}_ffn_dim"),
            activation=config.choice("activation_function", ACTIVATIONS),
            gated=False,
            bias=True,
        )
        scale = width**0.5 if config.flag("scale_embedding") else 1.0
        layer: list[spec.Body] = [attention, *cross, feed_forward]
        layers = [layer] * config.layers(f"{name}_layers")
        before, after = (_NORM, None) if norm_first else (None, _NORM)
        sublayers = spec.make_sublayers(name, layers, pre_norm=before, post_norm=after)
        return spec.Stack(replace(embeddings[name], scale=scale), sublayers, final_norm=before)

    tied, bias = config.flag("tie_word_embeddings"), "final_logits_bias" in config.tensors
    return spec.Transformer(
        vocab_size=config.size("vocab_size"),
        width=width,
        context_length=config.size("max_position_embeddings"),
        encoder=stack("encoder"),
        decoder=stack("decoder"),
        head=spec.Head(tied, bias),
    )


FAMILY = Family(
    name="bart",
    read_spec=read_spec,
    defaults={
        "vocab_size": 50265,
        "d_model": 1024,
        "max_position_embeddings": 1024,
        "encoder_layers": 12,
        "encoder_attention_heads": 16,
        "encoder_ffn_dim": 4096,
        "decoder_layers": 12,
        "decoder_attention_heads": 16,
        "decoder_ffn_dim": 4096,
        "activation_function": "gelu",
        "tie_word_embeddings": True,
        "decoder_start_token_id": 2,
    },
    aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    },
    prefix="model.",
    names={
        "tokens": "model.shared.weight",
        **nested("encoder", "model.encoder", _STACK),
        **nested("decoder", "model.decoder", _STACK),
        "head.weight": "lm_head.weight",
        "head.bias": Source("final_logits_bias", row=True),
    },
    copies={"tokens": ("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight")},
    ignored=(r"(encoder|decoder)\.version",),  # left by fairseq
)

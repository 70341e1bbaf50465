"""OPT. The 350M model puts its norms last, and has a narrower embedding."""

from nextok import spec
from nextok.checkpoints.config import ACTIVATIONS, Config
from nextok.checkpoints.families import bart
from nextok.checkpoints.families.family import Family, nested

_NORM = spec.Norm("layer", 1e-5)


def read_spec(config: Config) -> spec.Transformer:
    config.require(layer_norm_elementwise_affine=True)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_width = config.quotient("hidden_size", "num_attention_heads")
    activation, bias = config.choice("activation_function", ACTIVATIONS), config.flag("enable_bias")
    layer = (
        spec.Attention(heads, heads, head_width, head_width**-0.5, bias, bias),
        spec.FeedForward(config.size("ffn_dim"), activation, gated=False, bias=bias),
    )
    layers = [layer] * config.layers("num_hidden_layers")
    before, after = (_NORM, None) if config.flag("do_layer_norm_before") else (None, _NORM)
    decoder = spec.Stack(
        spec.Embedding(positions=spec.LearnedPositions(offset=2)),
        spec.make_sublayers("decoder", layers, pre_norm=before, post_norm=after),
        final_norm=None if config.flag("_remove_final_layer_norm") else before,
    )
    token_width = config.size("word_embed_proj_dim", width)
    return spec.Transformer(
        vocab_size=config.size("vocab_size"),
        width=width,
        context_length=config.size("max_position_embeddings"),
        decoder=decoder,
        head=spec.Head(tied=config.flag("tie_word_embeddings")),
        token_width=None if token_width == width else token_width,
    )


FAMILY = Family(
    name="opt",
    read_spec=read_spec,
    defaults={
        "vocab_size": 50272,
        "hidden_size": 768,
        "ffn_dim": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "activation_function": "relu",
        "max_position_embeddings": 2048,
        "do_layer_norm_before": True,
        "enable_bias": True,
        "tie_word_embeddings": True,
    },
    prefix="model.",
    names={
        "tokens": "model.decoder.embed_tokens.weight",
        "widen": "model.decoder.project_in",
        "narrow": "model.decoder.project_out",
        "decoder.positions": "model.decoder.embed_positions.weight",
        **nested("decoder.{}", "model.decoder.layers.{}", bart.LAYER),
        "decoder.final_norm": "model.decoder.final_layer_norm",
        "head.weight": "lm_head.weight",
    },
    ignored=(r"decoder\.version",),  # left by fairseq
)

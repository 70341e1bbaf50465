"""GPT-2. Its matrices are stored transposed, with query, key and value side by side in one."""

from nextok import spec
from nextok.checkpoints.config import ACTIVATIONS, Config
from nextok.checkpoints.families.family import QKV, Family, Names, Source, fused, nested

_LAYER: Names = {
    "attention.norm": "ln_1",
    **fused(Source("attn.c_attn", transposed=True), *QKV),
    "attention.output": Source("attn.c_proj", transposed=True),
    "feed_forward.norm": "ln_2",
    "feed_forward.up": Source("mlp.c_fc", transposed=True),
    "feed_forward.down": Source("mlp.c_proj", transposed=True),
}


def read_spec(config: Config) -> spec.Transformer:
    config.require(scale_attn_by_inverse_layer_idx=False, add_cross_attention=False, is_causal=True)
    width, heads = config.size("n_embd"), config.size("n_head")
    head_width = config.quotient("n_embd", "n_head")
    scale = head_width**-0.5 if config.flag("scale_attn_weights") else 1.0
    attention = spec.Attention(heads, heads, head_width, scale, qkv_bias=True, output_bias=True)
    feed_forward = spec.FeedForward(
        width=config.size("n_inner", 4 * width),
        activation=config.choice("activation_function", ACTIVATIONS),
        gated=False,
        bias=True,
    )
    norm = spec.Norm("layer", config.number("layer_norm_epsilon"))
    layers = [(attention, feed_forward)] * config.layers("n_layer")
    decoder = spec.Stack(
        spec.Embedding(positions=spec.LearnedPositions()),
        spec.make_sublayers("decoder", layers, pre_norm=norm),
        final_norm=norm,
    )
    return spec.Transformer(
        vocab_size=config.size("vocab_size"),
        width=width,
        context_length=config.size("n_positions"),
        decoder=decoder,
        head=spec.Head(tied=config.flag("tie_word_embeddings")),
    )


FAMILY = Family(
    name="gpt2",
    read_spec=read_spec,
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    prefix="transformer.",
    names={
        "tokens": "transformer.wte.weight",
        "decoder.positions": "transformer.wpe.weight",
        **nested("decoder.{}", "transformer.h.{}", _LAYER),
        "decoder.final_norm": "transformer.ln_f",
        "head.weight": "lm_head.weight",
    },
    ignored=(r"h\.\d+\.attn\.(masked_)?bias",),  # the causal mask
)

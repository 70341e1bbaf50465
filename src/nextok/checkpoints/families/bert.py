"""BERT, with its masked-language head or as a bare encoder."""

from typing import Any

from nextok import spec
from nextok.checkpoints.config import ACTIVATION_NAMES, ACTIVATIONS, Config
from nextok.checkpoints.families.family import Family, Names, nested, tying

_LAYER = {
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.output": "attention.output.dense",
    "attention.norm": "attention.output.LayerNorm",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.down": "output.dense",
    "feed_forward.norm": "output.LayerNorm",
}


def read_spec(config: Config) -> spec.Transformer:
    return bert_like(
        config, "cls.predictions.transform.dense.weight", config.size("type_vocab_size")
    )


def bert_like(
    config: Config, head_name: str, token_types: int, offset: int = 0
) -> spec.Transformer:
    """It has a head if that tensor is stored. Positions begin at row `offset` of their table."""
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    heads = config.size("num_attention_heads")
    head_width = config.quotient("hidden_size", "num_attention_heads")
    activation = config.choice("hidden_act", ACTIVATIONS)
    norm = spec.Norm("layer", config.number("layer_norm_eps"))
    layer = (
        spec.Attention(heads, heads, head_width, head_width**-0.5, qkv_bias=True, output_bias=True),
        spec.FeedForward(config.size("intermediate_size"), activation, gated=False, bias=True),
    )
    layers = [layer] * config.layers("num_hidden_layers")
    embedding = spec.Embedding(1.0, spec.LearnedPositions(offset), token_types, norm)
    encoder = spec.Stack(embedding, spec.make_sublayers("encoder", layers, post_norm=norm))
    transform = spec.HeadTransform(activation, norm)
    head = spec.Head(tied=config.flag("tie_word_embeddings"), bias=True, transform=transform)
    return spec.Transformer(
        vocab_size=config.size("vocab_size"),
        width=config.size("hidden_size"),
        context_length=config.size("max_position_embeddings", least=offset + 1) - offset,
        encoder=encoder,
        head=head if head_name in config.tensors else None,
    )


def write_config(model: spec.Transformer) -> dict[str, Any]:
    encoder = model.stacks["encoder"]
    feed_forward, norm = encoder.bodies(spec.FeedForward)[0], encoder.embedding.norm
    return {
        "architectures": ["BertForMaskedLM" if model.head else "BertModel"],
        "vocab_size": model.vocab_size,
        "hidden_size": model.width,
        "max_position_embeddings": model.context_length,
        "num_hidden_layers": encoder.layers,
        "num_attention_heads": encoder.bodies(spec.Attention)[0].heads,
        "intermediate_size": feed_forward.width,
        "hidden_act": ACTIVATION_NAMES[feed_forward.activation],
        "layer_norm_eps": norm and norm.epsilon,
        "type_vocab_size": encoder.embedding.token_types,
        **(tying(model.head) if model.head else {}),
    }


def encoder_names(prefix: str) -> Names:
    return {
        "tokens": f"{prefix}.embeddings.word_embeddings.weight",
        "encoder.positions": f"{prefix}.embeddings.position_embeddings.weight",
        "encoder.token_types": f"{prefix}.embeddings.token_type_embeddings.weight",
        "encoder.embedding_norm": f"{prefix}.embeddings.LayerNorm",
        **nested("encoder.{}", prefix + ".encoder.layer.{}", _LAYER),
    }


FAMILY = Family(
    name="bert",
    read_spec=read_spec,
    defaults={
        "vocab_size": 30522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "tie_word_embeddings": True,
    },
    prefix="bert.",
    names={
        **encoder_names("bert"),
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.weight": "cls.predictions.decoder.weight",
        "head.bias": "cls.predictions.bias",
    },
    copies={"head.bias": ("cls.predictions.decoder.bias",)},
    ignored=(r"embeddings\.(position|token_type)_ids",),
    kept=(r"(pooler\.dense|cls\.seq_relationship)\.(weight|bias)",),  # next-sentence prediction
)

"""BERT, with its masked-language head or as a bare encoder."""

from collections.abc import Container
from typing import Any

from nextok.checkpoints.config import ACTIVATION_NAMES, ACTIVATIONS, Config
from nextok.checkpoints.families.family import Family, nested, tying
from nextok.spec import Attention, FeedForward, Head, LearnedPositions, Norm, Stack, Transformer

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


def read_spec(config: Config, stored: Container[str]) -> Transformer:
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    heads = config.size("num_attention_heads")
    head_width = config.quotient("hidden_size", "num_attention_heads")
    activation = config.choice("hidden_act", ACTIVATIONS)
    encoder = Stack(
        layers=config.size("num_hidden_layers"),
        attention=Attention(
            heads, heads, head_width, head_width**-0.5, qkv_bias=True, output_bias=True
        ),
        feed_forward=FeedForward(
            config.size("intermediate_size"), activation, gated=False, bias=True
        ),
        positions=LearnedPositions(),
        norm=Norm("layer", config.number("layer_norm_eps")),
        norm_first=False,
        embedding_norm=True,
        token_types=config.size("type_vocab_size"),
    )
    head = Head(tied=config.flag("tie_word_embeddings"), bias=True, transform=activation)
    return Transformer(
        vocab_size=config.size("vocab_size"),
        width=config.size("hidden_size"),
        context_length=config.size("max_position_embeddings"),
        encoder=encoder,
        decoder=None,
        head=head if "cls.predictions.transform.dense.weight" in stored else None,
    )


def write_config(spec: Transformer) -> dict[str, Any]:
    encoder = spec.stacks["encoder"]
    return {
        "architectures": ["BertForMaskedLM" if spec.head else "BertModel"],
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.width,
        "max_position_embeddings": spec.context_length,
        "num_hidden_layers": encoder.layers,
        "num_attention_heads": encoder.attention.heads,
        "intermediate_size": encoder.feed_forward.width,
        "hidden_act": ACTIVATION_NAMES[encoder.feed_forward.activation],
        "layer_norm_eps": encoder.norm.epsilon,
        "type_vocab_size": encoder.token_types,
        **(tying(spec.head) if spec.head else {}),
    }


FAMILY = Family(
    name="bert",
    read_spec=read_spec,
    write_config=write_config,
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
        "tokens": "bert.embeddings.word_embeddings.weight",
        "encoder.positions": "bert.embeddings.position_embeddings.weight",
        "encoder.token_types": "bert.embeddings.token_type_embeddings.weight",
        "encoder.embedding_norm": "bert.embeddings.LayerNorm",
        **nested("encoder.{}", "bert.encoder.layer.{}", _LAYER),
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head.weight": "cls.predictions.decoder.weight",
        "head.bias": "cls.predictions.bias",
    },
    copies={"head.bias": ("cls.predictions.decoder.bias",)},
    ignored=(r"embeddings\.(position|token_type)_ids",),
    kept=(r"(pooler\.dense|cls\.seq_relationship)\.(weight|bias)",),  # next-sentence prediction
)

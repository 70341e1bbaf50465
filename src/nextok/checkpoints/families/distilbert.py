"""DistilBERT: BERT without token types, under other names."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import ACTIVATIONS, Config
from nextok.checkpoints.families import bert
from nextok.checkpoints.families.family import nested

_LAYER = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention.norm": "sa_layer_norm",
    "feed_forward.up": "ffn.lin1",
    "feed_forward.down": "ffn.lin2",
    "feed_forward.norm": "output_layer_norm",
}


def read_spec(config: Config) -> spec.Transformer:
    config.quotient("dim", "n_heads")
    as_bert = {
        "hidden_size": config.size("dim"),
        "intermediate_size": config.size("hidden_dim"),
        "num_hidden_layers": config.layers("n_layers"),
        "num_attention_heads": config.size("n_heads"),
        "hidden_act": config.one_of("activation", *ACTIVATIONS),
        "layer_norm_eps": 1e-12,
    }
    return bert.bert_like(config.with_values(as_bert), "vocab_transform.weight", token_types=0)


FAMILY = replace(
    bert.FAMILY,
    name="distilbert",
    read_spec=read_spec,
    defaults={
        "vocab_size": 30522,
        "dim": 768,
        "hidden_dim": 3072,
        "n_layers": 6,
        "n_heads": 12,
        "activation": "gelu",
        "max_position_embeddings": 512,
        "tie_word_embeddings": True,
    },
    aliases={
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    },
    prefix="distilbert.",
    names={
        **bert.encoder_names("distilbert"),
        **nested("encoder.{}", "distilbert.transformer.layer.{}", _LAYER),
        "head.transform": "vocab_transform",
        "head.norm": "vocab_layer_norm",
        "head.weight": "vocab_projector.weight",
        "head.bias": "vocab_projector.bias",
    },
    copies={},
)

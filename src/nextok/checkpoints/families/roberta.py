"""RoBERTa: BERT whose positions start after the id of its padding."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import bert


def read_spec(config: Config) -> spec.Transformer:
    offset = config.size("pad_token_id", least=0) + 1
    model = bert.bert_like(config, "lm_head.dense.weight", config.size("type_vocab_size"), offset)
    if model.head and model.head.transform:  # whatever the layers' activation is
        transform = replace(model.head.transform, activation="gelu")
        return replace(model, head=replace(model.head, transform=transform))
    return model


FAMILY = replace(
    bert.FAMILY,
    name="roberta",
    read_spec=read_spec,
    defaults={**bert.FAMILY.defaults, "vocab_size": 50265, "pad_token_id": 1},
    prefix="roberta.",
    names={
        **bert.encoder_names("roberta"),
        "head.transform": "lm_head.dense",
        "head.norm": "lm_head.layer_norm",
        "head.weight": "lm_head.decoder.weight",
        "head.bias": "lm_head.bias",
    },
    copies={"head.bias": ("lm_head.decoder.bias",)},
)

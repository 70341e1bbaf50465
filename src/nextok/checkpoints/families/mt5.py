"""mT5: T5 1.1, whose head is never scaled."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import t5
from nextok.checkpoints.families.family import tying


def read_spec(config: Config) -> spec.Transformer:
    return t5.read_spec(config.with_values({"scale_decoder_outputs": False}))


FAMILY = replace(
    t5.FAMILY,
    name="mt5",
    read_spec=read_spec,
    head_settings=tying,
    defaults={
        **t5.FAMILY.defaults,
        "vocab_size": 250112,
        "d_ff": 1024,
        "num_layers": 8,
        "num_heads": 6,
        "feed_forward_proj": "gated-gelu",
    },
)

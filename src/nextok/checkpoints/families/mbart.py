"""mBART: BART with its norms first."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import bart


def read_spec(config: Config) -> spec.Transformer:
    return bart.bart_like(config, norm_first=True, encoder=bart.EMBEDDING, decoder=bart.EMBEDDING)


FAMILY = replace(bart.FAMILY, name="mbart", read_spec=read_spec)

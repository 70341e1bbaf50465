"""Marian (OPUS-MT): BART with sinusoidal positions and no norm on the embedding."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import bart


def read_spec(config: Config) -> spec.Transformer:
    config.require(share_encoder_decoder_embeddings=True)

    def embedding(stack: str) -> spec.Embedding:
        # A stored table may have been rounded to 16 bits, and transformers uses it as it is.
        if f"model.{stack}.embed_positions.weight" in config.tensors:
            return spec.Embedding(positions=spec.LearnedPositions())
        if config.size("d_model") % 2:
            raise config.unsupported("d_model", "even")
        return spec.Embedding(positions=spec.SinusoidalPositions(interleaved=False))

    return bart.bart_like(config, encoder=embedding("encoder"), decoder=embedding("decoder"))


FAMILY = replace(
    bart.FAMILY,
    name="marian",
    read_spec=read_spec,
    defaults={**bart.FAMILY.defaults, "vocab_size": 58101, "decoder_start_token_id": 58100},
)

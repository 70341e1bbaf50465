"""M2M-100 and NLLB: BART with its norms first, and fairseq's sinusoidal positions."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import bart


def read_spec(config: Config) -> spec.Transformer:
    if config.size("d_model", least=4) % 2:
        raise config.unsupported("d_model", "even")
    offset = config.size("pad_token_id", least=0) + 1
    positions = spec.SinusoidalPositions(interleaved=False, offset=offset, endpoint=True)
    embedding = spec.Embedding(positions=positions)
    return bart.bart_like(config, norm_first=True, encoder=embedding, decoder=embedding)


FAMILY = replace(
    bart.FAMILY,
    name="m2m_100",
    read_spec=read_spec,
    defaults={
        **bart.FAMILY.defaults,
        "vocab_size": 128112,
        "activation_function": "relu",
        "scale_embedding": True,
        "pad_token_id": 1,
    },
    ignored=(r"(en|de)coder\.(version|embed_positions\.(weights|_float_tensor))",),  # computed
)

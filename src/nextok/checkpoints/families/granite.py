"""Granite: Llama with a multiplier for its embedding, scores, residuals and logits."""

from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import llama


def read_spec(config: Config) -> spec.Transformer:
    embedding, scores, residual = (
        config.number(f"{each}_multiplier", 1.0) for each in ("embedding", "attention", "residual")
    )
    attention = replace(llama.read_biased_attention(config), scale=scores)
    model = llama.llama_like(config, attention, config.flag("mlp_bias"))
    head = spec.Head(
        config.flag("tie_word_embeddings"), scale=1 / config.number("logits_scaling", 1)
    )
    return replace(llama.varied(model, embedding, residual_scale=residual), head=head)


FAMILY = replace(llama.FAMILY, name="granite", read_spec=read_spec)

"""XLM-RoBERTa: RoBERTa with another tokenizer."""

from dataclasses import replace

from nextok.checkpoints.families import roberta

FAMILY = replace(
    roberta.FAMILY, name="xlm-roberta", defaults={**roberta.FAMILY.defaults, "vocab_size": 30522}
)

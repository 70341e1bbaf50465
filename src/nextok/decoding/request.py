"""One prompt and everything that governs its continuation."""

from dataclasses import dataclass

from nextok.decoding.bans import WordBans
from nextok.decoding.defaults import TokenRules
from nextok.decoding.observer import Observer
from nextok.decoding.options import Options
from nextok.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Request:
    source: list[int]  # what the encoder reads; empty without one
    prompt: list[int]  # what the decoder reads
    options: Options
    limit: int  # on new tokens: the option's, or what the context has left
    seed: int | None
    rules: TokenRules
    bans: WordBans | None
    tokenizer: Tokenizer
    starts_text: bool  # the output begins a text, rather than continuing the prompt's
    healed: bytes = b""  # taken off the prompt's end: the output writes it again, unseen
    observer: Observer | None = None

    @property
    def rows(self) -> int:
        """The most sequences that it has in a step."""
        return max(self.options.num_beams, self.options.num_return_sequences)

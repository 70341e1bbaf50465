"""One prompt and everything that governs its continuation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from nextok.decoding.bans import WordBans
from nextok.decoding.defaults import TokenRules
from nextok.decoding.observer import Observer
from nextok.decoding.options import Options
from nextok.text.tokenizers.base import Tokenizer


class Paragraph(NamedTuple):
    """A source that is answered sentence by sentence."""

    sources: list[list[int]]
    gaps: list[str]  # what stands before each sentence, and after the last


@dataclass(frozen=True)
class Request:
    source: list[int]  # what the encoder reads; empty without one; a paragraph's longest sentence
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
    paragraph: Paragraph | None = None
    notices: tuple[str, ...] = ()  # for whoever made the request

    @property
    def rows(self) -> int:
        """The most sequences that it has in a step."""
        return max(self.options.num_beams, self.options.num_return_sequences)

    def sentences(self) -> Iterator["Request"]:
        """The same request for each sentence of a paragraph, or else itself."""
        if not self.paragraph:
            return iter([self])
        return (replace(self, source=source, paragraph=None) for source in self.paragraph.sources)

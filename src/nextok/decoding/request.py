"""One prompt with everything that governs its continuation, and what comes back."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from nextok.decoding.bans import WordBans
from nextok.decoding.defaults import TokenRules
from nextok.decoding.params import DecodingParams
from nextok.text.tokenizers.base import Tokenizer


class Paragraph(NamedTuple):
    """A source that is answered sentence by sentence."""

    sources: list[list[int]]
    gaps: list[str]  # what stands before each sentence, and after the last


@dataclass(frozen=True)
class Request:
    source: list[int]  # what the encoder reads; empty without one; a paragraph's longest sentence
    prompt: list[int]  # what the decoder reads
    options: DecodingParams
    limit: int  # on new tokens: the option's, or what the context has left
    seed: int | None
    rules: TokenRules
    bans: WordBans | None
    tokenizer: Tokenizer
    starts_text: bool  # the output begins a text, rather than continuing the prompt's
    healed: bytes = b""  # taken off the prompt's end: the output writes it again, unseen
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


FinishReason = Literal["stop", "length", "blocked"]


@dataclass(frozen=True)
class Hypothesis:
    text: str  # the new text, without special tokens
    token_ids: list[int] = field(repr=False)  # the new tokens, with the end token if there was one
    logprobs: list[float] = field(repr=False)  # the model's own, before any option; natural log
    finish_reason: FinishReason
    score: float  # what hypotheses are ranked by

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Generation(Hypothesis):
    """The best hypothesis, and all of them."""

    seed: int | None  # replays this result alone; None if nothing was random
    hypotheses: list[Hypothesis] = field(repr=False)


@dataclass(frozen=True)
class Piece:
    """A step of a stream. Its text may be empty, or lag its tokens, while that is uncertain."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None = None  # set on the last piece


@dataclass(frozen=True)
class Candidate:
    token_id: int
    text: str
    probability: float

"""What decoding returns."""

from dataclasses import dataclass, field
from typing import Literal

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

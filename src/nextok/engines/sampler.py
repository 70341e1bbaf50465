"""Sampling on the device, for an engine whose logits are not in the host's memory.

A search states beforehand how a token is to be sampled, and gets back a few numbers instead of a
vocabulary of logits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from nextok.engines._native import penalise
from nextok.engines.protocol import NOT_FINITE, Feed, Floats, Logits
from nextok.errors import ModelFault

LARGEST = 1e38  # a penalty may make a token certain or hopeless, but not infinite
MAX_BEST = 64  # a search that wants more tokens than this takes the logits


@dataclass(eq=False, slots=True)  # never changed, but a frozen one is slow to make at every step
class Edit:
    """A change to the scores of some tokens. With `ids` alone, it bans them."""

    ids: NDArray[np.intp]  # distinct unless it bans: on a GPU, two threads would race
    added: float | NDArray[np.float64] = -math.inf  # to all, or to each
    penalty: float = 1  # divides a positive score, and multiplies a negative one

    @property
    def bans(self) -> bool:
        return isinstance(self.added, float) and self.added == -math.inf

    def apply(self, scores: Floats) -> None:
        if self.bans:
            scores[self.ids] = -np.inf
        else:
            penalise(scores, self.ids, self.penalty, np.atleast_1d(self.added), LARGEST)


class Filters(NamedTuple):
    """A scale is 1 / temperature: one applies while filtering, and the other when sampling."""

    filter_scale: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    sample_scale: float = 1


@dataclass(eq=False, slots=True)
class SamplingParams:
    """Make the edits, and then take the best few tokens, or sample one."""

    edits: Sequence[Edit]
    best: int = 1  # 0 to sample
    edits_logprobs: bool = False  # rather than logits
    filters: Filters = Filters()  # noqa: RUF009
    uniform: float = 0  # where the sample falls in the kept tokens' mass, in the order of their ids
    # Those of the next step, if they do not depend on this one's token. The engine may then
    # begin that step at once.
    next_step: "SamplingParams | None" = None


class SamplerOutput(NamedTuple):
    tokens: list[int]  # best first; none if every token is forbidden
    scores: list[float]  # their logits after the edits
    logits: list[float]
    normaliser: float  # as in `Logits`
    edited_normaliser: float

    def logprob(self, token: int) -> float:
        return self.logits[self.tokens.index(token)] - self.normaliser


Prediction = Logits | SamplerOutput
P = TypeVar("P", bound=Prediction)


def check_finite(row: P) -> P:
    if math.isnan(row.normaliser):
        raise ModelFault(NOT_FINITE)
    return row


@runtime_checkable
class Sampler(Protocol):
    max_cache_bytes: int  # that its device has room for

    def sample(
        self, batch: Sequence[Feed], params: Sequence[SamplingParams | None]
    ) -> list[Prediction]:
        """`step`, with a `SamplerOutput` for each feed that has one token and parameters."""

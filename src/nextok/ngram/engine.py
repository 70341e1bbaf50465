"""An n-gram model as an engine. Its state is the last few tokens."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nextok._ngram import NONE, DamagedError, Trie
from nextok.engines.protocol import (
    BOUNDARY,
    ENTROPY,
    LOGPROB,
    NO_BOUNDARY,
    RANK,
    STEP_TOKENS,
    UNBOUNDED,
    Feed,
    Floats,
    Logits,
    Statistics,
    Tokens,
)
from nextok.errors import NextokError
from nextok.ngram.model import START, Level, Lines


@dataclass(slots=True)
class NgramState:
    tokens: list[int]  # replaced, never changed, so forks share it

    def fork(self, length: int | None = None) -> "NgramState":
        return NgramState(self.tokens)

    def close(self) -> None:
        """There is nothing to free."""


class Lookup(NamedTuple):
    """A search for a token after a context. The figures are natural logarithms."""

    context: list[int]
    logprob: float | None  # None if the model lacks this n-gram
    backoff: float | None  # then the context's back-off weight; None if it lacks the context too


class NgramEngine:
    context_length = UNBOUNDED
    cache_bytes_per_token = state_bytes = undoable = 0
    step_tokens = STEP_TOKENS

    def __init__(self, name: str, levels: list[Level]) -> None:
        self._name, self._levels, self._trie = name, levels, Trie(levels)
        self.counts = [len(level.tokens) for level in levels]
        self.order, self.vocab_size = len(levels), self.counts[0]

    def open(self, source: Tokens = ()) -> NgramState:
        return NgramState([])

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        """The values are the model's own log-probabilities, even where they do not sum to one."""
        return [Logits(self._predict(history), 0.0) for history in self._histories(batch)]

    def score(
        self,
        batch: Sequence[Feed],
        targets: Tokens,
        boundary: Floats = NO_BOUNDARY,
        entropy: bool = False,
    ) -> Statistics:
        results = np.full((len(targets), 4), np.nan)
        for row, history, target in zip(results, self._histories(batch), targets, strict=True):
            (row[LOGPROB],) = self.score_tokens(history, [target])
            if not (len(boundary) or entropy):
                continue
            values = self._predict(history)
            possible = values > -np.inf
            probabilities = np.exp(values, dtype=float)
            if len(boundary):
                row[BOUNDARY] = math.log(mass) if (mass := probabilities @ boundary) else -math.inf
            if entropy:
                row[ENTROPY] = -probabilities[possible] @ values[possible]
                row[RANK] = 1 + np.count_nonzero(values > values[target])
        return results

    def embed(self, batch: Sequence[Tokens]) -> Floats:
        raise NextokError("An n-gram model has no hidden vectors; use logits.")

    def score_tokens(self, history: list[int], tokens: list[int]) -> list[float]:
        """Each token's log-probability, after the history and the tokens before it."""
        history = self._recent(history)
        with self._reporting_damage():
            return _checked(self._trie.score(history + tokens)[len(history) :])

    def score_sentences(
        self, lines: Lines, bos: bool, eos: bool
    ) -> tuple[list[float], list[int], list[int]]:
        """Each line's log-probability, its count of scored tokens, and of unknown ones."""
        with self._reporting_damage():
            logprobs, counts, unknowns = self._trie.score_sentences(*lines, bos, eos)
            return _checked(logprobs), counts, unknowns

    def observe(self, history: list[int], token: int) -> list[Lookup]:
        """The n-grams tried for a token, longest first, down to the one that matched."""
        lookups: list[Lookup] = []
        recent = self._recent(history)
        longest = max((i for i, each in enumerate(recent) if each == START), default=0)
        for context in (recent[start:] for start in range(longest, len(recent) + 1)):
            if (logprob := self._stored([*context, token], "logprobs")) is not None:
                return [*lookups, Lookup(context, logprob, None)]
            backoff = self._stored(context, "backoffs") if context else None
            lookups.append(Lookup(context, None, backoff))
        return lookups

    def _predict(self, history: list[int]) -> Floats:
        values = np.empty(self.vocab_size, np.float32)
        with self._reporting_damage():
            self._trie.predict(history, values)
            if not values.max() < np.inf:
                raise DamagedError
        return values

    def _stored(self, ngram: list[int], column: str) -> float | None:
        with self._reporting_damage():
            (index,) = self._trie.find(np.array([ngram], np.uint32))
        value = math.nan if index == NONE else getattr(self._levels[len(ngram) - 1], column)[index]
        return None if math.isnan(value) else float(value) * math.log(10)

    def _histories(self, batch: Sequence[Feed]) -> Iterator[list[int]]:
        """Advance each state, and give the history of each wanted position."""
        for state, tokens, wanted, _ in batch:
            assert isinstance(state, NgramState)
            whole, before = [*state.tokens, *tokens], len(state.tokens)
            state.tokens = self._recent(whole)
            for index in wanted:
                end = before + index + 1
                yield whole[max(0, end - self.order + 1) : end]

    def _recent(self, tokens: list[int]) -> list[int]:
        return tokens[max(0, len(tokens) - self.order + 1) :]

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        """A folder without checksums is checked only as it is used."""
        try:
            yield
        except DamagedError:
            raise NextokError(
                f"The n-grams of {self._name} are damaged; train or copy the model again."
            ) from None


def _checked(logprobs: list[float]) -> list[float]:
    if not sum(logprobs) < np.inf:
        raise DamagedError
    return logprobs

"""Guessing the next token without a second model: prompt lookup, and token recycling.

Tokens are held as the characters of a string. `str.rfind` searches thousands of them in a few
microseconds, so a prompt needs no index.
"""

import math
import sys
from collections.abc import Hashable, Iterable
from itertools import islice
from typing import NamedTuple

from nextok.engines.protocol import Logits

MAX_VOCAB_SIZE = sys.maxunicode + 1
WINDOW = 8192  # the last tokens that are always searched; up to twice as many may be
MAX_MATCH = 12  # a longer one is hardly better evidence
MAX_SUCCESSORS = 1 << 16  # about 12 MB
_KEY_LENGTHS = 3, 2, 1
_NEWEST_ROW = 0.3  # its least weight in a successor's probability
# Matches that are about as often right are counted together.
_MATCH_CLASSES = 0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 5, 5, 6


class Estimate:
    """The mean of recent observations. It starts from a prior that is worth a few of them."""

    __slots__ = ("_count", "_prior", "value")

    def __init__(self, prior: float) -> None:
        self.value, self._prior, self._count = prior, prior, 4

    def add(self, observed: float) -> None:
        self._count += self._count < 64
        self.value += (observed - self.value) / self._count

    def relax(self) -> None:
        """Drift to the prior, so that whatever a bad estimate has ruled out is tried again."""
        self.value += (self._prior - self.value) / 2000


Guess = tuple[int, Estimate]  # a token, and the acceptance rate of its kind of evidence


class AcceptanceRates(dict[Hashable, Estimate]):
    """How often each kind of evidence has been right, under one manner of sampling."""

    def __init__(self, discount: float) -> None:
        """The priors are for greedy search, and `discount` scales them."""
        self._discount = discount

    def new(self, evidence: Hashable, prior: float) -> Estimate:
        rate = self[evidence] = Estimate(min(prior, 0.95) * self._discount)
        return rate


class Context(NamedTuple):
    """A text, and the latest earlier occurrence of its longest suffix that has one."""

    text: str
    length: int  # of that suffix, up to `MAX_MATCH`
    end: int  # of the occurrence, and so where the token that followed it is

    @classmethod
    def of(cls, text: str) -> "Context":
        if len(text) > 2 * WINDOW:
            text = text[-WINDOW:]
        length, end = 0, len(text) - 1
        while length < MAX_MATCH and (start := text.rfind(text[-length - 1 :], 0, end)) >= 0:
            length += 1
            end = start + length
        return cls(text, length, end)

    def after(self, token: int) -> "Context":
        text, length, end = self
        text += (character := chr(token))
        if length and text[end] == character and len(text) <= 2 * WINDOW:
            return Context(text, length + (length < MAX_MATCH), end + 1)
        return Context.of(text)


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class Successors:
    """Token recycling: the token that the model has found likeliest after the same few tokens.

    Every computed row teaches it something, also a row after a token that was rejected.
    """

    def __init__(self) -> None:
        # For the last tokens: a successor, its mean probability, and the rows in that mean.
        self._table: dict[str, tuple[int, float, int]] = {}

    def __len__(self) -> int:
        return len(self._table)

    def learn(self, text: str, row: Logits) -> None:
        """`row` is the model's prediction after `text`."""
        values, normaliser, leaders = row
        if math.isnan(normaliser) or not (leaders := leaders or row.best(1)):
            return
        table, leader = self._table, leaders[0]
        leading = math.exp(values.item(leader) - normaliser)
        for length in _KEY_LENGTHS:
            if (known := table.get(key := text[-length:])) is None:
                table[key] = leader, leading, 1
                continue
            token, probability, rows = known
            weight = 0.5 if rows == 1 else _NEWEST_ROW
            # A successor that is only a runner-up in this row may still be the best on average.
            here = leading if token == leader else math.exp(values.item(token) - normaliser)
            probability += weight * (here - probability)
            if weight * leading > probability:
                token, probability = leader, weight * leading
            table[key] = token, probability, rows + 1
        if len(table) > MAX_SUCCESSORS:
            self._table = dict(islice(table.items(), MAX_SUCCESSORS // 2, None))

    def guesses(self, context: Context, rates: AcceptanceRates) -> list[Guess]:
        """The recycled token and the one that the lookup finds. Each is evidence on the other."""
        text, matched, end = context
        copied = ord(text[end]) if matched else None
        guesses, recycled, evidence = [], None, tuple[object, ...]()
        for length in _KEY_LENGTHS:
            if known := self._table.get(text[-length:]):
                recycled, probability, _ = known
                support = min(matched, 3) * (1 if recycled == copied else -1)
                evidence = "recycled", length, int(probability * 3.99), support
                rate = rates.get(evidence) or rates.new(
                    evidence, _recycled_prior(length, probability, support)
                )
                guesses.append((recycled, rate))
                break
        if copied is not None and (copied != recycled or matched > 3):
            agrees = None if recycled is None else recycled == copied
            evidence = "copied", _MATCH_CLASSES[matched], agrees
            rate = rates.get(evidence) or rates.new(evidence, _copied_prior(matched, agrees))
            guesses.append((copied, rate))
        return guesses


# The priors follow the rates of SmolLM2-135M-Instruct on Spec-Bench.


def _recycled_prior(length: int, probability: float, support: int) -> float:
    if support > 0:
        return 0.12 * length + 0.1 * support + 0.35 * probability
    return 0.08 + (0.25 if support == 0 else 0.06) * length * probability


def _copied_prior(length: int, agrees: bool | None) -> float:
    return length / (length + {None: 1.5, True: 1.0, False: 4.5}[agrees])

"""Guessing the next token without a second model: prompt lookup, and token recycling.

Tokens are held as the characters of a string. `str.rfind` searches thousands of them in a few
microseconds, so a prompt needs no index.
"""

import math
import sys
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from nextok.decoding.acceptance import Vote, Weights
from nextok.engines.protocol import Logits
from nextok.text.tokenizers.base import Tokenizer

MAX_VOCAB_SIZE = sys.maxunicode + 1
WINDOW = 8192  # the last tokens that are always searched; up to twice as many may be
MAX_MATCH = 16  # a longer one is hardly better evidence
MAX_SUCCESSORS = 1 << 16  # about 12 MB
_KEYS = (1, "unigram"), (2, "bigram"), (3, "trigram")
_NEWEST_ROW = 0.2  # its least weight in a successor's probability

# Where learning starts: fitted to greedy chat answers of SmolLM2-135M-Instruct.
BIAS = -1.3
WEIGHTS: Weights = {
    "lookup": (0.7, 0.9, 1.25, 0.65, 0.75),
    "unigram": (-0.7, 0.9, 1.0),
    "bigram": (-0.7, 1.5, 0.8),
    "trigram": (0.0, 0.0, 1.0),
    "grammar": (4.0,),  # its text is certain, but not how that is split into tokens
}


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

    def votes(self, tokenizer: Tokenizer) -> list[Vote]:
        """For the token that followed the match. It is likelier if it is inside a word, and the
        longer the match is, and the more of its occurrences agree."""
        text, length, end = self
        if not length:
            return []
        token, suffix = ord(text[end]), text[-length:]
        agreeing = text.count(suffix + text[end])
        share = agreeing / max(text.count(suffix) - 1, agreeing)
        in_word = tokenizer.piece_after("", token)[:1].isalnum()
        features = 1, math.log(length), math.log(share), math.log(min(agreeing, 20)), in_word
        return [(token, "lookup", features)]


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
        for length, _ in _KEYS[: len(text)]:
            if (known := table.get(key := text[-length:])) is None:
                table[key] = leader, leading, 1
                continue
            token, probability, rows = known
            weight = max(1 / (rows + 1), _NEWEST_ROW)
            # A successor that is only a runner-up in this row may still be the best on average.
            here = leading if token == leader else math.exp(values.item(token) - normaliser)
            probability += weight * (here - probability)
            if weight * leading > probability:
                token, probability = leader, weight * leading
            table[key] = token, probability, rows + 1
        if len(table) > MAX_SUCCESSORS:
            self._table = dict(islice(table.items(), MAX_SUCCESSORS // 2, None))

    def votes(self, text: str) -> list[Vote]:
        """One for each known key. A probability counts for more once several rows have shown it."""
        votes: list[Vote] = []
        for length, source in _KEYS[: len(text)]:
            if known := self._table.get(text[-length:]):
                token, probability, rows = known
                votes.append((token, source, (1, probability, probability - probability / rows)))
        return votes

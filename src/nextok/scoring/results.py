"""What scoring returns."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from nextok.text.words import is_chinese

METRICS = "logprob", "count", "perplexity", "bits_per_char", "bits_per_byte", "unknown"


@dataclass(frozen=True, slots=True)
class Surprisal:
    """A token or a word, and where it lies in the scored string."""

    token_id: int | None  # None for a word of several tokens
    text: str
    start: int
    end: int
    logprob: float | None  # None unless all of it was scored
    entropy: float | None = None  # in bits, of the prediction before it; None unless asked for
    rank: int | None = None  # of its first token in that prediction, from 1

    @property
    def bits(self) -> float | None:
        return None if self.logprob is None else 0 - self.logprob / math.log(2)


class Detail(NamedTuple):
    text: str
    tokens: list[Surprisal]
    # Before each token and after the last: the log-probability that a word ends there, or 0.
    boundaries: list[float]


# Not frozen: that takes three times as long to build, about what an n-gram takes to score a line.
@dataclass(unsafe_hash=True)
class Score:
    logprob: float | None  # the sum over the scored tokens, if there are any; natural log
    count: int  # of scored tokens
    unknown: int  # of those, how many the vocabulary lacks
    pseudo: bool  # a masked model's pseudo-log-likelihood, which is no probability of the text
    _characters: int = field(repr=False)  # that the scored tokens cover
    _bytes: int = field(repr=False)
    # These two are called with `_data` on demand. A closure a score would keep the collector busy.
    _describe: Callable[[Any], Detail] = field(repr=False, compare=False)
    _unknown: int | Callable[[Any], int] = field(repr=False, compare=False)
    _data: object = field(repr=False, compare=False)

    @property
    def perplexity(self) -> float:
        loss = math.nan if self.logprob is None else -self.logprob / self.count
        return math.inf if loss > 700 else math.exp(loss)

    @property
    def bits_per_char(self) -> float:
        return self._bits_per(self._characters)

    @property
    def bits_per_byte(self) -> float:
        return self._bits_per(self._bytes)

    @property
    def tokens(self) -> list[Surprisal]:
        return self._detail.tokens

    @cached_property
    def words(self) -> list[Surprisal]:
        """What lies between spaces, and each Chinese character. Spaces go with the next word."""
        text, tokens, boundaries = self._detail
        starts: list[int] = []
        blank = True  # the last word is only spaces so far
        for index, token in enumerate(tokens):
            if not index or _starts_word(text, tokens[index - 1], token, blank):
                starts.append(index)
                blank = True
            blank = blank and not text[token.start : token.end].strip()
        return [
            word_of(text, tokens[first:last], boundaries[last] - boundaries[first])
            for first, last in pairwise([*starts, len(tokens)])
        ]

    @cached_property
    def _detail(self) -> Detail:
        return self._describe(self._data)

    @property
    def _unknown_bytes(self) -> int:
        """How much of the text the unknown tokens hide."""
        if callable(self._unknown):
            self._unknown = self._unknown(self._data) if self.unknown else 0
        return self._unknown

    def _bits_per(self, units: int) -> float:
        if self.logprob is None or not units:
            return math.nan
        # Spelling an unknown token is priced as a guess of each byte.
        return (8 * self._unknown_bytes - self.logprob / math.log(2)) / units

    def __getstate__(self) -> dict[str, Any]:
        worked_out = {"_data": self._detail, "_unknown": self._unknown_bytes}
        return vars(self) | worked_out | {"_describe": Detail._make}  # without the model


def _starts_word(text: str, previous: Surprisal, token: Surprisal, blank: bool) -> bool:
    if token.start < previous.end:  # it completes a character
        return False
    if previous.start == previous.end:  # a special token stands alone, but a separator does not
        return not previous.text.isspace()
    if token.start == token.end:
        return True
    last, first = text[previous.end - 1], text[token.start]
    return not blank and any(each.isspace() or is_chinese(each) for each in (last, first))


def word_of(text: str, tokens: Sequence[Surprisal], correction: float) -> Surprisal:
    logprobs = [token.logprob for token in tokens if token.logprob is not None]
    logprob = sum(logprobs) + correction if len(logprobs) == len(tokens) else None
    if len(tokens) == 1:
        return replace(tokens[0], logprob=logprob) if correction else tokens[0]
    first = next((token for token in tokens if not token.text.isspace()), tokens[0])
    start, end = tokens[0].start, tokens[-1].end
    return Surprisal(None, text[start:end], start, end, logprob, first.entropy, first.rank)


def metrics(score: Score) -> dict[str, Any]:
    return {name: getattr(score, name) for name in (*METRICS, "pseudo")}


# What the rest of nextok needs of a score is here, so that the public class need not show it.


def detail_of(score: Score) -> Detail:
    return score._detail


def covered_bytes(score: Score) -> int:
    return score._bytes


def passes_filter(score: Score, max_perplexity: float) -> bool:
    """Most of the text must be known, since `<unk>` is likely, as is the end of an empty line."""
    is_known = 2 * score.unknown < score.count and 2 * score._unknown_bytes < score._bytes
    return is_known and score.perplexity <= max_perplexity


def joined(parts: Iterable[Score], detail: bool = True) -> Score:
    """The score of a text from those of its consecutive parts. Without `detail`, in flat memory."""
    kept: list[Score] = []
    logprob, pseudo = 0.0, False
    count = unknown = characters = size = unknown_bytes = 0
    for part in parts:
        if detail:
            kept.append(part)
        logprob, pseudo = logprob + (part.logprob or 0), part.pseudo
        count, unknown = count + part.count, unknown + part.unknown
        characters, size = characters + part._characters, size + part._bytes
        unknown_bytes += part._unknown_bytes
    total = logprob if count else None
    return Score(total, count, unknown, pseudo, characters, size, _join, unknown_bytes, kept)


def _join(parts: list[Score]) -> Detail:
    texts: list[str] = []
    tokens: list[Surprisal] = []
    boundaries, offset = [0.0], 0
    for part in parts:
        text, own, its_boundaries = part._describe(part._data)
        if own:
            boundaries[-1:] = [boundaries[-1] or its_boundaries[0], *its_boundaries[1:]]
        tokens += [replace(each, start=each.start + offset, end=each.end + offset) for each in own]
        texts.append(text)
        offset += len(text)
    return Detail("".join(texts), tokens, boundaries)

"""What scoring returns."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nextok.text.tokenizers.base import Span, Tokenizer
from nextok.text.words import is_chinese


@dataclass(frozen=True, slots=True)
class Surprisal:
    """A token or a word, and where it lies in the scored string."""

    token_id: int | None  # None for a word of several tokens
    text: str
    start: int
    end: int
    logprob: float | None  # None for a first token, which nothing predicts

    @property
    def bits(self) -> float | None:
        return None if self.logprob is None else 0 - self.logprob / math.log(2)


Detail = tuple[str, list[Surprisal]]  # a text and its tokens


# Not frozen: that takes three times as long to build, about what an n-gram takes to score a line.
@dataclass(unsafe_hash=True)
class Score:
    logprob: float  # the sum over the scored tokens; natural log
    count: int  # of scored tokens
    unknown: int  # of those, how many the vocabulary lacks
    pseudo: bool  # a masked model's pseudo-log-likelihood, which is no probability of the text
    _characters: int = field(repr=False)  # that the scored tokens cover
    _bytes: int = field(repr=False)
    # Detail is worked out on demand. A closure for each score would keep the collector busy.
    _describe: Callable[[Any], Detail] = field(repr=False, compare=False)
    _subject: object = field(repr=False, compare=False)

    @property
    def perplexity(self) -> float:
        loss = -self.logprob / self.count if self.count else math.nan
        return math.inf if loss > 700 else math.exp(loss)

    @property
    def bits_per_char(self) -> float:
        return self._bits_per(self._characters)

    @property
    def bits_per_byte(self) -> float:
        return self._bits_per(self._bytes)

    @property
    def tokens(self) -> list[Surprisal]:
        return self._detail[1]

    @cached_property
    def words(self) -> list[Surprisal]:
        """Tokens summed by word, and by character in Chinese. Spaces go with the next word."""
        text, tokens = self._detail
        groups: list[list[Surprisal]] = []
        blank = True  # the last word is only spaces so far
        for token in tokens:
            if not groups or _starts_word(text, groups[-1][-1], token, blank):
                groups.append([])
                blank = True
            groups[-1].append(token)
            blank = blank and text[token.start : token.end].isspace()
        return [_word(text, group) for group in groups]

    @property
    def _text(self) -> str:
        return self._detail[0]

    @cached_property
    def _detail(self) -> Detail:
        return self._describe(self._subject)

    def _bits_per(self, units: int) -> float:
        return 0 - self.logprob / math.log(2) / units if units else math.nan

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_describe": tuple, "_subject": self._detail}  # without the model


def surprisals(
    tokenizer: Tokenizer,
    text: str,
    ids: list[int],
    spans: list[Span],
    logprobs: Sequence[float | None],
) -> list[Surprisal]:
    tokens = []
    for index, (token, (start, end)) in enumerate(zip(ids, spans, strict=True)):
        shares_character = (index > 0 and spans[index - 1][1] > start) or (
            index + 1 < len(spans) and spans[index + 1][0] < end
        )
        shown = tokenizer.label(token) if shares_character or start == end else text[start:end]
        tokens.append(Surprisal(token, shown, start, end, logprobs[index]))
    return tokens


def _starts_word(text: str, previous: Surprisal, token: Surprisal, blank: bool) -> bool:
    if token.start < previous.end:  # it completes a character
        return False
    if previous.start == previous.end or token.start == token.end:  # special tokens stand alone
        return True
    last, first = text[previous.end - 1], text[token.start]
    return not blank and any(each.isspace() or is_chinese(each) for each in (last, first))


def _word(text: str, tokens: list[Surprisal]) -> Surprisal:
    if len(tokens) == 1:
        return tokens[0]
    start, end = tokens[0].start, tokens[-1].end
    logprobs = [token.logprob for token in tokens if token.logprob is not None]
    return Surprisal(None, text[start:end], start, end, sum(logprobs) if logprobs else None)


def joined(parts: Iterable[Score], detail: bool = True) -> Score:
    """The score of a text from those of its consecutive parts. Without `detail`, in flat memory."""
    kept: list[Score] = []
    total = Score(0.0, 0, 0, False, 0, 0, _joined_detail, kept)
    for part in parts:
        if detail:
            kept.append(part)
        total = Score(
            total.logprob + part.logprob,
            total.count + part.count,
            total.unknown + part.unknown,
            part.pseudo,
            total._characters + part._characters,
            total._bytes + part._bytes,
            _joined_detail,
            kept,
        )
    return total


def _joined_detail(parts: list[Score]) -> Detail:
    texts: list[str] = []
    tokens: list[Surprisal] = []
    offset = 0
    for part in parts:
        text, own = part._describe(part._subject)
        tokens += [replace(each, start=each.start + offset, end=each.end + offset) for each in own]
        texts.append(text)
        offset += len(text)
    return "".join(texts), tokens

"""Log-probabilities: recorded for generated tokens and for a prompt, and put in OpenAI's forms."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel, Field

from nextok.decoding.request import Request
from nextok.decoding.search import Observer
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Logits
from nextok.text.detokenizer import detokenize
from nextok.text.prompts import LINE_END, PromptEncoder, SentenceEncoder
from nextok.text.tokenizers.base import Tokenizer

_IMPOSSIBLE = -9999.0  # what OpenAI writes for minus infinity, which JSON lacks


class Logprob(NamedTuple):
    token: int
    logprob: float | None  # None where nothing predicts the token
    top: list[tuple[int, float]]  # the likeliest token ids in its place, best first


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int] = Field(description="In characters, from the start of the prompt.")


@dataclass(slots=True)  # a response may hold 500,000, and models would take twice the memory
class TopLogprob:
    token: str
    logprob: float
    bytes: list[int] | None


@dataclass(slots=True)
class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[ChatLogprob]
    refusal: None


class TopTokens(Observer):
    """Leaves each step's likeliest tokens in the sequence's notes, so that they follow a beam."""

    def __init__(self, count: int, missing: Collection[int]) -> None:
        self._count, self._missing = count, missing

    def on_logits(self, sequence: Sequence, logits: Logits) -> None:
        sequence.notes.append(self.of(logits))

    def of(self, logits: Logits) -> list[tuple[int, float]]:
        best = logits.best(self._count)
        if any(token in self._missing for token in best):
            wider = logits.best(self._count + len(self._missing))
            best = [token for token in wider if token not in self._missing][: self._count]
        return [(token, logits.logprob(token)) for token in best]


class PromptLogprobs:
    """Those of a prompt as the client sent it: without a start token that the model added."""

    def __init__(
        self, prompts: PromptEncoder, prompt: str | list[int], request: Request, top: TopTokens
    ) -> None:
        own, leading = prompts.tokenize(prompt), prompts.leading(request.options.bos)
        added = [] if own[: len(leading)] == leading else leading
        self._ids, self._top = request.prompt, top  # the ids may be only the end of `own`
        self._first = len(added if own else self._ids)
        if request.healed and self._ids == [prompts.start]:  # the prompt was one token
            self._first = 1
        self._line_start = prompts.bos if isinstance(prompts, SentenceEncoder) else None
        tokens = self._ids[self._first :]
        self.logprobs = [Logprob(token, None, []) for token in tokens]
        if isinstance(prompt, str) and tokens in (own, own[:-1] if request.healed else own):
            self.text, self.offsets = prompt, _offsets(prompts, prompt)[: len(tokens)]
        else:
            self.text, spans = detokenize(prompts.tokenizer, tokens)
            self.text += request.healed.decode(errors="replace")
            self.offsets = [start for start, _ in spans]

    def on_logits(self, position: int, rows: list[Logits]) -> None:
        for index, row in enumerate(rows, position):
            if index >= self._first and (token := self._ids[index]) != self._line_start:
                logprob = Logprob(token, row.logprob(token), self._top.of(row))
                self.logprobs[index - self._first] = logprob


def _offsets(prompts: PromptEncoder, text: str) -> list[int]:
    ends = list(LINE_END.finditer(text)) if isinstance(prompts, SentenceEncoder) else []
    offsets, start = [], 0
    for end in [*ends, None]:
        _, spans = prompts.tokenizer.spans(text[start : end.start() if end else None])
        offsets += [start + first for first, _ in spans]
        if end:  # it closes one sentence and opens the next
            start = end.end()
            offsets += [end.start(), *[start] * len(prompts.tokenizer.leading)]
    return offsets


def chat_logprobs(tokenizer: Tokenizer, logprobs: list[Logprob]) -> ChatLogprobs:
    def fields(token: int, logprob: float | None) -> tuple[str, float, list[int] | None]:
        assert logprob is not None  # only a prompt's tokens lack one
        piece = list(tokenizer.piece(token))
        return tokenizer.label(token), max(logprob, _IMPOSSIBLE), piece or None

    content = [
        ChatLogprob(*fields(token, logprob), [TopLogprob(*fields(*each)) for each in top])
        for token, logprob, top in logprobs
    ]
    return ChatLogprobs(content=content, refusal=None)


def completion_logprobs(
    tokenizer: Tokenizer, logprobs: list[Logprob], offsets: list[int]
) -> CompletionLogprobs:
    def by_text(pairs: list[tuple[int, float]]) -> dict[str, float]:
        listed: dict[str, float] = {}
        for token, logprob in pairs:  # of two tokens with the same text, the likelier stays
            listed.setdefault(tokenizer.label(token), max(logprob, _IMPOSSIBLE))
        return listed

    return CompletionLogprobs(
        tokens=[tokenizer.label(each.token) for each in logprobs],
        token_logprobs=[own if own is None else max(own, _IMPOSSIBLE) for _, own, _ in logprobs],
        top_logprobs=[
            None if own is None else by_text([*top, (token, own)]) for token, own, top in logprobs
        ],
        text_offset=offsets,
    )

"""The log-probabilities of a prompt's tokens, and the likeliest alternatives to any token."""

from collections.abc import Collection
from typing import NamedTuple

from nextok.decoding.request import Request
from nextok.decoding.search import Observer
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Logits
from nextok.text.detokenizer import detokenize
from nextok.text.prompts import LINE_END, PromptEncoder, SentenceEncoder

Alternatives = list[tuple[int, float]]  # token ids and log-probabilities, best first


class Entry(NamedTuple):
    token: int
    logprob: float | None  # None where nothing predicts the token
    alternatives: Alternatives


class Recorder(Observer):
    """Leaves each step's alternatives in the sequence's notes, so that they follow a beam."""

    def __init__(self, count: int, missing: Collection[int]) -> None:
        self._count, self._missing = count, missing

    def on_logits(self, sequence: Sequence, logits: Logits) -> None:
        sequence.notes.append(self.alternatives(logits))

    def alternatives(self, logits: Logits) -> Alternatives:
        best = logits.best(self._count)
        if any(token in self._missing for token in best):
            wider = logits.best(self._count + len(self._missing))
            best = [token for token in wider if token not in self._missing][: self._count]
        return [(token, logits.logprob(token)) for token in best]


class Echo:
    """A prompt as the client sent it: without a start token that the model added."""

    def __init__(self, prompts: PromptEncoder, prompt: str | list[int], request: Request) -> None:
        own, leading = prompts.body(prompt), prompts.leading(request.options.bos)
        added = [] if own[: len(leading)] == leading else leading
        self._read = request.prompt  # which may be only the end of `own`
        self._first = len(added if own else self._read)
        if request.healed and self._read == [prompts.start]:  # the prompt was one token
            self._first = 1
        self._lines_restart = isinstance(prompts, SentenceEncoder)
        self._start = prompts.bos
        tokens = self._read[self._first :]
        self.entries = [Entry(token, None, []) for token in tokens]
        if isinstance(prompt, str) and tokens in (own, own[:-1] if request.healed else own):
            self.text, self.offsets = prompt, _offsets(prompts, prompt)[: len(tokens)]
        else:
            self.text, spans = detokenize(prompts.tokenizer, tokens)
            self.text += request.healed.decode(errors="replace")
            self.offsets = [start for start, _ in spans]

    def score(self, recorder: Recorder, position: int, rows: list[Logits]) -> None:
        for index, row in enumerate(rows, position):
            token = self._read[index]
            if index >= self._first and not (self._lines_restart and token == self._start):
                entry = Entry(token, row.logprob(token), recorder.alternatives(row))
                self.entries[index - self._first] = entry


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

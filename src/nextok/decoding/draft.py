"""A continuation in the making: its tokens, and its text as far as that is certain."""

from dataclasses import dataclass, field
from typing import Any

from nextok.decoding.request import Request
from nextok.decoding.results import FinishReason, Hypothesis
from nextok.engines.protocol import State
from nextok.text.detokenizer import Detokenizer


def detokenizer_for(request: Request) -> Detokenizer:
    """The place where a request's output begins."""
    if request.starts_text:
        return Detokenizer(request.tokenizer, healed=request.healed)
    return Detokenizer.continuing(request.tokenizer, request.prompt)._replace(healed=request.healed)


@dataclass(eq=False, slots=True)
class Draft:
    request: Request
    state: State
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    total: float = 0.0  # what a search ranks by, before the length penalty
    text: str = ""
    detokenizer: Detokenizer = None  # type: ignore[assignment]
    finish_reason: FinishReason | None = None
    notes: list[Any] = field(default_factory=list)  # an observer's own; forks inherit them

    def __post_init__(self) -> None:
        self.detokenizer = self.detokenizer or detokenizer_for(self.request)

    @property
    def partial(self) -> bytes:
        return self.detokenizer.partial

    def fork(self) -> "Draft":
        return Draft(
            self.request,
            self.state.fork(),
            self.token_ids.copy(),
            self.logprobs.copy(),
            self.total,
            self.text,
            self.detokenizer,
            notes=self.notes.copy(),
        )

    def append(self, token: int, logprob: float, total: float) -> None:
        request = self.request
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.total = total
        at_limit = len(self.token_ids) >= request.limit
        if token in request.rules.end:
            self.finish("length" if at_limit and request.rules.forced_last else "stop")
            return
        text, self.detokenizer = self.detokenizer.write(token)
        self._write(text)
        if at_limit:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if self.partial and not self.finish_reason:
            self._write(self.detokenizer.finish())
        self.finish_reason = self.finish_reason or reason

    def _write(self, new: str) -> None:
        written = len(self.text)
        self.text += new
        if not self.request.options.stop:
            return
        # The match that ends first wins, so the cut does not depend on where tokens end.
        matches = [
            (start + len(stop), start)
            for stop in self.request.options.stop
            if (start := self.text.find(stop, max(0, written - len(stop) + 1))) >= 0
        ]
        if matches:
            self.text, self.finish_reason = self.text[: min(matches)[1]], "stop"

    @property
    def certain_text(self) -> str:
        """The text, less any ending that may turn out to begin a stop string."""
        text, end = self.text, len(self.text)
        for stop in () if self.finish_reason else self.request.options.stop:
            start = text.find(stop[0], max(0, len(text) - len(stop) + 1), end)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, end)
            end = end if start < 0 else start
        return text[:end]

    def score_at(self, length: int) -> float:
        return float(self.total / max(length, 1) ** self.request.options.length_penalty)

    @property
    def score(self) -> float:
        return self.score_at(len(self.token_ids))

    def hypothesis(self) -> Hypothesis:
        assert self.finish_reason
        return Hypothesis(self.text, self.token_ids, self.logprobs, self.finish_reason, self.score)

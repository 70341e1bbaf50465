"""A continuation in the making: its tokens, and its text as far as that is certain.

Neither appending to one nor forking it takes longer as it grows.
"""

from typing import Any

from nextok.decoding.bans import BanState, Begun, Match, Matcher
from nextok.decoding.persistent import SharedList
from nextok.decoding.repetition import Repetitions
from nextok.decoding.request import FinishReason, Hypothesis, Request
from nextok.engines.protocol import State
from nextok.text.detokenizer import Detokenizer


def detokenizer_for(request: Request) -> Detokenizer:
    """The place where a request's output begins."""
    if request.starts_text:
        return Detokenizer(request.tokenizer, healed=request.healed)
    return Detokenizer.continuing(request.tokenizer, request.prompt)._replace(healed=request.healed)


class Sequence:
    def __init__(self, request: Request, state: State) -> None:
        self.request, self.state = request, state
        self.token_ids: SharedList[int] = SharedList()
        self.logprobs: SharedList[float] = SharedList()
        self.characters: SharedList[str] = SharedList()  # of the text, and of a stop string
        self.notes: SharedList[Any] = SharedList()  # an observer's own; forks inherit them
        # The rest is replaced, never changed, so forks share it.
        self.total = 0.0  # what a search ranks by, before the length penalty
        self.finish_reason: FinishReason | None = None
        self.detokenizer = detokenizer_for(request)
        self.repetitions = Repetitions.of(request.prompt, request.options)
        self.ban_state = BanState()
        self.stops_begun: Begun = {}
        self.stop: Match | None = None  # that ended it
        self._stops = Matcher(request.options.stop) if request.options.stop else None

    def fork(self) -> "Sequence":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.state = self.state.fork()
        twin.token_ids, twin.logprobs = self.token_ids.copy(), self.logprobs.copy()
        twin.characters, twin.notes = self.characters.copy(), self.notes.copy()
        return twin

    def append(self, token: int, logprob: float, total: float) -> None:
        request = self.request
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.total = total
        at_limit = len(self.token_ids) >= request.limit
        if token in request.rules.end:
            self.finish("length" if at_limit and request.rules.forced_last else "stop")
        elif token not in request.tokenizer.special:
            text, self.detokenizer = self.detokenizer.write(token)
            self._write(text)
        if token in request.tokenizer.special and not self.stop:
            self._pass_special(token)
        if at_limit:
            self.finish("length")
        if any(self.repetitions) and not self.finish_reason:
            self.repetitions = self.repetitions.after(
                request.prompt, self.token_ids, request.options
            )

    def finish(self, reason: FinishReason) -> None:
        if self.detokenizer.partial and not self.finish_reason:
            self._write(self.detokenizer.finish())
        self.finish_reason = self.finish_reason or reason

    def _write(self, text: str) -> None:
        if self._stops:
            self._note_stops(*self._stops.read(self.stops_begun, text, len(self.characters)))
        if bans := self.request.bans:
            self.ban_state = bans.read(self.ban_state, text, len(self.characters), self.stops_begun)
        self.characters.extend(text)

    def _pass_special(self, token: int) -> None:
        """It writes nothing, but a stop string or a ban may name it, as `decode` can show it."""
        shown = self.detokenizer._replace(shows_special=True).spelling(token).decode()
        names, position = {shown, self.request.tokenizer.label(token)}, len(self.characters)
        if self._stops:
            self._note_stops(*self._stops.read_special(self.stops_begun, names, position))
        if bans := self.request.bans:
            self.ban_state = bans.read_special(self.ban_state, names, position)

    def _note_stops(self, begun: Begun, found: list[Match]) -> None:
        self.stops_begun = begun
        if found:
            self.stop, self.finish_reason = min(found), self.finish_reason or "stop"

    @property
    def certain_length(self) -> int:
        """Of the text, less a stop string or any ending that may turn out to begin one."""
        if self.stop:
            return self.stop.start
        if self.stops_begun and not self.finish_reason:
            return min(self.stops_begun.values())
        return len(self.characters)

    def score_at(self, length: int) -> float:
        return float(self.total / max(length, 1) ** self.request.options.length_penalty)

    @property
    def score(self) -> float:
        return self.score_at(len(self.token_ids))

    def hypothesis(self) -> Hypothesis:
        assert self.finish_reason
        text = "".join(self.characters[: self.certain_length])
        return Hypothesis(text, self.token_ids[:], self.logprobs[:], self.finish_reason, self.score)

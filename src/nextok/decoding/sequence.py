"""One sequence in the making: its tokens, its engine state, and its detokenized text.

Neither appending to one nor forking it takes longer as it grows.
"""

from collections import abc
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar, overload

import numpy as np

from nextok.decoding.bans import BanState, Match, Matcher, PartialMatches
from nextok.decoding.repetition import Repetitions
from nextok.decoding.request import FinishReason, Hypothesis, Request
from nextok.engines.protocol import Feed, State
from nextok.text.detokenizer import Detokenizer

T = TypeVar("T")
_CHUNK = 128  # items of a `SharedList`


class SharedList(abc.Sequence[T]):
    """Copies share the items in whole chunks, and each owns only the few after those."""

    __slots__ = ("_chunks", "_tail")

    def __init__(self) -> None:
        self._chunks: tuple[list[T], ...] = ()  # never changed
        self._tail: list[T] = []

    def copy(self) -> "SharedList[T]":
        twin: SharedList[T] = SharedList()
        twin._chunks, twin._tail = self._chunks, self._tail.copy()
        return twin

    def append(self, item: T) -> None:
        if len(self._tail) == _CHUNK:
            self._chunks, self._tail = (*self._chunks, self._tail), []
        self._tail.append(item)

    def extend(self, items: Iterable[T]) -> None:
        self._tail += items
        while len(self._tail) > _CHUNK:
            self._chunks, self._tail = (*self._chunks, self._tail[:_CHUNK]), self._tail[_CHUNK:]

    def __len__(self) -> int:
        return len(self._chunks) * _CHUNK + len(self._tail)

    def __iter__(self) -> Iterator[T]:
        return chain(*self._chunks, self._tail)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if not self._chunks:
            return self._tail[index]
        if not isinstance(index, slice):
            chunk, offset = divmod(range(len(self))[index], _CHUNK)
            return self._chunk(chunk)[offset]
        start, stop, step = index.indices(len(self))
        assert step == 1
        items: list[T] = []
        for chunk in range(start // _CHUNK, -(-stop // _CHUNK)):
            items += self._chunk(chunk)[max(0, start - chunk * _CHUNK) : stop - chunk * _CHUNK]
        return items

    def __setitem__(self, index: int, item: T) -> None:
        chunk, offset = divmod(range(len(self))[index], _CHUNK)
        chunks = [*self._chunks, self._tail]
        chunks[chunk] = [*chunks[chunk][:offset], item, *chunks[chunk][offset + 1 :]]
        self._chunks, self._tail = tuple(chunks[:-1]), chunks[-1]

    def _chunk(self, number: int) -> list[T]:
        return self._chunks[number] if number < len(self._chunks) else self._tail


def random_stream(seed: int | None, sequence: int) -> "np.random.Generator":
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[sequence]))


class Uniforms:
    """The random number that samples each position. A GPU or a draft model may look ahead."""

    def __init__(self, seed: int | None, sequence: int) -> None:
        self._random, self._drawn = random_stream(seed, sequence), list[float]()

    def at(self, position: int) -> float:
        while position >= len(self._drawn):
            self._drawn += self._random.random(64).tolist()
        return self._drawn[position]


def detokenizer_for(request: Request) -> Detokenizer:
    """The detokenizer at the start of a request's output."""
    if request.starts_text:
        return Detokenizer(request.tokenizer, healed=request.healed)
    return Detokenizer.after(request.tokenizer, request.prompt)._replace(healed=request.healed)


class Sequence:
    def __init__(self, request: Request, state: State, can_truncate: bool) -> None:
        """`can_truncate` says that the state can give up its last tokens, as a KV cache can."""
        self.request, self.state, self.can_truncate = request, state, can_truncate
        self.num_computed = 0  # output tokens in the state: after a step, usually all but the last
        self.draft: list[int] = []  # fed in the step in progress, and not verified yet
        self._snapshot: State | None = None  # from before the draft, if the state cannot be cut
        self.uniforms: Uniforms | None = None  # if it is sampled, and not a beam
        self.token_ids: SharedList[int] = SharedList()
        self.logprobs: SharedList[float] = SharedList()
        self.characters: SharedList[str] = SharedList()  # of the text, and of a stop string
        self.notes: SharedList[Any] = SharedList()  # an observer's own; forks inherit them
        self.matcher = request.matcher and request.matcher.fork()
        # The rest is replaced, never changed, so forks share it.
        self.cumulative_logprob = 0.0  # under beams, with penalties and temperature
        self.finish_reason: FinishReason | None = None
        self.detokenizer = detokenizer_for(request)
        self.repetitions = Repetitions.of(request.prompt, request.options)
        self.ban_state = BanState()
        self.partial_stops: PartialMatches = {}
        self.stop: Match | None = None  # that ended it
        self._stops = Matcher(request.options.stop) if request.options.stop else None

    def fork(self) -> "Sequence":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.state = self.state.fork()
        twin.token_ids, twin.logprobs = self.token_ids.copy(), self.logprobs.copy()
        twin.characters, twin.notes = self.characters.copy(), self.notes.copy()
        twin.matcher = self.matcher and self.matcher.fork()
        return twin

    def close(self) -> None:
        self.state.close()
        if self._snapshot:
            self._snapshot.close()

    @property
    def can_speculate(self) -> bool:
        """Not while the state catches up after a rollback, or it could fall ever further behind."""
        return self.num_computed == len(self.token_ids) - 1

    def feed(self) -> Feed:
        """The input of a decode step: the tokens that the state lacks, and then any draft.

        It asks for a row after the last real token, and one after each drafted token.
        """
        tokens = self.token_ids[self.num_computed :]
        if self.draft and not self.can_truncate:
            self._snapshot = self.state.fork()
        fed = tokens + self.draft
        self.num_computed += len(fed)
        return Feed(self.state, fed, range(len(tokens) - 1, len(fed)))

    def accept(self, count: int) -> None:
        """Keep so many tokens of the draft in the state, and roll the others back."""
        rejected = len(self.draft) - count
        if rejected and self._snapshot:  # the next step feeds the accepted tokens again
            self.num_computed -= 1 + len(self.draft)
            self.state, self._snapshot = self._snapshot, self.state
        elif rejected:
            self.num_computed -= rejected
            uncut = self.state
            self.state = uncut.fork(len(self.request.prompt) + self.num_computed)
            uncut.close()
        if self._snapshot:
            self._snapshot.close()
        self.draft, self._snapshot = [], None

    def append(self, token: int, logprob: float, cumulative_logprob: float) -> None:
        request = self.request
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.cumulative_logprob = cumulative_logprob
        at_limit = len(self.token_ids) >= request.max_tokens
        ends, matcher = request.token_config.eos, self.matcher
        is_marker = request.reply and token in request.reply.markers
        if token in ends and at_limit and request.token_config.forced_last:
            self.finish("length")
        elif token in ends:
            self.finish("blocked" if matcher and not matcher.can_end else "stop")
        elif matcher and not matcher.advance(token, self.detokenizer):
            self.finish("blocked")
        elif is_marker:
            self._write(request.tokenizer.label(token))
        elif token not in request.tokenizer.special:
            text, self.detokenizer = self.detokenizer.step(token)
            self._write(text)
        if token in request.tokenizer.special and not (self.stop or is_marker):
            self._write_special(token)
        if matcher and not ends and matcher.must_end:  # the model has no token to say so
            self.finish("stop")
        if at_limit:
            self.finish("length")
        if any(self.repetitions) and not self.finish_reason:
            self.repetitions = self.repetitions.after(
                request.prompt, self.token_ids, request.options
            )

    def finish(self, reason: FinishReason) -> None:
        if self.detokenizer.partial and not self.finish_reason:
            self._write(self.detokenizer.flush())
        self.finish_reason = self.finish_reason or reason

    def _write(self, text: str) -> None:
        position = len(self.characters)
        self.characters.extend(text)
        if self._stops:
            self._record_stops(*self._stops.scan(self.partial_stops, text, position))
        if bans := self.request.bans:
            self.ban_state = bans.scan(self.ban_state, text, position, self.partial_stops)

    def _write_special(self, token: int) -> None:
        """It writes nothing, but a stop string or a ban may name it, as `decode` can show it."""
        shown = self.detokenizer._replace(shows_special=True).piece(token).decode()
        names, position = {shown, self.request.tokenizer.label(token)}, len(self.characters)
        if self._stops:
            self._record_stops(*self._stops.scan_special(self.partial_stops, names, position))
        if bans := self.request.bans:
            self.ban_state = bans.scan_special(self.ban_state, names, position)

    def _record_stops(self, matches: PartialMatches, found: list[Match]) -> None:
        self.partial_stops = matches
        if found:
            self.stop = min(found)
            self.finish_reason = self.finish_reason or ("stop" if self._is_valid() else "length")

    def _is_valid(self) -> bool:
        """Whether what a stop string leaves of the text is a whole answer."""
        start = self.request.matcher
        return not start or start.fork().accepts("".join(self.characters[: self.certain_length]))

    @property
    def certain_length(self) -> int:
        """Of the text, less a stop string or any ending that may turn out to begin one."""
        if self.stop:
            return self.stop.start
        if self.partial_stops and not self.finish_reason:
            return min(self.partial_stops.values())
        return len(self.characters)

    def score_at(self, length: int) -> float:
        return float(
            self.cumulative_logprob / max(length, 1) ** self.request.options.length_penalty
        )

    @property
    def score(self) -> float:
        return self.score_at(len(self.token_ids))

    def hypothesis(self) -> Hypothesis:
        assert self.finish_reason
        written, reply = "".join(self.characters[: self.certain_length]), self.request.reply
        reasoning, text, calls = reply.split(written) if reply else ("", written, [])
        outcome = self.token_ids[:], self.logprobs[:], self.finish_reason, self.score
        return Hypothesis(text, *outcome, reasoning=reasoning or None, tool_calls=calls)

"""Updates in the shapes of OpenAI's responses: whole, or as the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

from nextok.decoding.sequence import detokenizer_for
from nextok.server.logprobs import Entry
from nextok.server.orders import Order, Update
from nextok.server.wire import event
from nextok.text.detokenizer import Detokenizer
from nextok.text.tokenizers.base import Tokenizer

Shape = dict[str, Any]

_CHOICE = attrgetter("choice")
_IMPOSSIBLE = -9999.0  # what OpenAI writes for minus infinity, which JSON lacks
_FINISH_REASONS = {"stop": "stop", "length": "length", "blocked": "content_filter", None: None}


class Answer(ABC):
    _ID: str
    _WHOLE: str
    _CHUNK: str

    def __init__(self, order: Order, model_name: str, tokenizer: Tokenizer) -> None:
        self._order, self._question, self._tokenizer = order, order.question, tokenizer
        self._head = {
            "id": f"{self._ID}-{uuid.uuid4().hex}",
            "object": self._CHUNK if order.question.stream else self._WHOLE,
            "created": int(time.time()),
            "model": model_name,
        }
        self._notices = {"notices": order.notices} if order.notices else {}
        self._begun: set[int] = set()

    def whole(self, updates: list[Update]) -> Shape:
        """Without a stream, each choice has one update, or one for each sentence."""
        choices = []
        for _, group in groupby(sorted(updates, key=_CHOICE), _CHOICE):
            own = list(group)
            choices.append(self._choice(own[-1], self._content(own)))
        return self._head | {"choices": choices, "usage": self._usage()} | self._notices

    def events(self, updates: list[Update]) -> bytes:
        tail = {"usage": None} if self._question.stream_usage else {}
        events = []
        for choice in (choice for update in updates for choice in self._chunks(update)):
            events.append(event(self._head | {"choices": [choice]} | tail | self._notices))
            self._notices = {}
        return b"".join(events)

    def last_events(self) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self._usage()})
        return (usage if self._question.stream_usage else b"") + b"data: [DONE]\n\n"

    @abstractmethod
    def _content(self, updates: list[Update]) -> Shape:
        """The fields of a choice that hold its updates' text and log-probabilities."""

    @abstractmethod
    def _chunks(self, update: Update) -> Iterator[Shape]: ...

    def _is_first(self, update: Update) -> bool:
        is_first = update.choice not in self._begun
        self._begun.add(update.choice)
        return is_first

    def _choice(self, update: Update, content: Shape) -> Shape:
        choice = {"index": update.choice, **content}
        choice["finish_reason"] = _FINISH_REASONS[update.finish_reason]
        if update.finish_reason and (seed := update.origin.request.seed) is not None:
            choice["seed"] = seed
        return choice

    def _usage(self) -> Shape:
        usage = self._order.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }


class ChatAnswer(Answer):
    _ID, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, updates: list[Update]) -> Shape:
        (update,) = updates
        message = {"role": "assistant", "content": update.text, "refusal": None}
        return {"message": message, "logprobs": self._logprobs(update.entries)}

    def _chunks(self, update: Update) -> Iterator[Shape]:
        """The role and the ending have chunks of their own, and some clients count on that."""
        unfinished = update._replace(finish_reason=None)
        if self._is_first(update):
            delta = {"role": "assistant", "content": ""}
            yield self._choice(unfinished, {"delta": delta, "logprobs": None})
        if update.text or update.entries:
            delta, logprobs = {"content": update.text}, self._logprobs(update.entries)
            yield self._choice(unfinished, {"delta": delta, "logprobs": logprobs})
        if update.finish_reason:
            yield self._choice(update, {"delta": {}, "logprobs": None})

    def _logprobs(self, entries: list[Entry]) -> Shape | None:
        if self._question.alternatives is None:
            return None
        content = [
            self._token(token, logprob) | {"top_logprobs": [self._token(*each) for each in others]}
            for token, logprob, others in entries
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float | None) -> Shape:
        label, piece = self._tokenizer.label(token), self._tokenizer.piece(token)
        return {"token": label, "logprob": _finite(logprob), "bytes": list(piece) or None}


class CompletionAnswer(Answer):
    _ID, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, order: Order, model_name: str, tokenizer: Tokenizer) -> None:
        super().__init__(order, model_name, tokenizer)
        self._places: dict[int, tuple[int, Detokenizer]] = {}  # where each choice has got to

    def _content(self, updates: list[Update]) -> Shape:
        origin = updates[0].origin
        echoes = self._is_first(updates[0]) and self._question.echo
        text = origin.text * echoes + "".join(update.text for update in updates)
        if self._question.alternatives is None:
            return {"text": text, "logprobs": None}
        entries = [entry for update in updates for entry in update.entries]
        offsets = [offset for update in updates for offset in self._offsets(update)]
        if echoes and origin.echo:
            entries, offsets = origin.echo.entries + entries, origin.echo.offsets + offsets
        logprobs = {
            "tokens": [self._tokenizer.label(entry.token) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [self._likeliest(entry) for entry in entries],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _chunks(self, update: Update) -> Iterator[Shape]:
        yield self._choice(update, self._content([update]))

    def _offsets(self, update: Update) -> list[int]:
        """Where each new token starts, in characters from the start of the prompt."""
        origin, offsets = update.origin, []
        place = self._places.get(update.choice) if update.start is None else None
        start = len(origin.text) + (update.start or 0)
        length, detokenizer = place or (start, detokenizer_for(origin.request))
        for entry in update.entries:
            # A healed token starts in the prompt.
            offsets.append(max(0, length - len(detokenizer.healed.decode(errors="ignore"))))
            text, detokenizer = detokenizer.write(entry.token)
            length += len(text)
        self._places[update.choice] = length, detokenizer
        return offsets

    def _likeliest(self, entry: Entry) -> Shape | None:
        """The alternatives, and the token itself. Of two that are spelled alike, the likelier."""
        if entry.logprob is None:
            return None
        likeliest: Shape = {}
        for token, logprob in (*entry.alternatives, (entry.token, entry.logprob)):
            likeliest.setdefault(self._tokenizer.label(token), _finite(logprob))
        return likeliest


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)

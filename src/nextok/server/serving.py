"""What the handlers of generating routes share: a body becomes tasks, and outputs a response."""

import hashlib
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from pathlib import PurePath
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from nextok.decoding.request import Request, Scope
from nextok.decoding.scheduler import OnPromptLogits
from nextok.decoding.task import Task
from nextok.errors import NextokError, Option
from nextok.runtime import Runtime
from nextok.server import protocol
from nextok.server.async_runtime import Output, OutputProcessor
from nextok.server.errors import ApiError, api_errors
from nextok.server.logprobs import TopTokens
from nextok.text.tools import Message

Body = TypeVar("Body", bound=protocol.OpenAIRequest)

# Tokens and their alternatives in one response, all of which a slow reader may leave in memory.
MAX_RESPONSE_TOKENS = 500_000
_FINISH_REASONS = {"stop": "stop", "length": "length", "blocked": "content_filter", None: None}
# JSON allows these in a string, but some clients would end an event's line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Handler(ABC, Generic[Body]):
    """One request. Making it tokenizes the prompts and raises any refusal, before any step."""

    BODY: type[Body]
    RESPONSE: type[BaseModel]
    CHUNK: type[BaseModel]

    def __init__(self, runtime: Runtime, name: str, body: Body, address: str) -> None:
        self._runtime, self.body = runtime, body
        self._scope = client_scope(address, self.body.prompt_cache_key)
        check_model(self.body.model, name)
        with api_errors("model"):
            runtime.require("generate")
        self._top = TopTokens(self.body.num_logprobs or 0, runtime.token_config.missing)
        self._usage: Counter[str] = Counter()
        self._requests: list[Request] = []
        self.processors: deque[OutputProcessor] = deque()  # one for each prompt, with its task
        self._add_prompts()
        notices = [
            self._preface(index) + notice
            for index, request in enumerate(self._requests)
            for notice in request.notices
        ]
        self._notices = {"notices": notices} if notices else {}

    @abstractmethod
    def response(self, outputs: list[Output]) -> str: ...

    @abstractmethod
    def events(self, outputs: list[Output]) -> str: ...

    @abstractmethod
    def last_events(self) -> str: ...

    def failure_events(self, error: ApiError) -> str:
        return event(error.body)

    @abstractmethod
    def _add_prompts(self) -> None:
        """Call `_add` with the request for each prompt."""

    def _preface(self, index: int) -> str:
        """Says which prompt a message is about."""
        return ""

    def _options(self, max_tokens: int, best_of: int | None = None) -> dict[str, Any]:
        """OpenAI's fields have OpenAI's defaults, and the others the checkpoint's."""
        runtime, count = self._runtime, self.body.num_choices
        given = {"max_new_tokens": max_tokens, "top_p": 1.0} | self.body.options()
        with api_errors(sent=self.body.sent):
            beams = (runtime.generation_config.options(given) | given).get("num_beams", 1)
            if beams == 1:
                given.setdefault("temperature", 1.0)
            elif best_of and best_of > count:
                message = "best_of does not go with a beam search; raise num_beams instead."
                raise ApiError(400, message, "best_of")
            samples = runtime.options(given | {"num_return_sequences": 1}).do_sample
            given["num_return_sequences"] = (best_of or count) if samples or beams > 1 else 1
            options = runtime.options(given)
            constraint = "tool_choice" if options.requires_call else options.constraint
            if constraint and self.body.ignore_eos:
                field = self.body.sent[constraint]
                message = f"ignore_eos cannot go with {field}, whose answer must end; drop one."
                raise ApiError(400, message, "ignore_eos")
        return given

    def _max_tokens(self, request: Request) -> float:
        """How many tokens a choice can have, before the response is too large."""
        sequences = max(self.body.num_choices, request.num_sequences)
        return MAX_RESPONSE_TOKENS / (1 + (self.body.num_logprobs or 0)) / sequences

    def _add_chat(self, messages: list[Message], field: str, may_think: bool) -> None:
        """The messages came in this `field`."""
        runtime, sent = self._runtime, self.body.sent
        options = self._options(runtime.engine.context_length)
        if not may_think:
            variables = options.get("chat_template_kwargs", {})
            options["chat_template_kwargs"] = {**variables, "enable_thinking": False}
        with api_errors(field, sent):
            request = runtime.request(messages, options, scope=self._scope)
        if not may_think and request.reply and request.reply.thinking == "open":
            message = "This model always thinks; leave the reasoning effort out."
            raise ApiError(400, message, "reasoning" if field == "input" else "reasoning_effort")
        with api_errors(sent.get("max_new_tokens", "max_tokens"), sent):
            shrink = "max_new_tokens" not in sent
            self._add(fit(runtime, request, self._max_tokens(request), shrink))

    def _add(self, request: Request, on_prompt_logits: OnPromptLogits | None = None) -> None:
        body, first = self.body, len(self._requests) * self.body.num_choices
        observer = self._top if body.num_logprobs else None
        if body.ignore_eos:
            options = replace(request.options, min_new_tokens=request.max_tokens)
            request = replace(request, options=options)
        task = Task(self._runtime.scheduler, request, observer, on_prompt_logits)
        choices, logprobs = range(first, first + body.num_choices), body.num_logprobs is not None
        self.processors.append(OutputProcessor(task, choices, self._usage, body.stream, logprobs))
        self._requests.append(request)


class ChoicesHandler(Handler[Body]):
    """For a response that is a list of choices."""

    _ID: str
    _OBJECTS: tuple[str, str]  # what `object` says in a response, and in a chunk

    def __init__(self, runtime: Runtime, name: str, body: Body, address: str) -> None:
        super().__init__(runtime, name, body, address)
        self._head: dict[str, Any] = {
            "id": f"{self._ID}-{uuid.uuid4().hex}",
            "object": self._OBJECTS[bool(self.body.stream)],
            "created": int(time.time()),
            "model": name,
        }
        self._begun: set[int] = set()  # choices

    def response(self, outputs: list[Output]) -> str:
        """Without a stream, each choice has one output, or one for each sentence."""
        key = attrgetter("choice")
        choices = [self._choice(list(own)) for _, own in groupby(sorted(outputs, key=key), key)]
        fields = self._head | self._notices | {"choices": choices, "usage": self._usage_info()}
        return self.RESPONSE.model_validate(fields).model_dump_json(exclude_unset=True)

    def events(self, outputs: list[Output]) -> str:
        events, chunk = [], self._chunk
        for output in outputs:
            for choice in self._stream_choices(output):
                chunk.choices[:] = [choice]
                events.append(event(chunk))
                chunk.model_fields_set.discard("notices")  # only the first event has them
        return "".join(events)

    def last_events(self) -> str:
        usage = self.CHUNK.model_validate(self._head | {"choices": [], "usage": self._usage_info()})
        return (event(usage) if self.body.streams_usage else "") + "data: [DONE]\n\n"

    @cached_property
    def _chunk(self) -> Any:
        """Every event reuses it, because validating one for each token would slow a stream."""
        usage = {"usage": None} if self.body.streams_usage else {}
        return self.CHUNK.model_validate(self._head | self._notices | usage | {"choices": []})

    @abstractmethod
    def _choice(self, outputs: list[Output]) -> protocol.Choice: ...

    def _stream_choices(self, output: Output) -> Iterator[protocol.Choice]:
        yield self._choice([output])

    def _begins(self, output: Output) -> bool:
        is_first = output.choice not in self._begun
        self._begun.add(output.choice)
        return is_first

    def _ending(self, output: Output) -> dict[str, Any]:
        reason = output.finish_reason
        named = "tool_calls" if output.tool_calls and reason == "stop" else _FINISH_REASONS[reason]
        fields: dict[str, Any] = {"finish_reason": named}
        if reason and (seed := self._requests[self._prompt_of(output)].seed) is not None:
            fields["seed"] = seed
        return fields

    def _prompt_of(self, output: Output) -> int:
        return output.choice // self.body.num_choices

    def _usage_info(self) -> protocol.UsageInfo:
        usage = self._usage
        return protocol.UsageInfo(
            prompt_tokens=usage["prompt"],
            completion_tokens=usage["completion"],
            total_tokens=usage["prompt"] + usage["completion"],
            prompt_tokens_details=protocol.PromptTokensDetails(cached_tokens=usage["cached"]),
        )


def client_scope(address: str, key: str | None = None) -> Scope:
    """For one request. Any address may be a proxy's, so only a key tells clients apart."""
    if key:  # only its digest is kept, whatever its length
        return Scope(hashlib.sha256(key.encode(errors="surrogatepass")).digest())
    return Scope(address, is_shared=True)


def check_model(asked: str | None, name: str) -> None:
    """The name is only ever compared: nothing is loaded for a request."""
    if asked and PurePath(asked) not in (PurePath(name), PurePath(PurePath(name).name)):
        message = f"This server has no model {asked!r:.100}; ask for {name}."
        raise ApiError(404, message, "model", "model_not_found")


def fit(
    runtime: Runtime, request: Request, limit: float = math.inf, shrink: bool = False
) -> Request:
    """Refuse a request that could outgrow the KV cache alone, or generate over `limit` tokens.

    With `shrink`, lower its `max_tokens` instead.
    """
    room = min(runtime.scheduler.room_for(request) / request.num_sequences, limit)
    if request.max_tokens <= room:
        return request
    if shrink and room >= max(1, request.options.min_new_tokens):
        return replace(request, max_tokens=int(room))
    if room < 1:
        raise NextokError(
            "This request is too large for the server; send fewer or shorter prompts, or ask for "
            "fewer sequences or alternatives."
        )
    raise NextokError(
        f"This request asks for {request.max_tokens:,} new tokens a sequence, but the server has "
        f"room for {int(room):,}; lower ",
        Option("max_new_tokens"),
        ", or ask for fewer sequences or alternatives.",
    )


def event(content: BaseModel) -> str:
    text = content.model_dump_json(exclude_unset=True)
    return f"data: {text if text.isascii() else text.translate(_LINE_BREAKS)}\n\n"

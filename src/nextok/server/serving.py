"""A handler for each kind of request: it turns a body into tasks, and outputs into a response."""

import hashlib
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from pathlib import PurePath
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from nextok.decoding.request import Request, Scope
from nextok.decoding.scheduler import OnPromptLogits
from nextok.decoding.sequence import detokenizer_for
from nextok.decoding.task import Task
from nextok.engines.locks import stop_if_abandoned
from nextok.errors import NextokError, Option
from nextok.runtime import Runtime
from nextok.server import protocol
from nextok.server.async_runtime import Output, OutputProcessor
from nextok.server.logprobs import PromptLogprobs, TopTokens, chat_logprobs, completion_logprobs
from nextok.server.protocol import ApiError, api_errors
from nextok.text.detokenizer import Detokenizer, detokenize
from nextok.text.sentences import asks_for_translation

Body = TypeVar("Body", bound=protocol.OpenAIRequest)

# Tokens and their alternatives in one response, all of which a slow reader may leave in memory.
MAX_RESPONSE_TOKENS = 500_000
_COMPLETION_TOKENS = 16  # OpenAI's default
_FINISH_REASONS = {"stop": "stop", "length": "length", "blocked": "content_filter", None: None}
# JSON allows these in a string, but some clients would end an event's line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Handler(ABC, Generic[Body]):
    """One request. Making it tokenizes the prompts and raises any refusal, before any step."""

    BODY: type[Body]
    RESPONSE: type[protocol.OpenAIResponse]
    CHUNK: type[protocol.OpenAIResponse]
    _ID: str
    _OBJECTS: tuple[str, str]  # what `object` says in a response, and in a chunk

    def __init__(self, runtime: Runtime, name: str, content: bytes, address: str) -> None:
        self._runtime, self.body = runtime, self.BODY.parse(content)
        self._scope = client_scope(address, self.body.prompt_cache_key)
        check_model(self.body.model, name)
        with api_errors("model"):
            runtime.require("generate")
        self._head: dict[str, Any] = {
            "id": f"{self._ID}-{uuid.uuid4().hex}",
            "object": self._OBJECTS[bool(self.body.stream)],
            "created": int(time.time()),
            "model": name,
        }
        self._top = TopTokens(self.body.num_logprobs or 0, runtime.token_config.missing)
        self._usage: Counter[str] = Counter()
        self._begun: set[int] = set()  # choices
        self._requests: list[Request] = []
        self.processors: deque[OutputProcessor] = deque()  # one for each prompt, with its task
        self._add_prompts()
        notices = [
            self._preface(index) + notice
            for index, request in enumerate(self._requests)
            for notice in request.notices
        ]
        self._notices = {"notices": notices} if notices else {}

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
    def _add_prompts(self) -> None:
        """Call `_add` with the request for each prompt."""

    @abstractmethod
    def _choice(self, outputs: list[Output]) -> protocol.Choice: ...

    def _stream_choices(self, output: Output) -> Iterator[protocol.Choice]:
        yield self._choice([output])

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
            runtime.options(given)
        return given

    def _max_tokens(self, request: Request) -> float:
        """How many tokens a choice can have, before the response is too large."""
        sequences = max(self.body.num_choices, request.num_sequences)
        return MAX_RESPONSE_TOKENS / (1 + (self.body.num_logprobs or 0)) / sequences

    def _add(self, request: Request, on_prompt_logits: OnPromptLogits | None = None) -> None:
        body, first = self.body, len(self._requests) * self.body.num_choices
        observer = self._top if body.num_logprobs else None
        request = replace(request, scope=self._scope)
        task = Task(self._runtime.scheduler, request, observer, on_prompt_logits)
        choices, logprobs = range(first, first + body.num_choices), body.num_logprobs is not None
        self.processors.append(OutputProcessor(task, choices, self._usage, body.stream, logprobs))
        self._requests.append(request)

    def _begins(self, output: Output) -> bool:
        is_first = output.choice not in self._begun
        self._begun.add(output.choice)
        return is_first

    def _ending(self, output: Output) -> dict[str, Any]:
        reason = output.finish_reason
        fields: dict[str, Any] = {"finish_reason": _FINISH_REASONS[reason]}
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


class ChatHandler(Handler[protocol.ChatCompletionRequest]):
    BODY = protocol.ChatCompletionRequest
    RESPONSE, CHUNK = protocol.ChatCompletionResponse, protocol.ChatCompletionStreamResponse
    _ID, _OBJECTS = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _add_prompts(self) -> None:
        runtime, body = self._runtime, self.body
        options = self._options(runtime.engine.context_length)
        with api_errors("messages", body.sent):
            request = runtime.request([each.for_template() for each in body.messages], options)
        with api_errors("max_tokens", body.sent):
            shrink = "max_new_tokens" not in body.sent
            self._add(fit(runtime, request, self._max_tokens(request), shrink))

    def _choice(self, outputs: list[Output]) -> protocol.Choice:
        (output,) = outputs
        message = protocol.AssistantMessage(role="assistant", content=output.text, refusal=None)
        logprobs, ending = self._logprobs(output), self._ending(output)
        return protocol.ChatChoice(
            index=output.choice, message=message, logprobs=logprobs, **ending
        )

    def _stream_choices(self, output: Output) -> Iterator[protocol.Choice]:
        """The role and the ending have chunks of their own, and some clients count on that."""
        choice = partial(
            protocol.ChatStreamChoice, index=output.choice, logprobs=None, finish_reason=None
        )
        if self._begins(output):
            yield choice(delta=protocol.DeltaMessage(role="assistant", content=""))
        if output.text or output.logprobs:
            delta = protocol.DeltaMessage(content=output.text)
            yield choice(delta=delta, logprobs=self._logprobs(output))
        if output.finish_reason:
            yield choice(delta=protocol.DeltaMessage(), **self._ending(output))

    def _logprobs(self, output: Output) -> protocol.ChatLogprobs | None:
        tokenizer = self._runtime.tokenizer
        return chat_logprobs(tokenizer, output.logprobs) if self.body.logprobs else None


class CompletionHandler(Handler[protocol.CompletionRequest]):
    BODY = protocol.CompletionRequest
    RESPONSE = CHUNK = protocol.CompletionResponse
    _ID, _OBJECTS = "cmpl", ("text_completion", "text_completion")

    def _add_prompts(self) -> None:
        runtime, body = self._runtime, self.body
        self._texts: list[str] = []  # of the prompts, if the response needs them
        self._scored: list[PromptLogprobs] = []
        self._places: dict[int, tuple[int, Detokenizer]] = {}  # how far each choice's text has got
        self._scores_prompts = bool(body.echo) and body.logprobs is not None
        if self._scores_prompts and runtime.kind == "encoder-decoder":
            message = "echo has no logprobs for a source; leave out one of the two."
            raise ApiError(400, message, "echo")
        least = body.options().get("min_new_tokens", 0)
        options = self._options(max(_COMPLETION_TOKENS, least), body.best_of)
        requests = [self._request(index, options) for index in range(len(body.prompt))]
        limit = self._max_tokens(requests[0])
        if body.echo:
            limit -= sum(len(each.source or each.prompt) for each in requests)
        limit /= sum(len(each.paragraph.sources) if each.paragraph else 1 for each in requests)
        with api_errors("max_tokens", body.sent):
            requests = [
                fit(runtime, request, limit, shrink=self._is_open_ended(prompt))
                for prompt, request in zip(body.prompt, requests, strict=True)
            ]
        for prompt, request in zip(body.prompt, requests, strict=True):
            stop_if_abandoned()
            if self._scores_prompts:
                scored = PromptLogprobs(runtime.prompts, prompt, request, self._top)
                self._scored.append(scored)
                prompt = scored.text
            elif not isinstance(prompt, str):
                is_needed = body.echo or body.logprobs is not None
                prompt = detokenize(runtime.tokenizer, prompt)[0] if is_needed else ""
            self._texts.append(prompt)
            self._add(request, scored.on_logits if self._scores_prompts else None)

    def _request(self, index: int, options: dict[str, Any]) -> Request:
        stop_if_abandoned()  # a long list of prompts takes seconds to tokenize
        prompt = self.body.prompt[index]
        # Evaluation harnesses score a text by echoing it, and some ask for one token more.
        scored = self._scores_prompts and options["max_new_tokens"] < 2
        if self._is_open_ended(prompt):
            options = {name: options[name] for name in options if name != "max_new_tokens"}
        with api_errors("prompt", self.body.sent, self._preface(index)):
            request = self._runtime.request(prompt, options, index, scored=scored)
        return replace(request, seed=request.seed % protocol.SEEDS) if request.seed else request

    def _is_open_ended(self, prompt: object) -> bool:
        """OpenAI's 16 tokens would cut most sentences, so a translation has the library's limit."""
        if "max_new_tokens" in self.body.sent or self._runtime.kind != "encoder-decoder":
            return False
        asks = isinstance(prompt, str) and asks_for_translation(prompt)
        splits = self.body.options().get("split_sentences")
        return bool(asks or splits or self._runtime.prompts.translates)

    def _preface(self, index: int) -> str:
        return f"Prompt {index}: " if len(self.body.prompt) > 1 else ""

    def _choice(self, outputs: list[Output]) -> protocol.Choice:
        first, last = outputs[0], outputs[-1]
        index, echoes = self._prompt_of(first), self.body.echo and self._begins(first)
        text = (self._texts[index] if echoes else "") + "".join(each.text for each in outputs)
        listed = None
        if self.body.logprobs is not None:
            logprobs = [logprob for output in outputs for logprob in output.logprobs]
            offsets = [offset for output in outputs for offset in self._offsets(output)]
            if echoes:
                prompt = self._scored[index]
                logprobs, offsets = prompt.logprobs + logprobs, prompt.offsets + offsets
            listed = completion_logprobs(self._runtime.tokenizer, logprobs, offsets)
        ending = self._ending(last)
        return protocol.CompletionChoice(index=last.choice, text=text, logprobs=listed, **ending)

    def _offsets(self, output: Output) -> list[int]:
        """Where each new token starts, in characters from the start of the prompt."""
        index, offsets = self._prompt_of(output), []
        place = self._places.get(output.choice) if output.start is None else None
        start = len(self._texts[index]) + (output.start or 0)
        length, detokenizer = place or (start, detokenizer_for(self._requests[index]))
        for logprob in output.logprobs:
            # A healed token starts in the prompt.
            offsets.append(max(0, length - len(detokenizer.healed.decode(errors="ignore"))))
            text, detokenizer = detokenizer.step(logprob.token)
            length += len(text)
        self._places[output.choice] = length, detokenizer
        return offsets


def client_scope(address: str, key: str | None = None) -> Scope:
    """For one request. Any address may be a proxy's, so only a key tells clients apart."""
    if key:  # only its digest is kept, whatever its length
        return Scope(hashlib.sha256(key.encode(errors="surrogatepass")).digest())
    return Scope(address, is_shared=True)


def check_model(asked: str | None, name: str) -> None:
    """The name is only ever compared: nothing is loaded for a request."""
    if asked and asked not in (name, PurePath(name).name):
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

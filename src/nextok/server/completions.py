"""`/v1/completions`: prompts to continue, or to score by echoing them."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from nextok.decoding.request import Request
from nextok.decoding.sequence import detokenizer_for
from nextok.engines.locks import stop_if_abandoned
from nextok.server.async_runtime import Output
from nextok.server.errors import ApiError, api_errors
from nextok.server.logprobs import CompletionLogprobs, PromptLogprobs, completion_logprobs
from nextok.server.protocol import (
    MAX_SEQUENCES,
    SEEDS,
    Choice,
    NumLogprobs,
    OpenAIRequest,
    OpenAIResponse,
    Prompts,
    check_count,
    unsupported,
    with_decoding_options,
)
from nextok.server.serving import ChoicesHandler, fit
from nextok.text.detokenizer import Detokenizer, detokenize
from nextok.text.sentences import asks_for_translation

MAX_ECHOED_CHARACTERS = 5_000_000  # over all choices; a text's tokens do not bound its length
_COMPLETION_TOKENS = 16  # OpenAI's default


@with_decoding_options
class CompletionRequest(OpenAIRequest):
    """Defaults: max_tokens 16, temperature and top_p 1, the rest the checkpoint's."""

    prompt: Prompts = Field([""])
    echo: bool | None = Field(False, description="Put the prompt before the text.")
    logprobs: NumLogprobs = None
    best_of: int | None = Field(
        None, ge=1, le=MAX_SEQUENCES, description="Sample this many, and return the n likeliest."
    )
    suffix: Annotated[None, unsupported("")] = None

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.echo:
            size = sum(map(len, self.prompt)) * self.num_choices
            check_count("echo", size, "characters over all choices", MAX_ECHOED_CHARACTERS)
        if self.best_of and self.best_of < self.num_choices:
            raise ApiError(400, "best_of is below n; raise it, or leave it out.", "best_of")
        if self.best_of and self.best_of > self.num_choices and self.stream:
            raise ApiError(400, "best_of cannot be streamed; leave out one of the two.", "best_of")
        return self


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionResponse(OpenAIResponse):
    """A whole response, or a chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class CompletionHandler(ChoicesHandler[CompletionRequest]):
    BODY = CompletionRequest
    RESPONSE = CHUNK = CompletionResponse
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
            request = self._runtime.request(
                prompt, options, index, scored=scored, scope=self._scope
            )
        return replace(request, seed=request.seed % SEEDS) if request.seed else request

    def _is_open_ended(self, prompt: object) -> bool:
        """OpenAI's 16 tokens would cut most sentences, so a translation has the library's limit."""
        if "max_new_tokens" in self.body.sent or self._runtime.kind != "encoder-decoder":
            return False
        asks = isinstance(prompt, str) and asks_for_translation(prompt)
        splits = self.body.options().get("split_sentences")
        return bool(asks or splits or self._runtime.prompts.translates)

    def _preface(self, index: int) -> str:
        return f"Prompt {index}: " if len(self.body.prompt) > 1 else ""

    def _choice(self, outputs: list[Output]) -> Choice:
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
        return CompletionChoice(index=last.choice, text=text, logprobs=listed, **ending)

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

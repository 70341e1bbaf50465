"""OpenAI's protocol as pydantic models: errors, requests and responses."""

import json
import logging
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_type_hints

from fastapi import Response
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    create_model,
    model_validator,
)

from nextok.checks import Check, integer, refuse, suggestion
from nextok.decoding.params import DECLARATIONS, UNSUPPORTED, DecodingParams, check_neutral
from nextok.errors import ModelFault, NextokError, Option

MAX_PROMPTS = MAX_MESSAGES = 2048
MAX_PROMPT_CHARACTERS = 500_000  # a tokenizer holds the GIL, so every stream waits for it
MAX_ECHOED_CHARACTERS = 5_000_000  # over all choices; a text's tokens do not bound its length
MAX_SEQUENCES = 128
MAX_LOGPROBS = 20
SEEDS = 2**64  # OpenAI's are signed, so they wrap around
INTERNAL_ERROR = "The server failed to answer this request; its log says why."

# The library allows more of these, but each step of every other request would pay for it.
_OPTION_LIMITS = {
    "num_beams": MAX_SEQUENCES,
    "num_return_sequences": MAX_SEQUENCES,
    "no_repeat_ngram_size": 100,
    "stop": 64,
    "bad_words": 1000,
    "logit_bias": 10_000,
}
_OPENAI_NAMES = {"max_new_tokens": "max_tokens", "num_return_sequences": "n"}
_FIELDS = {name: name for name in DECLARATIONS if name != "logits_processor"} | {
    field: option for option, field in _OPENAI_NAMES.items()
}

_log = logging.getLogger("uvicorn.error")  # where a route's own exceptions go too


# Errors


class ErrorInfo(BaseModel):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None = Field(description="The field that is to blame.")
    code: str | None


class ErrorResponse(BaseModel):
    error: ErrorInfo


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind: Any = {429: "rate_limit_error", 500: "server_error"}.get(status)
        kind = kind or "invalid_request_error"
        info = ErrorInfo(message=escaped(message), type=kind, param=param, code=code)
        self.status, self.body, self._headers = status, ErrorResponse(error=info), headers

    def response(self) -> Response:
        return Response(self.body.model_dump_json(), self.status, self._headers, "application/json")


def internal_error(error: Exception) -> ApiError:
    """Its details may name files, so only the log has them."""
    expected = isinstance(error, NextokError)
    _log.error("A request failed: %s", error, exc_info=None if expected else error)
    return ApiError(500, INTERNAL_ERROR)


@contextmanager
def api_errors(
    param: str | None = None, sent: Mapping[str, str] = {}, preface: str = ""
) -> Iterator[None]:
    """Raise the library's errors as the API's. `sent` has the field that set each option.

    Without a `param`, the first of those options that an error names is to blame.
    """

    def spell(option: Option) -> str:
        field = sent.get(option.name) or _OPENAI_NAMES.get(option.name, option.name)
        return field if option.value is None else f"{field}={json.dumps(option.value)}"

    try:
        yield
    except ModelFault as error:
        raise internal_error(error) from None
    except NextokError as error:
        param = param or next((sent[name] for name in error.options if name in sent), None)
        raise ApiError(400, preface + error.spelled(spell), param) from None
    except RecursionError:
        message = f"{param or 'A field'} is nested too deeply; flatten it."
        raise ApiError(400, message, param) from None


def escaped(text: str) -> str:
    """pydantic cannot write a lone surrogate, which a path or a bad request may hold."""
    return text.encode(errors="backslashreplace").decode()


# Requests


class _Object(BaseModel):
    """Nothing is coerced, null is the same as absent, and an unknown field is refused."""

    model_config = ConfigDict(strict=True, extra="forbid")
    IGNORES_EMPTY: ClassVar = True  # a message that a client sends back has many such fields

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        fields = cls.model_fields
        known = {name: data[name] for name in fields if data.get(name) is not None}
        for name, value in data.items():
            if name not in fields and (value if cls.IGNORES_EMPTY else value is not None):
                # One is enough. pydantic would hold the GIL to make an error for each.
                return known | {escaped(name[:60]): value}
        return known


class RequestBody(_Object):
    IGNORES_EMPTY: ClassVar = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            content = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON ({error}); correct it.") from None
        if not isinstance(content, dict):
            raise ApiError(400, "The body must be a JSON object of the request's fields.")
        try:
            return cls.model_validate(content)
        except ValidationError as errors:
            error_info = errors.errors()[0]
        param, *inner = error_info["loc"]
        param, code = str(param), None
        path = param + "".join(f"[{key}]" if type(key) is int else f".{key}" for key in inner)
        match error_info["type"]:
            case "missing":
                message = f"The request has no {path}; add that field."
            case "extra_forbidden" if inner:
                message = f"nextok does not support {path}; leave it out."
            case "extra_forbidden":
                remedy = suggestion(param, cls.model_fields) or "remove it."
                message, code = f"There is no field {param} here; {remedy}", "unknown_parameter"
            case _:
                with api_errors(param):
                    message = f"{path} cannot be {error_info['input']!a:.60}. {error_info['msg']}."
        raise ApiError(400, message, param, code)


def _checked(check: Check[object], schema_type: object) -> PlainValidator:
    """Validate a field with a check of the library's kind, and document it as `schema_type`."""

    def validate(value: object, info: ValidationInfo) -> object:
        with api_errors(name := str(info.field_name), {name: name}):
            return check(name, value)

    return PlainValidator(validate, json_schema_input_type=schema_type)


def _check_count(name: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        message = f"{name} has {count:,} {unit}, and the limit is {limit:,}; send fewer."
        raise ApiError(400, message, name)


def _only(*values: object) -> object:
    schema = {"enum": [*values, None], "description": "Not supported."}
    # `Annotated` caches by equality, and without the repr would take False for 0.
    return Annotated[Any, WithJsonSchema(schema), repr(values)]


def _unsupported(*neutral: object) -> PlainValidator:
    """For a field of OpenAI's that is accepted only with a value that asks for nothing."""

    def check(name: str, value: object) -> None:
        if value not in neutral:
            raise NextokError(f"nextok does not support {name}; leave it out.")

    return _checked(check, _only(*neutral))


def _option_field(option: str, kind: Any) -> tuple[object, object]:
    declaration, limit = DECLARATIONS[option], _OPTION_LIMITS.get(option)

    def check(name: str, value: object) -> object:
        if option == "seed":
            return integer(-SEEDS // 2, SEEDS - 1)(name, value) % SEEDS
        if option == "chat_template_kwargs":
            _check_count(name, len(str(value)), "characters", MAX_PROMPT_CHARACTERS)
        if limit and isinstance(declaration.default, int):
            integer(declaration.default, limit)(name, value)
        elif limit and isinstance(value, Sized) and not isinstance(value, str):
            _check_count(name, len(value), "entries", limit)
        return declaration.metadata["check"](name, value)

    bound = Field(le=limit) if kind is int else Field(max_length=limit)
    kind = Annotated[kind, bound] | (str if kind == tuple[str, ...] else None) | None
    summary = declaration.metadata["summary"]
    description = f"{summary[0].upper()}{summary[1:]}."
    return Annotated[Any, _checked(check, kind)], Field(None, description=description)


class DecodingRequest(RequestBody):
    """Decorate a subclass with `with_decoding_options`."""

    OPTION_FIELDS: ClassVar = _FIELDS  # the decoding option that each field sets

    @cached_property
    def sent(self) -> dict[str, str]:
        """The field that set each decoding option."""
        sent: dict[str, str] = {}
        for field in filter(self.model_fields_set.__contains__, self.OPTION_FIELDS):
            first = sent.setdefault(self.OPTION_FIELDS[field], field)
            if first != field and getattr(self, first) != getattr(self, field):
                message = f"{field} and {first} set the same thing; send one of them."
                raise ApiError(400, message, field)
        return sent

    def options(self) -> dict[str, Any]:
        """The decoding options that were sent, checked, under the library's names."""
        options = {option: getattr(self, field) for option, field in self.sent.items()}
        if switched_off := UNSUPPORTED.keys() & self.model_fields_set:
            options["ignore_settings"] = *options.get("ignore_settings", ()), *switched_off
        return options


R = TypeVar("R", bound=DecodingRequest)


def with_decoding_options(model: type[R]) -> type[R]:
    """Add a field for each declared option, and for each setting that can only be switched off."""
    kinds = get_type_hints(DecodingParams)
    fields: dict[str, Any] = {
        field: _option_field(option, kinds[option]) for field, option in model.OPTION_FIELDS.items()
    }
    for name, neutral in UNSUPPORTED.items():
        values = () if neutral is None else (neutral,)
        fields[name] = Annotated[Any, _checked(check_neutral, _only(*values))], None
    return create_model(model.__name__, __base__=model, __doc__=model.__doc__, **fields)


class StreamOptions(_Object):
    include_usage: bool | None = Field(False, description="End with a chunk that has the usage.")


_Label = Annotated[str | None, Field(description="A label of the caller. It is not used or kept.")]


class OpenAIRequest(DecodingRequest):
    model: str | None = Field(None, description="Its name, or the part after the last slash.")
    stream: bool | None = Field(False, description="Send chunks, as server-sent events.")
    stream_options: StreamOptions | None = None
    user: _Label = None
    safety_identifier: _Label = None
    prompt_cache_key: str | None = Field(
        None, description="A secret. Requests with the same one share any prefix, and drafts."
    )

    @cached_property
    def num_choices(self) -> int:
        """For each prompt."""
        return int(self.options().get("num_return_sequences", 1))

    @property
    @abstractmethod
    def num_logprobs(self) -> int | None:
        """How many of the likeliest tokens to list at each step. None for no log-probabilities."""

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs stream; set that to true.", "stream_options")
        return self


def _prompts(name: str, value: object) -> list[Any]:
    """As a union, it would make an error for every item under each of its forms."""
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts: Any = value if several else [value]
    _check_count(name, len(prompts), "prompts", MAX_PROMPTS)
    for prompt in prompts:
        if isinstance(prompt, str):
            _check_count(name, len(prompt), "characters", MAX_PROMPT_CHARACTERS)
        elif not (isinstance(prompt, list) and set(map(type, prompt)) == {int}):
            refuse(name, prompt, "a string, an array of token ids, or an array of either")
    return list(prompts)


_Prompt = (
    Annotated[str, Field(max_length=MAX_PROMPT_CHARACTERS)]
    | Annotated[list[int], Field(min_length=1)]
)
_Prompts = Annotated[list[_Prompt], Field(min_length=1, max_length=MAX_PROMPTS)]
_NumLogprobs = Annotated[
    int | None, Field(ge=0, le=MAX_LOGPROBS, description="List this many of the likeliest tokens.")
]


@with_decoding_options
class CompletionRequest(OpenAIRequest):
    """Defaults: max_tokens 16, temperature and top_p 1, the rest the checkpoint's."""

    prompt: Annotated[list[str | list[int]], _checked(_prompts, _Prompt | _Prompts | None)] = Field(
        [""], description="A string, token ids, or an array of either."
    )
    echo: bool | None = Field(False, description="Put the prompt before the text.")
    logprobs: _NumLogprobs = None
    best_of: int | None = Field(
        None, ge=1, le=MAX_SEQUENCES, description="Sample this many, and return the n likeliest."
    )
    suffix: Annotated[None, _unsupported("")] = None

    @property
    def num_logprobs(self) -> int | None:
        return self.logprobs

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.echo:
            size = sum(map(len, self.prompt)) * self.num_choices
            _check_count("echo", size, "characters over all choices", MAX_ECHOED_CHARACTERS)
        if self.best_of and self.best_of < self.num_choices:
            raise ApiError(400, "best_of is below n; raise it, or leave it out.", "best_of")
        if self.best_of and self.best_of > self.num_choices and self.stream:
            raise ApiError(400, "best_of cannot be streamed; leave out one of the two.", "best_of")
        return self


class TextPart(_Object):
    type: Literal["text"]
    text: str


_PARTS = TypeAdapter[list[TextPart]](Annotated[list[TextPart], Field(fail_fast=True)])


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    return "".join(part.text for part in _PARTS.validate_python(content))


class ChatMessage(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined, json_schema_input_type=str | list[TextPart])]
    name: str | None = Field(None, description="It goes to the chat template.")

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


@with_decoding_options
class ChatCompletionRequest(OpenAIRequest):
    """Defaults: max_tokens all that fit, temperature and top_p 1, the rest the checkpoint's."""

    OPTION_FIELDS: ClassVar = _FIELDS | {"max_completion_tokens": "max_new_tokens"}

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool | None = Field(False, description="List each token's log-probability.")
    top_logprobs: _NumLogprobs = None

    audio: Annotated[None, _unsupported()] = None
    function_call: Annotated[None, _unsupported("none", "auto")] = None
    functions: Annotated[None, _unsupported([])] = None
    metadata: Annotated[None, _unsupported({})] = None
    modalities: Annotated[None, _unsupported(["text"])] = None
    moderation: Annotated[None, _unsupported()] = None
    parallel_tool_calls: Annotated[None, _unsupported(False, True)] = None
    prediction: Annotated[None, _unsupported()] = None
    prompt_cache_options: Annotated[None, _unsupported({})] = None
    prompt_cache_retention: Annotated[None, _unsupported("in_memory")] = None
    reasoning_effort: Annotated[None, _unsupported()] = None
    response_format: Annotated[None, _unsupported({"type": "text"})] = None
    service_tier: Annotated[None, _unsupported("auto", "default")] = None
    store: Annotated[None, _unsupported(False)] = None
    tool_choice: Annotated[None, _unsupported("none", "auto")] = None
    tools: Annotated[None, _unsupported([])] = None
    verbosity: Annotated[None, _unsupported("medium")] = None
    web_search_options: Annotated[None, _unsupported()] = None

    @property
    def num_logprobs(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        size = sum(len(text) for each in self.messages for text in each.for_template().values())
        _check_count("messages", size, "characters", MAX_PROMPT_CHARACTERS)
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true.", "top_logprobs")
        return self


# Responses. A field that has a default is written only if it was set.


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class UsageInfo(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "content_filter"] | None
    seed: int | None = Field(default=None, description="It replays this choice's prompt alone.")


class OpenAIResponse(BaseModel):
    id: str
    created: int
    model: str
    usage: UsageInfo | None = None
    notices: list[str] = Field([], description="Of a truncated prompt, or unknown characters.")


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int] = Field(description="In characters, from the start of the prompt.")


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionResponse(OpenAIResponse):
    """A whole response, or a chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]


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


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str
    refusal: None


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletionResponse(OpenAIResponse):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class DeltaMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str = ""


class ChatStreamChoice(Choice):
    delta: DeltaMessage
    logprobs: ChatLogprobs | None


class ChatCompletionStreamResponse(OpenAIResponse):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatStreamChoice]

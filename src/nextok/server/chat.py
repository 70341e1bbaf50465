"""`/v1/chat/completions`: messages in, and an answer out, with its thinking and its tool calls."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, model_validator

from nextok.checks import refuse
from nextok.decoding.params import DECLARATIONS
from nextok.server.async_runtime import Output
from nextok.server.errors import TOO_LONG, ApiError
from nextok.server.logprobs import ChatLogprobs, chat_logprobs
from nextok.server.protocol import (
    FIELDS,
    MAX_MESSAGES,
    MAX_PROMPT_CHARACTERS,
    Choice,
    JsonModel,
    NumLogprobs,
    OpenAIRequest,
    OpenAIResponse,
    check_count,
    checked_by,
    unsupported,
    with_decoding_options,
)
from nextok.server.serving import ChoicesHandler
from nextok.text.replies import ToolCall
from nextok.text.tools import Message, Schema

# Requests


class TextPart(JsonModel):
    IGNORED: ClassVar = (
        "annotations",
        "cache_control",
        "logprobs",
        "parsed",
        "prompt_cache_breakpoint",
    )

    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


_PARTS = TypeAdapter[list[TextPart]](Annotated[list[TextPart], Field(fail_fast=True)])


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    return "".join(part.text for part in _PARTS.validate_python(content))


Content = Annotated[str, BeforeValidator(_joined, json_schema_input_type=str | list[TextPart])]


class Function(JsonModel):
    IGNORED: ClassVar = ("parsed_arguments",)

    name: str
    arguments: str = Field("", description="A JSON object, as text.")


class Call(JsonModel):
    id: str
    type: Literal["function"] = "function"
    function: Function
    index: int | None = Field(default=None, description="Among an answer's calls, in a stream.")


class ChatMessage(JsonModel):
    IGNORED: ClassVar = "annotations", "cache_control", "id", "parsed"

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content
    name: str | None = Field(None, description="It goes to the chat template.")
    reasoning_content: str | None = Field(None, description="It goes to the chat template.")
    tool_calls: list[Call] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _allow_silence(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("role") in ("assistant", "tool"):
            return data | {"content": ""} if data.get("content") is None else data
        return data

    @property
    def size(self) -> int:
        """In characters."""
        calls = ((each.id, each.function.name, each.function.arguments) for each in self.tool_calls)
        own = self.role, self.content, self.name, self.reasoning_content, self.tool_call_id
        return sum(len(text or "") for texts in (own, *calls) for text in texts)

    def for_template(self) -> Message:
        fields = self.model_dump(exclude={"tool_calls": {"__all__": {"index"}}})
        role = "system" if self.role == "developer" else self.role
        given = {name: value for name, value in fields.items() if value}
        return given | {"role": role, "content": self.content}


def schema_of(name: str, form: object) -> object:
    """The `json_schema` that one of OpenAI's formats asks for. None for plain text."""
    schema: object
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            schema = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            pass
        case {"type": "json_schema", "schema": dict(schema)}:  # as /v1/responses has it
            pass
        case _:
            refuse(name, form, "of the type text, json_object, or json_schema with a schema")
    return DECLARATIONS["json_schema"].metadata["check"](name, schema)


class Format(BaseModel):
    """For the OpenAPI schema."""

    type: Literal["text", "json_object", "json_schema"]


class ConversationRequest(OpenAIRequest):
    """The fields of both routes that take a conversation."""

    top_logprobs: NumLogprobs = None

    # These say how OpenAI is to bill, store and cache, and cannot change an answer.
    prompt_cache_options: dict[str, str] | None = Field(None, description="Not used.")
    prompt_cache_retention: str | None = Field(None, description="Not used.")
    service_tier: str | None = Field(None, description="Not used.")
    store: bool | None = Field(None, description="Nothing is stored.")

    moderation: Annotated[None, unsupported()] = None


def check_size(field: str, messages: list[ChatMessage]) -> None:
    size = sum(message.size for message in messages)
    check_count(field, size, "characters", MAX_PROMPT_CHARACTERS, TOO_LONG)


class Prediction(JsonModel):
    type: Literal["content"]
    content: Content


@with_decoding_options
class ChatCompletionRequest(ConversationRequest):
    """Defaults: max_tokens all that fit, temperature and top_p 1, the rest the checkpoint's."""

    OPTION_FIELDS: ClassVar = FIELDS | {
        "max_completion_tokens": "max_new_tokens",
        "response_format": "json_schema",
    }

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool | None = Field(False, description="List each token's log-probability.")
    response_format: Annotated[Schema | None, checked_by(schema_of, Format | None)] = Field(
        None, description="Text, any JSON object, or JSON that is valid under a schema."
    )
    reasoning_effort: Literal["none"] | None = Field(None, description="Turn thinking off.")
    prediction: Prediction | None = Field(None, description="Not used: it is a hint for speed.")

    audio: Annotated[None, unsupported()] = None
    function_call: Annotated[None, unsupported("none", "auto")] = None
    functions: Annotated[None, unsupported([])] = None
    modalities: Annotated[None, unsupported(["text"])] = None
    verbosity: Annotated[None, unsupported("medium")] = None
    web_search_options: Annotated[None, unsupported()] = None

    @property
    def num_logprobs(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    @model_validator(mode="after")
    def _check_chat(self) -> Self:
        check_size("messages", self.messages)
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true.", "top_logprobs")
        return self


# Responses. A field that has a default is written only if it was set.


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str = ""
    tool_calls: list[Call] = []


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletionResponse(OpenAIResponse):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class DeltaMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[Call] = Field(default_factory=list)


class ChatStreamChoice(Choice):
    delta: DeltaMessage
    logprobs: ChatLogprobs | None


class ChatCompletionStreamResponse(OpenAIResponse):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatStreamChoice]


def as_sent(call: ToolCall, **more: Any) -> Call:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    function = Function(name=call["function"]["name"], arguments=arguments)
    return Call(id=call["id"], type="function", function=function, **more)


class ChatHandler(ChoicesHandler[ChatCompletionRequest]):
    BODY = ChatCompletionRequest
    RESPONSE, CHUNK = ChatCompletionResponse, ChatCompletionStreamResponse
    _ID, _OBJECTS = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _add_prompts(self) -> None:
        messages = [each.for_template() for each in self.body.messages]
        self._add_chat(messages, "messages", may_think=not self.body.reasoning_effort)

    def _choice(self, outputs: list[Output]) -> Choice:
        (output,) = outputs
        message = AssistantMessage(role="assistant", content=output.text, refusal=None)
        if output.reasoning:
            message.reasoning_content = output.reasoning
        if output.tool_calls:
            message.content = output.text or None
            message.tool_calls = [*map(as_sent, output.tool_calls)]
        logprobs, ending = self._logprobs(output), self._ending(output)
        return ChatChoice(index=output.choice, message=message, logprobs=logprobs, **ending)

    def _stream_choices(self, output: Output) -> Iterator[Choice]:
        """The role and the ending have chunks of their own, and some clients count on that."""
        choice = partial(ChatStreamChoice, index=output.choice, logprobs=None, finish_reason=None)
        if self._begins(output):
            yield choice(delta=DeltaMessage(role="assistant", content=""))
        if output.reasoning:
            yield choice(delta=DeltaMessage(reasoning_content=output.reasoning))
        if output.text or output.logprobs:
            yield choice(delta=DeltaMessage(content=output.text), logprobs=self._logprobs(output))
        for index, call in enumerate(output.tool_calls):
            yield choice(delta=DeltaMessage(tool_calls=[as_sent(call, index=index)]))
        if output.finish_reason:
            yield choice(delta=DeltaMessage(), **self._ending(output))

    def _logprobs(self, output: Output) -> ChatLogprobs | None:
        tokenizer = self._runtime.tokenizer
        return chat_logprobs(tokenizer, output.logprobs) if self.body.logprobs else None

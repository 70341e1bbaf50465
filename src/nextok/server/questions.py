"""OpenAI's two kinds of request, in nextok's terms."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from nextok.checks import Check, flag, integer, optional, refuse
from nextok.errors import NextokError
from nextok.server.fields import (
    MOST_PROMPT_CHARACTERS,
    MOST_SEQUENCES,
    Fields,
    about,
    string,
    within,
)
from nextok.server.wire import ApiError

MOST_PROMPTS = 2048
MOST_MESSAGES = 2048
MOST_ALTERNATIVES = 20
MOST_ECHOED_CHARACTERS = 5_000_000  # over all choices; a text's tokens do not bound its length

# OpenAI's fields for what nextok does not do, each with the values that ask for nothing.
_LACKING_IN_COMPLETIONS: dict[str, list[object]] = {"suffix": [""]}
_LACKING_IN_CHAT: dict[str, list[object]] = {
    "audio": [],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "metadata": [{}],
    "modalities": [["text"]],
    "moderation": [],
    "parallel_tool_calls": [False, True],
    "prediction": [],
    "prompt_cache_options": [{}],
    "prompt_cache_retention": ["in_memory"],
    "reasoning_effort": [],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "verbosity": ["medium"],
    "web_search_options": [],
}
# These say who is asking, and have no bearing on the answer.
_LABELS = "user", "safety_identifier", "prompt_cache_key"
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass
class Question:
    chat: bool
    prompts: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # checked; the caller's own
    choices: int = 1  # for each prompt
    best_of: int = 1
    alternatives: int | None = None  # to list for each token; None for no log-probabilities
    echo: bool = False
    stream: bool = False
    stream_usage: bool = False


def read_completion(body: bytes, names: Collection[str]) -> Question:
    fields = Fields(body)
    question = _read_shared(fields, names, chat=False)
    question.prompts = fields.take("prompt", _prompts) or [""]
    question.alternatives = fields.take("logprobs", integer(0, MOST_ALTERNATIVES))
    question.echo = bool(fields.take("echo", flag))
    if question.echo:
        size = sum(map(len, question.prompts)) * question.choices
        with about("echo"):
            within("echo", size, "characters over all choices", MOST_ECHOED_CHARACTERS)
    if best_of := fields.take("best_of", integer(1, MOST_SEQUENCES)):
        if best_of < question.choices:
            raise ApiError(400, "best_of is below n; raise it, or leave it out.", "best_of")
        if best_of > question.choices and question.stream:
            raise ApiError(400, "best_of cannot be streamed; leave out one of the two.", "best_of")
        question.best_of = best_of
    fields.finish()
    return question


def read_chat(body: bytes, names: Collection[str]) -> Question:
    fields = Fields(body)
    question = _read_shared(fields, names, chat=True)
    question.prompts = [fields.require("messages", _messages)]
    alternatives = fields.take("top_logprobs", integer(0, MOST_ALTERNATIVES))
    if fields.take("logprobs", flag):
        question.alternatives = alternatives or 0
    elif alternatives:
        raise ApiError(400, "top_logprobs needs logprobs; set that to true.", "top_logprobs")
    fields.finish()
    return question


def check_model(name: str | None, names: Collection[str]) -> None:
    """The name is only ever compared: nothing is loaded for a request."""
    if name and name not in names:
        message = f"This server has no model {name!r:.100}; ask for {next(iter(names))}."
        raise ApiError(404, message, "model", "model_not_found")


def _read_shared(fields: Fields, names: Collection[str], chat: bool) -> Question:
    check_model(fields.take("model", string), names)
    for name, neutral in (_LACKING_IN_CHAT if chat else _LACKING_IN_COMPLETIONS).items():
        fields.take(name, _lacking(neutral))
    for name in _LABELS:
        fields.take(name, string)
    synonyms = {"max_tokens": "max_new_tokens", "n": "num_return_sequences"}
    if chat:
        synonyms["max_completion_tokens"] = "max_new_tokens"
    question = Question(chat, options=fields.options(**synonyms))
    question.choices = question.best_of = question.options.pop("num_return_sequences", 1)
    question.stream = bool(fields.take("stream", flag))
    if (usage := fields.take("stream_options", _includes_usage)) is not None:
        if not question.stream:
            raise ApiError(400, "stream_options needs stream; set that to true.", "stream_options")
        question.stream_usage = usage
    return question


def _lacking(neutral: list[object]) -> Check[None]:
    def check(name: str, value: object) -> None:
        if value not in neutral:
            raise NextokError(f"nextok does not support {name}; leave it out.")

    return check


def _includes_usage(name: str, value: object) -> bool:
    if not isinstance(value, dict):
        refuse(name, value, 'an object such as {"include_usage": true}')
    _only(name, value, "include_usage")
    return bool(optional(flag, f"{name}.include_usage", value.get("include_usage")))


def _prompts(name: str, value: object) -> list[Any]:
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts: Any = value if several else [value]
    within(name, len(prompts), "prompts", MOST_PROMPTS)
    for prompt in prompts:
        if isinstance(prompt, str):
            within(name, len(prompt), "characters", MOST_PROMPT_CHARACTERS)
        elif not (isinstance(prompt, list) and set(map(type, prompt)) == {int}):
            refuse(name, prompt, "a string, an array of token ids, or an array of either")
    return list(prompts)


def _messages(name: str, value: object) -> list[dict[str, str]]:
    if not isinstance(value, list) or not value:
        refuse(name, value, "an array of one or more messages")
    within(name, len(value), "messages", MOST_MESSAGES)
    messages = [_message(f"{name}[{index}]", each) for index, each in enumerate(value)]
    size = sum(len(text) for message in messages for text in message.values())
    within(name, size, "characters", MOST_PROMPT_CHARACTERS)
    return messages


def _message(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        refuse(name, value, "an object with a role and content")
    role, content = value.get("role"), value.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        refuse(f"{name}.role", role, f"one of {', '.join(_ROLES)}")
    _only(name, value, "role", "content", "name")
    if isinstance(content, list):
        content = "".join(_part(f"{name}.content[{i}]", part) for i, part in enumerate(content))
    message = {"role": _ROLES[role], "content": string(f"{name}.content", content)}
    if value.get("name"):
        message["name"] = string(f"{name}.name", value["name"])
    return message


def _part(name: str, value: object) -> str:
    if not isinstance(value, dict):
        refuse(name, value, "an object with a type and text")
    if value.get("type") != "text":
        refuse(f"{name}.type", value.get("type"), '"text"')
    _only(name, value, "type", "text")
    return string(f"{name}.text", value.get("text"))


def _only(name: str, value: dict[str, object], *supported: str) -> None:
    """Other keys may be there if empty, as in an answer that a client sends back."""
    for key in value:
        if value[key] and key not in supported:
            raise NextokError(f"nextok does not support {name}.{key:.60}; leave it out.")

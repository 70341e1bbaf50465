"""Tool calls as text: how each family of chat templates writes them, and how to read them back."""

import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

Schema = dict[str, Any]
Message = dict[str, Any]
Call = tuple[str, dict[str, Any]]  # a tool's name, and its arguments

END_PARAMETER = "\n</parameter>\n"
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment"})
_GO_ON = "Now answer in words."  # or a small model repeats its call
_KEYWORD = re.compile(r"(?:, )?([^=]+)=")
_PARAMETER = re.compile(rf"<parameter=([^\n]+)>\n(.*?){END_PARAMETER}", re.DOTALL)
# Python would read 1e999 as infinity, which JSON cannot hold.
_JSON = json.JSONDecoder(
    parse_float=lambda text: max(-sys.float_info.max, min(float(text), sys.float_info.max))
)


@dataclass(frozen=True)
class CallFormat:
    """trigger, opening, a call, any more after `between`, closing. A call is `before_name`, the
    name, `after_name`, the arguments and `after_arguments`."""

    trigger: str
    between: str | None  # None if a turn has one call at most
    before_name: str = '{"name": "'
    after_name: str = '", "arguments": '
    after_arguments: str = "}"
    opening: str = ""
    closing: str = ""
    arguments: Literal["json", "xml", "keywords"] = "json"
    follows_text: bool = True  # or else the trigger counts only at the start of an answer
    short_ids: bool = False  # the template insists on nine characters

    @property
    def markers(self) -> set[str]:
        """What a tokenizer may have special tokens for."""
        parts = self.trigger + self.after_name + self.after_arguments + self.closing
        return set(re.findall(r"<[^<>]+>|\[[A-Z_]+\]", parts))

    def write(self, calls: Sequence[Call]) -> str:
        written = (
            f"{self.before_name}{name}{self.after_name}{self._written(arguments)}"
            f"{self.after_arguments}"
            for name, arguments in calls
        )
        return self.trigger + self.opening + (self.between or "\n").join(written) + self.closing

    def read(self, text: str, tools: Mapping[str, Schema]) -> Iterator[tuple[Call, int]]:
        """The whole calls that begin a text, and where each ends. A grammar shaped it."""
        lead, position = self.trigger + self.opening + self.before_name, 0
        while text.startswith(lead, position):
            try:
                end = text.index(self.after_name, start := position + len(lead))
                name, position = text[start:end], end + len(self.after_name)
                arguments, position = self._read_arguments(text, position, tools[name])
            except (ValueError, KeyError, RecursionError):
                return
            if not text.startswith(self.after_arguments, position):
                return
            position += len(self.after_arguments)
            yield (
                (name, arguments),
                position + len(self.closing) * (text[position:] == self.closing),
            )
            if self.between is None:
                return
            lead = self.between + self.before_name

    def _written(self, arguments: Mapping[str, Any]) -> str:
        if self.arguments == "json":
            return _dumps(arguments)
        if self.arguments == "keywords":
            return ", ".join(f"{key}={_dumps(value)}" for key, value in arguments.items())
        return "".join(
            f"<parameter={key}>\n{each if isinstance(each, str) else _dumps(each)}{END_PARAMETER}"
            for key, each in arguments.items()
        )

    def _read_arguments(self, text: str, position: int, schema: Schema) -> tuple[Any, int]:
        if self.arguments == "json":
            return _JSON.raw_decode(text, position)
        arguments = {}
        while self.arguments == "keywords" and not text.startswith(")", position):
            if not (match := _KEYWORD.match(text, position)):
                break
            arguments[match[1]], position = _JSON.raw_decode(text, match.end())
        while self.arguments == "xml" and (match := _PARAMETER.match(text, position)):
            (key, value), position = match.groups(), match.end()
            if not (bare := bare_string(schema["properties"][key], schema)):
                value = _JSON.decode(value)
            elif bare.nullable and value in ("null", "None"):
                value = None
            arguments[key] = value
        return arguments, position


class BareString(NamedTuple):
    values: list[str] | None  # None for any
    nullable: bool


def bare_string(schema: object, root: Schema) -> BareString | None:
    """If XML can hold a parameter without quotes. Any other is JSON, which keeps its type."""
    if not isinstance(schema, dict):
        return None
    match {key: schema[key] for key in schema.keys() - ANNOTATIONS}:
        case {"$ref": str(path), **rest} if not rest and isinstance(root.get("$defs"), dict):
            return bare_string(root["$defs"].get(path.removeprefix("#/$defs/")), {})
        case {"anyOf": [other, {"type": "null"}], **rest} if not rest:
            bare = bare_string(other, root)
            return bare and bare._replace(nullable=True)
        case {"enum": [_, *_] as values, **rest} if rest in ({}, {"type": "string"}):
            plain = all(isinstance(each, str) and END_PARAMETER not in each for each in values)
            return BareString(list(values), False) if plain else None
        case {"type": "string" | ["string", "null"] as kind, **rest} if not rest:
            return BareString(None, kind != "string")
    return None


HERMES = CallFormat(
    "<tool_call>", "\n<tool_call>", '\n{"name": "', after_arguments="}\n</tool_call>"
)
# By what the template's source holds. The first match counts.
_FORMATS = {
    "<function=": CallFormat(  # Qwen3.5
        "<tool_call>",
        "\n<tool_call>",
        "\n<function=",
        ">\n",
        "</function>\n</tool_call>",
        arguments="xml",
    ),
    "<tool_call>": HERMES,  # Qwen2.5, Qwen3, SmolLM3, Granite 4
    "<|tool_call|>": CallFormat("<|tool_call|>", ", ", opening="[", closing="]"),  # Granite 3
    "[ARGS]": CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", "", "[ARGS]", "", short_ids=True),
    "[TOOL_CALLS]": CallFormat("[TOOL_CALLS]", ", ", opening="[", closing="]", short_ids=True),
    "List of tools:": CallFormat(  # LFM2
        "<|tool_call_start|>", ", ", "", "(", ")", "[", "]<|tool_call_end|>", "keywords"
    ),
    '"parameters": ': CallFormat(  # Llama 3
        '{"name": "', None, "", '", "parameters": ', follows_text=False
    ),
}


def function_of(call: object) -> Mapping[str, Any] | None:
    """What has a call's name and arguments, in OpenAI's form or in transformers' flat one."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    is_named = isinstance(function, Mapping) and isinstance(function.get("name"), str)
    return function if is_named else None


def call_format(template: str) -> CallFormat:
    return next((each for sign, each in _FORMATS.items() if sign in template), HERMES)


@dataclass(frozen=True)
class TemplateSupport:
    """What a chat template does about tools. The rest is written into the messages for it."""

    form: CallFormat
    lists_tools: bool
    writes_calls: bool
    has_tool_role: bool
    has_system_role: bool

    @classmethod
    def probed(cls, source: str, render: Callable[[list[Message], object], str]) -> Self:
        """`render` takes messages and tools, and gives an empty prompt if it refuses them."""
        sign, question = "nextok_probe", {"role": "user", "content": "Hello"}
        parameters = {"type": "object", "properties": {}}
        tool = {"name": sign, "description": "", "parameters": parameters}
        call = {"id": "123456789", "type": "function", "function": {"name": sign, "arguments": {}}}
        lists = sign in render([question], [{"type": "function", "function": tool}])
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        writes = sign in render([question, answer], None)
        system = sign in render([{"role": "system", "content": sign}, question], None)
        has_role = lists or writes or bool(re.search("['\"]tool['\"]", source))
        return cls(call_format(source), lists, writes, has_role, system)

    def adapted(self, messages: list[Message], tools: object) -> list[Message]:
        adapted: list[Message] = []
        for before, message in zip([None, *messages], messages, strict=False):
            functions = [*filter(None, map(function_of, message.get("tool_calls", ())))]
            is_usual = len(functions) == len(message.get("tool_calls", ()))
            if self.form.short_ids and is_usual:
                message = _with_short_ids(message)
            if functions and is_usual and not self.writes_calls:
                message = {key: value for key, value in message.items() if key != "tool_calls"}
                calls = self.form.write([(each["name"], each["arguments"]) for each in functions])
                message["content"] += "\n" * bool(message["content"]) + calls
            if message["role"] == "tool" and not self.has_tool_role:
                result = f"The tool's result: {message['content']}\n"
                if before and before["role"] == "tool":  # many templates want the roles in turn
                    result = adapted.pop()["content"].removesuffix(_GO_ON) + result
                message = {"role": "user", "content": result + _GO_ON}
            adapted.append(message)
        if not isinstance(tools, list) or not tools or self.lists_tools:
            return adapted
        first, instructions = adapted[0], self._instructions(tools)
        if first["role"] != "system" and self.has_system_role:
            return [{"role": "system", "content": instructions}, *adapted]
        return [first | {"content": f"{instructions}\n\n{first['content']}"}, *adapted[1:]]

    def _instructions(self, tools: list[object]) -> str:
        listed = "\n".join(map(_dumps, tools))
        example = self.form.write([("tool_name", {"argument_name": "value"})])
        return (
            f"You can use these tools:\n<tools>\n{listed}\n</tools>\n\n"
            f"When one would help, call it in this form, and wait for its result:\n{example}"
        )


def _with_short_ids(message: Message) -> Message:
    def shortened(holder: Message, key: str) -> Message:
        given = str(holder.get(key))
        digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
        return holder | {key: given if len(given) == 9 else digest}

    if "tool_calls" in message:
        return message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
    return shortened(message, "tool_call_id") if message["role"] == "tool" else message


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

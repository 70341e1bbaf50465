"""Chat messages to a prompt, through a checkpoint's Jinja template."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from nextok.errors import NextokError

if TYPE_CHECKING:
    import jinja2

Messages = list[dict[str, Any]]

_EXAMPLE = '{"role": "user", "content": "Hello"}'
_time: ContextVar[datetime | None] = ContextVar("time", default=None)


@contextmanager
def frozen_time(time: datetime) -> Iterator[None]:
    """Some templates print the date, and a resumed training run needs the same ids as before."""
    token = _time.set(time)
    try:
        yield
    finally:
        _time.reset(token)


class Segment(NamedTuple):
    """A stretch of a prompt: plain text, or one special token that the template wrote."""

    text: str
    special: bool


class ChatTemplate:
    """Renders messages so that only the template, never a message, can write a special token."""

    def __init__(
        self, source: str, variables: Mapping[str, str], special_tokens: Collection[str]
    ) -> None:
        self._source = source
        self._variables = variables
        self._longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, self._longest_first)) or "(?!)")

    def render(self, messages: object, *, as_prompt: bool = True) -> list[Segment]:
        """The conversation; as a prompt, with the opening of the assistant's next turn."""
        # A marker breaks up the special-token text in messages while the template runs. It is
        # random so that no message holds it, and digits so that no filter alters it.
        marker = f"{int.from_bytes(os.urandom(16)):039}"
        try:
            checked = checked_messages(messages)
            marked = _map_strings(checked, lambda text: self._mark(text, marker))
        except RecursionError:
            raise NextokError("The chat messages are nested too deeply; flatten them.") from None
        chunks = self._run(marked, as_prompt).split(marker)
        prompt = "".join(chunks)
        typed = {end - 1 for end in accumulate(map(len, chunks[:-1]))}

        segments = []
        start = position = 0
        while match := self._special.search(prompt, position):
            if match.start() in typed:
                position = match.start() + 1
                continue
            segments += [Segment(prompt[start : match.start()], False), Segment(match[0], True)]
            start = position = match.end()
        segments.append(Segment(prompt[start:], False))
        return [segment for segment in segments if segment.text]

    def render_answer(self, messages: Messages) -> tuple[list[Segment], list[Segment]]:
        """The prompt for the last message, and what the assistant writes to give it and stop."""
        prompt, whole = self.render(messages[:-1]), self.render(messages, as_prompt=False)
        opening = "".join(segment.text for segment in prompt)
        if "".join(segment.text for segment in whole).startswith(opening):
            answer = _after(whole, len(opening))
            end = _closing(answer)
            return prompt, answer if end is None else answer[: end + 1]
        # The template words a finished conversation differently from its prompt.
        answer, end = [Segment(messages[-1].get("content") or "", False)], _closing(whole)
        return prompt, answer if end is None else [*answer, whole[end]]

    def _mark(self, text: str, marker: str) -> str:
        """Put the marker after each character at which a special token starts, or might."""
        cuts = set()
        position = 0
        while match := self._special.search(text, position):
            position = match.start() + 1
            cuts.add(position)
        # Whatever the template writes next could finish a token that the text only begins.
        end = len(text.rstrip())
        reach = len(self._longest_first[0]) if self._longest_first else 0
        for start in range(max(end - reach, 0), end):
            tail = text[start:end]
            if any(token.startswith(tail) for token in self._longest_first):
                cuts.add(start + 1)
        edges = sorted(cuts)
        return marker.join(text[a:b] for a, b in zip([0, *edges], [*edges, None], strict=True))

    def _run(self, messages: Messages, as_prompt: bool) -> str:
        try:
            return self._template.render(
                self._variables,
                messages=messages,
                add_generation_prompt=as_prompt,
                tools=None,
                documents=None,
            )
        except NextokError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise NextokError(
                f"The model's chat template failed on these messages ({error}); "
                "change them, or pass a plain prompt."
            ) from error

    @cached_property
    def _template(self) -> "jinja2.Template":
        return _compile(self._source)


def _after(segments: list[Segment], characters: int) -> list[Segment]:
    rest = []
    for text, special in segments:
        if characters < len(text):
            rest.append(Segment(text[max(characters, 0) :], special and characters <= 0))
        characters -= len(text)
    return rest


def _closing(segments: list[Segment]) -> int | None:
    """The first of the special tokens that end a text, with only white space among them."""
    first = None
    for index in reversed(range(len(segments))):
        if segments[index].special:
            first = index
        elif not segments[index].text.isspace():
            break
    return first


def checked_messages(messages: object) -> Messages:
    if not isinstance(messages, list | tuple) or not messages:
        raise NextokError(f"A chat is a list of one or more messages, such as [{_EXAMPLE}].")
    return [_checked_message(message, number) for number, message in enumerate(messages, 1)]


def _checked_message(message: object, number: int) -> dict[str, Any]:
    def refuse(fault: str) -> NoReturn:
        raise NextokError(f"Chat message {number} {fault}; write it like {_EXAMPLE}.")

    if not isinstance(message, Mapping):
        refuse(f"is of type {type(message).__name__}, not a dictionary")
    if not isinstance(message.get("role"), str) or not message["role"]:
        refuse('has no "role" string')
    content = message.get("content")
    if isinstance(content, list | tuple):
        # The OpenAI form, a list of typed parts, which text models' templates do not expect.
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            refuse("has content that is not text")
        return {**message, "content": "".join(map(str, texts))}
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        refuse('has no "content" string')
    return dict(message)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise NextokError(
        f"A chat message holds a value of type {type(value).__name__}; "
        "use only strings, numbers, lists and dictionaries."
    )


def _compile(source: str) -> "jinja2.Template":
    """Compile in the environment that checkpoints' templates are written for."""
    from jinja2 import TemplateSyntaxError, ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """{% generation %} marks the assistant's text for training, and changes no output."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse_messages
    environment.globals["strftime_now"] = lambda layout: (_time.get() or datetime.now()).strftime(
        layout
    )
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        raise NextokError(
            f"The model's chat template is broken at line {error.lineno} ({error.message}); "
            "repair it, or pass a plain prompt."
        ) from error


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which no model saw in training.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse_messages(reason: object) -> NoReturn:
    raise NextokError(f"The model's chat template refuses these messages ({reason}); change them.")

"""An assistant's turn in its parts: thinking, text and tool calls. It may arrive in any pieces."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nextok.text.tools import CallFormat, Schema

THINK, END_THINK = "<think>", "</think>"
AFTER_THINKING = "\n\n"

ToolCall = dict[str, Any]  # as in OpenAI's messages, but with the arguments as an object


@dataclass(frozen=True)
class ReplyFormat:
    thinking: Literal["open", "possible"] | None = None  # "open" if the prompt has begun it
    calls: CallFormat | None = None
    tools: Mapping[str, Schema] = field(default_factory=dict)  # their parameters, by name
    markers: frozenset[int] = frozenset()  # special tokens that are written out, to be parsed
    salt: bytes = b""  # makes the ids of calls differ from turn to turn

    def split(self, written: str) -> tuple[str, str, list[ToolCall]]:
        """The thinking, the text and the calls of a whole turn."""
        parser = ReplyParser(self)
        reasoning, text = parser.feed(written)
        last_reasoning, last_text, calls = parser.finish()
        return reasoning + last_reasoning, text + last_text, calls


class ReplyParser:
    """Holds back whatever may turn out to be a marker, or the white space before one."""

    def __init__(self, form: ReplyFormat) -> None:
        self._form, self._held, self._has_thought = form, "", False
        self._phase = {"open": "thinking", "possible": "start", None: "text"}[form.thinking]

    def feed(self, new: str) -> tuple[str, str]:
        """The thinking and the text that have become certain."""
        self._held += new
        if self._phase == "start":
            if (begun := self._held.lstrip(" \n")).startswith(THINK):
                self._held, self._phase = begun.removeprefix(THINK), "thinking"
            elif not THINK.startswith(begun):
                self._phase = "text"
        reasoning = self._thinking() if self._phase == "thinking" else ""
        if self._phase == "gap" and self._held not in ("", "\n"):
            self._held, self._phase = self._held.removeprefix("\n").removeprefix("\n"), "text"
        return reasoning, self._text() if self._phase in ("text", "plain") else ""

    def finish(self) -> tuple[str, str, list[ToolCall]]:
        """What was held back. A call that was cut short is left as text."""
        form, held = self._form, self._held
        if self._phase == "thinking":
            return held.rstrip("\n"), "", []
        if self._phase != "calls" or not form.calls:
            return "", "" if self._phase == "gap" else held, []
        calls, written = list[ToolCall](), held.lstrip(" \n")
        for (name, arguments), end in form.calls.read(written, form.tools):
            digest = hashlib.sha256(form.salt + written[:end].encode()).hexdigest()
            function = {"name": name, "arguments": arguments}
            calls.append({"id": f"call_{digest[:24]}", "type": "function", "function": function})
            held = written[end:]
        return "", held, calls

    def _thinking(self) -> str:
        if not self._has_thought:
            self._held = self._held.lstrip("\n")
        reasoning = self._take_before(END_THINK, "\n")
        self._has_thought |= bool(reasoning)
        if (rest := self._held.lstrip("\n")).startswith(END_THINK):
            self._held, self._phase = rest.removeprefix(END_THINK), "gap"
        return reasoning

    def _text(self) -> str:
        calls, text = self._form.calls, ""
        if calls and self._phase == "text":
            if calls.follows_text:
                text = self._take_before(calls.trigger, " \n")
            rest = self._held.lstrip(" \n" * calls.follows_text)
            if rest.startswith(calls.trigger):
                self._phase = "calls"
            if self._phase == "calls" or calls.trigger.startswith(rest):
                return text
        text, self._held, self._phase = self._held, "", "plain"
        return text

    def _take_before(self, marker: str, spaces: str) -> str:
        """What precedes the marker, or an ending that may begin it, less the spaces there."""
        held = self._held
        if (end := held.find(marker)) < 0:
            starts = range(max(0, len(held) - len(marker)), len(held) + 1)
            end = next(start for start in starts if marker.startswith(held[start:]))
        taken = held[:end].rstrip(spaces)
        self._held = held[len(taken) :]
        return taken

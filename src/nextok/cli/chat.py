"""`nextok chat`: one answer, or a conversation."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nextok.cli.answers import Answer
from nextok.cli.decoding_flags import add_decoding_flags, decoding_options
from nextok.cli.flags import add_json_flag, add_model_flags, given_text, load_model
from nextok.cli.messages import complain, counted, is_terminal, remark
from nextok.cli.parser import Parser, text
from nextok.cli.report import Report
from nextok.errors import NextokError, notices
from nextok.files.reading import read_lines

if TYPE_CHECKING:  # `load` imports the model while the weights are being read
    from nextok.model import Model

Message = dict[str, str]

_PROMPT = "> "


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "message",
        nargs="?",
        type=text,
        metavar="MESSAGE",
        help="- is all of standard input; without one, each line is a turn of a conversation",
    )
    parser.add_argument("--system", type=text, metavar="TEXT", help="the system message")
    add_json_flag(parser)
    add_model_flags(parser)
    add_decoding_flags(parser)


def run(arguments: Namespace) -> None:
    options = decoding_options(arguments)
    message = None if arguments.message is None else given_text(arguments.message)
    if message == "":
        raise NextokError("The message is empty; write one, or leave it out for a conversation.")
    with Report(arguments.json) as report:
        conversation = Conversation(load_model(arguments), options, arguments.system, report)
        if message is not None:
            conversation.answer(message)
        elif is_terminal(sys.stdin):
            _converse(conversation)
        else:
            for line in read_lines("-"):
                if line.strip(" \t"):
                    conversation.answer(line)


class Conversation:
    def __init__(
        self, model: "Model", options: Mapping[str, Any], system: str | None, report: Report
    ) -> None:
        model._require("generate")
        self._model, self._options, self._report = model, options, report
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[Message] = []  # the user's and the assistant's messages, in turn
        context = model._prompts.context_length
        room = min(model._decoder.options(options).max_new_tokens, context // 2)
        self._most_tokens = context - room
        self._length([{"role": "user", "content": "Hello"}])  # fails before anything is typed

    def answer(self, content: str) -> None:
        messages = [*self._history, {"role": "user", "content": content}]
        dropped = 0
        while len(messages) > 1 and self._length(messages) > self._most_tokens:
            messages, dropped = messages[2:], dropped + 1
        answer = Answer(self._model, self._system + messages, self._options)
        if dropped:
            notices.warning(
                "The conversation has outgrown the model's context; forgetting the oldest %s.",
                "exchange" if dropped == 1 else counted(dropped, "exchange"),
            )
        try:
            answer.show(self._report)
        except KeyboardInterrupt:
            if answer.text:  # the user has read this much, and may refer to it
                self._history = [*messages, {"role": "assistant", "content": answer.text}]
            raise
        self._history = [*messages, {"role": "assistant", "content": answer.text}]

    def _length(self, messages: list[Message]) -> int:
        return len(self._model._prompts.body(self._system + messages))


def _converse(conversation: Conversation) -> None:
    remark("Ctrl-C stops an answer, and Ctrl-D leaves.")
    for line in _typed_lines():
        try:
            conversation.answer(line)
        except KeyboardInterrupt:
            remark("stopped")
        except NextokError as error:  # a bad turn does not cost the conversation
            complain(error)
        remark("")


def _typed_lines() -> Iterator[str]:
    prompts, readline = is_terminal(sys.stdout), None  # `input` prompts on standard output
    if prompts:
        with suppress(ImportError):
            readline = import_module("readline")
    if reconfigure := getattr(sys.stdin, "reconfigure", None):
        reconfigure(encoding="utf-8", errors="surrogateescape")
    while True:
        if not prompts:
            print(_PROMPT, end="", file=sys.stderr, flush=True)
        try:
            line = input(_PROMPT if prompts else "")
        except EOFError:
            remark("")
            return
        except KeyboardInterrupt:
            remark("")
            if readline and readline.get_line_buffer():  # only the half-typed line is given up
                continue
            raise
        if line.strip(" \t"):
            yield line

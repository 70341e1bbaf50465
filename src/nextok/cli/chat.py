"""`nextok chat`: one answer, or a conversation."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nextok.cli import flags
from nextok.cli.generate import Completion
from nextok.cli.messages import complain, counted, is_terminal, remark
from nextok.cli.parser import Parser, text
from nextok.errors import NextokError, notices
from nextok.files.reading import read_lines
from nextok.files.writing import Report
from nextok.text.prompts import History, Message

if TYPE_CHECKING:  # `load_runtime` imports it while the weights are loading
    from nextok.runtime import Runtime

_PROMPT = "> "


def add_arguments(parser: Parser) -> None:
    summary = "- is all of standard input; without one, each line is a turn of a conversation"
    parser.add_argument("message", nargs="?", type=text, metavar="MESSAGE", help=summary)
    parser.add_argument("--system", type=text, help="the system message")
    flags.add_json_flag(parser)
    flags.add_model_flags(parser, generates=True)
    flags.add_decoding_flags(parser)


def run(arguments: Namespace) -> None:
    options = flags.decoding_options(arguments)
    message = None if arguments.message is None else flags.given_text(arguments.message)
    if message == "":
        raise NextokError("The message is empty; write one, or leave it out for a conversation.")
    with Report(arguments.json) as report:
        conversation = Conversation(flags.load_model(arguments), options, arguments.system, report)
        if message is not None:
            conversation.answer(message)
        elif is_terminal(sys.stdin):
            _converse(conversation)
        else:
            for line in read_lines("-", encoding=False):
                if line.strip(" \t"):
                    conversation.answer(line)


class Conversation:
    def __init__(
        self, runtime: "Runtime", options: Mapping[str, Any], system: str | None, report: Report
    ) -> None:
        runtime.require("generate")
        if not runtime.tokenizer.has_chat_template:
            raise NextokError("This model has no chat template; use `nextok generate`.")
        self._runtime, self._options, self._report = runtime, options, report
        prompts, params = runtime.prompts, runtime.options(options)
        room = min(params.max_new_tokens, prompts.context_length // 2)
        chat = params.continue_final_message, params.chat_template_kwargs
        first = [] if system is None else [{"role": "system", "content": system}]

        def encode(messages: list[Message]) -> list[int]:
            return prompts.tokenize(first + messages, *chat)

        encode([{"role": "user", "content": "Hello"}])  # fails before anything is typed
        self._history = History(encode, prompts.context_length - room)

    def answer(self, content: str) -> None:
        turn = self._history.asking(content)
        completion = Completion(self._runtime, [turn.question], self._options, turn.ids)
        if turn.forgotten:
            notices.warning(
                "The conversation has outgrown the model's context; forgetting the oldest %s.",
                "exchange" if turn.forgotten == 1 else counted(turn.forgotten, "exchange"),
            )
        try:
            completion.show(self._report)
        except KeyboardInterrupt:
            if completion.text:  # the user has read this much, and may refer to it
                self._history.add(turn, completion.text)
            raise
        self._history.add(turn, completion.text)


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

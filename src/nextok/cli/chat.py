"""`nextok chat`: one answer, a conversation, or an instruction for each record of a file."""

import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nextok.cli import flags
from nextok.cli.generate import Completion, each_record
from nextok.cli.messages import complain, counted, is_terminal, remark
from nextok.cli.parser import Parser, text
from nextok.errors import NextokError, notices
from nextok.files.reading import read_lines
from nextok.files.records import Source, Text, named_format
from nextok.files.writing import Report, output_format
from nextok.text.prompts import History, Message

if TYPE_CHECKING:  # `load_runtime` imports it while the weights are loading
    from nextok.runtime import Runtime

_PROMPT = "> "
# {name}, or {{name}} as in Jinja. Braces that hold a quote are JSON, and stay, but a name may
# have an apostrophe.
_NAME = r"""((?:[^{}"'\n]|(?<=\w)')*)"""
_FIELD = re.compile(rf"\{{\{{{_NAME}\}}\}}|\{{{_NAME}\}}")


def add_arguments(parser: Parser) -> None:
    summary = "- is all of standard input; without one, each line is a turn of a conversation"
    parser.add_argument("message", nargs="?", type=text, metavar="MESSAGE", help=summary)
    parser.add_argument("--system", type=text, help="the system message")
    summary = "the message for each record of --input: {name} is a column, and {} a whole line"
    parser.add_argument("--template", type=text, help=summary)
    flags.add_json_flag(parser)
    flags.add_model_flags(parser, generates=True)
    flags.add_file_flags(parser)
    flags.add_decoding_flags(parser)


def run(arguments: Namespace) -> None:
    options = flags.decoding_options(arguments)
    output_format(arguments.output, None)  # refuses a bad extension before the model is loaded
    flags.check_files(arguments, arguments.message)
    for_files = arguments.template, arguments.column, arguments.resume or None, arguments.on_error
    if arguments.input or any(each is not None for each in for_files):
        _answer_records(arguments, options)
        return
    message = arguments.message and flags.given_text(arguments.message, arguments.encoding)
    if message == "":
        raise NextokError("The message is empty; write one, or leave it out for a conversation.")
    inputs = ["-"] if arguments.message in (None, "-") else []
    with Report(arguments.json, arguments.output, inputs, several=message is None) as report:
        conversation = Conversation(flags.load_model(arguments), options, arguments.system, report)
        if message is not None:
            conversation.answer(message)
        elif is_terminal(sys.stdin):
            _converse(conversation)
        else:
            for line in read_lines("-", encoding=arguments.encoding):
                if line.strip(" \t"):
                    conversation.answer(line)


def _answer_records(arguments: Namespace, options: Mapping[str, Any]) -> None:
    if arguments.message is not None:
        raise NextokError(
            f"A MESSAGE ({arguments.message!r:.40}) cannot go with a file's records; give it as "
            "--template, or if it is a flag's second value, repeat the flag."
        )
    if not (arguments.input or flags.input_is_piped()):
        raise NextokError(
            "--template, --column, --resume and --on-error are for files; name one with --input."
        )
    template = "{}" if arguments.template is None else arguments.template
    if "\\n" in template:
        notices.warning("--template is literal; for a line end, most shells take $'a\\nb'.")

    def column_of(field: re.Match[str]) -> str | None:
        return (field[1] or field[2] or "").strip() or arguments.column

    names = list(dict.fromkeys(map(column_of, _FIELD.finditer(template))))
    if not names or (arguments.column is not None and arguments.column not in names):
        example = f"{{{arguments.column}}}" if arguments.column else "{} or a column's {name}"
        raise NextokError(f"--template has no place for a record's text; put {example} in it.")
    if None in names and len(names) > 1:
        raise NextokError("--template has {} beside named columns; name that column too.")
    columns, system = [*filter(None, names)], _opening(arguments.system)

    def messages(texts: list[Text]) -> object:
        if not isinstance(texts[0], str):  # a record that holds a chat already
            return system + texts[0]
        cells = dict(zip(names, texts, strict=True))
        content = _FIELD.sub(lambda field: str(cells[column_of(field)]), template)
        return [*system, {"role": "user", "content": content}]

    paths, as_cells = arguments.input or ["-"], arguments.template is not None
    option = "template" if as_cells else "column"
    try:
        source = Source(
            *paths, encoding=arguments.encoding, columns=columns, as_cells=as_cells, option=option
        )
    except NextokError as error:
        if as_cells and {"column", option} & {*error.options} and not any(map(named_format, paths)):
            raise NextokError(*error.args, " For whole lines, put {} in --template.") from None
        raise
    with source:
        _require_chat(runtime := flags.load_model(arguments))
        each_record(arguments, runtime, options, source, messages)


def _opening(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]


def _require_chat(runtime: "Runtime") -> None:
    runtime.require("generate")
    if not runtime.tokenizer.has_chat_template:
        raise NextokError("This model has no chat template; use `nextok generate`.")


class Conversation:
    def __init__(
        self, runtime: "Runtime", options: Mapping[str, Any], system: str | None, report: Report
    ) -> None:
        _require_chat(runtime)
        self._runtime, self._options, self._report = runtime, options, report
        prompts, params = runtime.prompts, runtime.options(options)
        room = min(params.max_new_tokens, prompts.context_length // 2)
        first, chat = _opening(system), params.chat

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
    end_of_input = "Ctrl-Z with Enter" if sys.platform == "win32" else "Ctrl-D"
    remark(f"Ctrl-C stops an answer, and {end_of_input} leaves.")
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

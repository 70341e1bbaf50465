"""`nextok explain`: why the model chose each token."""

import re
from argparse import ArgumentTypeError, Namespace
from contextlib import nullcontext

from nextok.cli.decoding_flags import add_decoding_flags, decoding_options
from nextok.cli.explain_text import describe
from nextok.cli.flags import add_json_flag, add_model_flags, check_output, given_text, load_model
from nextok.cli.messages import remark
from nextok.cli.parser import Parser, integer, text
from nextok.errors import NextokError
from nextok.explain.focus import MOST_CHOSEN
from nextok.files.output import Output, json_text
from nextok.model import Model


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("prompt", type=text, metavar="PROMPT", help="- is all of standard input")
    add("--chat", action="store_true", help="put PROMPT through the model's chat template")
    add("--html", metavar="FILE", help="write an interactive page; - is standard output")
    add_json_flag(parser)
    add("--top", type=integer, default=10, metavar="N", help="candidates a step (default: 10)")
    for name in "layers", "steps":
        summary = f"the {name} to look into, counted from 0, as in 0,4-7"
        add(f"--{name}", type=_numbers, metavar="LIST", help=summary)
    add_model_flags(parser)
    add_decoding_flags(parser)


def run(arguments: Namespace) -> None:
    options, prompt = decoding_options(arguments), given_text(arguments.prompt)
    if arguments.html == "-" and arguments.json:
        raise NextokError("--html - and --json would share standard output; name a file.")
    check_output(arguments.html, arguments)
    inputs = ["-"] if arguments.prompt == "-" else []
    # The file is opened first, so that a bad path costs no wait.
    with nullcontext() if arguments.html is None else Output(arguments.html, inputs) as page:
        model = Model(load_model(arguments))
        if arguments.chat and not model.tokenizer.has_chat_template:
            raise NextokError("This model has no chat template; leave out --chat.")
        explanation = model.explain(
            [{"role": "user", "content": prompt}] if arguments.chat else prompt,
            top=arguments.top,
            layers=arguments.layers,
            steps=arguments.steps,
            **options,
        )
        if page:
            page.emit(explanation.to_html())
    if page and arguments.html != "-":
        remark(f"Wrote {page.name}; open it in a browser.")
    if arguments.json or not page:
        facts = explanation.to_dict()
        with Output() as output:
            output.emit(
                json_text(facts) + "\n" if arguments.json else describe(facts, arguments.steps)
            )


def _numbers(word: str) -> list[int]:
    numbers: set[int] = set()
    for part in word.split(",") if word else ():
        match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ArgumentTypeError(f"must be numbers and ranges, such as 0,4-7, not {word!r:.60}")
        numbers.update(span[: MOST_CHOSEN + 1])
        if len(numbers) > MOST_CHOSEN:
            raise ArgumentTypeError(f"names more than {MOST_CHOSEN}; choose fewer")
    return sorted(numbers)

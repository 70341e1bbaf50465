"""`nextok generate`: continue a prompt, or each prompt of a file."""

from argparse import Namespace
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from time import perf_counter
from typing import TYPE_CHECKING, Any

from nextok.cli.answers import Answer, field_names, fields
from nextok.cli.batches import NO_WORK, Batch, open_writer, prefixed
from nextok.cli.decoding_flags import add_decoding_flags, decoding_options
from nextok.cli.flags import (
    add_file_flags,
    add_json_flag,
    add_model_flags,
    check_output,
    given_text,
    input_is_piped,
    load_model,
)
from nextok.cli.messages import counted, remark, speed
from nextok.cli.parser import Parser, text
from nextok.cli.report import Report
from nextok.decoding.request import Generation
from nextok.errors import NextokError, notices
from nextok.files.records import Record, Source
from nextok.files.writing import output_format

if TYPE_CHECKING:  # `load` imports the model while the weights are being read
    from nextok.runtime import Runtime


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "prompt", nargs="?", type=text, metavar="PROMPT", help="- is all of standard input"
    )
    parser.add_argument(
        "--prefix", type=text, default="", metavar="TEXT", help="put this before each prompt"
    )
    add_json_flag(parser)
    add_model_flags(parser)
    add_file_flags(parser)
    add_decoding_flags(parser)


def run(arguments: Namespace) -> None:
    options = decoding_options(arguments)
    output_format(arguments.output, None)
    has_prompt = arguments.prompt not in (None, "-")
    if arguments.input is not None and arguments.prompt is not None:
        raise NextokError("Give a PROMPT or --input, not both; --prefix goes before each prompt.")
    wants_records = arguments.column is not None or arguments.resume or arguments.on_error
    check_output(arguments.output, arguments)
    if arguments.input is None and not wants_records:
        _one_prompt(arguments, options)
    elif arguments.input is None and (has_prompt or not input_is_piped()):
        raise NextokError("--column, --resume and --on-error are for files; name one with --input.")
    else:
        paths = arguments.input or ["-"]
        columns = [] if arguments.column is None else [arguments.column]
        with Source(*paths, encoding=arguments.encoding, columns=columns) as source:
            _each_record(arguments, options, source)


def _load(arguments: Namespace) -> "Runtime":
    model = load_model(arguments)
    model.require("generate")
    return model


def _one_prompt(arguments: Namespace, options: Mapping[str, Any]) -> None:
    if arguments.prompt is not None:
        prompt = given_text(arguments.prompt, arguments.encoding)
    else:
        prompt = given_text("-", arguments.encoding) if input_is_piped() else ""
        if "\n" in prompt:
            notices.warning("Taking standard input as one prompt; --input - takes one a line.")
    answer = Answer(_load(arguments), arguments.prefix + prompt, options)
    inputs = ["-"] if arguments.prompt in (None, "-") else []
    with Report(arguments.json, arguments.output, inputs) as report:
        answer.show(report)


def _each_record(arguments: Namespace, options: Mapping[str, Any], source: Source) -> None:
    model = _load(arguments)
    format = output_format(arguments.output, source, arguments.json)
    names = field_names(format, model.options(options).num_return_sequences)

    def work(
        first: int, records: Iterator[Record]
    ) -> Generator[Generation | NextokError, None, None]:
        texts = (record.texts[0] for record in records)
        prompts = (prefixed(arguments.prefix, each) if each else NO_WORK for each in texts)
        return model.generate_each(prompts, options, first)

    batch: Batch[Generation] = Batch(source, work, arguments.on_error)
    tokens, endings = 0, Counter[str]()
    with open_writer(arguments, source, names) as writer:
        if writer.covered:
            remark(f"Resuming after {counted(writer.covered, 'record')}.")
        started = perf_counter()
        with closing(batch.results(show_progress=not writer.is_terminal)) as results:
            for record, generation in results:
                if generation is None:
                    writer.write(record, {} if record.error or record.texts[0] else {"text": ""})
                    continue
                writer.write(record, fields(generation, format))
                tokens += sum(len(each.token_ids) for each in generation.hypotheses)
                endings[generation.finish_reason] += 1
    notes = [f"{batch.summary()}, {speed(tokens, perf_counter() - started)}"]
    if endings["length"]:
        notes.append(f"{endings['length']:,} ended by length (see --max-new-tokens)")
    if endings["blocked"]:
        notes.append(f"{endings['blocked']:,} blocked, since the options forbid every token")
    remark("; ".join(notes))

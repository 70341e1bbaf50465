"""`nextok generate`: continue a prompt, or each prompt of a file."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from nextok.cli import flags
from nextok.cli.batch import NO_WORK, Batch, Outcomes, open_writer, prefixed
from nextok.cli.messages import aside, remark, speed
from nextok.cli.parser import Parser, text
from nextok.decoding.params import DecodingParams
from nextok.decoding.request import FinishReason, Generation, Hypothesis, Piece
from nextok.errors import NextokError, notices
from nextok.files.output import json_text
from nextok.files.records import Format, Record, Source, Text
from nextok.files.writing import Report, output_format
from nextok.text.chat import knows_thinking

if TYPE_CHECKING:  # `load_runtime` imports it while the weights are loading
    from nextok.runtime import Runtime

_JSON_FIELDS = "text", "token_ids", "logprobs", "finish_reason", "score", "seed"
_BLOCKED = "blocked, since the options forbid every token"


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", type=text, metavar="PROMPT", help="- is all of standard input")
    add("--prefix", type=text, default="", help="put this before each prompt")
    flags.add_json_flag(parser)
    flags.add_model_flags(parser, generates=True)
    flags.add_file_flags(parser)
    flags.add_decoding_flags(parser)


def run(arguments: Namespace) -> None:
    options = flags.decoding_options(arguments)
    output_format(arguments.output, None)  # refuses a bad extension before the model is loaded
    if arguments.input is not None and arguments.prompt is not None:
        raise NextokError("Give a PROMPT or --input, not both; --prefix goes before each prompt.")
    flags.check_files(arguments, arguments.prompt)
    piped = arguments.prompt in (None, "-") and flags.input_is_piped()
    wants_records = arguments.column is not None or arguments.resume or arguments.on_error
    if arguments.input or (wants_records and piped):
        paths = arguments.input or ["-"]
        columns = [] if arguments.column is None else [arguments.column]
        with Source(*paths, encoding=arguments.encoding, columns=columns) as source:
            runtime, prefix = flags.load_model(arguments), arguments.prefix
            each_record(arguments, runtime, options, source, lambda texts: prefixed(prefix, *texts))
    elif wants_records:
        raise NextokError("--column, --resume and --on-error are for files; name one with --input.")
    else:
        _one_prompt(arguments, options)


def _one_prompt(arguments: Namespace, options: Mapping[str, Any]) -> None:
    if arguments.prompt is not None:
        prompt = flags.given_text(arguments.prompt, arguments.encoding)
    else:
        prompt = flags.given_text("-", arguments.encoding) if flags.input_is_piped() else ""
        if "\n" in prompt:
            notices.warning("Taking standard input as one prompt; --input - takes one a line.")
    runtime = flags.load_model(arguments)
    runtime.require("generate")
    completion = Completion(runtime, arguments.prefix + prompt, options)
    inputs = ["-"] if arguments.prompt in (None, "-") else []
    with Report(arguments.json, arguments.output, inputs) as report:
        completion.show(report)


def each_record(
    arguments: Namespace,
    runtime: "Runtime",
    options: Mapping[str, Any],
    source: Source,
    prompt_of: Callable[[list[Text]], object],
) -> None:
    """`prompt_of` makes a prompt, or an error, of a record's texts."""
    runtime.require("generate")
    format = output_format(arguments.output, source, arguments.json)
    thinks = knows_thinking(runtime.tokenizer.chat_template or "")
    names = _field_names(format, runtime.options(options), thinks)

    def work(first: int, records: Iterator[Record]) -> Outcomes[Generation]:
        prompts = (prompt_of(each.texts) if any(each.texts) else NO_WORK for each in records)
        return runtime.generate_each(prompts, options, first)

    batch: Batch[Generation] = Batch(source, work, arguments.on_error)
    tokens, reasons = 0, Counter[str]()
    with (
        open_writer(arguments, source, names) as writer,
        closing(batch.results(show_progress=not writer.is_terminal)) as results,
    ):
        for record, generation in results:
            if generation is None:
                writer.write(record, {} if record.error or any(record.texts) else {"text": ""})
                continue
            writer.write(record, _fields(generation, names))
            tokens += sum(len(each.token_ids) for each in generation.hypotheses)
            reasons[generation.finish_reason] += 1
    notes = {"length": "ended by length (see --max-new-tokens)", "blocked": _BLOCKED}
    counts = [f"{reasons[reason]:,} {note}" for reason, note in notes.items() if reasons[reason]]
    summary = batch.summary(tokens) + _per_step(runtime.scheduler.stats.tokens_per_step())
    remark("; ".join([summary, *counts]))


class Completion:
    """Of one prompt. `text` is what has been shown of the best sequence, even after Ctrl-C."""

    def __init__(
        self,
        runtime: "Runtime",
        prompt: object,
        options: Mapping[str, Any],
        body: list[int] | None = None,
    ) -> None:
        """`body` has the prompt's tokens, if they are known."""
        self._runtime = runtime
        self._request = runtime.request(prompt, options, body=body)
        self._chose_seed = "seed" not in options
        self.text = ""

    def show(self, report: Report) -> None:
        request, started = self._request, perf_counter()
        before = replace(stats := self._runtime.scheduler.stats)
        streams = report.format == "lines" and request.options.num_return_sequences == 1
        tokens, reasons = self._stream(report) if streams else self._all_at_once(report)
        notes = [speed(tokens, perf_counter() - started) + _per_step(stats.tokens_per_step(before))]
        if "length" in reasons:
            full = request.max_tokens < request.options.max_new_tokens
            limit = (
                "the model's context is full" if full else f"--max-new-tokens {request.max_tokens}"
            )
            notes.append(f"ended by length ({limit})")
        if "blocked" in reasons:
            notes.append(_BLOCKED)
        if self._chose_seed and request.seed is not None:
            notes.append(f"--seed {request.seed} repeats it")
        remark("; ".join(notes))

    def _stream(self, report: Report) -> tuple[int, list[FinishReason | None]]:
        tokens, is_thinking = 0, False
        try:
            with closing(self._runtime.stream(self._request)) as pieces:
                for piece in pieces:
                    tokens += len(piece.token_ids)
                    if piece.reasoning:
                        aside(piece.reasoning)
                        is_thinking = True
                    if is_thinking and (piece.text or piece.finish_reason):
                        aside("", end="\n\n")
                        is_thinking = False
                    self.text += (shown := _shown(piece, follows_text=bool(self.text)))
                    report.emit(shown)
        except (KeyboardInterrupt, NextokError):
            aside("", end="\n" * is_thinking)
            if self.text:
                report.emit("\n")
            raise
        report.emit("\n")
        return tokens, [piece.finish_reason]

    def _all_at_once(self, report: Report) -> tuple[int, list[FinishReason | None]]:
        (generation,) = self._runtime.generate([self._request])
        if isinstance(generation, NextokError):
            raise generation
        self.text, hypotheses = _shown(generation), generation.hypotheses
        if report.format == "lines":
            for rank, each in enumerate(hypotheses, 1):
                report.emit(f"--- {rank} (score {each.score:.3f}) ---\n")
                if each.reasoning:
                    aside(each.reasoning, end="\n\n")
                report.emit(f"{_shown(each)}\n")
        else:
            names = _field_names(report.format, self._request.options, bool(generation.reasoning))
            report.rows([_fields(generation, names)])
        tokens = sum(len(each.token_ids) for each in hypotheses)
        return tokens, [each.finish_reason for each in hypotheses]


def _per_step(tokens: float) -> str:
    return f", {tokens:.2f} tokens a step"


def _shown(output: Hypothesis | Piece, follows_text: bool = False) -> str:
    """The text, and then a line of JSON for each tool call."""
    calls = "".join("\n" + json_text(call["function"]) for call in output.tool_calls)
    return output.text + (calls if output.text or follows_text else calls[1:])


def _field_names(format: Format, options: DecodingParams, thinks: bool) -> list[str]:
    if format == "jsonl":
        return [*_JSON_FIELDS, "reasoning", "tool_calls", "hypotheses"]
    names = ["text", *(f"text_{rank}" for rank in range(2, options.num_return_sequences + 1))]
    names += ["tool_calls"] * bool(options.callable_tools)
    if format == "lines":
        return names
    return [*names, *["reasoning"] * thinks, "finish_reason", "score", "seed"]


def _fields(generation: Generation, names: list[str]) -> dict[str, Any]:
    hypotheses = generation.hypotheses
    values = vars(generation) | {"hypotheses": [vars(each) for each in hypotheses]}
    values |= {f"text_{rank}": each.text for rank, each in enumerate(hypotheses, 1)}
    return {name: values.get(name) for name in names}  # a constraint may leave fewer beams

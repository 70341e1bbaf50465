"""`nextok score`: whole texts, each record, a table with a word a row, or several models."""

import gc
import io
import math
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from functools import partial
from itertools import chain, islice
from time import perf_counter
from typing import IO, TYPE_CHECKING, Any

from nextok import checks
from nextok.checkpoints.hub import ngram_path
from nextok.cli import flags, score_output
from nextok.cli.batch import NO_WORK, Batch, Outcomes, open_writer, prefixed
from nextok.cli.info import describe
from nextok.cli.messages import counted, flag_of, progress, remark, speed
from nextok.cli.parser import Parser, text
from nextok.errors import NextokError, notices
from nextok.files.reading import TextFile
from nextok.files.records import Record, Source, Text, named_format
from nextok.files.writing import Report, output_format
from nextok.scoring import corpus
from nextok.scoring.results import Score, covered_bytes, joined, passes_filter
from nextok.scoring.scorer import MASKINGS, Pair, ScoreParams, Scorer

if TYPE_CHECKING:  # `load_runtime` imports it while the weights are loading
    from nextok.runtime import Runtime


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("text", nargs="?", type=text, help="- is standard input")
    add("--lines", action="store_true", help="score each line by itself, not the whole text")
    for unit in "token", "word":
        summary = f"show each {unit}'s span and surprisal in bits"
        add(f"--{unit}s", action="store_true", help=summary)
    summary = "for a table with a word a row: rows alike in this column are one text (repeatable)"
    add("--group", action="append", type=text, metavar="NAME", help=summary)
    add("--max-perplexity", type=float, help="copy the records that score at most X")
    add("--entropy", action="store_true", help="show each token's or word's entropy and rank too")
    summary = "give the probability of each whole word (the default), or the sum of its tokens'"
    add("--word-correction", action=BooleanOptionalAction, help=summary)
    add("--masking", choices=MASKINGS, help="what a masked model hides at once (default: word)")

    context = parser.add_argument_group("context")
    add = context.add_argument
    add("--context", type=text, help="goes first, or is the source; not scored")
    add("--context-column", type=text, metavar="NAME", help="holds each record's own context")
    summary = "put this before the context or source, as T5's task needs; not scored"
    add("--prefix", type=text, default="", help=summary)
    summary = "between context and text, or a group's rows (default: a space between words)"
    add("--separator", type=text, help=summary)
    add(
        "--bos",
        action=BooleanOptionalAction,
        help="start from the start token (the default without a context)",
    )
    add("--eos", action=BooleanOptionalAction, help="score an end token after the text")
    add("--window", type=int, help="tokens seen at once (default: the context)")
    add("--stride", type=int, help="tokens between windows (default: half of one)")
    for name in "source_lang", "target_lang", "continue_final_message", "chat_template_kwargs":
        flags.add_decoding_flag(context, name)
    flags.add_json_flag(parser)
    flags.add_model_flags(parser, several=True)
    flags.add_file_flags(parser, several_columns=True)


def run(arguments: Namespace) -> None:
    _check(arguments)
    inputs = _Inputs(arguments)
    flags.check_files(arguments, arguments.text)
    if len(arguments.model or ()) > 1:
        _compare_models(arguments, inputs)
        return
    arguments.model = arguments.model[0] if arguments.model else None
    if arguments.group:
        _score_groups(arguments, inputs)
    elif inputs.by_record:
        _score_records(arguments, inputs)
    else:
        _score_texts(arguments, inputs)


def _given(arguments: Namespace, *names: str) -> list[str]:
    return [flag_of(name) for name in names if getattr(arguments, name) not in (None, False)]


def _check(arguments: Namespace) -> None:
    given = partial(_given, arguments)
    at_least_1 = checks.number("a finite number of at least 1", lambda value: 1 <= value < math.inf)
    checks.optional(at_least_1, "max_perplexity", arguments.max_perplexity)
    views = given("tokens", "words", "group", "max_perplexity")
    for rivals in views, given("context", "context_column"):
        if len(rivals) > 1:
            raise NextokError(f"{rivals[1]} cannot go with {rivals[0]}; choose one.")
    if len(arguments.model or ()) > 1 and (single := views + given("resume")):
        raise NextokError(
            f"Several models give one table of totals; use {single[0]} with one model at a time."
        )
    if arguments.entropy and not given("tokens", "words", "group"):
        raise NextokError("--entropy is of tokens or words; add --tokens, --words or --group.")
    for flag, values in ("--input", arguments.input or []), ("--column", arguments.column or []):
        if twice := [value for value in values if values.count(value) > 1]:
            raise NextokError(f"{flag} names {twice[0]!r} twice; name it once.")
    output_format(arguments.output, None)


def _scorer(arguments: Namespace, runtime: "Runtime") -> Scorer:
    settings = {each.name: getattr(arguments, each.name) for each in fields(ScoreParams)}
    settings |= flags.decoding_options(arguments)
    if not (arguments.words or arguments.group):  # nobody would see it
        settings["word_correction"] = False
    return runtime.scorer(**settings)


class _Inputs:
    """The TEXT, the files or standard input, to be scored whole or by record."""

    def __init__(self, arguments: Namespace) -> None:
        if arguments.input and arguments.text is not None:
            raise NextokError("Give a TEXT or --input, not both; --context goes before each text.")
        if not arguments.input and arguments.text is None and not flags.input_is_piped():
            raise NextokError("There is nothing to score; give a TEXT, or a file with --input.")
        self._arguments, self._encoding = arguments, arguments.encoding
        self._streams: dict[str, IO[bytes]] = {}  # which stand in for some of the paths
        self.typed: str | None = None if arguments.text == "-" else arguments.text
        self.files = self.paths = arguments.input or ["-"]  # an output must spare the `files`
        if self.typed is not None:
            self.files, self.paths, self._encoding = [], ["TEXT"], "utf-8"
            self._streams["TEXT"] = io.BytesIO(self.typed.encode())
        asked = _given(arguments, "lines", "column", "context_column", "group", "max_perplexity")
        self.by_record = bool(asked) or any(map(named_format, self.paths))
        if not self.by_record and (arguments.resume or arguments.on_error == "skip"):
            raise NextokError("--resume and --on-error work record by record; add --lines.")

    def open_file(self, path: str) -> TextFile:
        return TextFile(path, self._encoding, self._rewound().get(path))

    def open_records(self) -> Source:
        return Source(
            *self.paths,
            encoding=self._encoding,
            columns=self._arguments.column or (),
            context_column=self._arguments.context_column,
            group_columns=self._arguments.group or (),
            streams=self._rewound(),
        )

    def context(self, record: Record | None = None) -> Text | NextokError | None:
        arguments = self._arguments
        context = (record and record.context) or arguments.context
        if context is None and arguments.context_column is None and not arguments.prefix:
            return None
        return prefixed(arguments.prefix, context or "")

    def parts(self, scorer: Scorer, file: TextFile, bar: bool) -> Generator[Score, None, None]:
        """The scores of the consecutive parts of a whole text."""
        if self.typed is not None:  # exactly as typed, whereas a file's line ends are normalised
            yield from scorer.parts(iter([self.typed]), self.context())
            return
        # The last line end is left out, since editors differ on whether a file has one.
        blocks = enumerate(file.checked())
        pieces = ("\n" * bool(index) + block.removesuffix("\n") for index, block in blocks)
        tokens = position = 0
        with progress(file.total_bytes, "token", bar) as advance:
            for part in scorer.parts(pieces, self.context()):
                yield part
                tokens, position = tokens + part.count, position + covered_bytes(part)
                advance(min(position, file.bytes_read), tokens)

    def batch(self, scorer: Scorer, source: Source) -> Batch[list[Score]]:
        """Gives each record a score for each of its columns."""
        if self.context() is None:  # a model that needs a source is refused once, not each time
            for probe in scorer.each([("", None)]):
                if isinstance(probe, NextokError):
                    raise probe
        filters = self._arguments.max_perplexity is not None

        def pairs(record: Record) -> list[Pair | NextokError]:
            context = NO_WORK if record.error else self.context(record)
            if isinstance(context, NextokError):
                return [context] * len(record.texts)
            texts = map(corpus.without_padding, record.texts) if filters else record.texts
            return [(each, context) for each in texts]

        def work(_: int, records: Iterator[Record]) -> Outcomes[list[Score]]:
            with closing(scorer.each(chain.from_iterable(map(pairs, records)))) as outcomes:
                while own := list(islice(outcomes, len(source.columns))):
                    scores = [each for each in own if isinstance(each, Score)]
                    yield next((each for each in own if isinstance(each, NextokError)), scores)

        return Batch(source, work, self._arguments.on_error)

    @contextmanager
    def rereadable(self) -> Iterator[None]:
        """Keeps a copy of each pipe meanwhile."""
        from tempfile import TemporaryFile

        with ExitStack() as exits:
            for path in self.files:
                with self.open_file(path) as file:
                    try:
                        if path == "-" or file.total_bytes is None:
                            self._streams[path] = copy = exits.enter_context(TemporaryFile())
                            copy.writelines(file.chunks())
                            copy.flush()
                    except OSError as error:
                        raise NextokError(
                            f"Cannot keep a copy of {file.name} for each model to read "
                            f"({error.strerror}); name a file with --input."
                        ) from None
            yield

    def _rewound(self) -> dict[str, IO[bytes]]:
        for stream in self._streams.values():
            stream.seek(0)
        return self._streams


def _score_texts(arguments: Namespace, inputs: _Inputs) -> None:
    with ExitStack() as exits:
        files = [exits.enter_context(inputs.open_file(path)) for path in inputs.paths]
        scorer = _scorer(arguments, flags.load_model(arguments))
        report = Report(arguments.json, arguments.output, inputs.files, several=len(files) > 1)
        view = score_output.TextView(
            exits.enter_context(report), arguments, in_place=inputs.typed is None
        )
        if not any(file.head() for file in files):
            report.spare()
        for file in files:
            with closing(inputs.parts(scorer, file, bar=not view.shows_progress)) as parts:
                total = view.show(parts, {"file": file.name} if len(files) > 1 else {})
            if total.pseudo:
                notices.warning(score_output.PSEUDO)
            elif not total.count:
                cause = "the text is empty, or one token with nothing before"
                notices.warning("No token was scored: %s.", cause)


def _score_records(arguments: Namespace, inputs: _Inputs) -> None:
    limit, kept = arguments.max_perplexity, 0
    with inputs.open_records() as source:
        batch = inputs.batch(_scorer(arguments, flags.load_model(arguments)), source)
        format = output_format(arguments.output, source, arguments.json)
        view = score_output.RecordView(arguments, source.columns, format)
        totals = [joined([], detail=False)] * len(source.columns)
        with (
            open_writer(arguments, source, view.names, several_rows=bool(view.unit)) as writer,
            closing(batch.results(show_progress=not writer.is_terminal)) as results,
        ):
            view.begin(writer)
            for record, scores in results:
                if scores and (not limit or all(passes_filter(s, limit) for s in scores)):
                    view.show(record, scores)
                    kept += 1
                else:
                    writer.skip(record)
                if scores:
                    totals = [joined(two, detail=False) for two in zip(totals, scores, strict=True)]
    notes = [batch.summary(sum(total.count for total in totals)), *view.notes(totals)]
    remark("; ".join([*notes, f"kept {kept:,}"] if limit else notes))
    if any(total.pseudo for total in totals):
        notices.warning(score_output.PSEUDO)


def _score_groups(arguments: Namespace, inputs: _Inputs) -> None:
    names = ["logprob", "bits", *["entropy", "rank"] * arguments.entropy]
    with inputs.open_records() as source, ExitStack() as exits:
        runtime, prefixes = flags.load_model(arguments), score_output.prefixes(source.columns)
        scorer, columns = _scorer(arguments, runtime), [p + n for p in prefixes for n in names]
        writer = exits.enter_context(open_writer(arguments, source, columns))
        records, started = list(source.records), perf_counter()
        groups = corpus.grouped(records)
        results = corpus.score_groups(
            scorer, runtime.tokenizer, groups, inputs.context, arguments.separator
        )
        exits.enter_context(closing(results))
        advance = exits.enter_context(progress(len(records), "record", not writer.is_terminal))
        held: dict[int, dict[str, Any]] = {}  # the results that are not written yet, by record
        written = reached = tokens = shared = 0
        for group, outcomes in zip(groups, results, strict=True):
            held |= {record.index: {} for record in group}
            for prefix, outcome in zip(prefixes, outcomes, strict=True):
                if isinstance(outcome, NextokError):
                    if arguments.on_error != "skip":
                        raise outcome
                    notices.warning("Skipped %s: %s", counted(len(group), "record"), outcome)
                    continue
                for record, row in zip(group, outcome.rows, strict=True):
                    held[record.index] |= {prefix + name: getattr(row, name) for name in names}
                tokens, shared = tokens + outcome.whole.count, shared + outcome.shared_tokens
            # Rows are written once no group lies on both sides, so that resuming cuts none.
            reached = max(reached, group[-1].index - records[0].index + 1)
            if (done := written + len(held)) == reached:
                writer.write_group(
                    [(each, [held.pop(each.index)]) for each in records[written:done]]
                )
                written = done
            advance(done, done)
    counts = f"{counted(len(records), 'record')} in {counted(len(groups), 'group')}"
    remark(f"{counts}, {speed(tokens, perf_counter() - started)}")
    if shared:
        notices.warning("Rows share %s, each by its characters.", counted(shared, "token"))
    if runtime.kind == "masked":
        notices.warning(score_output.PSEUDO)


def _compare_models(arguments: Namespace, inputs: _Inputs) -> None:
    with inputs.rereadable():
        # A misspelt last name must not waste the others' work, nor an ARPA file be read twice.
        kinds = [
            "n-gram" if ngram_path(name) else describe(name, arguments.revision)["kind"]
            for name in arguments.model
        ]
        scores_ends = {kind in ("n-gram", "encoder-decoder") for kind in kinds}
        if inputs.by_record and arguments.eos is None and len(scores_ends) > 1:
            arguments.eos = False  # so that all pay for the same text
        with Report(arguments.json, arguments.output, inputs.files, several=True) as report:
            totals = [
                (name, joined(_all_scores(arguments, inputs, name), detail=False))
                for name in arguments.model
            ]
            if not any(total.count for _, total in totals):
                report.spare()
            score_output.show_ranking(totals, report)
    if "masked" in kinds:
        notices.warning(score_output.PSEUDO)


def _all_scores(arguments: Namespace, inputs: _Inputs, name: str) -> Iterator[Score]:
    gc.collect()  # one model in memory at a time
    try:
        scorer = _scorer(arguments, flags.load_model(arguments, name))
        if inputs.by_record:
            with (
                inputs.open_records() as source,
                closing(inputs.batch(scorer, source).results(show_progress=True)) as results,
            ):
                yield from (each for _, scores in results for each in scores or ())
        else:
            for path in inputs.paths:
                with inputs.open_file(path) as file:
                    yield joined(inputs.parts(scorer, file, bar=True), detail=False)
    except NextokError as error:
        raise error.prefixed(f"With {name}: ") from None

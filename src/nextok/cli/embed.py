"""`nextok embed`: a vector for a text, or for each record of a file."""

from argparse import BooleanOptionalAction, Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from nextok.cli import flags
from nextok.cli.batch import Batch, Outcomes, open_writer, prefixed
from nextok.cli.messages import remark
from nextok.cli.parser import Parser, text
from nextok.embedding import POOLINGS, Embedder
from nextok.engines.protocol import Floats
from nextok.errors import NextokError
from nextok.files.output import is_one_of, json_text
from nextok.files.records import Record, Source
from nextok.files.saving import InUse, keep_beside, move, staging
from nextok.files.writing import Report, no_results, output_format
from nextok.runtime import raising

DEFAULT_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("text", nargs="?", type=text, help="- is all of standard input")
    summary = "auto, the default, follows the model's sentence-transformers files"
    add("--pooling", choices=POOLINGS, default="auto", help=summary)
    add("--normalize", action=BooleanOptionalAction, help="scale each vector to length 1")
    add("--prefix", type=text, default="", help='put this before each text, as in "query: "')
    for name in "truncate", "source_lang":
        flags.add_decoding_flag(parser, name)
    flags.add_json_flag(parser)
    flags.add_model_flags(parser, default=DEFAULT_MODEL)
    flags.add_file_flags(parser, outputs=".npy, .jsonl, .json, .txt, .csv or .tsv")


def run(arguments: Namespace) -> None:
    arguments.model = DEFAULT_MODEL if arguments.model is None else arguments.model
    as_array = (arguments.output or "").lower().endswith(".npy")
    if not as_array:
        output_format(arguments.output, None)  # refuses a bad extension before the model is loaded
    flags.check_files(arguments, arguments.text)
    if (arguments.text is None) == (not arguments.input) and not (
        arguments.text is None and flags.input_is_piped()
    ):
        raise NextokError("Give either a TEXT or --input.")
    if as_array and arguments.resume:
        raise NextokError("A .npy file is written whole or not at all; use .jsonl for --resume.")
    if arguments.text is not None:
        _one_text(arguments, as_array)
        return
    paths, columns = (
        arguments.input or ["-"],
        [] if arguments.column is None else [arguments.column],
    )
    if as_array and is_one_of(arguments.output, paths):
        raise NextokError(
            f"The output ({arguments.output}) is the input file; choose another name."
        )
    with Source(*paths, encoding=arguments.encoding, columns=columns) as source:
        _each_record(arguments, source, as_array)


def _embedder(arguments: Namespace) -> Embedder:
    options = flags.decoding_options(arguments)
    return Embedder(flags.load_model(arguments), arguments.pooling, arguments.normalize, options)


def _one_text(arguments: Namespace, as_array: bool) -> None:
    if arguments.column is not None or arguments.resume or arguments.on_error:
        raise NextokError("--column, --resume and --on-error are for files; name one with --input.")
    given = arguments.prefix + flags.given_text(arguments.text, arguments.encoding)
    (vector,) = raising(_embedder(arguments).each([given]))
    if as_array:
        _save_array(Path(arguments.output), [vector])
        return
    with Report(arguments.json, arguments.output, ["-"] * (arguments.text == "-")) as report:
        if report.format == "lines":
            report.emit(json_text(_figures(vector)) + "\n")
        else:
            report.rows([{"embedding": _figures(vector)}])


def _each_record(arguments: Namespace, source: Source, as_array: bool) -> None:
    embedder = _embedder(arguments)

    def work(first: int, records: Iterator[Record]) -> Outcomes[Floats]:
        texts = (each.error or prefixed(arguments.prefix, each.texts[0]) for each in records)
        return embedder.each(texts)

    batch: Batch[Floats] = Batch(source, work, arguments.on_error)
    if as_array:
        with closing(batch.results(show_progress=True)) as results:
            _save_array(Path(arguments.output), (vector for _, vector in results))
    else:
        with (
            open_writer(arguments, source, ["embedding"]) as writer,
            closing(batch.results(show_progress=not writer.is_terminal)) as results,
        ):
            for record, vector in results:
                writer.write(record, {} if vector is None else {"embedding": _figures(vector)})
    remark(batch.summary(embedder.tokens))


def _figures(vector: Floats) -> list[float]:
    """With the fewest digits that give the same float32."""
    return [*map(float, vector.astype(str))]


def _save_array(path: Path, vectors: Iterable[Floats | None]) -> None:
    """A row for each, as they come. A skipped record's is NaN, so that the rows stay in step."""

    def header(rows: int, width: int) -> None:  # it leaves room for any number of rows
        layout = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
        np.lib.format.write_array_header_1_0(file, layout)

    try:
        with staging(path, ".embed") as new:
            with new.open("wb") as file:
                rows = written = width = 0
                for rows, vector in enumerate(vectors, 1):
                    if vector is not None:
                        if not written:
                            header(0, width := len(vector))
                        file.write(np.full((rows - 1 - written, width), np.nan, "<f4").tobytes())
                        file.write(vector.astype("<f4").tobytes())
                        written = rows
                file.write(np.full((rows - written, width), np.nan, "<f4").tobytes())
                file.seek(0)
                header(rows, width)
            if not rows and path.is_file() and path.stat().st_size:
                raise no_results(path)
            try:
                move(new, path)
            except InUse:
                raise keep_beside(new, path) from None
    except OSError as error:
        raise NextokError(
            f"Cannot write {path} ({error.strerror}); choose another place."
        ) from None

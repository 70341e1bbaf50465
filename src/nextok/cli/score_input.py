"""What `score` is to read, and its way through a model."""

import io
import re
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, fields
from itertools import chain, islice
from typing import IO, Any

from nextok.cli.batches import NO_WORK, Batch, prefixed
from nextok.cli.flags import load_model
from nextok.cli.progress import progress
from nextok.errors import NextokError
from nextok.files.reading import TextFile
from nextok.files.records import Record, Source, Text
from nextok.scoring.calls import ScoreCall, ScoreParams
from nextok.scoring.results import Score


@dataclass(frozen=True)
class ScoreInput:
    arguments: Namespace
    paths: list[str]  # or what to call the text
    text: str | None  # from the command line
    by_record: bool
    copies: dict[str, IO[bytes]] = field(default_factory=dict)  # of pipes, to read them again

    @property
    def inputs(self) -> list[str]:
        """The files that an output must spare."""
        return self.paths if self.text is None else []

    def open_file(self, path: str) -> TextFile:
        return TextFile(path, self._encoding, self._streams().get(path))

    def open_records(self) -> Source:
        return Source(
            *self.paths,
            encoding=self._encoding,
            columns=self.arguments.column or (),
            context_column=self.arguments.context_column,
            group_columns=self.arguments.group or (),
            streams=self._streams(),
        )

    def parts(
        self, call: ScoreCall, file: TextFile, show_progress: bool
    ) -> Generator[Score, None, None]:
        """The scores of the consecutive parts of the whole text."""
        context = self.arguments.context
        if self.arguments.prefix:
            context = self.arguments.prefix + (context or "")
        if self.text is not None:  # exactly as typed, whereas a file's line ends are normalised
            yield from call.parts(iter([self.text]), context)
            return
        tokens = position = 0
        with progress(file.total_bytes, "token", show_progress) as advance:
            for part in call.parts(_without_last_line_end(file.checked()), context):
                yield part
                tokens, position = tokens + part.count, position + part._bytes
                advance(min(position, file.bytes_read), tokens)

    def batch(self, call: ScoreCall, source: Source) -> Batch[list[Score]]:
        """Gives each record a score for each of its texts."""
        prefix, shared = self.arguments.prefix, self.arguments.context
        if self.arguments.context_column is not None or prefix:
            shared = shared or ""
        if shared is None:  # a model that needs a source is refused once, not for every record
            for probe in call.each([("", None)]):
                if isinstance(probe, NextokError):
                    raise probe

        def pairs(record: Record) -> list[tuple[object, object] | NextokError]:
            context = record.context or shared
            context = prefixed(prefix, context) if prefix else context
            if record.error:
                return [NO_WORK] * len(record.texts)
            if isinstance(context, NextokError):
                return [context] * len(record.texts)
            filters = self.arguments.max_perplexity is not None
            return [(_squeezed(text) if filters else text, context) for text in record.texts]

        def work(
            _: int, records: Iterator[Record]
        ) -> Generator[list[Score] | NextokError, None, None]:
            with closing(call.each(chain.from_iterable(map(pairs, records)))) as outcomes:
                while own := list(islice(outcomes, len(source.columns))):
                    scores = [each for each in own if isinstance(each, Score)]
                    yield next((each for each in own if isinstance(each, NextokError)), scores)

        return Batch(source, work, self.arguments.on_error)

    @property
    def _encoding(self) -> str | None:
        return self.arguments.encoding if self.text is None else "utf-8"

    def _streams(self) -> dict[str, IO[bytes]]:
        for copy in self.copies.values():
            copy.seek(0)
        return self.copies if self.text is None else {self.paths[0]: io.BytesIO(self.text.encode())}


def _without_last_line_end(blocks: Iterator[str]) -> Iterator[str]:
    """Editors differ on whether a file ends in one. Every other block does."""
    for index, block in enumerate(blocks):
        yield ("\n" if index else "") + block.removesuffix("\n")


def _squeezed(text: Text) -> Text:
    """Without blank lines and runs of spaces, which are so easy to predict that they hide junk."""
    if not isinstance(text, str):
        return text
    return re.sub(r"\s+", lambda run: "\n" if "\n" in run[0] else run[0][0], text.strip())


def score_settings(arguments: Namespace) -> dict[str, Any]:
    settings = {each.name: getattr(arguments, each.name) for each in fields(ScoreParams)}
    if arguments.unit != "words" and not arguments.group:  # nobody would see it
        settings["word_correction"] = False
    return settings


def score_call(arguments: Namespace, name: str | None = None) -> ScoreCall:
    return load_model(arguments, name).score_call(**score_settings(arguments))

"""What `score` is to read, and its way through a model."""

import io
from argparse import Namespace
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import IO

from nextok.cli.batches import NO_WORK, Batch, prefixed
from nextok.cli.flags import load_model
from nextok.cli.progress import progress
from nextok.errors import NextokError
from nextok.files.reading import TextFile
from nextok.files.records import Record, Source
from nextok.scoring.calls import ScoreCall
from nextok.scoring.results import Score


@dataclass(frozen=True)
class ScoreInput:
    arguments: Namespace
    path: str  # or what to call the text
    text: str | None  # from the command line
    by_record: bool
    copy: IO[bytes] | None = None  # of a pipe, which can be read only once

    def open_file(self) -> TextFile:
        return TextFile(self.path, self._encoding, self._stream())

    def open_records(self) -> Source:
        return Source(
            self.path,
            encoding=self._encoding,
            column=self.arguments.column,
            context_column=self.arguments.context_column,
            stream=self._stream(),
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
        with progress(file, "token", show_progress) as advance:
            for part in call.parts(_without_last_line_end(file.checked_blocks()), context):
                yield part
                tokens, position = tokens + part.count, position + part._bytes
                advance(min(position, file.bytes_read), tokens)

    def batch(self, call: ScoreCall, source: Source) -> Batch[Score]:
        prefix, shared = self.arguments.prefix, self.arguments.context
        if source.context_column is not None or prefix:
            shared = shared or ""
        if shared is None:  # a model that needs a source is refused once, not for every record
            for probe in call.each([("", None)]):
                if isinstance(probe, NextokError):
                    raise probe

        def pair(record: Record) -> tuple[object, object] | NextokError:
            if record.error:
                return NO_WORK
            context = record.context or shared
            context = prefixed(prefix, context) if prefix else context
            return context if isinstance(context, NextokError) else (record.text, context)

        def work(_: int, records: Iterator[Record]) -> Generator[Score | NextokError, None, None]:
            return call.each(map(pair, records))

        return Batch(source, work, self.arguments.on_error)

    @property
    def _encoding(self) -> str | None:
        return self.arguments.encoding if self.text is None else "utf-8"

    def _stream(self) -> IO[bytes] | None:
        if self.copy:
            self.copy.seek(0)
        return self.copy if self.text is None else io.BytesIO(self.text.encode())


def _without_last_line_end(blocks: Iterator[str]) -> Iterator[str]:
    """Editors differ on whether a file ends in one. Every other block does."""
    for index, block in enumerate(blocks):
        yield ("\n" if index else "") + block.removesuffix("\n")


def score_call(arguments: Namespace, name: str | None = None) -> ScoreCall:
    settings = {key: getattr(arguments, key) for key in ("bos", "eos", "window", "stride")}
    return load_model(arguments, name)._score_call(**settings)

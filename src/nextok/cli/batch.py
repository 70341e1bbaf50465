"""A file's records through a model: in order, in flat memory, and past bad ones if asked."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from time import perf_counter
from typing import Generic, TypeVar

from nextok import __version__
from nextok.checkpoints.hub import fingerprint
from nextok.cli.messages import counted, flag_of, progress, remark, speed
from nextok.cli.parser import FILES_READ
from nextok.errors import NextokError, notices
from nextok.files.records import Record, Source, Text
from nextok.files.writing import Writer
from nextok.loading import DEFAULT_MODEL

T = TypeVar("T")
Outcomes = Generator[T | NextokError, None, None]
# Takes the first record's index and the records, and gives one outcome for each.
Work = Callable[[int, Iterator[Record]], Outcomes[T]]

# Goes to the model for a record that needs no work. Like any error, it comes back in turn.
NO_WORK = NextokError()

# What may differ when a run is resumed. The model and the input are compared by their contents.
_INPUT_AND_MODEL = "input", "text", "prompt", "encoding", "model", "revision", FILES_READ
_FREE_FLAGS = *_INPUT_AND_MODEL, "output", "resume", "on_error", "threads", "speculate", "draft"


class Batch(Generic[T]):
    def __init__(self, source: Source, work: Work[T], on_error: str | None) -> None:
        self._source, self._work, self._skips = source, work, on_error == "skip"
        self._done = self._skipped = 0

    def results(self, show_progress: bool) -> Generator[tuple[Record, T | None], None, None]:
        """Each record and its result, which is None if it was skipped or needed no work."""
        waiting: deque[Record] = deque()
        self._started = perf_counter()
        with progress(self._source.total_bytes, "record", show_progress) as advance:
            for first in self._source.records:
                with closing(self._work(first.index, self._arrived(first, waiting))) as outcomes:
                    for outcome in outcomes:
                        record = waiting.popleft()
                        yield record, self._checked(record, outcome)
                        self._done += 1
                        advance(record.bytes_read, record.index + 1)

    def summary(self, tokens: int) -> str:
        skipped = f" ({self._skipped:,} skipped)" if self._skipped else ""
        seconds = perf_counter() - self._started
        return f"{counted(self._done, 'record')}{skipped}, {speed(tokens, seconds)}"

    def _arrived(self, first: Record, waiting: deque[Record]) -> Iterator[Record]:
        """A model batches ahead. These records end where a pipe would keep results waiting."""
        record: Record | None = first
        while record:
            waiting.append(record)
            yield record
            record = None if self._source.may_wait else next(self._source.records, None)

    def _checked(self, record: Record, outcome: T | NextokError) -> T | None:
        if record.error:
            error = record.error
        elif not isinstance(outcome, NextokError):
            return outcome
        elif outcome is NO_WORK:
            return None
        else:
            error = outcome.prefixed(f"{record.place}: ")
        if not self._skips:
            raise error
        self._skipped += 1
        notices.warning("Skipped: %s", error)
        return None


def open_writer(
    arguments: Namespace, source: Source, fields: Sequence[str], several_rows: bool = False
) -> Writer:
    """The writer for --output, which resumes only a run of this model under these flags."""
    run: dict[str, object] = {}
    if arguments.output not in (None, "-"):
        run["version of nextok"] = __version__
        run["model"] = fingerprint(arguments.model or DEFAULT_MODEL, arguments.revision)
        for name, value in vars(arguments).items():
            if name not in _FREE_FLAGS and value is not None:
                run[flag_of(name)] = value
    writer = Writer(
        arguments.output,
        source,
        fields,
        as_json=arguments.json,
        several_rows=several_rows,
        resume=arguments.resume,
        run=run,
    )
    if writer.covered:
        remark(f"Resuming after {counted(writer.covered, 'record')}, which the totals omit.")
    return writer


def prefixed(prefix: str, text: Text) -> Text | NextokError:
    if isinstance(text, str):
        return prefix + text
    if prefix:
        return NextokError("--prefix cannot go before messages or token ids; leave it out.")
    return text

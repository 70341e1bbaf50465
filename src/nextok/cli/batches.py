"""A file's records through a model: in order, in flat memory, and past bad ones if asked."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Generic, TypeVar

from nextok import __version__
from nextok.cli.messages import counted, flag_of, reworded
from nextok.cli.progress import progress
from nextok.errors import NextokError, notices
from nextok.files.records import Record, Source, Text
from nextok.files.writing import Writer
from nextok.loading import DEFAULT_MODEL

T = TypeVar("T")
# Takes the first record's index and the records, and gives one outcome for each.
Work = Callable[[int, Iterator[Record]], Generator[T | NextokError, None, None]]

# Goes to the model for a record that needs no work. Like any error, it comes back in turn.
NO_WORK = NextokError()

# The flags that may differ when a run is resumed. Model and input are compared by their contents.
_FREE_FLAGS = "input", "encoding", "model", "revision", "output", "resume", "on_error", "threads"


class Batch(Generic[T]):
    def __init__(self, source: Source, work: Work[T], on_error: str | None) -> None:
        self._source, self._work, self._skips = source, work, on_error == "skip"
        self.done = self.skipped = 0

    def results(self, show_progress: bool) -> Generator[tuple[Record, T | None], None, None]:
        """Each record and its result, which is None if it was skipped or needed no work."""
        waiting: deque[Record] = deque()
        with progress(self._source.total_bytes, "record", show_progress) as advance:
            for first in self._source.records:
                with closing(self._work(first.index, self._at_hand(first, waiting))) as outcomes:
                    for outcome in outcomes:
                        record = waiting.popleft()
                        if isinstance(outcome, NextokError) or record.error:
                            self._fail(record, outcome)
                            yield record, None
                        else:
                            yield record, outcome
                        self.done += 1
                        advance(record.bytes_read, record.index + 1)

    def summary(self) -> str:
        skipped = f" ({self.skipped:,} skipped)" if self.skipped else ""
        return counted(self.done, "record") + skipped

    def _at_hand(self, first: Record, waiting: deque[Record]) -> Iterator[Record]:
        """Models read ahead. These records end where a pipe would keep their results waiting."""
        record: Record | None = first
        while record:
            waiting.append(record)
            yield record
            record = None if self._source.may_wait else next(self._source.records, None)

    def _fail(self, record: Record, outcome: object) -> None:
        if outcome is NO_WORK and not record.error:
            return
        message = record.error or f"{record.place}: {reworded(outcome)}"
        if not self._skips:
            raise NextokError(message)
        self.skipped += 1
        notices.warning("Skipped: %s", message)


def open_writer(
    arguments: Namespace, source: Source, fields: Sequence[str], several_rows: bool = False
) -> Writer:
    """The writer for --output, which resumes only a run of this model under these flags."""
    run: dict[str, object] = {}
    if arguments.output not in (None, "-"):
        from nextok.checkpoints.hub import fingerprint

        run["version of nextok"] = __version__
        run["model"] = fingerprint(arguments.model or DEFAULT_MODEL, arguments.revision)
        for name, value in vars(arguments).items():
            if name not in _FREE_FLAGS and value is not None:
                run[flag_of(name)] = value
    return Writer(
        arguments.output,
        source,
        fields,
        as_json=arguments.json,
        several_rows=several_rows,
        resume=arguments.resume,
        run=run,
    )


def prefixed(prefix: str, text: Text) -> Text | NextokError:
    if isinstance(text, str):
        return prefix + text
    if prefix:
        return NextokError("--prefix cannot go before messages or token ids; leave it out.")
    return text

"""Where results go: a file or standard output, always as UTF-8, and how values are spelled."""

import errno
import json
import math
import os
import re
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from stat import S_ISREG
from typing import IO, Any, NamedTuple, Self

from nextok.errors import NextokError
from nextok.files.reading import StrPath

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# What a spreadsheet would compute. A signed number and a lone sign are harmless.
FORMULA = re.compile(r"\s*+(?![+-](\d++[.,]?\d*+|[.,]\d++)([eE][+-]?\d+)?\Z)[=+@-].", re.DOTALL)
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"


def harmless(text: str) -> str:
    """The text with whatever could drive a terminal escaped, in a way that keeps JSON valid."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def encode(text: str) -> bytes:
    # A lone surrogate in a column that is only passed through becomes its JSON escape again.
    return text.encode(errors="backslashreplace")


def json_text(value: Any) -> str:
    """Strict JSON, with null for a figure that is not finite."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=lambda v: v.tolist())
    except ValueError:  # a figure is not finite: rare enough to pay for a second pass
        lenient = json.dumps(value, default=lambda v: v.tolist())
        return json.dumps(json.loads(lenient, parse_constant=lambda _: None), ensure_ascii=False)


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)  # as JSON spells it, many times sooner
    return "" if (text := json_text(value)) == "null" else text


def table_row(values: Iterable[Any], delimiter: str) -> str:
    """One row, with its line end. Text stays text in a spreadsheet, and figures stay figures."""
    cells = []
    for value in values:
        cell = cell_text(value)
        if isinstance(value, str):
            cell = "'" + cell if FORMULA.match(cell) else cell
        elif delimiter == ";" and not isinstance(value, list | dict):
            cell = cell.replace(".", ",")  # semicolons come from a locale with decimal commas
        # Before Python 3.13, csv.writer leaves a CR unquoted when rows end in LF.
        needs_quotes = delimiter in cell or '"' in cell or "\n" in cell or "\r" in cell
        cells.append('"' + cell.replace('"', '""') + '"' if needs_quotes else cell)
    return (delimiter.join(cells) or '""') + "\n"  # many readers pass over a blank line


def is_one_of(output: StrPath | None, paths: Iterable[StrPath]) -> bool:
    """Whether an output is one of these files, under any name. `-` is the standard stream."""
    for path in paths:
        with suppress(OSError, ValueError, AttributeError):  # absent, closed or in memory
            written = os.stat(output if output and output != "-" else sys.stdout.fileno())  # noqa: PTH116
            read = os.stat(sys.stdin.fileno() if path == "-" else path)  # noqa: PTH116
            if S_ISREG(read.st_mode) and os.path.samestat(written, read):
                return True
    return False


class Position(NamedTuple):
    offset: int = 0  # in the file
    length: int = 0  # of the text in bytes, which differs in a .gz file
    checksum: int = 0  # of the text


class Output:
    """None or `-` is standard output. A file is locked, and keeps its content until a first write.

    One that is named `.gz` is compressed, and can be continued from the end of any write.
    """

    _when_full = "make room and run again"

    def __init__(self, path: StrPath | None = None, inputs: Iterable[StrPath] = ()) -> None:
        self.path = None if path is None or os.fspath(path) == "-" else Path(path)
        self.name = str(self.path or "standard output")
        if is_one_of(path, inputs):
            raise NextokError(f"The output ({self.name}) is the input file; choose another name.")
        self.position, self.started, self.is_file = Position(), False, False
        self._deflate = zlib.compressobj(wbits=-15) if self.name.lower().endswith(".gz") else None
        self._exits = ExitStack()
        with self._opening():
            self._stream = self._open()
        self.is_terminal = self._stream.isatty()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        # After a failure, that is the one to report.
        with suppress(OSError, NextokError) if failure else self._writing(), self._exits:
            self._abandon() if failure else self._finish()

    def emit(self, text: str) -> None:
        """Write and flush."""
        offset, length, crc = self.position
        data = written = encode(harmless(text) if self.is_terminal else text)
        if self._deflate and (data or not offset):
            written = b"" if offset else _GZIP_HEADER
            written += self._deflate.compress(data) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
        with self._writing():
            if not self.started and self.is_file:
                self._stream.truncate(offset)
            self.started = True
            self._stream.write(written)
            self._stream.flush()
        self.position = Position(offset + len(written), length + len(data), zlib.crc32(data, crc))

    def _finish(self) -> None:
        self.emit("")
        self._end_gzip()

    def _abandon(self) -> None:
        self._end_gzip()

    def _end_gzip(self) -> None:
        offset, length, crc = self.position
        if self._deflate and self.started and offset:
            if self.is_file:  # Ctrl-C may have come in the middle of a write
                self._stream.truncate(offset)
            self._stream.write(b"\x03\0" + struct.pack("<II", crc, length % 2**32))  # a last block
            self._stream.flush()

    def _open(self) -> IO[bytes]:
        if self.path is None or is_one_of(None, [self.path]):  # as in `-o /dev/stdout >> log`
            if sys.stdout is None:
                raise NextokError("Standard output is closed; name a file with --output.")
            sys.stdout.flush()
            return sys.stdout.buffer
        if self.path.is_file() or not self.path.exists():
            from filelock import FileLock

            self.is_file, real = True, self.path.resolve()
            real.parent.stat()  # the lock would create a missing folder
            lock = real.with_name(f".{real.name}.lock")
            with suppress(NotImplementedError):  # some cluster file systems have no locks
                self._exits.enter_context(FileLock(lock).acquire(blocking=False))
            if os.name == "posix":  # on Windows, releasing it removes it
                self._exits.callback(lock.unlink, missing_ok=True)
        return self._exits.enter_context(self.path.open("ab"))

    @contextmanager
    def _opening(self) -> Iterator[None]:
        """Lets go of the file if the block fails."""
        with self._writing(), ExitStack() as undo:
            undo.push(self._exits)
            yield
            undo.pop_all()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # the reader has had enough, which is no fault
            raise
        except OSError as error:
            if sys.platform == "win32" and error.errno == errno.EINVAL and not self.path:
                raise BrokenPipeError from None  # as Windows reports it
            cause, remedy = error.strerror or error, "check the path, its folder and permissions"
            if hasattr(error, "lock_file"):
                cause, remedy = "another run is writing it", "wait for that, or choose another name"
            elif self.started:
                remedy = f"what was written is kept, so {self._when_full}"
            elif sys.platform == "win32" and isinstance(error, PermissionError):
                remedy = f"close any program that has it open, or {remedy}"
            raise NextokError(f"Cannot write {self.name} ({cause}); {remedy}.") from None

"""Where results go: a file or standard output, always as UTF-8."""

import os
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn, Self

from nextok.errors import NextokError
from nextok.files.reading import StrPath, TextFile

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """The text with whatever could drive a terminal escaped, in a way that keeps JSON valid."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def encode(text: str) -> bytes:
    # A lone surrogate in a column that is only passed through becomes its JSON escape again.
    return text.encode(errors="backslashreplace")


class Output:
    """None or `-` is standard output. A file keeps its old content until the first write."""

    _when_full = "make room and run again"

    def __init__(self, path: StrPath | None = None, read_from: TextFile | None = None) -> None:
        self._path = None if path is None or os.fspath(path) == "-" else Path(path)
        self.name = str(self._path or "standard output")
        self._header = b""
        self._kept = 0  # bytes of the old content
        self._started = False
        try:
            self._stream = self._open()
        except OSError as error:
            self._fail(error)
        self.is_terminal = self._stream.isatty()
        self._is_file = False
        with suppress(OSError):  # a stream in memory
            status = os.fstat(self._stream.fileno())
            self._is_file = stat.S_ISREG(status.st_mode) and self._path is not None
            if read_from and read_from.status and os.path.samestat(status, read_from.status):
                self._release()
                raise NextokError(
                    f"The output ({self.name}) is the input file; choose another name."
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is None:
            self.close()
        else:
            self._release()

    def emit(self, text: str) -> None:
        """Write and flush."""
        try:
            if not self._started:
                self._started = True
                if self._is_file:
                    self._stream.truncate(self._kept)
                if not self._kept:
                    self._stream.write(self._spell(self._header.decode()))
            self._stream.write(self._spell(text))
            self._stream.flush()
        except OSError as error:
            self._fail(error)

    def close(self) -> None:
        try:
            if not self._started:
                self.emit("")
            if self._path is not None:
                self._stream.close()
        except OSError as error:
            self._fail(error)
        finally:
            self._release()

    def _spell(self, text: str) -> bytes:
        return encode(harmless(text) if self.is_terminal else text)

    def _open(self) -> IO[bytes]:
        if self._path is not None:
            return self._path.open("ab")
        if sys.stdout is None:
            raise NextokError("Standard output is closed; name a file with --output.")
        sys.stdout.flush()
        return sys.stdout.buffer

    def _release(self) -> None:
        if self._path is not None:
            with suppress(OSError):  # the first failure is the one to report
                self._stream.close()

    def _fail(self, error: OSError) -> NoReturn:
        if isinstance(error, BrokenPipeError):  # the reader has had enough, which is no fault
            raise error
        remedy = "check the path, that its folder exists and that you may write there"
        if self._started:
            remedy = f"what was written is kept, so {self._when_full}"
        cause = error.strerror or error
        raise NextokError(f"Cannot write {self.name} ({cause}); {remedy}.") from None

"""The one reader: a file or standard input, in any usual encoding, as lines of text."""

import codecs
import io
import os
import select
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, Any, Self

from nextok.errors import NextokError, notices
from nextok.files.charsets import guess_encoding, guess_wide_encoding, is_binary

StrPath = str | os.PathLike[str]

# Stands before the escape of each undecodable byte. It is a lone surrogate, which no text holds.
BAD_BYTE = "\udcff"

_CHUNK = 1 << 18
_BYTE_ORDER_MARKS = {  # longest first: UTF-32's begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MARK_BAD_BYTES = "nextok.mark"


def read_lines(path: StrPath, encoding: str | None = None) -> Iterator[str]:
    """The lines of a file, or of standard input for `-`, without their ends."""
    with TextFile(path, encoding) as file:
        for block in file.checked_blocks():
            yield from _split(block)


def read_text(path: StrPath, encoding: str | None = None) -> str:
    """A whole file, or standard input for `-`, with every line end as a line feed."""
    with TextFile(path, encoding) as file:
        return "".join(file.checked_blocks())


class TextFile:
    """An open input, to be read once. Its encoding is settled by the first bytes beyond ASCII.

    Given a `stream`, it reads that, and `path` only names it.
    """

    def __init__(
        self, path: StrPath, encoding: str | None = None, stream: IO[bytes] | None = None
    ) -> None:
        self.encoding = None if encoding is None else _known_encoding(encoding)
        self.bytes_read = 0
        self.total_bytes: int | None = None
        self.status: os.stat_result | None = None  # of a regular file only
        self.may_wait = False  # every line that a pipe has delivered has been taken
        self._exits = ExitStack()
        piped = os.fspath(path) == "-"
        self.name = "standard input" if piped else os.fspath(path)
        self._stream = _Counted(stream or (_standard_input() if piped else self._open(Path(path))))
        try:
            status = os.fstat(self._stream.raw.fileno())
        except OSError:  # a stream in memory
            return
        if stat.S_ISREG(status.st_mode):
            self.status, self.total_bytes = status, status.st_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._exits.close()

    def checked_blocks(self) -> Iterator[str]:
        """Runs of whole lines, up to the first line that cannot be decoded, which is an error."""
        lines_before = 0
        for block in self._blocks():
            if (bad := block.find(BAD_BYTE)) >= 0:
                if good := block[: block.rfind("\n", 0, bad) + 1]:
                    yield good
                raise NextokError(self.undecodable(lines_before + good.count("\n") + 1))
            lines_before += block.count("\n")
            self.bytes_read = self._stream.count
            yield block

    def copy_to(self, other: IO[bytes]) -> None:
        """Pass the bytes on undecoded, for a pipe that must be read several times."""
        other.writelines(self._chunks())

    def marked_lines(self) -> Iterator[str]:
        """Every line, with `BAD_BYTE` in the undecodable ones. Keeps `bytes_read` up to date."""
        for block in self._blocks():
            lines = _split(block)
            start, size = self.bytes_read, self._stream.count - self.bytes_read
            for done, line in enumerate(lines, 1):
                self.bytes_read = start + size * done // len(lines)
                self.may_wait = done == len(lines) and not self.status
                yield line
        self.bytes_read = self._stream.count

    def undecodable(self, line: int) -> str:
        encoding = (self.encoding or "utf-8").removesuffix("-sig").upper()
        return (
            f"{self.name}, line {line} is not valid {encoding}; "
            "repair the line, or name the file's encoding with --encoding."
        )

    def _open(self, path: Path) -> IO[bytes]:
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where this answers no)
            raise NextokError(f"{self.name} is a folder; name a file in it.")
        try:
            return self._exits.enter_context(path.open("rb", buffering=0))
        except FileNotFoundError:
            raise NextokError(f"{self.name} does not exist; check the path.") from None
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> NextokError:
        cause = getattr(error, "strerror", None) or error
        return NextokError(f"Cannot read {self.name} ({cause}); check the path and permissions.")

    def _blocks(self) -> Iterator[str]:
        chunks = self._chunks()
        head = next(chunks, b"")
        while any(mark.startswith(head) and mark != head for mark in _BYTE_ORDER_MARKS):
            if not (more := next(chunks, b"")):
                break
            head += more
        self._examine(head)
        chunks = chain([head], chunks)
        return _whole_lines(
            _decode(chunks, self.encoding) if self.encoding else self._decode_unknown(chunks)
        )

    def _chunks(self) -> Iterator[bytes]:
        """Bytes as soon as they arrive, unpacked if they are gzip."""
        stream = io.BufferedReader(self._stream)
        try:
            start = stream.peek(2)[:2]
            if start in (b"\x1f\x8b", b"\x1f"):  # a pipe may deliver one byte alone
                yield from self._unpack(stream)
            elif start:
                if self.status:
                    yield stream.read(_CHUNK)  # a full sample for guessing the encoding
                yield from iter(lambda: stream.read1(_CHUNK), b"")
        except OSError as error:
            raise self._unreadable(error) from None

    def _unpack(self, stream: io.BufferedIOBase) -> Iterator[bytes]:
        import gzip
        import zlib

        try:
            with gzip.GzipFile(fileobj=stream, mode="rb") as archive:
                yield from iter(lambda: archive.read1(_CHUNK), b"")
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise NextokError(
                f"{self.name} is a truncated or damaged gzip file; copy or download it again."
            ) from None

    def _examine(self, head: bytes) -> None:
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if head.startswith(mark):
                self.encoding = encoding
                return
        if self.encoding in ("utf-16", "utf-32"):  # Python's decoders insist on a mark
            big_endian = guess_wide_encoding(head) == f"{self.encoding}-be"
            self.encoding += "-be" if big_endian else "-le"
        if self.encoding:
            return
        if b"\0" in head and (wide := guess_wide_encoding(head)):
            self._adopt(wide)
        elif is_binary(head):
            raise NextokError(
                f"{self.name} is a binary file; save it as plain text, CSV or JSON Lines, "
                "or if it is text, name its encoding with --encoding."
            )

    def _adopt(self, encoding: str) -> None:
        self.encoding = encoding
        if encoding != "utf-8":
            notices.warning(
                "%s is not UTF-8, and is read as %s; if that is wrong, pass --encoding.",
                self.name,
                {"cp950": "Big5", "cp1252": "Windows-1252"}.get(encoding, encoding.upper()),
            )

    def _decode_unknown(self, chunks: Iterator[bytes]) -> Iterator[str]:
        """Pass ASCII through, then guess from the lines at hand, never waiting for more."""
        unfinished: list[bytes] = []
        for chunk in chunks:
            end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            if not end:
                unfinished.append(chunk)
                continue
            block, unfinished = b"".join([*unfinished, chunk[:end]]), [chunk[end:]]
            if not block.isascii():
                break
            yield block.decode("ascii")
        else:
            block, unfinished, chunks = b"".join(unfinished), [], iter(())
        encoding = guess_encoding(block)
        self._adopt(encoding)
        yield from _decode(chain([block], unfinished, chunks), encoding)


class _Counted(io.RawIOBase):
    """Counts the bytes taken from a stream, and leaves closing it to its owner."""

    def __init__(self, raw: IO[bytes]) -> None:
        self.raw = raw
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while (data := self.raw.read(len(buffer))) is None:  # a non-blocking pipe, empty for now
            select.select([self.raw], [], [])
        buffer[: len(data)] = data
        self.count += len(data)
        return len(data)


def _standard_input() -> IO[bytes]:
    if sys.stdin is None:
        raise NextokError("Standard input is closed; name a file instead of -.")
    # Unbuffered, so that a read returns what has arrived.
    return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)


def _known_encoding(name: str) -> str:
    try:
        b"\n".decode(name, _MARK_BAD_BYTES)  # also refuses codecs such as base64
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise NextokError(
            f"--encoding {name!r} is not a text encoding; "
            "use a name such as utf-8, utf-16, gb18030, big5 or cp1252."
        ) from None


def _decode(chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    return codecs.iterdecode(chunks, encoding, _MARK_BAD_BYTES)


def _whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Normalise line ends and cut at them. A line that ends in CR does not wait for an LF."""
    unfinished: list[str] = []
    after_return = False
    for piece in filter(None, pieces):
        text = piece.removeprefix("\n") if after_return else piece
        after_return = piece.endswith("\r")
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if end := text.rfind("\n") + 1:
            yield "".join([*unfinished, text[:end]])
            unfinished.clear()
        unfinished.append(text[end:])
    if last := "".join(unfinished):
        yield last


def _split(block: str) -> list[str]:
    lines = block.split("\n")
    if not lines[-1]:
        lines.pop()
    return lines


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeDecodeError):
        raise error
    bad = error.object[error.start : error.end]
    return "".join(f"{BAD_BYTE}\\x{byte:02x}" for byte in bad), error.end


codecs.register_error(_MARK_BAD_BYTES, _mark_bad_bytes)

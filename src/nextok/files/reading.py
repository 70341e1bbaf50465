"""The one reader: a file or standard input, in any usual encoding, as lines of text."""

import codecs
import gzip
import io
import locale
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain
from pathlib import Path
from stat import S_ISREG
from typing import IO, Any, Literal

from nextok.errors import NextokError, Option, notices

StrPath = str | os.PathLike[str]
# None detects it. So does False, which says that the user has no option to name it with.
Encoding = str | Literal[False] | None

BAD_BYTE = "\udcff"  # a lone surrogate, which stands before the escape of each undecodable byte
BOM = "\ufeff"  # files joined end to end have one at each joint
MOST_RECORD_BYTES = 32 << 20
MOST_LINE_BYTES = 128 << 20  # of running text: the text8 corpus is one line of 100 MB

_CHUNK = 1 << 18
_ESCAPE = "nextok.escape"  # the handler of decoding errors
_UNICODE = ["utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be", "utf_8"]  # longest mark first
# In order of preference. GB2312 is the everyday part of GB18030, whose rest fits almost any bytes.
_NARROW = ["utf_8", "gb2312", "cp1252", "cp950", "gb18030", "cp932", "cp1251"]
_NAMES = {"cp950": "Big5", "cp932": "Shift JIS", "cp1251": "Windows-1251", "cp1252": "Windows-1252"}
# Where Windows has one of these, its shells and programs all write to a pipe in it.
_SYSTEM_PAGES = {"cp936": "gb18030", "cp950": "cp950", "cp932": "cp932"}
_TOO_SHORT_TO_GUESS = 256  # bytes


def read_lines(path: StrPath, encoding: Encoding = None) -> Iterator[str]:
    """The lines of a file, or of standard input for `-`, without their ends."""
    with TextFile(path, encoding) as file:
        for block in file.checked(file.blocks(MOST_RECORD_BYTES)):
            yield from block.removesuffix("\n").split("\n")


def read_text(path: StrPath, encoding: Encoding = None) -> str:
    """A whole file, or standard input for `-`, with every line end as a line feed."""
    with TextFile(path, encoding) as file:
        text = bytearray()
        for piece in file.checked(file.pieces):
            text += piece.encode()
            file.limit(len(text), MOST_RECORD_BYTES, "a text", 1)
    return text.decode()


class TextFile(AbstractContextManager["TextFile"]):
    """An open input, to be read once. Given a `stream`, it reads that, and `path` only names it."""

    def __init__(
        self, path: StrPath, encoding: Encoding = None, stream: IO[bytes] | None = None
    ) -> None:
        self.path = os.fspath(path)
        self.name = "standard input" if self.path == "-" else self.path
        self.encoding = None if encoding is None or encoding is False else _known_encoding(encoding)
        named = "name its encoding with ", Option("encoding"), "."
        self._remedy = (
            NextokError("save it as UTF-8.") if encoding is False else NextokError(*named)
        )
        self.has_mark = False
        self.may_wait = False  # every line that a pipe has delivered has been taken
        self.bytes_read = self._bytes_taken = 0
        self.total_bytes: int | None = None  # of a regular file only
        self.pieces = _with_line_feeds(self._decoded())  # of the text, cut anywhere
        self._is_borrowed = bool(stream) or self.path == "-"
        self.stream = io.BufferedReader(stream or self._open())  # type: ignore[type-var]
        with suppress(OSError, AttributeError):  # a stream in memory
            status = os.fstat(self.stream.fileno())
            self.total_bytes = status.st_size if S_ISREG(status.st_mode) else None
            if sys.platform != "win32":  # or an empty pipe would seem to have ended
                os.set_blocking(self.stream.fileno(), True)

    def __exit__(self, *exception: object) -> None:
        if not self.stream.closed:
            self.stream.detach() if self._is_borrowed else self.stream.close()

    def head(self) -> str:
        """The start of the text, from its first line that is not blank. It stays to be read."""
        start = ""
        for piece in self.pieces:
            if "\n" in (start := start + piece).lstrip() or len(start) >= _CHUNK:
                break
        self.pieces = chain([start], self.pieces)
        return start.replace(BOM, "").lstrip(" \t\n")

    def blocks(self, most: int = MOST_LINE_BYTES) -> Iterator[str]:
        """Runs of whole lines, with `BAD_BYTE` and `BOM` still in them."""
        unfinished, line = bytearray(), 1  # as UTF-8, since a string may take four times as much
        for piece in self.pieces:
            lines, end, rest = piece.rpartition("\n")
            if end:
                yield unfinished.decode(errors="surrogatepass") + lines + end
                unfinished, line = bytearray(), line + piece.count("\n")
            unfinished += rest.encode(errors="surrogatepass")
            self.limit(len(unfinished), most, "a line", line)
        if unfinished:
            yield unfinished.decode(errors="surrogatepass")

    def checked(self, pieces: Iterable[str] | None = None, drop: str = BOM) -> Iterator[str]:
        """The `blocks`, or other pieces, up to an undecodable line, which is an error."""
        line = 1
        for piece in pieces or self.blocks():
            if (bad := piece.find(BAD_BYTE)) >= 0:
                piece = piece[: piece.rfind("\n", 0, bad) + 1]
            self.bytes_read, line = self._bytes_taken, line + piece.count("\n")
            yield from filter(None, [piece.replace(drop, "")])
            if bad >= 0:
                raise self.undecodable(line)

    def lines(self) -> Iterator[str]:
        """The lines of `blocks`. Keeps `bytes_read` and `may_wait` up to date."""
        for block in self.blocks(MOST_RECORD_BYTES):
            lines = block.removesuffix("\n").split("\n")
            start, last_filled = self.bytes_read, block.rstrip().count("\n") + 1
            for done, line in enumerate(lines, 1):
                self.bytes_read = start + (self._bytes_taken - start) * done // len(lines)
                self.may_wait = done >= last_filled and self.total_bytes is None
                yield line

    def look_ahead(self, lines: Iterator[str], suffice: Callable[[list[str]], object]) -> list[str]:
        """Takes the first lines, but waits for a pipe only until they `suffice`."""
        top: list[str] = []
        for line in lines:
            top.append(line)
            if len(top) == 200 or sum(map(len, top)) > 1 << 22 or (self.may_wait and suffice(top)):
                break
        return top

    def chunks(self) -> Iterator[bytes]:
        """Bytes as soon as they arrive, unpacked if they are gzip, and in whole lines if short."""
        try:
            start = self.stream.peek(2)[:2]
            is_gzip = start in (b"\x1f\x8b", b"\x1f")  # a pipe may deliver one byte alone
            stream = gzip.GzipFile(fileobj=self.stream, mode="rb") if is_gzip else self.stream
            # A pipe may send no LF to wait for.
            ends = b"\n" if self.total_bytes else (b"\n", b"\r")
            while start and (data := (stream.read if self.total_bytes else stream.read1)(_CHUNK)):
                if not data.rstrip(b"\0").endswith(ends):
                    data += stream.readline(_CHUNK)
                self._bytes_taken = self.stream.tell() if self.total_bytes else 0
                yield data
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise NextokError(
                f"{self.name} is a truncated or damaged gzip file; copy or download it again."
            ) from None
        except OSError as error:
            raise self._unreadable(error) from None

    def undecodable(self, line: int) -> NextokError:
        fault = f"{self.name}, line {line} is not valid {_shown(self.encoding or 'utf-8')}"
        return self._remedy.prefixed(f"{fault}; repair the file, or ")

    def limit(self, size: int, most: int, what: str, line: int) -> None:
        if size > most:
            fault = f"{what} that is longer than the limit of {most >> 20} MiB"
            raise NextokError(f"{self.name}, line {line} starts {fault}; split it.")

    def _open(self) -> Any:
        if self.path == "-" and sys.stdin is None:
            raise NextokError("Standard input is closed; name a file instead of -.")
        if self.path == "-":
            return getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        try:
            return Path(self.path).open("rb", buffering=0)
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> NextokError:
        if "\n" in self.path or len(self.path) > 1000:
            return NextokError(f"{self.path!r:.60} is a text, not a path; save it in a file.")
        if isinstance(error, FileNotFoundError):
            return NextokError(f"{self.name} does not exist; check the path.")
        if os.path.isdir(self.path):  # noqa: PTH112 (Path.is_dir raises where this answers no)
            return NextokError(f"{self.name} is a folder; name a file in it.")
        cause = getattr(error, "strerror", None) or error
        return NextokError(f"Cannot read {self.name} ({cause}); check the path and permissions.")

    def _decoded(self) -> Iterator[str]:
        chunks = self.chunks()
        data = next(chunks, b"")
        if marked := [name for name in _UNICODE if data.startswith(BOM.encode(name))]:
            self.encoding, self.has_mark = marked[0], True
            data = data.removeprefix(BOM.encode(marked[0]))
        elif self.encoding in ("utf-16", "utf-32"):  # which leave the byte order open
            self._detect(data, [name for name in _UNICODE if self.encoding[-2:] in name], False)
        elif not self.encoding and b"\0" in data[:4096]:
            self._detect(data, _NARROW + _UNICODE[:4], False)
        elif not self.encoding:
            while data and data.isascii():  # which all of these encodings spell alike
                yield data.decode()
                data = next(chunks, b"")
            data += next(chunks, b"") if self.total_bytes else b""
            sample = b"\n".join([line for line in data.splitlines() if not line.isascii()][:200])
            # UTF-8 is the default, and a few bad bytes in it are errors, not another encoding.
            text = sample.decode(errors="ignore")
            bad = len(sample.decode(errors="replace")) - len(text)
            good = len(text) - len(text.encode("ascii", "ignore"))
            if bad > good or bad == good > 2:
                is_echo = self.total_bytes is None and len(sample) < _TOO_SHORT_TO_GUESS
                system = _SYSTEM_PAGES.get(locale.getencoding()) if is_echo else None
                self._detect(sample, [system] if system else _NARROW, True)
        yield from codecs.iterdecode(chain([data], chunks), self.encoding or "utf-8", _ESCAPE)

    def _detect(self, data: bytes, encodings: list[str], is_text: bool) -> None:
        from charset_normalizer import from_bytes

        data = data if is_text else data[: len(data) // 2 * 2]  # a chunk may end in half an LF
        # The usual threshold rejects a short French text for its accents, and any text for one odd
        # passage. Among readings that are about as clean, the order of preference decides.
        found = from_bytes(data, cp_isolation=encodings, threshold=9, preemptive_behaviour=False)
        names = ((m.chaos, name) for m in found for name in m.could_be_from_charset)
        ranks = [(chaos // 0.05, encodings.index(name)) for chaos, name in names if chaos < 0.5]
        if not ranks and not is_text:
            fault = f"{self.name} is a binary file; save it as plain text, CSV or JSON Lines"
            raise self._remedy.prefixed(f"{fault}, or if it is text, ")
        best = encodings[min(ranks)[1]].replace("gb2312", "gb18030") if ranks else encodings[0]
        if best != "utf_8" and not self.encoding:
            notice = "%s is not UTF-8, and is read as %s; if that is wrong, %s"
            notices.warning(notice, self.name, _shown(best), self._remedy)
        self.encoding = codecs.lookup(best).name


def _shown(encoding: str) -> str:
    return _NAMES.get(encoding, codecs.lookup(encoding).name.upper())


def _known_encoding(name: str) -> str:
    try:
        b"\n".decode(name, _ESCAPE)  # also refuses codecs such as base64
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        remedy = "use a name such as utf-8, utf-16, gb18030, big5 or cp1252"
        fault = f" {name!r} is not a text encoding; {remedy}."
        raise NextokError(Option("encoding"), fault) from None


def _with_line_feeds(pieces: Iterable[str]) -> Iterator[str]:
    """CRLF becomes LF. So does a lone CR, if that is how the first lines end; else it is text."""
    returns_end_lines, held = None, ""
    for piece in filter(None, pieces):
        # CR CR LF is CRLF that went through Windows' text mode once more.
        text = (held + piece).replace("\r\r\n", "\n").replace("\r\n", "\n")
        if returns_end_lines is None and ("\r" in text or "\n" in text):
            returns, feeds = text.count("\r"), text.count("\n")
            if "\r" not in text.partition("\n")[0]:
                feeds *= 10  # the first line ends in LF, which a few stray CRs do not outweigh
            elif text[-1] == "\r":
                feeds = min(feeds, 1)  # an old Mac's table has LFs inside its cells
            returns_end_lines = returns > feeds
        # A last CR may be half of a CRLF. As a line's end it is passed on at once, for a pipe.
        passed, held = len(held), "\r" * text.endswith("\r")
        yield text.replace("\r", "\n")[passed:] if returns_end_lines else text.removesuffix(held)


def _escape(error: Any) -> tuple[str, int]:
    bad = error.object[error.start : error.end]
    return "".join(f"{BAD_BYTE}\\x{byte:02x}" for byte in bad), error.end


codecs.register_error(_ESCAPE, _escape)

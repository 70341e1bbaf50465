"""The record beside an unfinished output: which run it is of, and how far that has come."""

import json
import struct
import zlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from nextok.errors import NextokError
from nextok.files.output import Position
from nextok.files.records import Source

_SLOT = struct.Struct("<5Q")


class Mark(NamedTuple):
    records: int  # of the input, which are done
    checksum: int  # of those records
    position: Position  # where their results end


class Journal:
    """A line of JSON that describes the run, then slots that hold marks.

    A power cut can lose the end of the output and keep the last mark, so older ones are kept too,
    ever more thinly: mark n goes to a slot for its lowest set bit, and powers of two stay for good.
    """

    def __init__(self, output: Path, run: Mapping[str, object]) -> None:
        self._output, self._path = output, Path(f"{output.resolve()}.resume")
        self._run = json.dumps({"nextok": 1, **run}, default=str).encode() + b"\n"
        self._stored = self._path.read_bytes() if self._path.exists() else b""
        self.exists, self._count = bool(self._stored), 0
        if self.exists and not self._stored.startswith(b'{"nextok":'):
            raise NextokError(f"{self._path} is not nextok's, but progress goes there; move it.")

    def begin(self, mark: Mark) -> IO[bytes]:
        self._path.touch()
        self._file = self._path.open("r+b", buffering=0)  # so that it is never empty
        self._file.truncate(self._file.write(self._run + _SLOT.pack(*mark[:2], *mark.position)))
        return self._file

    def add(self, mark: Mark) -> None:
        self._count += 1
        lowest = self._count & -self._count
        slot = 2 * lowest.bit_length() - (self._count == lowest)
        self._file.seek(len(self._run) + slot * _SLOT.size)
        self._file.write(_SLOT.pack(*mark[:2], *mark.position))

    def remove(self) -> None:
        self._file.close()
        self._path.unlink(missing_ok=True)

    def resume(self, source: Source) -> Mark | str:
        """The last mark that the output reaches, to which `source` is advanced; or why not."""
        line, _, slots = self._stored.partition(b"\n")
        try:
            stored, run = json.loads(line), json.loads(self._run)
            marks = [Mark(n, crc, Position(*rest)) for n, crc, *rest in _SLOT.iter_unpack(slots)]
        except (ValueError, struct.error):
            return f"{self._path.name} is damaged"
        if changed := [key for key in stored | run if stored.get(key) != run.get(key)]:
            return f"it was begun with another {changed[0]}"
        marks = [mark for mark in marks if mark.position.offset] or marks
        size = self._output.stat().st_size
        mark = max((mark for mark in marks if mark.position.offset <= size), default=None)
        if not mark or self._checksum(mark.position.offset) != mark.position.checksum:
            return "it has been changed since it was written"
        last = next(islice(source.records, mark.records - 1, None), None) if mark.records else None
        if (last.checksum if last else 0) != mark.checksum:
            return f"its {mark.records:,} records are not the first of the input, {source.name}"
        return mark

    def _checksum(self, size: int) -> int | None:
        """Of the text in the output's first `size` bytes."""
        is_gzip, inflate, crc = self._output.suffix.lower() == ".gz", zlib.decompressobj(31), 0
        with self._output.open("rb") as file, suppress(zlib.error):
            while data := file.read(min(size - file.tell(), 1 << 16)):
                crc = zlib.crc32(inflate.decompress(data) if is_gzip else data, crc)
            return crc
        return None

"""The checksums that nextok saves with a model. They show damage, not tampering.

A checksum is the CRC-32 of each block of the data in turn, as hexadecimal digits, so that threads
can share the work. For a small file it is the usual CRC-32.
"""

import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextok.checkpoints.files import damaged, open_file, truncated
from nextok.errors import NextokError, notices
from nextok.threads import parallel_map

_BLOCK_BYTES = 4 << 20
_PIECE_BYTES = 256 << 10  # stays in the cache between being read and being summed
_POLYNOMIAL = 0xEDB88320  # CRC-32's
_MISMATCH = "it does not match the checksum that was saved with it"


def checksum(arrays: Iterable[NDArray[Any]]) -> str:
    """Of contiguous arrays, end to end."""
    sums: list[int] = []
    room = 0  # in the last block
    for array in arrays:
        rest = array.reshape(-1).view(np.uint8).data
        while rest:
            if not room:
                sums.append(0)
                room = _BLOCK_BYTES
            piece, rest = rest[:room], rest[room:]
            sums[-1], room = zlib.crc32(piece, sums[-1]), room - len(piece)
    return _digits(sums)


def file_checksum(path: Path, start: int = 0, into: memoryview | None = None) -> str:
    """Of a file from `start` on, or of as much of it as is read `into` a buffer on the way."""
    with open_file(path) as file:
        size = file.seek(0, 2) - start if into is None else len(into)

    def block_sum(first: int) -> int:
        crc, scratch = 0, memoryview(bytearray(min(size, _PIECE_BYTES)))
        with open_file(path) as file:
            file.seek(start + first)
            for at in range(first, min(first + _BLOCK_BYTES, size), _PIECE_BYTES):
                piece = scratch[: size - at] if into is None else into[at : at + _PIECE_BYTES]
                if file.readinto(piece) < len(piece):
                    raise truncated(path)
                crc = zlib.crc32(piece, crc)
        return crc

    blocks = range(0, size, _BLOCK_BYTES)
    return _digits((parallel_map if len(blocks) > 1 else map)(block_sum, blocks))


def verify(path: Path, found: str, saved: object) -> None:
    """`saved` is None for a file that came without a checksum."""
    if saved not in (None, found):
        raise damaged(path, _MISMATCH)


def text_checksum(path: Path) -> str:
    """The size and the CRC-32 of a small file that a user may edit or replace."""
    with open_file(path) as file:
        content = file.read()
    return f"{len(content)} {zlib.crc32(content):08x}"


def verify_text(path: Path, saved: object) -> None:
    """Tells damage from a change that was meant.

    Another size is an edit, or else leaves a file that cannot be parsed. A setting is often edited
    to one of the same length, so there only a single changed bit counts as damage.
    """
    if saved is None:
        return
    with open_file(path) as file:
        content = file.read()
    same_size = re.fullmatch(rf"{len(content)} ([0-9a-f]{{8}})", str(saved))
    if not same_size or not (change := int(same_size[1], 16) ^ zlib.crc32(content)):
        return
    if path.name.endswith(("config.json", ".jinja")):
        if not (flipped := _flipped_byte(content, change)):
            return
        # In the file that people edit, 0.6 to 0.7 is one bit too. So it may be either.
        if path.name == "generation_config.json" and flipped.isdigit():
            notices.warning(
                "In %s, a %c was a %c when it was saved, which is one bit; if that is no edit of "
                "yours, copy the file again, or else add a line break at its end.",
                path,
                *flipped,
            )
            return
    raise NextokError(
        f"{path} is damaged ({_MISMATCH}); copy it again or, if you edited it yourself, add a "
        "line break at its end."
    )


def _flipped_byte(content: bytes, change: int) -> bytes | None:
    """A byte as it is and as it was, if one bit of it explains this change of the CRC-32."""
    effect = 1
    for bit in reversed(range(8 * len(content))):
        effect = effect >> 1 ^ _POLYNOMIAL * (effect & 1)
        if effect == change:
            byte = content[bit // 8]
            return bytes([byte, byte ^ 1 << bit % 8])
    return None


def _digits(sums: Iterable[int]) -> str:
    return "".join(f"{each:08x}" for each in sums)

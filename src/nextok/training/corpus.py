"""The text to train on, read once and kept in memory."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nextok.checks import refuse
from nextok.errors import NextokError
from nextok.files.records import named_format
from nextok.ngram.tokenizer import split_lines
from nextok.training.data.spool import Files, examples, in_batches
from nextok.training.memory import available_bytes, require_memory

_SAMPLE_PARTS = 64
_LEAST_GROWTH = 4  # any training needs at least this many times its text's size


@dataclass
class Corpus:
    blocks: list[str]  # runs of whole lines, each ending in a line feed
    characters: int

    def lines(self) -> Iterator[str]:
        for block in self.blocks:
            yield from split_lines(block)

    def sample(self, characters: int) -> str:
        """About so much text from all over the corpus, or the whole of a smaller one."""
        length = characters // _SAMPLE_PARTS + 1
        step = max(self.characters // _SAMPLE_PARTS + 1, length)
        parts, start = [], 0
        for block in self.blocks:
            while start < len(block):
                parts.append(block[start : start + length])
                start += step
            start -= len(block)
        return "".join(parts)


def checked_paths(name: str, value: object) -> list[str]:
    paths: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        refuse(name, value, "the path of a text file, or a list of such paths")
    return [os.path.expanduser(path) for path in paths]  # noqa: PTH111 (Path's may raise)


def read_corpus(paths: list[str], encoding: str | None, column: str | None) -> Corpus:
    _require_room(sum(_file_size(path) for path in paths if not (column or named_format(path))))
    blocks: list[str] = []
    held, room = 0, available_bytes() / _LEAST_GROWTH
    files = Files(paths, None, column, None, encoding)
    for batch in in_batches(examples(files, ("text",))):
        blocks += filter(None, ["".join(example.value for example in batch)])
        if (held := held + sum(map(sys.getsizeof, blocks[-1:]))) > room:  # its size was unknown
            _require_room(held)
    if all(block.isspace() for block in blocks):
        lines = sum(block.count("\n") for block in blocks)
        raise NextokError(
            f"There is no text in {files} (0 words on {lines:,} line{'s' * (lines != 1)}); name a "
            "file that has some."
        )
    return Corpus(blocks, sum(map(len, blocks)))


def _file_size(path: str) -> int:
    with suppress(OSError, ValueError):  # the reader reports these
        return Path(path).stat().st_size
    return 0


def _require_room(size: int) -> None:
    require_memory(
        _LEAST_GROWTH * size, f"Merely preparing {size:,} bytes of text", "train on a part of it"
    )

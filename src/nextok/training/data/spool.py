"""A user's files, read once and kept on disk for the passes that follow."""

import marshal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from nextok.errors import NextokError, notices
from nextok.text.datasets import Dataset, Example, Shape
from nextok.text.records import Source

_BATCH_CHARACTERS = 1 << 18
_SHAPES: dict[Shape, str] = {"text": "plain text", "pairs": "pairs", "chat": "conversations"}


class Files(NamedTuple):
    paths: list[str]
    targets: list[str] | None  # aligned with `paths`, line by line
    column: str | None
    target_column: str | None
    encoding: str | None

    def __str__(self) -> str:
        return ", ".join(_name(path) for path in self.paths + (self.targets or []))


@dataclass(frozen=True)
class Spool:
    path: Path
    name: str
    shape: Shape
    characters: int

    def batches(self) -> Iterator[Any]:
        """Blocks of text; or lists of (source, target), or of (messages, where they stand)."""
        with self.path.open("rb") as file:
            while file.peek(1):
                yield marshal.loads(marshal.load(file))

    def blocks(self, side: slice = slice(None)) -> Iterator[str]:
        """Text or pairs as runs of whole lines."""
        if self.shape == "text":
            return self.batches()
        return ("".join(f"{t}\n" for pair in pairs for t in pair[side]) for pairs in self.batches())


def spool(path: Path, files: Files, shapes: tuple[Shape, ...]) -> Spool:
    """`shapes` are those that the model can learn from, and the files must all have one of them."""
    examples = _examples(files, shapes)
    first = next(examples, None)
    shape = shapes[0] if first is None else first.shape
    kept = characters = 0
    skipped = _Skipped()
    with path.open("wb") as file:
        usable = skipped.without(
            _of_shape(chain([first] if first else [], examples), shape, shapes)
        )
        for batch, size in _batches(usable):
            if shape == "text":
                stored: Any = "".join([example.value for example in batch])
                kept += not stored.isspace()
            else:
                stored = [e.value if shape == "pairs" else (e.value, e.place) for e in batch]
                kept += len(batch)
            characters += size
            marshal.dump(marshal.dumps(stored), file)  # as bytes, which load in one read
    lack = "an empty side" if shape == "pairs" else "no answer by the assistant"
    if not kept:
        count = f"0 words in {characters:,} characters"
        if skipped.count:
            count = f"{skipped.count:,} of {skipped.count:,} records have {lack}"
        raise NextokError(
            f"There is nothing to train on in {files} ({count}); name a file with some "
            f"{_SHAPES[shape]}."
        )
    if skipped.count:
        notices.warning(
            "Skipped %s with %s, starting at %s.",
            f"{skipped.count:,} record{'s' * (skipped.count > 1)}",
            lack,
            skipped.first,
        )
    return Spool(path, str(files), shape, characters)


class _Skipped:
    count = 0
    first = ""

    def without(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            if _teaches(example):
                yield example
            else:
                self.count += 1
                self.first = self.first or example.place


def _teaches(example: Example) -> bool:
    if example.shape == "chat":
        return any(message["role"] == "assistant" for message in example.value[1:])
    return example.shape == "text" or all(side.strip() for side in example.value)


def _batches(examples: Iterable[Example]) -> Iterator[tuple[list[Example], int]]:
    batch, size = [], 0
    for example in examples:
        batch.append(example)
        size += example.characters
        if size >= _BATCH_CHARACTERS:
            yield batch, size
            batch, size = [], 0
    if batch:
        yield batch, size


def _of_shape(
    examples: Iterable[Example], shape: Shape, allowed: tuple[Shape, ...]
) -> Iterator[Example]:
    for example in examples:
        if example.shape not in allowed:
            remedy = {
                "text": "give it plain text, or name a column of text with --column",
                "pairs": "name the aligned file with --target, or give a TSV, CSV or JSON Lines "
                "file of two columns",
                "chat": 'give JSON Lines like {"messages": [...]}',
            }
            raise NextokError(
                f"{example.file} holds {_SHAPES[example.shape]}, but {_SHAPES[allowed[0]]} "
                f"{'is' if allowed[0] == 'text' else 'are'} needed here; {remedy[allowed[0]]}."
            )
        if example.shape != shape:
            raise NextokError(
                f"{example.place} holds {_SHAPES[example.shape]}, after {_SHAPES[shape]}; "
                "train on one kind at a time."
            )
        yield example


def _examples(files: Files, shapes: tuple[Shape, ...]) -> Iterator[Example]:
    if files.targets is None:
        for path in files.paths:
            with Dataset(path, shapes, files.encoding, files.column, files.target_column) as data:
                yield from data.examples()
        return
    if len(files.targets) != len(files.paths):
        raise NextokError(
            f"There are {len(files.paths)} source files and {len(files.targets)} target files; "
            "name one target for each source, in the same order."
        )
    for path, target in zip(files.paths, files.targets, strict=True):
        with (
            Source(path, encoding=files.encoding, column=files.column) as sources,
            Source(target, encoding=files.encoding, column=files.target_column) as targets,
        ):
            yield from _aligned(sources, targets)


def _aligned(sources: Source, targets: Source) -> Iterator[Example]:
    source_count = target_count = 0
    unmatched = False
    for source, target in zip_longest(sources, targets):
        source_count += source is not None
        target_count += target is not None
        if source and target:
            pair = sources.string(source), targets.string(target)
            yield Example("pairs", pair, sources.name, source.line)
        else:  # blank lines at the end of one file shift nothing
            unmatched |= bool((sources if source else targets).string(source or target).strip())
    if unmatched:
        raise NextokError(
            f"{sources.name} has {source_count:,} lines and {targets.name} has {target_count:,}; "
            "parallel files need one line each for every pair."
        )


def _name(path: str) -> str:
    return "standard input" if path == "-" else path

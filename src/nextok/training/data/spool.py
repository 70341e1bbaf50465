"""A user's files, read once and kept on disk for the passes that follow."""

import marshal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from nextok.errors import NextokError, notices
from nextok.files.datasets import Example, Shape, is_filled, read_examples, string
from nextok.files.records import Source

_BATCH_CHARACTERS = 1 << 18
_SHAPES: dict[Shape, str] = {"text": "plain text", "pairs": "pairs", "chat": "conversations"}


class Files(NamedTuple):
    paths: list[str]
    targets: list[str] | None  # aligned with `paths`, line by line
    column: str | None
    target_column: str | None
    encoding: str | None
    target_flag: str = "--target"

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
    shape: Shape | None = None
    characters = skipped = 0
    first_skipped, has_content = "", False
    with path.open("wb") as file:
        for batch in in_batches(examples(files, shapes)):
            shape, kept = shape or batch[0].shape, []
            for example in batch:
                if _teaches(example):
                    kept.append(example)
                    characters += _characters(example)
                else:
                    skipped, first_skipped = skipped + 1, first_skipped or example.place
            stored = _stored(kept, shape)
            has_content = has_content or is_filled(stored)
            marshal.dump(marshal.dumps(stored), file)  # as bytes, which load in one read

    records = f"{skipped:,} record{'s' * (skipped != 1)}"
    lack = "an empty side" if shape == "pairs" else "no answer by the assistant"
    if shape is None or not has_content:
        found = (
            f"only {records} with {lack}" if skipped else f"0 words in {characters:,} characters"
        )
        raise NextokError(
            f"There is nothing to learn from in {files} ({found}); name a file with some "
            f"{_SHAPES[shape or shapes[0]]}."
        )
    if skipped:
        notices.warning("Skipped %s with %s, starting at %s.", records, lack, first_skipped)
    return Spool(path, str(files), shape, characters)


def examples(files: Files, shapes: tuple[Shape, ...]) -> Iterator[Example]:
    """What the files hold, which must all be of one of these shapes."""
    first = None
    for example in _read(files, shapes):
        first = first or example.shape
        _check_shape(example, first, shapes, files.target_flag)
        yield example


def in_batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch, total = [], 0
    for example in examples:
        batch.append(example)
        if (total := total + _characters(example) + 1) >= _BATCH_CHARACTERS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _characters(example: Example) -> int:
    if example.shape == "chat":
        return len(str(example.value))
    return len(example.value) if example.shape == "text" else sum(map(len, example.value))


def _stored(examples: list[Example], shape: Shape) -> Any:
    if shape == "chat":
        return [(example.value, example.place) for example in examples]
    values = [example.value for example in examples]
    return "".join(values) if shape == "text" else values


def _teaches(example: Example) -> bool:
    if example.shape == "chat":
        return any(message["role"] == "assistant" for message in example.value[1:])
    return example.shape == "text" or all(map(is_filled, example.value))


def _check_shape(example: Example, first: Shape, allowed: tuple[Shape, ...], flag: str) -> None:
    if example.shape not in allowed:
        need = {
            "text": "plain text is needed; name one text file, or one column with --column",
            "pairs": f"pairs are needed; name the aligned file with {flag}, or give a TSV, CSV or "
            "JSON Lines file with a source and a target",
            "chat": 'conversations are needed; give JSON Lines like {"messages": [...]}',
        }
        raise NextokError(
            f"{example.place} holds {_SHAPES[example.shape]}, but {need[allowed[0]]}."
        )
    if example.shape != first:
        raise NextokError(
            f"{example.place} holds {_SHAPES[example.shape]}, after {_SHAPES[first]}; "
            "train on one kind at a time."
        )


def _read(files: Files, shapes: tuple[Shape, ...]) -> Iterator[Example]:
    if files.targets is None:
        for path in files.paths:
            yield from read_examples(
                path, shapes, files.encoding, files.column, files.target_column
            )
        return
    if len(files.targets) != len(files.paths):
        raise NextokError(
            f"The source files number {len(files.paths)}, the target files {len(files.targets)}; "
            f"give {files.target_flag} one file for each source, in the same order."
        )
    for path, target in zip(files.paths, files.targets, strict=True):
        with (
            _one_side(path, files.encoding, files.column) as sources,
            _one_side(target, files.encoding, files.target_column) as targets,
        ):
            yield from _aligned(sources, targets)


def _one_side(path: str, encoding: str | None, column: str | None) -> Source:
    return Source(path, encoding=encoding, columns=[column] if column else [], aligned=True)


def _aligned(sources: Source, targets: Source) -> Iterator[Example]:
    source_count = target_count = 0
    unmatched = False
    for source, target in zip_longest(sources.records, targets.records):
        source_count += source is not None
        target_count += target is not None
        if source and target:
            pair = string(source, source.texts[0]), string(target, target.texts[0])
            yield Example("pairs", pair, source.place)
        elif surplus := source or target:  # blank lines at the end of one file shift nothing
            unmatched |= is_filled(surplus.texts[0]) or bool(surplus.error)
    if unmatched:
        raise NextokError(
            f"{sources.name} has {source_count:,} lines and {targets.name} has {target_count:,}; "
            "parallel files need one line each for every pair."
        )


def _name(path: str) -> str:
    return "standard input" if path == "-" else path

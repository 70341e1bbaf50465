"""Reads the files to train on: plain text, pairs or conversations."""

import marshal
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from nextok.errors import NextokError, Option, notices
from nextok.files.datasets import Example, Shape, is_filled, read_examples, string
from nextok.files.records import Source

_BATCH_CHARACTERS = 1 << 18
_SHAPES: dict[Shape, str] = {"text": "plain text", "pairs": "pairs", "chat": "conversations"}


class Files(NamedTuple):
    paths: list[str]
    targets: list[str] | None = None  # aligned with `paths`, line by line
    column: str | None = None
    target_column: str | None = None
    encoding: str | None = None
    target_option: Option = Option("target")

    @property
    def all_paths(self) -> list[str]:
        return self.paths + (self.targets or [])

    def __str__(self) -> str:
        return ", ".join("standard input" if path == "-" else path for path in self.all_paths)


@dataclass(frozen=True)
class Corpus:
    """A copy of the files on disk, since a pipe can be read only once and memory may be short."""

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


def copy_corpus(files: Files, shapes: tuple[Shape, ...], path: Path) -> Corpus:
    """Copies the examples that have something to learn from, and reports the others."""
    shape: Shape | None = None
    characters = skipped = 0
    first_skipped, has_content = "", False
    with path.open("wb") as file:
        for batch in read_batches(files, shapes):
            shape, kept = batch[0].shape, list[Any]()
            for example in batch:
                if _has_target(example):
                    value = example.value
                    kept.append((value, example.place) if shape == "chat" else value)
                    characters += _characters(example)
                else:
                    skipped, first_skipped = skipped + 1, first_skipped or example.place
            stored = "".join(kept) if shape == "text" else kept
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
    return Corpus(path, str(files), shape, characters)


def _has_target(example: Example) -> bool:
    if example.shape == "chat":
        return any(message["role"] == "assistant" for message in example.value[1:])
    return example.shape == "text" or all(map(is_filled, example.value))


def _characters(example: Example) -> int:
    if example.shape == "chat":
        return len(str(example.value))
    return len(example.value) if example.shape == "text" else sum(map(len, example.value))


def read_batches(files: Files, shapes: tuple[Shape, ...]) -> Iterator[list[Example]]:
    """`shapes` are those that the model can learn from, and the files must all have one of them."""
    first, batch, characters = None, [], 0
    for example in _examples(files, shapes):
        first = first or example.shape
        if example.shape != first or first not in shapes:
            raise _wrong_shape(example, first, shapes, files.target_option)
        batch.append(example)
        if (characters := characters + _characters(example) + 1) >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _wrong_shape(
    example: Example, first: Shape, shapes: tuple[Shape, ...], target: Option
) -> NextokError:
    found = f"{example.place} holds {_SHAPES[example.shape]}"
    if example.shape in shapes:
        return NextokError(f"{found}, after {_SHAPES[first]}; train on one kind at a time.")
    if shapes[0] == "text":
        remedy = "name one text file, or one column with ", Option("column"), "."
        return NextokError(f"{found}, but plain text is needed; ", *remedy)
    if shapes[0] == "pairs":
        return NextokError(
            f"{found}, but pairs are needed; name the aligned file with ",
            target,
            ", or give a TSV, CSV or JSON Lines file with a source and a target.",
        )
    return NextokError(
        f'{found}, but conversations are needed; give JSON Lines like {{"messages": [...]}}.'
    )


def _examples(files: Files, shapes: tuple[Shape, ...]) -> Iterator[Example]:
    paths, targets, column, target_column, encoding, target_option = files
    if targets is None:
        for path in paths:
            yield from read_examples(path, shapes, encoding, column, target_column)
        return
    if len(targets) != len(paths):
        raise NextokError(
            f"The source files number {len(paths)}, the target files {len(targets)}; give ",
            target_option,
            " one file for each source, in the same order.",
        )

    def side(path: str, column: str | None) -> Source:
        return Source(path, encoding=encoding, columns=[column] if column else [], aligned=True)

    for path, target in zip(paths, targets, strict=True):
        with side(path, column) as left, side(target, target_column) as right:
            yield from _aligned(left, right)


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


def even_blocks(blocks: Iterable[str], size: int) -> Iterator[str]:
    """The same text in blocks of one size, however it arrived."""
    rest = ""
    for block in blocks:
        text = rest + block
        end = len(text) - len(text) % size
        yield from (text[start : start + size] for start in range(0, end, size))
        rest = text[end:]
    if rest:
        yield rest


# The unknown token is easy to predict, so text that is mostly unknown would earn a low loss and
# teach nothing. Neural and n-gram training share this rule.


def report_unknown(unknown: int, total: int, place: str) -> None:
    if unknown:
        share = f"{unknown / total:.1%}" if unknown >= total / 1000 else "under 0.1%"
        counts = f"{unknown:,} of {total:,}"
        notices.warning("Unknown tokens are %s of %s (%s).", share, place, counts)


def refuse_mostly_unknown(
    unknown: int, total: int, place: str, unit: str = "tokens", pretrained: bool = False
) -> None:
    if 2 * unknown <= total:
        return
    cause = f"{unknown / total:.0%} of the {unit} in {place} are unknown to the model's tokenizer; "
    if pretrained:
        raise NextokError(
            f"{cause}start from a model that knows this language, or train a new one."
        )
    raise NextokError(
        f"{cause}use ",
        Option("tokenizer", "bpe"),
        ", which knows every character, a larger ",
        Option("vocab_size"),
        ", or held-out text that is like the corpus.",
    )

"""Files to train on: whether they hold text, pairs or conversations, and in which columns."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from string import whitespace
from typing import Any, Literal, NamedTuple

from nextok.errors import NextokError, Option, notices
from nextok.files.reading import TextFile
from nextok.files.records import Format, Record, RecordFile, Text, format_by_content, named_format
from nextok.files.tables import fold, listing, unknown_column
from nextok.text.chat import checked_messages

Shape = Literal["text", "pairs", "chat"]

_SOURCES = "source", "src", "prompt", "input", "question", "instruction"
_TARGETS = "target", "tgt", "trg", "completion", "output", "answer", "response", "translation"
_CHATS = "messages", "conversations", "conversation"
_KNOWN = *_CHATS, "text", *_SOURCES, *_TARGETS
_PASSAGES = "input", "context"  # what an instruction is about, in Alpaca and in Dolly
_KNOWN_KEY = re.compile(rf'"({"|".join(_KNOWN)}|role)"\s*:', re.IGNORECASE)


class Example(NamedTuple):
    shape: Shape
    value: Any  # whole lines, (source, target), or messages
    place: str  # the file, and a record's line


def read_examples(
    path: str,
    shapes: tuple[Shape, ...],
    encoding: str | None,
    column: str | None = None,
    target_column: str | None = None,
) -> Iterator[Example]:
    """`shapes` are those that the caller can use, and settle what the file leaves open."""
    asked = [name for name in (column, target_column) if name is not None]
    with TextFile(path, encoding) as file:
        format = named_format(path) or (format_by_content(file) if asked else _sniff(file, shapes))
        if format == "lines":
            for block in file.checked():
                yield Example("text", block if block[-1] == "\n" else block + "\n", file.name)
            return
        data = RecordFile(file, format, asked or list(_KNOWN), bool(asked))
        sources, data.bare_key = _choose_columns(data, shapes, column, target_column)
        if sources and (unused := data.find("system", "history")):
            notice = "Pairs leave out %s of %s; to train on that too, give conversations."
            notices.warning(notice, listing(unused), file.name)
        for record in data.records:
            if record.error:
                raise record.error
            if any(map(is_filled, record.fields.values())):
                shape, value = _example(data, record, sources, data.bare_key)
                if sources and "text" in shapes and _alone_after_space(data, record, value[1]):
                    value = value[0], " " + value[1]
                yield Example(shape, value, record.place)


def is_filled(value: object) -> bool:
    return bool(value.strip(whitespace) if isinstance(value, str) else value)


def _sniff(file: TextFile, shapes: tuple[Shape, ...]) -> Format:
    """A file whose name says nothing is plain text, unless it plainly starts as records."""
    head = file.head()
    lines = [line for line in head.split("\n", 20)[:20] if line.strip()] or [""]
    if re.match(r'\[?\s*\{\s*"', head) and ("text" not in shapes or _KNOWN_KEY.search(head)):
        return "jsonl"
    names = {fold(cell.strip('" ')) for cell in re.split(r"[,;\t]", lines[0][:200])}
    is_sentence = len(lines[0]) >= 200 or re.search(r"[,;] .*[.!?:]$", lines[0].rstrip())
    if names & set(_SOURCES) and names & set(_TARGETS) and not is_sentence:
        return "csv"
    has_tabs = 2 * sum("\t" in line for line in lines) > len(lines)
    return "tsv" if has_tabs and "text" not in shapes else "lines"


def _choose_columns(
    data: RecordFile, shapes: tuple[Shape, ...], column: str | None, target_column: str | None
) -> tuple[list[str], str]:
    """The columns that make up a pair's source, if these are pairs, and that of the text."""
    names, file = data.names or [data.bare_key], data.file.name
    source = [] if column is None else [data.require(column, "column")]
    target = [] if target_column is None else [data.require(target_column, "target_column")]
    sources = source or [name for name in data.find(*_SOURCES) if name not in target]
    if data.find("instruction") == sources[-1:] and data.find("input") == sources[:-1]:
        sources = sources[-1:]
    targets = target or [name for name in data.find(*_TARGETS) if name not in sources]
    wholes = source or data.find(*_CHATS, "text") or (names if len(names) == 1 else [])
    is_open = not source and not data.find(*_CHATS)
    if "text" in shapes:
        paired = is_open and ((sources and targets) or (not wholes and len(names) == 2))
    else:
        paired = (is_open or bool(source)) and len(names) > 1
    if not target and not (paired and "pairs" in shapes):
        if wholes:
            return [], wholes[0]
        more = (", and for pairs ", Option("target_column"), " to another") * ("pairs" in shapes)
        remedy = Option("column"), f" to one of {listing(names)}", *more
        raise NextokError(f"{file} has no obvious text column; set ", *remedy, ".")
    if guessed := len(names) == 2 and not (sources and targets):
        sources = sources or [name for name in names if name not in targets][:1]
        targets = targets or [name for name in names if name not in sources]
    if len(sources) != 1 or len(targets) != 1:
        problem = f"{file} has no obvious source and target"
        raise unknown_column(problem, names, "column", "target_column")
    if guessed:
        pair = f"{sources[0]!r} of {file} as the source and {targets[0]!r} as the target"
        options = Option("column"), Option("target_column")
        notices.warning("Reading %s; %s and %s choose others.", pair, *options)
    if not source or fold(source[0]) == "instruction":
        passages = (next(iter(data.find(name)), name) for name in _PASSAGES)  # which may come late
        sources += [name for name in passages if name not in sources + targets]
    return sources, targets[0]


def _example(data: RecordFile, record: Record, sources: list[str], name: str) -> tuple[Shape, Any]:
    text = data.text(record, name, optional=True)
    if sources:
        present = sources[:1] + [each for each in sources[1:] if each in record.fields]
        parts = (string(record, data.text(record, each, optional=True)) for each in present)
        return "pairs", ("\n\n".join(filter(is_filled, parts)), string(record, text))
    if isinstance(text, list):
        try:
            messages, system = checked_messages(text), record.fields.get("system")
            if is_filled(system) and messages[0]["role"] != "system":  # as ShareGPT may have it
                messages = checked_messages([{"role": "system", "content": system}, *messages])
            return "chat", messages
        except NextokError as error:
            raise error.prefixed(f"{record.place}: ") from None
    if fold(name) in _CHATS and re.match(r"""\s*\[\s*\{\s*["']""", text):
        remedy = 'give JSON Lines like {"messages": [...]}'
        raise NextokError(f"{record.place} has its messages in a string; {remedy}.")
    return "text", text and text.removesuffix("\n") + "\n"


def _alone_after_space(data: RecordFile, record: Record, target: str) -> bool:
    """Whether a space before a table's target is the row's only padding. It then parts the target
    from the source, which a decoder without a chat template joins directly."""
    if data.format == "jsonl" or f"{data.delimiter} " in data.header:
        return False
    with suppress(csv.Error):
        cells = next(csv.reader([record.raw], delimiter=data.delimiter))
        return [cell for cell in cells if cell != cell.strip(" ")] == [" " + target]
    return False


def string(record: Record, text: Text) -> str:
    if record.error or not isinstance(text, str):
        raise record.error or NextokError(f"{record.place} has a list; write the text as a string.")
    return text

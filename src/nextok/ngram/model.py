"""An n-gram model: its tokenizer, its arrays, and the folder that holds them ready for use."""

import json
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextok._ngram import Unit, Vocabulary
from nextok.checkpoints.checksums import checksum, file_checksum, text_checksum, verify, verify_text
from nextok.checkpoints.files import damaged, open_file, read_json, truncated
from nextok.checkpoints.hub import ARRAYS, DESCRIPTION
from nextok.errors import NextokError
from nextok.text.tokenizers import trained
from nextok.text.tokenizers.base import Span, Tokenizer
from nextok.text.tokenizers.decoders import byte_level, whole_word

Ids = NDArray[np.uint32]
Floats = NDArray[np.float32]
Lines = tuple[Ids, NDArray[np.int64]]  # all the ids, and where each line's ids end

SPECIAL_TOKENS = tuple(trained.NGRAM.by_role.values())
UNKNOWN, START, END = range(3)

FORMAT_VERSION = 1
FILES = (DESCRIPTION, ARRAYS, *trained.FILES)
MOST_NGRAMS = 2**32 - 2  # of one order

_STORED_TYPES = ("<u4", "<u4", "<f4", "<f4")


class NgramTokenizer(Tokenizer):
    """`a<s>b` holds no special token. Only to `word` is a whole `<unk>`, `<s>` or `</s>` one.

    Scoring a word takes less time than the `tokenizers` library needs to find it, so words and
    characters are looked up natively, many lines in one call.
    """

    leading, bos, eos = (START,), START, END

    def __init__(self, vocab: trained.TrainedVocab, skips_spaces: bool = False) -> None:
        """Raises ValueError if the vocabulary is malformed.

        `skips_spaces` suits other tools' character models, to which a space was a separator.
        """
        self.vocab, self.kind, self.tokens = vocab, vocab.kind, vocab.tokens
        self.size = self._gapless = len(vocab.tokens)
        self._skips_spaces = skips_spaces
        if self.kind not in trained.KINDS:
            raise ValueError(f"{self.kind!r:.40} is no kind of tokenizer")
        if tuple(self.tokens[: len(SPECIAL_TOKENS)]) != SPECIAL_TOKENS:
            raise ValueError(f"the vocabulary does not begin with {' '.join(SPECIAL_TOKENS)}")
        self.strips_leading_space = self.whole_words = self.kind == "word"
        # To `word`, <unk> is not special but written out: corpora use it as a word.
        self.special = frozenset([START, END] if self.whole_words else [UNKNOWN, START, END])
        if self.kind == "bpe":
            _check_bpe(vocab)
            self._backend = vocab.backend()
        else:
            character = Unit.nonspace_character if skips_spaces else Unit.character
            self._unit = Unit.word if self.whole_words else character
            self._table, self.unknown = Vocabulary(self.tokens), UNKNOWN

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return NgramTokenizer, (self.vocab, self._skips_spaces)

    def encode_lines(self, block: str) -> Lines:
        """Many lines at once, with nothing added. The last needs no line feed."""
        if self.kind != "bpe":
            return self._table.encode_lines(block.encode(), self._unit)
        lines = [self._backend.encode(line).ids for line in split_lines(block)]
        ends = np.cumsum([len(ids) for ids in lines], dtype=np.int64)
        return np.fromiter(chain.from_iterable(lines), np.uint32), ends

    def _split(self, text: str, target: bool) -> tuple[list[int], list[Span]]:
        if self.kind != "bpe":
            return self._table.split(text.encode(), self._unit)
        encoding = self._backend.encode(text)
        return encoding.ids, encoding.offsets

    def _token(self, token_id: int) -> str:
        return self.tokens[token_id]

    def _to_bytes(self, token_id: int, token: str) -> bytes:
        if self.kind == "bpe":
            return byte_level(token)
        return whole_word(token) if self.whole_words else token.encode()


def _check_bpe(vocab: trained.TrainedVocab) -> None:
    from tokenizers.pre_tokenizers import ByteLevel

    merged = chain.from_iterable((a, b, a + b) for a, b in vocab.merges)
    if lacking := {*ByteLevel.alphabet(), *merged}.difference(vocab.tokens):
        raise ValueError(f"the vocabulary lacks {min(lacking)!r}")


def split_lines(block: str) -> list[str]:
    return block.removesuffix("\n").split("\n") if block else []


class Level(NamedTuple):
    """The n-grams of one order, sorted by context and then by last token.

    A context is an entry of the level below; unigrams share the one empty context. Logarithms are
    to base 10, as in ARPA, so that a round trip through it loses nothing.
    """

    starts: Ids  # the n-grams of context c are starts[c] to starts[c + 1]
    tokens: Ids
    logprobs: Floats  # NaN for an entry that is only a context
    backoffs: Floats  # empty in the highest level


class Ngrams(NamedTuple):
    levels: list[Level]
    tokenizer: NgramTokenizer


def starts_of(contexts: Ids, context_count: int) -> Ids:
    starts = np.zeros(context_count + 1, np.uint32)
    np.cumsum(np.bincount(contexts, minlength=context_count), out=starts[1:])
    return starts


def write_folder(model: Ngrams, folder: Path) -> None:
    arrays = [
        np.ascontiguousarray(array, stored)
        for level in model.levels
        for array, stored in zip(level, _STORED_TYPES, strict=True)
    ]
    with (folder / ARRAYS).open("wb") as file:
        file.writelines(array.data for array in arrays)
    model.tokenizer.vocab.save(folder)
    description = {
        "format_version": FORMAT_VERSION,
        "counts": [len(level.tokens) for level in model.levels],
        "crc32": {ARRAYS: checksum(arrays)}
        | {name: text_checksum(folder / name) for name in trained.FILES},
    }
    (folder / DESCRIPTION).write_bytes(json.dumps(description).encode() + b"\n")


def read_folder(folder: Path) -> Ngrams:
    """A folder may have no checksums, so whatever uses an index in the arrays checks it."""
    counts, checksums = _read_description(folder / DESCRIPTION)
    for name in trained.FILES:
        verify_text(folder / name, checksums.get(name))
    tokenizer = _read_tokenizer(folder)
    if counts[0] != tokenizer.size:
        raise damaged(folder, f"it has {counts[0]:,} unigrams for {tokenizer.size:,} tokens")
    lengths = [
        (contexts + 1, count, count, count if order < len(counts) else 0)
        for order, (contexts, count) in enumerate(zip([1, *counts], counts, strict=False), 1)
    ]
    data = _read_arrays(folder / ARRAYS, 4 * sum(map(sum, lengths)), checksums.get(ARRAYS))
    levels, offset = [], 0
    for level in lengths:
        arrays = []
        for length, stored in zip(level, _STORED_TYPES, strict=True):
            arrays.append(np.frombuffer(data, stored, length, offset))
            offset += 4 * length
        levels.append(Level(*arrays))
    return Ngrams(levels, tokenizer)


def _read_description(path: Path) -> tuple[list[int], dict[str, Any]]:
    match {"crc32": {}} | read_json(path):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise NextokError(
                f"{path.parent} has format version {version}, and this nextok reads up to "
                f"{FORMAT_VERSION}; upgrade nextok."
            )
        case {"format_version": 1, "counts": [_, *_] as counts, "crc32": dict(checksums)} if all(
            type(count) is int and 0 <= count <= MOST_NGRAMS for count in counts
        ):
            return list(counts), checksums
    raise damaged(path, "it lacks a format version, or a count of n-grams for each order")


def _read_tokenizer(folder: Path) -> NgramTokenizer:
    path, config = (folder / name for name in trained.FILES)
    kind: Any = read_json(config).get("nextok_tokenizer")
    stored = read_json(path)
    try:
        return NgramTokenizer(trained.TrainedVocab.from_json(kind, trained.NGRAM, stored))
    except Exception as error:  # JSON of any shape may be there
        raise damaged(path if kind in trained.KINDS else config, f"{error!s:.200}") from error


def _read_arrays(path: Path, size: int, saved: object) -> memoryview:
    """A checksum needs every byte, so a mapping would save little. It would also change with the
    file, and kill the process if that were cut short, as `cp` does before it writes."""
    with open_file(path) as file:
        found = file.seek(0, 2)
    if found != size:
        too_long = f"it is longer than {DESCRIPTION} says"
        raise truncated(path) if found < size else damaged(path, too_long)
    data = np.empty(size, np.uint8).data
    verify(path, file_checksum(path, into=data), saved)
    return data.toreadonly()

"""The tokenizers that nextok trains: `char`, `word` and `bpe`.

Text is always text to them: `a<s>b` holds no special token. Only to the word tokenizer is the
whole word `<unk>`, `<s>` or `</s>` that token.
"""

import json
from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from nextok._ngram import Unit, Vocabulary
from nextok.text.tokenizers.base import Span, Tokenizer
from nextok.text.tokenizers.spelling import ByteLevel

if TYPE_CHECKING:
    import tokenizers

TokenizerKind = Literal["char", "word", "bpe"]
KINDS: tuple[TokenizerKind, ...] = get_args(TokenizerKind)
Merges = Sequence[tuple[str, str]]
Lines = tuple[NDArray[np.uint32], NDArray[np.int64]]  # all the ids, and where each line's ids end

SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")  # the first three of every vocabulary
UNKNOWN, START, END = range(3)
FILES = ("tokenizer.json", "tokenizer_config.json")

# What BPE may merge within. The bounds keep a long run of one character from taking quadratic time.
# Saved models depend on this pattern.
_BPE_PIECES = r" ?[\p{L}\p{M}]{1,32}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,32}|\s{1,32}(?!\S)|\s"


class TrainedTokenizer(Tokenizer):
    kind: TokenizerKind
    merges: Merges = ()
    leading, bos, eos = (START,), START, END
    unknown: int | None = UNKNOWN
    special = frozenset([UNKNOWN, START, END])

    def __init__(self, tokens: Sequence[str]) -> None:
        if tuple(tokens[: len(SPECIAL_TOKENS)]) != SPECIAL_TOKENS:
            raise ValueError(f"the vocabulary does not begin with {' '.join(SPECIAL_TOKENS)}")
        self.tokens, self.size = tokens, len(tokens)

    @abstractmethod
    def encode_lines(self, block: str) -> Lines:
        """Many lines at once, with nothing added. The last needs no line feed."""

    def missing(self, vocab_size: int) -> list[int]:
        return list(range(self.size, vocab_size))

    def save(self, folder: Path) -> None:
        """Write the files from which transformers' AutoTokenizer gives the same ids."""
        from tokenizers.processors import TemplateProcessing

        pipeline = self._pipeline()
        pipeline.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "nextok_tokenizer": self.kind,
            **dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True)),
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        }
        for name, text in zip(FILES, (pipeline.to_str(), json.dumps(settings)), strict=True):
            (folder / name).write_bytes(text.encode() + b"\n")

    @abstractmethod
    def _pipeline(self) -> "tokenizers.Tokenizer":
        """A new twin in the `tokenizers` library."""

    def _token(self, token_id: int) -> str:
        return self.tokens[token_id]

    def _ids_by_token(self) -> dict[str, int]:
        return {token: token_id for token_id, token in enumerate(self.tokens)}


class _UnitTokenizer(TrainedTokenizer):
    """Cuts a text into units, and looks each up whole."""

    def __init__(self, tokens: Sequence[str], unit: Unit) -> None:
        super().__init__(tokens)
        self._vocabulary, self._unit = Vocabulary(tokens), unit

    def encode_lines(self, block: str) -> Lines:
        return self._vocabulary.encode_lines(block.encode(), self._unit)

    def _split(self, text: str, target: bool) -> tuple[list[int], list[Span]]:
        return self._vocabulary.split(text.encode(), self._unit)


class WordTokenizer(_UnitTokenizer):
    kind = "word"
    strips_leading_space = whole_words = True
    special = frozenset([START, END])  # <unk> is written out: corpora use it as a word

    def __init__(self, tokens: Sequence[str]) -> None:
        super().__init__(tokens, Unit.word)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return WordTokenizer, (self.tokens,)

    def _spell(self, token_id: int, token: str) -> bytes:
        return b" " + token.encode()

    def _pipeline(self) -> "tokenizers.Tokenizer":
        from tokenizers import Regex, Tokenizer, models, pre_tokenizers

        pipeline = Tokenizer(models.WordLevel(self._ids_by_token(), "<unk>"))
        pipeline.pre_tokenizer = pre_tokenizers.Split(Regex(r"[ \t-\r]+"), "removed")
        return pipeline


class CharTokenizer(_UnitTokenizer):
    kind = "char"

    def __init__(self, tokens: Sequence[str], skips_spaces: bool = False) -> None:
        """`skips_spaces` suits other tools' models, to which a space was a separator."""
        super().__init__(tokens, Unit.nonspace_character if skips_spaces else Unit.character)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return CharTokenizer, (self.tokens, self._unit != Unit.character)

    def _pipeline(self) -> "tokenizers.Tokenizer":
        from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

        pipeline = Tokenizer(models.WordLevel(self._ids_by_token(), "<unk>"))
        pipeline.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        pipeline.decoder = decoders.Fuse()
        return pipeline


class BpeTokenizer(TrainedTokenizer):
    """Byte-level, so no text is unknown to it."""

    kind = "bpe"
    unknown = None

    def __init__(self, tokens: Sequence[str], merges: Merges) -> None:
        from tokenizers.pre_tokenizers import ByteLevel as Bytes

        super().__init__(tokens)
        self.merges = merges
        needed = {*Bytes.alphabet(), *chain.from_iterable((a, b, a + b) for a, b in merges)}
        if lacking := needed.difference(tokens):
            raise ValueError(f"the vocabulary lacks {min(lacking)!r}")
        self._backend = self._pipeline()

    def encode_lines(self, block: str) -> Lines:
        lines = [self._ids(line) for line in split_lines(block)]
        ends = np.cumsum([len(ids) for ids in lines], dtype=np.int64)
        return np.fromiter(chain.from_iterable(lines), np.uint32), ends

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(text).ids
        return ids

    def _split(self, text: str, target: bool) -> tuple[list[int], list[Span]]:
        encoding = self._backend.encode(text)
        return encoding.ids, encoding.offsets

    def _spell(self, token_id: int, token: str) -> bytes:
        return ByteLevel()(token)

    def _pipeline(self) -> "tokenizers.Tokenizer":
        return bpe_pipeline(self._ids_by_token(), self.merges)


def bpe_pipeline(ids: dict[str, int], merges: Merges) -> "tokenizers.Tokenizer":
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    pipeline = Tokenizer(models.BPE(ids, list(merges)))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_BPE_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def make_tokenizer(kind: object, tokens: Sequence[str], merges: Merges = ()) -> TrainedTokenizer:
    """Raises ValueError if the parts do not make one."""
    match kind:
        case "word":
            return WordTokenizer(tokens)
        case "char":
            return CharTokenizer(tokens)
        case "bpe":
            return BpeTokenizer(tokens, merges)
    raise ValueError(f"{kind!r:.40} is no kind of tokenizer")


def parse_vocabulary(stored: str | bytes) -> tuple[list[str], Merges]:
    """The tokens and merges in the text of a tokenizer.json."""
    model = json.loads(stored)["model"]
    ids = model["vocab"]
    if sorted(ids.values()) != list(range(len(ids))):
        raise ValueError("its ids have gaps or repeats")
    return sorted(ids, key=ids.get), [(first, second) for first, second in model.get("merges", ())]


def load_trained(folder: Path) -> TrainedTokenizer:
    from nextok.text.tokenizers.settings import read_object, reading

    vocabulary, settings = (folder / name for name in FILES)
    kind = read_object(settings).get("nextok_tokenizer")
    with reading(vocabulary if kind in KINDS else settings):
        return make_tokenizer(kind, *parse_vocabulary(vocabulary.read_bytes()))


def split_lines(block: str) -> list[str]:
    return block.removesuffix("\n").split("\n") if block else []

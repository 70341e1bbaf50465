"""Runs a trained vocabulary for an n-gram model.

Scoring a word takes less time than the `tokenizers` library needs to find it, so words and
characters are looked up natively, many lines in one call.
"""

from itertools import chain

import numpy as np
from numpy.typing import NDArray

from nextok._ngram import Unit, Vocabulary
from nextok.text.tokenizers.base import IdArray, Span, Tokenizer
from nextok.text.tokenizers.decoders import byte_level, whole_word
from nextok.text.tokenizers.trained import KINDS, NGRAM, TrainedVocab

SPECIAL_TOKENS = tuple(NGRAM.by_role.values())
UNKNOWN, START, END = range(3)

Lines = tuple[IdArray, NDArray[np.int64]]  # all the ids, and where each line's ids end


class NgramTokenizer(Tokenizer):
    """`a<s>b` holds no special token. Only to `word` is a whole `<unk>`, `<s>` or `</s>` one."""

    leading, bos, eos = (START,), START, END

    def __init__(self, vocab: TrainedVocab, skips_spaces: bool = False) -> None:
        """Raises ValueError if the vocabulary is malformed.

        `skips_spaces` suits other tools' character models, to which a space was a separator.
        """
        self.vocab, self.kind, self.tokens = vocab, vocab.kind, vocab.tokens
        self.size = self._gapless = len(vocab.tokens)
        self._skips_spaces = skips_spaces
        if self.kind not in KINDS:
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


def _check_bpe(vocab: TrainedVocab) -> None:
    from tokenizers.pre_tokenizers import ByteLevel

    merged = chain.from_iterable((a, b, a + b) for a, b in vocab.merges)
    if lacking := {*ByteLevel.alphabet(), *merged}.difference(vocab.tokens):
        raise ValueError(f"the vocabulary lacks {min(lacking)!r}")


def split_lines(block: str) -> list[str]:
    return block.removesuffix("\n").split("\n") if block else []

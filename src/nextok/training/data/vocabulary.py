"""Which tokenizer suits a corpus, and how large its vocabulary should be."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from nextok.text.tokenizers.trained import (
    SpecialTokens,
    TokenizerKind,
    choose_kind,
    learn_vocab,
    recurring_characters,
)
from nextok.training.data.cutting import even_blocks
from nextok.training.data.spool import Spool

_BPE_FROM = 5_000_000  # characters of text; less is too little to learn the pieces' meanings from
_MOST_UNITS = 50_000
_MOST_PIECES = 16_384

_BPE_SAMPLE, _TELLING_SAMPLE, _SAMPLE_PARTS = 1 << 23, 1 << 16, 256


def learn(
    folder: Path,
    corpus: Spool,
    specials: SpecialTokens,
    asked: TokenizerKind | None,
    size: int | None,
) -> None:
    kind = _kind(corpus, asked)
    texts: Iterable[str] = corpus.blocks()
    if kind == "bpe":
        texts = list(_sample(texts, corpus.characters, _BPE_SAMPLE))
        size = size or _piece_count(texts, corpus.characters)
    folder.mkdir()
    learn_vocab(kind, specials, texts, size or _MOST_UNITS).save(folder)


def _kind(corpus: Spool, asked: TokenizerKind | None) -> TokenizerKind:
    def spacing(side: slice) -> TokenizerKind:
        parts = _sample(corpus.blocks(side), corpus.characters, _TELLING_SAMPLE)
        return choose_kind("".join(parts), asked)

    if asked == "word":  # refused for text without spaces, even on one side of the pairs
        for side in range(2 if corpus.shape == "pairs" else 1):
            spacing(slice(side, side + 1))
    if asked or corpus.shape == "pairs":
        return asked or "bpe"
    return "char" if corpus.characters < _BPE_FROM or spacing(slice(None)) == "char" else "bpe"


def _piece_count(sample: list[str], characters: int) -> int:
    """Grows slowly with the corpus, since the head's cost grows with it."""
    pieces = max(3 * math.isqrt(characters), 512) + len(recurring_characters(sample))
    return min(math.ceil(pieces / 64) * 64, _MOST_PIECES)


def _sample(blocks: Iterable[str], characters: int, wanted: int) -> Iterator[str]:
    """At most about so much text, from all over the corpus."""
    parts = even_blocks(blocks, wanted // _SAMPLE_PARTS)
    return islice(parts, 0, None, math.ceil(characters / wanted))

"""Choosing a tokenizer for a corpus, and learning its vocabulary."""

import re
from collections.abc import Iterable
from itertools import groupby, pairwise

from nextok._ngram import Unit, count_tokens
from nextok.checks import integer, optional, refuse
from nextok.errors import NextokError
from nextok.text.tokenizers.trained import (
    KINDS,
    SPECIAL_TOKENS,
    BpeTokenizer,
    TokenizerKind,
    TrainedTokenizer,
    bpe_pipeline,
    make_tokenizer,
    parse_vocabulary,
)
from nextok.text.words import is_word_character

BPE_VOCAB_SIZE = 8000
MOST_BPE_TOKENS = 1 << 20

# Where a script without spaces has been cut into words, a space follows every second to fifth
# letter. Spaces that only stand in for commas are rarer.
_SEGMENTED_SHARE = 1 / 6
_LONGEST_MEAN_WORD = 3


def checked_choices(kind: object, vocab_size: object) -> tuple[TokenizerKind | None, int | None]:
    if kind is not None and (not isinstance(kind, str) or kind not in KINDS):
        refuse("tokenizer", kind, '"char", "word" or "bpe"')
    least = len(SPECIAL_TOKENS)
    check = integer(least + 256, MOST_BPE_TOKENS) if kind == "bpe" else integer(least + 1)
    return kind, optional(check, "vocab_size", vocab_size)


def choose_kind(sample: str, asked: TokenizerKind | None) -> TokenizerKind:
    """Words where spaces separate them, else characters; or what was asked for, if it suits."""
    if asked in ("char", "bpe") or sample.isascii():
        return asked or "word"
    roles = {ord(character): _role(character) for character in set(sample)}
    runs = [(role, len(list(run))) for role, run in groupby(sample.translate(roles))]
    unspaced = [length for role, length in runs if role == "u"]
    order = "".join(role for role, _ in runs)
    untagged = order.replace("u.w ", "u ")  # a segmenter may write parts of speech: 北京/ns
    cuts = sum(a == "u" and b == "u" for a, b in pairwise(untagged.replace(" ", "")))
    joins = sum(unspaced) - len(unspaced)
    if sum(unspaced) <= order.count("w") or cuts > _SEGMENTED_SHARE * (cuts + joins):
        return "word"
    words = sum("u" in word.translate(roles) for word in re.findall(r"\S+", sample, re.ASCII))
    if asked and sum(unspaced) > _LONGEST_MEAN_WORD * words:
        raise NextokError(
            "The word tokenizer needs spaces between words, and this text, like unsegmented "
            "Chinese, has too few; use the tokenizer char or bpe, or segment the text first."
        )
    return asked or "char"


def _role(character: str) -> str:
    """w for part of a spaced word, u for a letter of a script without spaces, a space, or a dot."""
    if is_word_character(character):
        return "w"
    return "u" if character.isalpha() else " " if character in " \t" else "."


def learn_tokenizer(
    kind: TokenizerKind, texts: Iterable[str], vocab_size: int | None = None
) -> TrainedTokenizer:
    """`vocab_size` counts the special tokens. Words and characters beyond it become <unk>."""
    if kind == "bpe":
        return _learn_bpe(texts, vocab_size or BPE_VOCAB_SIZE)
    unit = Unit.word if kind == "word" else Unit.character
    counts = dict(zip(*count_tokens((text.encode() for text in texts), unit), strict=True))
    tokens = sorted(counts.keys() - SPECIAL_TOKENS)
    tokens.sort(key=counts.__getitem__, reverse=True)
    return make_tokenizer(kind, [*SPECIAL_TOKENS, *tokens][:vocab_size])


def _learn_bpe(texts: Iterable[str], vocab_size: int) -> BpeTokenizer:
    from tokenizers import pre_tokenizers, trainers

    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        show_progress=False,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    pipeline = bpe_pipeline({}, [])
    pipeline.train_from_iterator(texts, trainer)
    return BpeTokenizer(*parse_vocabulary(pipeline.to_str()))

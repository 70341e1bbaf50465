"""Turns a corpus into token ids: learns a tokenizer, encodes text, pairs and conversations as
`generate` will, and checks that the tokenizer knows the language."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextok.errors import NextokError
from nextok.text.chat import Messages
from nextok.text.prompts import without_frame
from nextok.text.tokenizers.base import IdArray, Tokenizer
from nextok.text.tokenizers.trained import (
    SpecialTokens,
    TokenizerKind,
    choose_kind,
    learn_vocab,
    recurring_characters,
)
from nextok.training.corpus import Corpus, even_blocks, refuse_mostly_unknown, report_unknown

Ids = NDArray[np.unsignedinteger[Any]]
Mask = NDArray[np.bool_]

_BPE_FROM = 5_000_000  # characters of text; less is too little to learn the pieces' meanings from
_MOST_UNITS, _MOST_PIECES = 50_000, 16_384
_BPE_SAMPLE, _SPACING_SAMPLE, _SAMPLE_PARTS = 1 << 23, 1 << 16, 256

_CHUNK = 1 << 15  # characters; a tokenizer needs about a hundred times a text's size
_LONGEST_CHUNK = 1 << 20
_OVERLAP = 1 << 8
_CHUNKS_AT_ONCE, _CUTS_TRIED = 16, 32
_WORD_END = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=\s)")

_COUNTED_AT_ONCE, _PASSAGE_CHARACTERS = 1 << 22, 256
_SIDES = {"text": ["text"], "pairs": ["sources", "targets"], "chat": ["prompts", "answers"]}


def train_tokenizer(
    folder: Path,
    corpus: Corpus,
    specials: SpecialTokens,
    asked: TokenizerKind | None,
    size: int | None,
) -> None:
    kind = _tokenizer_kind(corpus, asked)
    texts: Iterable[str] = corpus.blocks()
    if kind == "bpe":
        texts = list(_sample(texts, corpus.characters, _BPE_SAMPLE))
        size = size or _bpe_size(texts, corpus.characters)
    folder.mkdir()
    learn_vocab(kind, specials, texts, size or _MOST_UNITS).save(folder)


def _tokenizer_kind(corpus: Corpus, asked: TokenizerKind | None) -> TokenizerKind:
    def by_spacing(side: slice) -> TokenizerKind:
        parts = _sample(corpus.blocks(side), corpus.characters, _SPACING_SAMPLE)
        return choose_kind("".join(parts), asked)

    if asked == "word":  # refused for text without spaces, even on one side of the pairs
        for side in range(2 if corpus.shape == "pairs" else 1):
            by_spacing(slice(side, side + 1))
    if asked or corpus.shape == "pairs":
        return asked or "bpe"
    return "char" if corpus.characters < _BPE_FROM or by_spacing(slice(None)) == "char" else "bpe"


def _bpe_size(sample: list[str], characters: int) -> int:
    """Grows slowly with the corpus, since the head's cost grows with it."""
    pieces = max(3 * math.isqrt(characters), 512) + len(recurring_characters(sample))
    return min(math.ceil(pieces / 64) * 64, _MOST_PIECES)


def _sample(blocks: Iterable[str], characters: int, wanted: int) -> Iterator[str]:
    """At most about so much text, from all over the corpus."""
    parts = even_blocks(blocks, wanted // _SAMPLE_PARTS)
    return islice(parts, 0, None, math.ceil(characters / wanted))


def encode_text(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[IdArray]:
    """The ids that a text of any length would get whole, a bounded chunk at a time."""
    chunks = _chunks(tokenizer, blocks)
    while batch := list(islice(chunks, _CHUNKS_AT_ONCE)):
        encoded = tokenizer.encode_batch([text for text, _ in batch])
        yield from (ids[repeated:] for ids, (_, repeated) in zip(encoded, batch, strict=True))


def _chunks(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each chunk, and how many of its tokens repeat the end of the one before.

    The overlap is there for tokenizers that treat a text's start specially.
    """
    text, repeated = "", 0
    for block in even_blocks(blocks, _CHUNK):
        if text and (found := _safe_cut(tokenizer, block)):
            cut, count = found
            yield text + block[:cut], repeated
            text, repeated = block[cut - _OVERLAP :], count
        elif len(text) >= _LONGEST_CHUNK:  # one endless word, which has to break somewhere
            yield text, repeated
            text, repeated = block, 0
        else:
            text += block
    yield text, repeated


def _safe_cut(tokenizer: Tokenizer, text: str) -> tuple[int, int] | None:
    """The end of a word that what follows does not change, and the tokens in its overlap."""
    for match in islice(_WORD_END.finditer(text, _OVERLAP, len(text) - _OVERLAP), _CUTS_TRIED):
        cut = match.start()
        around = text[cut - _OVERLAP : cut + _OVERLAP]
        before, both = tokenizer.encode_batch([around[:_OVERLAP], around])
        if np.array_equal(before, both[: len(before)]):
            return cut, len(before)
    return None


class Record(NamedTuple):
    source: Ids  # the encoder's input; empty for a decoder-only model
    tokens: Ids  # the decoder's, with the end token but not an encoder-decoder's start token
    loss_mask: Mask  # which of `tokens` are predicted


# The records of one pair or conversation, and the prompt by which it is held out or not.
Encoded = tuple[list[Record], Sequence[int]]


def encode_records(
    tokenizer: Tokenizer, has_encoder: bool, generation: Mapping[str, Any], corpus: Corpus
) -> Iterator[Encoded]:
    for batch in corpus.batches():
        if corpus.shape == "chat":
            for messages, place in batch:
                try:
                    yield _conversation(tokenizer, messages)
                except NextokError as error:
                    raise error.prefixed(f"{place}: ") from None
        elif has_encoder:
            yield from _translations(tokenizer, generation, batch)
        elif tokenizer.has_chat_template:
            for source, target in batch:
                asked = {"role": "user", "content": source}
                yield _conversation(tokenizer, [asked, {"role": "assistant", "content": target}])
        else:
            yield from _completions(tokenizer, batch)


def _conversation(tokenizer: Tokenizer, messages: Messages) -> Encoded:
    """One record, unless the template rewrites earlier turns, as some do to drop reasoning."""
    records, prompts = [], []
    tokens: list[int] = []
    loss_mask: list[bool] = []
    for turn in range(1, len(messages)):
        if messages[turn]["role"] != "assistant":
            continue
        prompt, answer = tokenizer.encode_answer(messages[: turn + 1])
        prompts.append(prompt)
        if prompt[: len(tokens)] != tokens:
            records.append(_record([], tokens, loss_mask))
            loss_mask = []
        loss_mask += [False] * (len(prompt) - len(loss_mask)) + [True] * len(answer)
        tokens = prompt + answer
    return [*records, _record([], tokens, loss_mask)], prompts[0]


def _translations(
    tokenizer: Tokenizer, generation: Mapping[str, Any], pairs: list[tuple[str, str]]
) -> Iterator[Encoded]:
    leading, trailing, end = list(tokenizer.leading), list(tokenizer.trailing), _end(tokenizer)
    opening = leading
    if languages := tokenizer.languages:
        leading, trailing = languages.frame(generation["source_lang"], trailing)
        opening = languages.opening(generation["target_lang"])
    for source, target in _encode_pairs(tokenizer, pairs):
        source = leading + without_frame(source, leading, trailing) + trailing
        target = opening + without_frame(target, opening, end) + end
        yield [_record(source, target, [True] * len(target))], source


def _completions(tokenizer: Tokenizer, pairs: list[tuple[str, str]]) -> Iterator[Encoded]:
    leading, end = list(tokenizer.leading), _end(tokenizer)
    for (source, target), (_, text) in zip(_encode_pairs(tokenizer, pairs), pairs, strict=True):
        if tokenizer.strips_leading_space:
            target = _continuation(tokenizer, text) or target
        prompt = leading + without_frame(source, leading, [])
        answer = without_frame(target, [], end) + end
        yield [_record([], prompt + answer, [False] * len(prompt) + [True] * len(answer))], prompt


def _encode_pairs(
    tokenizer: Tokenizer, pairs: list[tuple[str, str]]
) -> Iterator[tuple[list[int], list[int]]]:
    sources = tokenizer.encode_batch([source for source, _ in pairs])
    targets = tokenizer.encode_batch([target for _, target in pairs], target=True)
    return ((a.tolist(), b.tolist()) for a, b in zip(sources, targets, strict=True))


def _continuation(tokenizer: Tokenizer, text: str) -> list[int] | None:
    """A text's ids after a line feed, where they lack the space that a text's start is given."""
    before, both = (ids.tolist() for ids in tokenizer.encode_batch(["\n", "\n" + text]))
    return both[len(before) :] if both[: len(before)] == before else None


def _end(tokenizer: Tokenizer) -> list[int]:
    """A model trained on plain text has no end token, and ends an answer as it ends a line."""
    if tokenizer.eos is None:
        return tokenizer.encode("\n", add_special_tokens=False)
    return [tokenizer.eos]


def _record(source: list[int], tokens: list[int], mask: list[bool]) -> Record:
    return Record(np.array(source, np.uint32), np.array(tokens, np.uint32), np.array(mask, bool))


def check_unknown(
    tokenizer: Tokenizer,
    corpus: Corpus,
    ids: Ids,
    loss_mask: Mask | None = None,
    *,
    pretrained: bool,
    refuse: bool,
) -> None:
    """Reports the unknown share of a text, or of each side of records, and refuses over half."""
    if tokenizer.unknown is None:
        return
    for side, name in enumerate(_SIDES[corpus.shape]):
        unknown = total = 0
        for start in range(0, len(ids), _COUNTED_AT_ONCE):
            part = ids[start : start + _COUNTED_AT_ONCE]
            if loss_mask is not None:
                part = part[loss_mask[start : start + _COUNTED_AT_ONCE] == bool(side)]
            unknown += int(np.count_nonzero(part == tokenizer.unknown))
            total += len(part)
        place = f"the {name} of {corpus.name}"
        if unknown and refuse:
            tokens, characters = _count_sample(tokenizer, corpus, side)
            refuse_mostly_unknown(tokens[True], tokens.total(), place, "tokens", pretrained)
            if pretrained:  # SentencePiece makes one token of a whole run of unknown characters
                refuse_mostly_unknown(
                    characters[True], characters.total(), place, "characters", True
                )
        report_unknown(unknown, total, place)


def _count_sample(
    tokenizer: Tokenizer, corpus: Corpus, side: int
) -> tuple[Counter[bool], Counter[bool]]:
    """Tokens and characters, by whether they are unknown, in passages from all over one side.

    End tokens, templates, white space and a prefix that every record has are left out, since they
    are known whatever the language.
    """
    prefix = 0 if corpus.shape == "text" else _shared_prefix(_texts(corpus, side))
    count = sum(len(text) - prefix for text in _texts(corpus, side)) // _PASSAGE_CHARACTERS
    passages = even_blocks((text[prefix:] for text in _texts(corpus, side)), _PASSAGE_CHARACTERS)
    tokens, characters = Counter[bool](), Counter[bool]()
    for text in islice(passages, 0, None, count // _SAMPLE_PARTS + 1):
        ids, spans = tokenizer.spans(text, target=corpus.shape == "pairs" and side == 1)
        for token, (start, end) in zip(ids, spans, strict=True):
            unknown = token == tokenizer.unknown
            if unknown or tokenizer.piece(token).strip():
                tokens[unknown] += 1
                characters[unknown] += len(text[start:end].strip())
    return tokens, characters


def _texts(corpus: Corpus, side: int) -> Iterator[str]:
    for batch in corpus.batches():
        if corpus.shape == "text":
            yield batch
        elif corpus.shape == "pairs":
            yield from (f"{pair[side]}\n" for pair in batch)
        else:
            messages = (message for turns, _ in batch for message in turns)
            said = (each for each in messages if each["role"] == ("user", "assistant")[side])
            yield from (f"{each.get('content') or ''}\n" for each in said)


def _shared_prefix(texts: Iterator[str]) -> int:
    """The length of the whole words with which they all begin, unless they are all the same."""
    shared = first = next(texts, "")
    for text in texts:
        if not text.startswith(shared):
            shared = commonprefix([shared, text])  # noqa: RUF071 (these are not paths)
    return 0 if shared == first else max(shared.rfind(" "), shared.rfind("\n")) + 1

"""Texts as the tokens to score and the tokens that come before them, a bounded part at a time."""

import codecs
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from nextok.checks import refuse
from nextok.engines.protocol import UNBOUNDED
from nextok.errors import NextokError
from nextok.text.prompts import PromptEncoder, is_ids, without_frame
from nextok.text.tokenizers.base import Span, Tokenizer
from nextok.text.words import is_chinese

# A tokenizer needs about a hundred times a text's size, so a long text is split into parts. Each is
# tokenised with a margin of its neighbours, and cut where a token starts.
PART_CHARACTERS = 1 << 16
MARGIN = 1 << 10


@dataclass
class Passage:
    text: str
    ids: list[int]  # the tokens to score
    spans: list[Span]
    before: list[int]  # what the model has read: a start token, a context, earlier parts
    skipped: int  # tokens before those, too far back to matter
    source: list[int]
    first: bool  # of its text
    last: bool


@dataclass(frozen=True)
class Framing:
    """How a call surrounds each text."""

    prompts: PromptEncoder
    decoder_start: int | None  # set when the context is a source
    bos: bool | None
    end: int | None  # the end token, if it is to be scored
    window: int  # if UNBOUNDED, the model carries its state from each part to the next
    masked: bool

    def passages(self, text: Any, context: object) -> Iterator[Passage]:
        """`text` is a string, token ids, or an iterator of strings that make up one text."""
        tokenizer = self.prompts.tokenizer
        has_source = self.decoder_start is not None
        source, before, joins = self._context(context, isinstance(text, str | Iterator))
        if isinstance(text, str | Iterator):
            parts = _split(tokenizer, joins, [text] if isinstance(text, str) else text, has_source)
        elif is_ids(text):
            ids = self.prompts.body(text)
            parts = iter([_Part([], ids, *spell(tokenizer, ids, not before or has_source), True)])
        else:
            refuse("A text to score", text, "a string or a list of token ids")
        skipped = 0
        for index, part in enumerate(parts):
            passage = Passage(
                part.text, part.ids, part.spans, before, skipped, source, index == 0, part.last
            )
            self.prompts.known(part.context + part.ids)
            if passage.first:
                self._begin(passage, part.context, spelled=not is_ids(text))
            if part.last and self.end is not None and passage.ids[-1:] != [self.end]:
                passage.ids.append(self.end)
                passage.spans.append((len(part.text), len(part.text)))
            needed = 1 if self.window == UNBOUNDED and not passage.first else self.window
            passage.skipped += max(0, len(passage.before) - needed)
            passage.before = passage.before[-needed:]
            yield passage
            before, skipped = passage.before + passage.ids, passage.skipped

    def _context(self, context: object, joinable: bool) -> tuple[list[int], list[int], str]:
        """The source, the tokens before the text, and a string to tokenise together with it."""
        if self.decoder_start is not None:
            if context is None:
                raise NextokError(
                    "An encoder-decoder model scores a text given its source; pass that as the "
                    "context."
                )
            return self.prompts.encode(context, self.bos, truncate=None), [self.decoder_start], ""
        if context is None or (joinable and isinstance(context, str)):
            return [], [], context or ""
        return [], self.prompts.body(context), ""

    def _begin(self, passage: Passage, context: list[int], spelled: bool) -> None:
        """Put the start tokens in place, at most once."""
        if self.decoder_start is not None:
            # The decoder writes its tokenizer's start token itself, so that one is scored.
            leading = list(self.prompts.tokenizer.leading)
            if spelled and passage.ids[: len(leading)] != leading:
                passage.ids[:0], passage.spans[:0] = leading, [(0, 0)] * len(leading)
            return
        leading, before = self.prompts.leading(self.bos), passage.before + context
        if not before and passage.ids[: len(leading)] == leading:
            del passage.ids[: len(leading)], passage.spans[: len(leading)]
        trailing = list(self.prompts.tokenizer.trailing) if self.masked else []
        passage.before = without_frame(before, leading, trailing)
        if not self.masked:
            passage.before[:0] = leading
        elif passage.last:  # every window gets its own frame
            passage.ids = without_frame(passage.ids, [], trailing)
            del passage.spans[len(passage.ids) :]


@dataclass
class _Part:
    context: list[int]
    ids: list[int]
    text: str
    spans: list[Span]
    last: bool


def _split(
    tokenizer: Tokenizer, context: str, pieces: Iterable[str], target: bool
) -> Iterator[_Part]:
    behind, first = context, True
    size = PART_CHARACTERS + MARGIN
    unread, text, position = iter(pieces), "", 0
    while True:
        while len(text) - position <= size and (piece := next(unread, None)) is not None:
            text, position = text[position:] + piece, 0
        last = len(text) - position <= size
        ahead = text[position : position + size]
        ids, spans = tokenizer.spans(behind + ahead, target=target)
        # Every token that covers any of the text is the text's.
        begin = bisect_right(spans, len(behind), key=lambda span: span[1]) if behind else 0
        crosses = begin < len(ids) and spans[begin][0] < len(behind)
        if crosses and first and ids[begin] != tokenizer.unknown:
            # A span also takes in characters that the tokenizer drops, which no token covers.
            begin += tokenizer.spans(behind)[0] == ids[: begin + 1]
        elif crosses and not first:
            behind = ""  # the tokenizer now disagrees with the cut, and nothing may count twice
            continue
        spans = [(max(0, start - len(behind)), end - len(behind)) for start, end in spans[begin:]]
        context_ids, ids = ids[:begin] if first else [], ids[begin:]
        count = len(ids) if last else _cut(ahead, spans)
        length = spans[count][0] if count < len(ids) else len(ahead)
        yield _Part(context_ids, ids[:count], ahead[:length], spans[:count], last)
        if last:
            return
        margin = bisect_left(spans, length - MARGIN, hi=count, key=lambda span: span[0])
        behind = ahead[spans[margin][0] : length] if margin < count else ""
        position, first = position + length, False


def _cut(text: str, spans: list[Span]) -> int:
    """The token that starts the next part: at a word if there is one, else at a character."""
    end = bisect_right(spans, PART_CHARACTERS, key=lambda span: span[0])
    clean = [
        index
        for index in range(end - 1, max(0, end - MARGIN), -1)
        if 0 < spans[index - 1][1] <= spans[index][0]
    ]
    for index in clean:
        previous, first = text[spans[index][0] - 1], text[spans[index][0]]
        if (first.isspace() or is_chinese(first)) and not previous.isspace():
            return index
    return clean[0] if clean else len(spans)


def spell(tokenizer: Tokenizer, ids: list[int], starts_text: bool) -> tuple[str, list[Span]]:
    """The text of token ids, and the characters that each has a part in."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    strip = starts_text and tokenizer.strips_leading_space
    texts, spans, length = [], [], 0
    for token in ids:
        piece = tokenizer.piece(token)
        if piece and strip:
            piece, strip = piece.removeprefix(b" "), False
        strip = strip or token == tokenizer.line_feed
        texts.append(decoder.decode(piece))
        start, length = length, length + len(texts[-1])
        spans.append((start, length + bool(decoder.getstate()[0])))
    return "".join(texts) + decoder.decode(b"", final=True), spans

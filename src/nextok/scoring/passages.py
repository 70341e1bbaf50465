"""Texts as the tokens to score and the tokens that come before them, a bounded part at a time."""

import math
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from nextok.checks import refuse
from nextok.engines.protocol import BOUNDARY, NO_BOUNDARY, UNBOUNDED, Floats, Statistics
from nextok.errors import NextokError, Option
from nextok.scoring.results import Detail, Surprisal
from nextok.text.detokenizer import detokenize
from nextok.text.prompts import PromptEncoder, is_ids, without_frame
from nextok.text.tokenizers.base import Span, Tokenizer
from nextok.text.words import is_chinese, is_unspaced, is_word_character

# A tokenizer needs about a hundred times a text's size, so a long text is split into parts. Each is
# tokenised with a margin of its neighbours, and cut where a token starts.
PART_CHARACTERS = 1 << 16
MARGIN = 1 << 10

_LEAST_LOGPROB = -87.0  # engines sum probabilities in float32, which ends here
_CLOSING = re.compile(r"[.,;:!?…%)\]}”’»]+|['’](s|re|ve|ll|d|m)|n['’]t")
_SINGLE_QUOTED = re.compile(r"'(?!(s|t|re|ve|ll|d|m)\b)[^']+'(?!\w)")  # and not an apostrophe

_boundaries: WeakKeyDictionary[Tokenizer, Floats] = WeakKeyDictionary()


@dataclass
class Passage:
    text: str
    ids: list[int]  # the tokens to score
    spans: list[Span]
    before: list[int]  # unscored: a start token, a context, earlier parts
    lead: int = 0  # characters of `text` that are a separator, and not the caller's own
    following: int | None = None  # the first token of the text's next part
    first: bool = True  # of its text
    last: bool = True
    skipped: int = 0  # tokens before `before`, too far back to matter
    source: list[int] = field(default_factory=list)
    previous: str = ""  # the character before `text`

    def word_ends(self, tokenizer: Tokenizer, start: int = 0) -> Iterator[int]:
        """The positions, up to `len(ids)`, at which a boundary shows a word to be complete."""
        for index in range(start, len(self.ids) + 1 if self.ids else 0):
            token = self.ids[index] if index < len(self.ids) else self.following
            last = self.text[slice(*self.spans[index - 1])][-1:] if index else self.previous
            is_boundary = (
                token is None
                or tokenizer.piece(token)[:1].isspace()
                or (token in tokenizer.special and token != tokenizer.unknown)
            )
            if is_boundary and _ends_word(last):
                yield index

    def unknown_bytes(self, tokenizer: Tokenizer, start: int = 0) -> int:
        """How much of the text unknown tokens hide. A corpus's own `<unk>` hides nothing."""
        if tokenizer.unknown is None or tokenizer.unknown not in self.ids:
            return 0
        literal = tokenizer.label(tokenizer.unknown).strip()
        spans = compress(self.spans[start:], map(tokenizer.unknown.__eq__, self.ids[start:]))
        hidden = (self.text[slice(*span)] for span in spans)
        return sum(len(each.encode()) for each in hidden if each.strip() != literal)

    def describe(self, tokenizer: Tokenizer, rows: Statistics) -> Detail:
        """`rows` has one for each token, and one for the position after the last."""
        text, spans, tokens = self.text[self.lead :], self.spans, []
        values = rows.tolist()
        for index, (token, (start, end)) in enumerate(zip(self.ids, spans, strict=True)):
            shares_character = (index > 0 and spans[index - 1][1] > start) or (
                index + 1 < len(spans) and spans[index + 1][0] < end
            )
            start, end = max(0, start - self.lead), max(0, end - self.lead)
            shown = tokenizer.label(token) if shares_character or start == end else text[start:end]
            logprob, _, nats, rank = values[index]
            asked = () if math.isnan(rank) else (max(0.0, nats) / math.log(2), int(rank))
            logprob = None if math.isnan(logprob) else logprob
            tokens.append(Surprisal(token, shown, start, end, logprob, *asked))
        boundaries, targets = [0.0] * len(values), [*self.ids, self.following]
        for index in () if np.isnan(rows[:, BOUNDARY]).all() else self.word_ends(tokenizer):
            logprob, spaces, *_ = values[index]
            if math.isnan(spaces):
                continue
            if (target := targets[index]) is None:
                boundaries[index] = max(spaces, _LEAST_LOGPROB)
            elif tokenizer.piece(target).startswith(b" "):
                boundaries[index] = max(spaces, logprob, _LEAST_LOGPROB)
            else:  # a line end or an end token, which completes a word as well as a space does
                boundaries[index] = max(float(np.logaddexp(spaces, logprob)), _LEAST_LOGPROB)
        return Detail(text, tokens, boundaries)


@dataclass(frozen=True)
class PassageEncoder:
    """Tokenises each text together with its context, separator and special tokens."""

    prompts: PromptEncoder
    decoder_start: int | None  # set when the context is a source
    bos: bool | None
    eos: bool | None
    separator: str | None
    chat: tuple[bool | None, Mapping[str, object] | None]  # for `PromptEncoder.tokenize`
    end: int | None  # the end token
    window: int  # if UNBOUNDED, the model carries its state from each part to the next
    masked: bool

    def passages(self, text: Any, context: object) -> Iterator[Passage]:
        """`text` is a string, token ids, or an iterator of strings that make up one text."""
        tokenizer = self.prompts.tokenizer
        has_source = self.decoder_start is not None
        source, before, joins = self._context(context, isinstance(text, str | Iterator))
        is_target = has_source or (self.prompts.plain_pairs and bool(before))
        end, lead = self.end if (is_target if self.eos is None else self.eos) else None, ""
        if isinstance(text, str | Iterator):
            pieces = filter(None, [text] if isinstance(text, str) else text)
            opening = next(pieces, "")
            if not is_target:
                lead = lead_for(tokenizer, self.separator, joins or before, opening)
            elif not has_source:  # as in training, a line feed keeps SentencePiece's space away
                lead, joins = self.separator or "", "\n" * tokenizer.strips_leading_space
            parts = _split(tokenizer, joins, chain([lead + opening], pieces), has_source)
        elif is_ids(text):
            ids = self.prompts.tokenize(text)
            spelling, spans = detokenize(tokenizer, ids, () if has_source else before)
            parts = iter([Passage(spelling, ids, spans, [])])
        else:
            refuse("A text to score", text, "a string or a list of token ids")
        skipped = 0
        for passage in parts:
            joined, passage.before = [] if is_target else passage.before, before
            passage.lead, passage.skipped, passage.source = len(lead), skipped, source
            self.prompts.check_ids(joined + passage.ids)
            if passage.first:
                self._begin(passage, context, joined, spelled=not is_ids(text))
            if not (passage.first and has_source):
                passage.previous = ending(tokenizer, passage.before)[-1:]
            if passage.last and end is not None and passage.ids[-1:] != [end]:
                passage.ids.append(end)
                passage.spans.append((len(passage.text), len(passage.text)))
            needed = 1 if self.window == UNBOUNDED and not passage.first else self.window
            passage.skipped += max(0, len(passage.before) - needed)
            passage.before = passage.before[-needed:]
            yield passage
            before, skipped, lead = passage.before + passage.ids, passage.skipped, ""

    def _context(self, context: object, joinable: bool) -> tuple[list[int], list[int], str]:
        """The source, the tokens before the text, and a string to tokenise together with it."""
        if self.decoder_start is not None:
            if context is None:
                raise NextokError(
                    "An encoder-decoder model scores a text given its source; give that as ",
                    Option("context"),
                    ".",
                )
            ids = self.prompts.tokenize(context, *self.chat)
            self.prompts.refuse_unknown(context, ids)
            self.prompts.note_unknown(context, ids)
            return self.prompts.build_input(context, ids, self.bos, None), [self.decoder_start], ""
        joinable = joinable and not self.prompts.plain_pairs
        if context is None or (joinable and isinstance(context, str)):
            return [], [], context or ""
        return [], self.prompts.tokenize(context, *self.chat), ""

    def _begin(self, passage: Passage, context: object, joined: list[int], spelled: bool) -> None:
        """Put the start tokens in place, at most once. `joined` is a string context's ids."""
        if self.decoder_start is not None:
            # The decoder writes its start token or language itself, so that one is scored.
            leading = self.prompts.opening
            if spelled and passage.ids[: len(leading)] != leading:
                passage.ids[:0], passage.spans[:0] = leading, [(0, 0)] * len(leading)
            return
        before, bos = passage.before + joined, self.bos
        if bos is None and not (before or self.masked) and self.prompts.start is not None:
            bos = True
        leading, special = self.prompts.leading(bos, context), self.prompts.tokenizer.special
        # Where a line feed serves as the start token, a text's own is still to be scored.
        if not before and passage.ids[: len(leading)] == leading and special.issuperset(leading):
            del passage.ids[: len(leading)], passage.spans[: len(leading)]
        trailing = list(self.prompts.tokenizer.trailing) if self.masked else []
        passage.before = without_frame(before, leading, trailing)
        if not self.masked:
            passage.before[:0] = leading
        elif passage.last:  # every window gets its own special tokens
            passage.ids = without_frame(passage.ids, [], trailing)
            del passage.spans[len(passage.ids) :]


def lead_for(tokenizer: Tokenizer, given: str | None, context: str | list[int], text: str) -> str:
    """The separator to put before a text. It is scored as a part of it."""
    if not (context and text):
        return ""
    if given is not None:
        return given
    if isinstance(context, str):
        return _separator(tokenizer, context, text)
    # After ids the text is tokenised alone, and then some tokenizers add the space themselves.
    adds_space = tokenizer.strips_leading_space
    return "" if adds_space else _separator(tokenizer, ending(tokenizer, context), text)


def ending(tokenizer: Tokenizer, ids: list[int]) -> str:
    """The last character or more of what some tokens spell; nothing after a special token."""
    if not ids or (ids[-1] in tokenizer.special and ids[-1] != tokenizer.unknown):
        return ""
    return detokenize(tokenizer, ids[-4:])[0]


def _split(
    tokenizer: Tokenizer, context: str, pieces: Iterable[str], target: bool
) -> Iterator[Passage]:
    """The parts of a text. The first has the tokens of `context` before it, the others none."""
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
        before, ids = ids[:begin] if first else [], ids[begin:]
        count = len(ids) if last else _cut(ahead, spans)
        length = spans[count][0] if count < len(ids) else len(ahead)
        following = ids[count] if count < len(ids) else None
        yield Passage(ahead[:length], ids[:count], spans[:count], before, 0, following, first, last)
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


# Where words begin and end.


def _separator(tokenizer: Tokenizer, context: str, text: str) -> str:
    """A space, if a word of the text would otherwise run into the context."""
    last, first = context[-1:], text[:1]
    if not (last.strip() and first.strip()):
        return ""
    if tokenizer.whole_words:  # its corpus had spaces around punctuation and Chinese words too
        return " "
    if any(context.endswith(tokenizer.label(token)) for token in tokenizer.special):
        return ""
    return " " if _begins_word(text) and _ends_word(last) and not _opens(context) else ""


def _begins_word(text: str) -> bool:
    """With a letter or digit, perhaps after opening brackets, quotes or a currency sign."""
    for character in text[1:] if _SINGLE_QUOTED.match(text) else text:
        opens = character in '"¿¡' or unicodedata.category(character) in ("Ps", "Pi", "Sc")
        if not opens or is_unspaced(character):
            return is_word_character(character)
    return False


def with_separators(tokenizer: Tokenizer, words: list[str], fixed: str | None) -> list[str]:
    """The rows of a table, each after the space that running text would have before it."""
    pieces, before, quotes = [], "", 0
    for word in words:
        attached = not tokenizer.whole_words and (
            (quotes % 2 == 1 if word == '"' else _CLOSING.fullmatch(word))
            or (quotes % 2 == 1 if before == '"' else before != "'" and _opens(before))
            or any(map(is_unspaced, before[-1:] + word[:1]))
        )
        joint = ("" if attached else " ") if fixed is None else fixed
        pieces.append(joint + word if word and before else word)
        before, quotes = word or before, quotes + word.count('"')
    return pieces


def _opens(text: str) -> bool:
    """Whether a text ends in an opening bracket or quotation mark."""
    last = text[-1:]
    if last in ("'", '"'):
        return not text[-2:-1].strip() or unicodedata.category(text[-2]) == "Ps"
    return last in "¿¡" or unicodedata.category(last) in ("Ps", "Pi")


def _ends_word(character: str) -> bool:
    """Whether only white space after this character would show that its word is complete."""
    return bool(character.strip()) and not is_unspaced(character)


def boundary_tokens(tokenizer: Tokenizer, vocab_size: int) -> Floats:
    """1 for each token that begins with a space. A vocabulary of whole words needs no boundary."""
    if tokenizer.whole_words:
        return NO_BOUNDARY
    if tokenizer not in _boundaries:
        spaced = [piece.startswith(b" ") for piece in tokenizer.pieces[:vocab_size]]
        marks = np.pad(np.array(spaced, np.float32), (0, vocab_size - len(spaced)))
        _boundaries[tokenizer] = marks if marks.any() else NO_BOUNDARY
    return _boundaries[tokenizer]


def masked_word_ends(text: str, spans: list[Span]) -> list[int]:
    """For each token, the first token after its word. As in BERT, punctuation is a word."""
    ends = [len(spans)] * len(spans)
    for index in reversed(range(len(spans) - 1)):
        (start, end), (following, stop) = spans[index : index + 2]
        joint = text[start:end][-1:], text[following:stop][:1]
        inside = following < end or not any(map(_stands_alone, joint))
        ends[index] = ends[index + 1] if inside else index + 1
    return ends


def _stands_alone(character: str) -> bool:
    if character.isascii():
        return not character.isalnum()
    return unicodedata.category(character)[0] in "PZ" or is_chinese(character)

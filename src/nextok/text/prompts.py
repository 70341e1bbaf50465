"""Prompts of every form, and a conversation from turn to turn, as token ids that fit a model."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from nextok.checks import integer, refuse
from nextok.errors import ContextOverflow, NextokError, Option, notices
from nextok.text.chat import checked_messages
from nextok.text.sentences import without_prefix
from nextok.text.tokenizers.base import Span, Tokenizer
from nextok.text.words import is_unspaced_letter, is_word_character

Message = dict[str, str]
Messages = Sequence[Mapping[str, Any]]
TokenIds = Sequence[int] | NDArray[np.integer[Any]]
Prompt = str | Messages | TokenIds
Note = Callable[[str], None]  # takes a notice for the user

MOST_CHARACTERS = 4_000_000
LINE_END = re.compile(r"\r\n?|\n")
_MOST_NAMED = 10  # unknown characters or words, in a message

# A template may do anything, such as number the turns. So a short conversation is also encoded
# whole, as is a long one each time it doubles, and one difference ends the shortcut.
_SHORT = 16  # exchanges
# Forgetting moves every token, so all are prefilled again. To keep that rare, a long
# conversation forgets at least this share of its exchanges.
_SHARE = 1 / 4


def is_ids(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iufb"
    # A column of texts has NaN where one is missing.
    return isinstance(value, list | tuple | range) and all(
        isinstance(item, Number) and item == item for item in value[:1]
    )


def is_messages(value: object) -> bool:
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return is_list and any(isinstance(first, Mapping) for first in cast(Any, value)[:1])


def is_many(value: object) -> bool:
    """Whether a value is a collection of prompts rather than one. An empty list is a collection."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        return False
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return False
    # Going through a table gives the names of its columns, or its rows, but never its texts.
    if hasattr(type(value), "columns") or hasattr(type(value), "column_names"):
        raise NextokError(
            f'A {type(value).__name__} is a whole table; pick a column, as in table["text"].'
        )
    if isinstance(value, set | frozenset):
        raise NextokError("A set has no order to give results in; pass a list, as sorted(texts).")
    return not is_messages(value) and not (is_ids(value) and any(True for _ in value))


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    vocab_size: int
    context_length: int
    bos: int | None  # the model's start token, whether or not its tokenizer adds it
    has_encoder: bool
    translates: bool = False  # whatever the source says: it was trained on single sentences
    plain_pairs: bool = False  # it learned targets straight after their sources, tokenised apart
    source_lang: str | None = None  # these two are for a tokenizer with languages
    target_lang: str | None = None

    @property
    def language(self) -> str | None:
        """Of the sources, if it is known."""
        return self.source_lang.partition("_")[0] if self.source_lang else self.tokenizer.language

    @property
    def opening(self) -> list[int]:
        """What an encoder-decoder model writes before its text."""
        languages = self.tokenizer.languages
        return languages.opening(self.target_lang) if languages else list(self.tokenizer.leading)

    def tokenize(
        self,
        prompt: Any,
        continue_final_message: bool | None = None,
        variables: Mapping[str, object] | None = None,
    ) -> list[int]:
        """A prompt's own tokens, without the special ones around it."""
        if isinstance(prompt, str):
            check_size(len(prompt))
            ids = self._text_ids(prompt)
        elif is_messages(prompt):
            check_size(len(str(messages := list(prompt))))
            ids = self.tokenizer.encode_chat(messages, continue_final_message, variables)
        elif is_ids(prompt):
            check = integer(0, self.vocab_size - 1)
            return [check("A token id", token) for token in prompt]
        else:
            wanted = "a string, a list of chat messages or a list of token ids"
            if is_many(prompt) and not isinstance(prompt, list | tuple):
                kind = type(prompt).__name__
                raise NextokError(f"A prompt must be {wanted}; pass one item of the {kind}.")
            refuse("A prompt", prompt, wanted)
        return self.check_ids(ids)

    def check_ids(self, ids: list[int]) -> list[int]:
        if ids and (highest := max(ids)) >= self.vocab_size:
            raise NextokError(
                f"The tokenizer made {self.tokenizer.label(highest)!r} (id {highest}), but the "
                f"model has {self.vocab_size:,} tokens; remove that text or use its own tokenizer."
            )
        return ids

    @cached_property
    def start(self) -> int | None:
        """The token that began a document in training, for a tokenizer that adds none."""
        tokenizer = self.tokenizer
        if self.has_encoder:
            return self.bos
        named = (token for token in tokenizer.special if tokenizer.label(token) == "<|endoftext|>")
        candidates = *named, self.bos, tokenizer.eos
        return next((token for token in candidates if token in range(self.vocab_size)), None)

    def leading(self, bos: bool | None, prompt: object = None) -> list[int]:
        """The tokens to start with: the tokenizer's own, unless `bos` says otherwise.

        A chat's template writes its own.
        """
        if bos is False or (bos is None and is_messages(prompt)):
            return []
        if self.tokenizer.leading or not bos:
            return self.check_ids(list(self.tokenizer.leading))
        if self.start is None:
            raise NextokError(
                "This model has no start token to add; leave out ", Option("bos"), "."
            )
        return [self.start]

    def encode(
        self, prompt: object, bos: bool | None = None, truncate: bool | None = False
    ) -> list[int]:
        """Tokenize a prompt, check it and add its special tokens."""
        ids = self.tokenize(prompt)
        self.refuse_unknown(prompt, ids)
        self.note_unknown(prompt, ids)
        return self.build_input(prompt, ids, bos, truncate)

    def build_input(
        self,
        prompt: object,
        ids: list[int],
        bos: bool | None,
        truncate: bool | None,
        room: int = 0,
        note: Note = notices.warning,
    ) -> list[int]:
        """A prompt's `ids` between its special tokens. Truncating leaves `room` for new tokens."""
        leading = self.leading(bos, prompt)
        trailing = list(self.tokenizer.trailing) if self.has_encoder else []
        if self.tokenizer.languages and (self.source_lang or not is_ids(prompt)):
            leading, trailing = self.tokenizer.languages.frame(self.source_lang, trailing)
        if is_messages(prompt):  # special tokens that the template wrote survive truncation
            own = list(self.tokenizer.leading)
            leading = leading or (own if ids[: len(own)] == own else [])
            trailing = trailing if ids[-len(trailing) :] == trailing else []
        elif is_ids(prompt) and self.has_encoder and not bos:
            # The caller has framed these ids, or chosen not to: only a BOS is ever added.
            leading = leading if leading == [self.bos] or ids[: len(leading)] == leading else []
            trailing = trailing if ids[-len(trailing) :] == trailing else []
        ids = without_frame(ids, leading, trailing)
        if not (leading or ids or trailing):
            if bos is False or self.bos is None:
                raise NextokError("The prompt is empty and has no start token; give it some text.")
            return [self.bos]
        length, frame = len(leading) + len(ids) + len(trailing), len(leading) + len(trailing)
        subject = "text" if self.has_encoder else "prompt"
        if truncate and length + bool(room) > self.context_length:
            kept = max(1, self.context_length - min(room, self.context_length // 2) - frame)
            if kept < len(ids):
                note(
                    f"Truncated the {subject} from {length:,} tokens to {kept + frame:,}: its "
                    f"{'last' if self.has_encoder else 'first'} {len(ids) - kept:,} were cut."
                )
            ids = ids[:kept] if self.has_encoder else ids[-kept:]
        elif length > self.context_length:
            fault = (
                f"The {subject} has {length:,} tokens, but the model's context holds "
                f"{self.context_length:,}; shorten it"
            )
            if truncate is None:  # the call has no such option
                raise ContextOverflow(f"{fault}.")
            raise ContextOverflow(f"{fault} or set ", Option("truncate", True), ".")
        return [*leading, *ids, *trailing]

    def refuse_unknown(self, prompt: object, ids: list[int]) -> None:
        """Judges a chat by the user's last message, and a source without its task prefix."""
        for text in self._with_unknown(prompt, ids, user_only=True)[-1:]:
            text = without_prefix(text) if self.has_encoder else text
            subject = "The text" if self.has_encoder else "The prompt"
            _refuse_mostly_unknown(self.tokenizer, text, subject)

    def note_unknown(self, prompt: object, ids: list[int], note: Note = notices.warning) -> None:
        if notice := unknown_notice(self.tokenizer, self._with_unknown(prompt, ids)):
            note(notice)

    def heal(self, ids: list[int], bos: bool | None, spaced: bool) -> tuple[list[int], bytes]:
        """Token healing: a prompt less its last token, and the bytes that the next must begin with.

        Most tokens carry the space before a word, so a space alone says that no such word follows.
        `spaced` says that the prompt's text ends in one.
        """
        tokenizer = self.tokenizer
        piece = b"" if ids[-1] == tokenizer.unknown else tokenizer.piece(ids[-1])
        if spaced and not piece.endswith(b" "):  # the tokenizer has dropped it
            rest, piece = ids, b" "
        else:
            rest = ids[:-1] or ([] if bos is False or self.start is None else [self.start])
        longer = (each != piece and each.startswith(piece) for each in tokenizer.pieces)
        return (rest, piece) if rest and piece and any(longer) else (ids, b"")

    def _with_unknown(self, prompt: Any, ids: list[int], user_only: bool = False) -> list[str]:
        """A prompt's texts, if there is any unknown token to look for in them."""
        if self.tokenizer.unknown is None or is_ids(prompt) or self.tokenizer.unknown not in ids:
            return []
        if isinstance(prompt, str):
            return [prompt]
        messages = checked_messages(list(prompt))
        return [each["content"] for each in messages if each["role"] == "user" or not user_only]

    def _text_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)


class SentenceEncoder(PromptEncoder):
    """For a model to which each line is a sentence: a line end closes one and opens the next."""

    def _text_ids(self, text: str) -> list[int]:
        assert self.tokenizer.eos is not None
        first, *others = LINE_END.split(text)
        ids = super()._text_ids(first)
        for line in others:
            ids += [self.tokenizer.eos, *self.tokenizer.leading, *super()._text_ids(line)]
        return ids


class Turn(NamedTuple):
    question: Message
    ids: list[int]  # of the whole prompt
    forgotten: int  # exchanges, to make room


class History:
    """A conversation's tokens, kept so that a turn costs no more as the conversation grows."""

    def __init__(self, encode: Callable[[list[Message]], list[int]], most_tokens: int) -> None:
        self._encode, self._most_tokens = encode, most_tokens
        self._messages: list[Message] = []  # the user's and the assistant's, in turn
        self._ids: list[int] = []  # of the prompt for the last answer
        self._extends = True
        self._checked = 0  # the most exchanges that have been encoded whole

    def asking(self, content: str) -> Turn:
        """The next prompt. The history changes only when it is answered."""
        question, exchanges = {"role": "user", "content": content}, len(self._messages) // 2
        ids = self._extended(question)
        if ids is None or exchanges <= _SHORT or exchanges >= 2 * self._checked:
            whole = self._whole(question, 0)
            self._extends, ids = self._extends and ids in (None, whole), whole
            self._checked = max(self._checked, exchanges)
        if len(ids) <= self._most_tokens or not exchanges:
            return Turn(question, ids, 0)
        forgotten = int(exchanges * _SHARE) if exchanges > _SHORT else 1
        if len(ids := self._whole(question, forgotten)) > self._most_tokens:

            def fits(count: int) -> bool:
                return len(self._whole(question, count)) <= self._most_tokens

            forgotten = bisect_left(range(exchanges), True, lo=forgotten, key=fits)
            ids = self._whole(question, forgotten)
        return Turn(question, ids, forgotten)

    def add(self, turn: Turn, answer: str) -> None:
        del self._messages[: 2 * turn.forgotten]
        self._messages += turn.question, {"role": "assistant", "content": answer}
        self._ids = turn.ids

    def _whole(self, question: Message, forgotten: int) -> list[int]:
        return self._encode([*self._messages[2 * forgotten :], question])

    def _extended(self, question: Message) -> list[int] | None:
        """The last prompt, changed as a conversation of only its last exchanges would change."""
        if not self._extends or len(self._messages) <= 4:
            return None
        recent = self._messages[-4:]
        old, new = self._encode(recent[:-1]), self._encode([*recent, question])
        shared = shared_length([old, new])
        kept = len(self._ids) - (len(old) - shared)
        return self._ids[:kept] + new[shared:] if self._ids[kept:] == old[shared:] else None


class _Unknown(NamedTuple):
    """Tokens will not do as the measure: a run of unknown characters may be a single one."""

    parts: list[str]  # a text's unknown characters, or a word model's unknown words
    total: int  # of its characters or words
    spans: list[Span]


def _find_unknown(tokenizer: Tokenizer, text: str) -> _Unknown:
    ids, spans = tokenizer.spans(text)
    name = None if tokenizer.unknown is None else tokenizer.label(tokenizer.unknown).strip()
    unknown, special = dict[Span, str](), list[str]()  # a mask, say, is in no language
    for token, span in zip(ids, spans, strict=True):
        if token == tokenizer.unknown or token in tokenizer.special:
            part = "".join(text[slice(*span)].split())
            if token == tokenizer.unknown and part != name:
                unknown[span] = part
            else:
                special.append(part)
    if tokenizer.whole_words:
        total = sum(token != tokenizer.line_feed for token in ids) - len(special)
        return _Unknown([*unknown.values()], total, [*unknown])
    total = len("".join(text.split())) - sum(map(len, special))
    return _Unknown([*"".join(unknown.values())], total, [*unknown])


def _refuse_mostly_unknown(tokenizer: Tokenizer, text: str, subject: str) -> None:
    """A model answers what its tokenizer lacks as fluently as anything else."""
    parts, total, spans = _find_unknown(tokenizer, text)
    # A word model meets new words all the time. But unspaced text is one word to it, however long.
    if tokenizer.whole_words and len(parts) == 1 and not any(map(is_unspaced_letter, parts[0])):
        return
    if 2 * len(parts) > total:
        lacking = f"{len(parts):,} of its {_counted(tokenizer, total)}"
    else:  # a vocabulary may have half of an alphabet, and so none of its words
        damaged, words = _damaged_words(text, spans)
        if tokenizer.whole_words or damaged < 2 or 2 * damaged <= words:
            return
        lacking = f"letters in {damaged:,} of its {words:,} words"
    raise NextokError(
        f"{subject} is mostly unknown to the model: the vocabulary lacks {lacking} "
        f"({_named(parts)}); use a model that knows this language."
    )


def _damaged_words(text: str, unknown: list[Span]) -> tuple[int, int]:
    """How many words have an unknown letter, and how many there are.

    Capitals do not count, since a small model may have learned its language in lower case.
    """
    starts = [word.start() for word in re.finditer(r"\S+", text) if any(map(str.isalpha, word[0]))]
    letters = (i for span in unknown for i in range(*span) if text[i].isalpha())
    small = (i for i in letters if is_word_character(text[i]) and not text[i].isupper())
    return len({bisect_right(starts, i) for i in small}), len(starts)


def unknown_notice(tokenizer: Tokenizer, texts: Iterable[str]) -> str | None:
    parts = [part for text in texts for part in _find_unknown(tokenizer, text).parts]
    if not parts:
        return None
    return (
        f"The model's vocabulary lacks {_named(parts)}, so it reads "
        f"{_counted(tokenizer, len(parts))} as unknown."
    )


def _counted(tokenizer: Tokenizer, count: int) -> str:
    return f"{count:,} {'word' if tokenizer.whole_words else 'character'}{'s' * (count != 1)}"


def _named(parts: list[str]) -> str:
    distinct = list(dict.fromkeys(parts))
    named = ", ".join(repr(part[:30]) for part in distinct[:_MOST_NAMED])
    return named + f" and {len(distinct) - _MOST_NAMED:,} more" * (len(distinct) > _MOST_NAMED)


def without_frame(ids: list[int], leading: list[int], trailing: list[int]) -> list[int]:
    """The ids less any special tokens around them that are about to be added."""
    if leading and ids[: len(leading)] == leading:
        ids = ids[len(leading) :]
    return ids[: -len(trailing)] if trailing and ids[-len(trailing) :] == trailing else ids


def shared_length(sequences: Sequence[Any]) -> int:
    """The length of the common prefix of some strings, or lists of ids."""
    if len(sequences) <= 1:
        return sum(map(len, sequences))
    first, last = min(sequences), max(sequences)  # any other lies between these two
    shared, step = 0, min(len(first), len(last))
    while step:  # by halves, since slices compare far faster than items
        if first[shared : shared + step] == last[shared : shared + step] and shared < len(first):
            shared += step
        else:
            step //= 2
    return min(shared, len(first))


def check_size(characters: int) -> None:
    if characters > MOST_CHARACTERS:
        raise ContextOverflow(
            f"The prompt has {characters:,} characters, and the limit is {MOST_CHARACTERS:,}; "
            "shorten it."
        )

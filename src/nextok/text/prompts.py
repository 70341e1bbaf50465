"""Prompts of every form, as token ids that fit a model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextok.checks import integer, refuse
from nextok.errors import NextokError
from nextok.text.tokenizers.base import Tokenizer

Messages = Sequence[Mapping[str, Any]]
TokenIds = Sequence[int] | NDArray[np.integer[Any]]
Prompt = str | Messages | TokenIds

MOST_CHARACTERS = 4_000_000
LINE_END = re.compile(r"\r\n?|\n")


def is_ids(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iufb"
    return isinstance(value, list | tuple | range) and all(
        isinstance(item, Number) for item in value[:1]
    )


def is_messages(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def is_many(value: object) -> bool:
    """Whether a value is a collection of prompts rather than one. An empty list is a collection."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        return False
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return False
    return not is_messages(value) and not (is_ids(value) and any(True for _ in value))


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    vocab_size: int
    context_length: int
    bos: int | None  # the model's start token, whether or not its tokenizer adds it
    has_encoder: bool

    def body(self, prompt: Any) -> list[int]:
        """A prompt's own tokens."""
        if isinstance(prompt, str):
            _check_size(len(prompt))
            ids = self.tokenizer.encode(prompt, add_special_tokens=False)
        elif is_messages(prompt):
            _check_size(len(str(prompt)))
            ids = self.tokenizer.encode_chat(prompt)
        elif is_ids(prompt):
            check = integer(0, self.vocab_size - 1)
            return [check("A token id", token) for token in prompt]
        else:
            refuse("A prompt", prompt, "a string, a list of chat messages or a list of token ids")
        return self.known(ids)

    def known(self, ids: list[int]) -> list[int]:
        if ids and (highest := max(ids)) >= self.vocab_size:
            raise NextokError(
                f"The tokenizer made {self.tokenizer.label(highest)!r} (id {highest}), but the "
                f"model has {self.vocab_size:,} tokens; remove that text or use its own tokenizer."
            )
        return ids

    def leading(self, bos: bool | None) -> list[int]:
        """The tokens to start with: the tokenizer's habit, unless `bos` says otherwise."""
        if bos is False:
            return []
        if self.tokenizer.leading or not bos:
            return self.known(list(self.tokenizer.leading))
        if self.bos is None:
            raise NextokError("This model has no start token to add; leave `bos` unset.")
        return [self.bos]

    def encode(
        self, prompt: object, bos: bool | None = None, truncate: bool | None = False, room: int = 0
    ) -> list[int]:
        """A whole input. Truncating a prompt leaves `room` for new tokens."""
        ids, leading = self.body(prompt), self.leading(bos)
        trailing = list(self.tokenizer.trailing) if self.has_encoder else []
        if is_ids(prompt) and self.has_encoder and not bos:
            # The caller has framed these ids, or chosen not to: only a BOS is ever added.
            leading = leading if leading == [self.bos] or ids[: len(leading)] == leading else []
            trailing = trailing if ids[-len(trailing) :] == trailing else []
        ids = without_frame(ids, leading, trailing)
        if not (leading or ids or trailing):
            if bos is False or self.bos is None:
                raise NextokError("The prompt is empty and has no start token; give it some text.")
            return [self.bos]
        length, frame = len(leading) + len(ids) + len(trailing), len(leading) + len(trailing)
        if truncate and length + bool(room) > self.context_length:
            kept = max(1, self.context_length - min(room, self.context_length // 2) - frame)
            ids = ids[:kept] if self.has_encoder else ids[-kept:]
        elif length > self.context_length:
            raise NextokError(
                f"The {'text' if self.has_encoder else 'prompt'} has {length:,} tokens, but the "
                f"model's context holds {self.context_length:,}; shorten it"
                f"{'' if truncate is None else ' or set truncate'}."
            )
        return [*leading, *ids, *trailing]


class SentenceEncoder(PromptEncoder):
    """For a model to which each line is a sentence: a line end closes one and opens the next."""

    def body(self, prompt: Any) -> list[int]:
        if not isinstance(prompt, str):
            return super().body(prompt)
        _check_size(len(prompt))
        assert self.tokenizer.eos is not None
        first, *others = LINE_END.split(prompt)
        ids = super().body(first)
        for line in others:
            ids += [self.tokenizer.eos, *self.tokenizer.leading, *super().body(line)]
        return ids


def without_frame(ids: list[int], leading: list[int], trailing: list[int]) -> list[int]:
    """The ids less any special tokens around them that are about to be added."""
    if ids[: len(leading)] == leading:
        ids = ids[len(leading) :]
    return ids[: -len(trailing)] if trailing and ids[-len(trailing) :] == trailing else ids


def shared_length(sequences: Sequence[Any]) -> int:
    """How far some strings, or lists of ids, begin alike."""
    if len(sequences) <= 1:
        return sum(map(len, sequences))
    first, last = min(sequences), max(sequences)  # any other lies between these two
    pairs = enumerate(zip(first, last, strict=False))
    return next((index for index, (a, b) in pairs if a != b), len(first))


def _check_size(characters: int) -> None:
    if characters > MOST_CHARACTERS:
        raise NextokError(
            f"The prompt has {characters:,} characters, and the limit is {MOST_CHARACTERS:,}; "
            "shorten it."
        )

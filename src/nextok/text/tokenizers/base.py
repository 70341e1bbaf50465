"""What every tokenizer offers."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import SupportsIndex

import numpy as np
from numpy.typing import NDArray

from nextok.errors import NextokError
from nextok.text.detokenizer import Detokenizer, PieceIndex
from nextok.text.languages import Languages

Span = tuple[int, int]
IdArray = NDArray[np.uint32]

MOST_TOKENS = 1 << 24

_NO_TEMPLATE = "This model has no chat template; pass a plain prompt, not messages."


class Tokenizer(ABC):
    """Turns text into token ids and back. Threads may share one.

    A subclass sets `size` and whichever other attributes apply, and writes `_split` and `_token`.
    """

    size: int  # the highest id + 1
    leading: tuple[int, ...] = ()  # what `encode` puts before a text
    trailing: tuple[int, ...] = ()  # and after it
    bos: int | None = None  # whether or not `encode` adds it
    eos: int | None = None
    unknown: int | None = None  # None where no text can produce it
    mask: int | None = None
    special: frozenset[int] = frozenset()
    strips_leading_space: bool = False  # a text's first piece has a space that is no part of it
    line_feed: int | None = None  # set if the piece after this token has such a space too
    whole_words: bool = False  # every token is a word
    language: str | None = None  # of a translator's sources
    languages: Languages | None = None  # if it has a token for each, which `encode` never adds
    chat_template: str | None = None  # its source
    _gapless = 0  # every id below this is known to name a token

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text, between the special tokens that the model expects."""
        ids = self._ids(checked_text(text))
        return [*self.leading, *ids, *self.trailing] if add_special_tokens else ids

    def encode_batch(self, texts: Sequence[str], *, target: bool = False) -> list[IdArray]:
        """The ids of many texts, with nothing added. `target` is as for `spans`."""
        return [np.array(self._split(text, target)[0], np.uint32) for text in texts]

    def decode(self, ids: Iterable[SupportsIndex], *, skip_special_tokens: bool = True) -> str:
        """The text of token ids. Bytes that make no whole character become U+FFFD."""
        start = Detokenizer(self, shows_special=not skip_special_tokens)
        return start.decode(self._checked_ids(ids))[0]

    def encode_chat(
        self,
        messages: object,
        continue_final_message: bool | None = None,
        variables: Mapping[str, object] | None = None,
    ) -> list[int]:
        """The ids of a conversation, ready for the assistant's next turn or more of its last."""
        raise NextokError(_NO_TEMPLATE)

    def encode_answer(self, messages: object) -> tuple[list[int], list[int]]:
        """The prompt for the last message, and that message up to the token that ends its turn."""
        raise NextokError(_NO_TEMPLATE)

    def spans(self, text: str, *, target: bool = False) -> tuple[list[int], list[Span]]:
        """A text's ids, with nothing added, and where each lies in the string.

        A token's span includes the white space before it. `target` tokenizes the text as a
        translation model's output, for the models that split the two languages differently.
        """
        ids, spans = self._split(checked_text(text), target)
        # Tokenizers skip what they normalise away. Skipped white space goes to the next token,
        # and anything before it, such as a stripped accent, to the last one.
        covered = 0
        for index, (start, end) in enumerate(spans):
            if start > covered:
                if index:
                    covered = _next_space(text, covered, start)
                    spans[index - 1] = (spans[index - 1][0], covered)
                if covered < start and self.piece(ids[index]) == b" " and index + 1 < len(ids):
                    end = min(end, max(start, spans[index + 1][0]))
                spans[index] = (covered, end)
            covered = max(covered, end)
        if spans:
            spans[-1] = (spans[-1][0], _next_space(text, covered, len(text)))
        return ids, spans

    def piece(self, token_id: int) -> bytes:
        """The bytes that a token adds to running text: none for a special or missing id."""
        token = None if token_id in self.special else self._find(token_id)
        return b"" if token is None else self._to_bytes(token_id, token)

    def piece_after(self, before: str, token_id: int) -> bytes:
        """A piece, spaced to follow a text that ends in `before`. Special tokens show."""
        if token_id in self.special:
            piece = b" " * self.whole_words + self.label(token_id).encode()
        elif (known := self._known_pieces.get(token_id)) is not None:
            piece = known
        else:
            piece = self._known_pieces[token_id] = self.piece(token_id)
        return piece.removeprefix(b" ") if before.endswith("\n") else piece

    @property
    def spacing_context(self) -> int:
        """How many characters of the text before it `piece_after` is given."""
        return 0 if self.line_feed is None else 1

    @cached_property
    def _known_pieces(self) -> dict[int, bytes]:
        return {}

    @cached_property
    def pieces(self) -> list[bytes]:
        return [self.piece(token_id) for token_id in range(self.size)]

    @cached_property
    def index(self) -> PieceIndex:
        special = {self.label(token).encode(): token for token in self.special}
        return PieceIndex(self.pieces, special)

    def label(self, token_id: int) -> str:
        """One token for display, with any part of a character as byte escapes."""
        token = self._find(token_id)
        if token is None:
            return f"<id {token_id}>"
        if token_id in self.special:
            return token
        return self.piece(token_id).decode(errors="backslashreplace")

    def missing(self, vocab_size: int) -> list[int]:
        """The ids below a model's vocabulary size that name no token."""
        return [token for token in range(self._gapless, vocab_size) if self._find(token) is None]

    @abstractmethod
    def _split(self, text: str, target: bool) -> tuple[list[int], list[Span]]:
        """A text's ids, and the characters that each came from."""

    @abstractmethod
    def _token(self, token_id: int) -> str | None:
        """The vocabulary's entry for an id below `size`, or None for a gap."""

    def _to_bytes(self, token_id: int, token: str) -> bytes:
        """The bytes that a vocabulary entry stands for."""
        return token.encode()

    def _ids(self, text: str) -> list[int]:
        return self._split(text, False)[0]

    def _find(self, token_id: int) -> str | None:
        return self._token(token_id) if 0 <= token_id < self.size else None

    def _checked_ids(self, ids: Iterable[SupportsIndex]) -> list[int]:
        values = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise NextokError(f"Token ids come as a list of integers, not {type(ids).__name__}.")
        checked = []
        for value in values:
            if isinstance(value, bool) or not hasattr(value, "__index__"):
                raise NextokError(
                    f"Token ids are a flat list of integers, but one is {value!r:.40}."
                )
            token_id = operator.index(value)
            if self._find(token_id) is None:
                raise NextokError(
                    f"The tokenizer has no token {token_id} (its ids lie between 0 and "
                    f"{self.size - 1}); pass ids that this model made."
                )
            checked.append(token_id)
        return checked


def checked_size(size: int) -> int:
    """Some tables have a row for every id up to the highest."""
    if size > MOST_TOKENS:
        raise ValueError(f"it has the id {size - 1:,}, and the limit is {MOST_TOKENS - 1:,}")
    return size


def checked_text(text: object) -> str:
    """The text, if it is a string that UTF-8 can hold."""
    if not isinstance(text, str):
        raise NextokError(f"Text must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise NextokError(
            f"The text holds a lone surrogate, U+{ord(text[error.start]):04X}, after "
            f"{text[max(error.start - 20, 0) : error.start]!r}; remove it, or read the text "
            "again in its true encoding."
        ) from None
    return text


def _next_space(text: str, start: int, end: int) -> int:
    return next((index for index in range(start, end) if text[index : index + 1].isspace()), end)

"""The `char` and `word` tokenizers of neural models, which look each unit of a text up whole."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat

import numpy as np

from nextok.text.tokenizers.base import IdArray
from nextok.text.tokenizers.pipeline import PipelineTokenizer
from nextok.text.tokenizers.spelling import Spelling

WORDS = re.compile(r"\n|[^ \t-\r]+")


class CharPipeline(PipelineTokenizer):
    def encode_batch(self, texts: Sequence[str], *, target: bool = False) -> list[IdArray]:
        """A dictionary does this many times faster than the library."""
        return [self._look_up(text) for text in texts]

    def _look_up(self, text: str) -> IdArray:
        if any(token in text for token in self._typed):
            return np.array(self._ids(text), np.uint32)
        ids = map(self._ids_by_token.get, self._units(text), repeat(self.unknown))
        return np.fromiter(ids, np.uint32)

    def _units(self, text: str) -> Iterable[str]:
        return text

    @cached_property
    def _ids_by_token(self) -> dict[str, int]:
        ids: dict[str, int] = self._backend.get_vocab(with_added_tokens=False)
        return ids

    @cached_property
    def _typed(self) -> list[str]:
        """The tokens that are matched before a text is cut into units."""
        as_text = self._backend.encode_special_tokens
        return [token.content for token in self._added.values() if not (as_text and token.special)]


class WordPipeline(CharPipeline):
    whole_words = True

    @cached_property
    def line_feed(self) -> int | None:  # type: ignore[override]
        return self._ids_by_token.get("\n")

    def _units(self, text: str) -> Iterable[str]:
        return WORDS.findall(text)

    def _find_spelling(self) -> Spelling:
        return _spell_word


def _spell_word(token: str) -> bytes:
    return b"\n" if token == "\n" else b" " + token.encode()

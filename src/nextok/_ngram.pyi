"""The native side of n-gram models. Arguments that do not fit raise ValueError or TypeError."""

from collections.abc import Iterable, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

_Ids = NDArray[np.uint32]
_Floats = NDArray[np.float32]
_Longs = NDArray[np.int64]

NONE: int  # in place of an id

class DamagedError(Exception): ...

class Unit(Enum):
    word = 0
    character = 1
    nonspace_character = 2

class Vocabulary:
    def __init__(self, tokens: Sequence[str], /) -> None: ...
    def tokens(self) -> list[str]: ...
    def split(self, text: bytes, unit: Unit, /) -> tuple[list[int], list[tuple[int, int]]]: ...
    def encode_lines(self, text: bytes, unit: Unit, /) -> tuple[_Ids, _Longs]: ...

class Trie:
    def __init__(self, levels: Sequence[tuple[_Ids, _Ids, _Floats, _Floats]], /) -> None: ...
    def find(self, ngrams: _Ids, /) -> _Ids: ...
    def predict(self, history: Sequence[int], logprobs: _Floats, /) -> None: ...
    def score(self, tokens: Sequence[int], /) -> list[float]: ...
    def score_sentences(
        self, tokens: _Ids, ends: _Longs, bos: bool, eos: bool, /
    ) -> tuple[list[float], list[int], list[int]]: ...

def count_tokens(texts: Iterable[bytes], unit: Unit, /) -> tuple[list[str], list[int]]: ...
def parse_entries(
    text: bytes, order: int, vocabulary: Vocabulary, line: int, /
) -> tuple[tuple[_Ids, _Floats, _Floats, _Longs], bytes, int]:
    """Tokens, logprobs, back-offs and line numbers; then the unread text and its line number."""

def format_entries(
    vocabulary: Vocabulary, ngrams: _Ids, logprobs: _Floats, backoffs: _Floats, /
) -> bytes: ...

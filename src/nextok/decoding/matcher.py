"""Following a grammar: which tokens keep a sequence's text on the way to a valid answer.

A grammar is about the text, and what a token writes can depend on its place: it may lose or gain a
space, or begin with bytes that token healing took off the prompt. So llguidance gets a larger
vocabulary than the model's: each token's piece, its other spelling, and every single byte.
"""

import re
from collections.abc import Collection
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from nextok.errors import NextokError, Option
from nextok.text.detokenizer import Detokenizer
from nextok.text.tokenizers.base import Tokenizer

_NO_TEXT = b"\xff"  # llguidance's mark for a special token; UTF-8 never holds it
_BYTES = 255
_LONGEST_PIECE = 1000  # bytes; llguidance fails on a longer token, so a grammar forbids those
_MAX_FORCED = 96  # bytes, looked for at once


class Vocabulary:
    def __init__(
        self, tokenizer: Tokenizer, size: int, eos: Collection[int], markers: Collection[int]
    ) -> None:
        """`markers` are special tokens that a reply may write out, as `<|tool_call|>`."""
        self.tokenizer, self.size, self.eos, self.markers = tokenizer, size, [*eos], {*markers}
        pieces = [*tokenizer.pieces[:size], *[b""] * (size - tokenizer.size)]
        pieces = [piece * (len(piece) <= _LONGEST_PIECE) for piece in pieces]
        self.pieces = [
            piece
            if piece and _NO_TEXT not in piece
            else _NO_TEXT * (token not in self.markers) + tokenizer.label(token)[:64].encode()
            for token, piece in enumerate(pieces)
        ]
        self.is_contextual = tokenizer.spacing_context > 1  # each token is spaced in its own way
        others = {
            token: piece[1:] if piece.startswith(b" ") else b" " + piece
            for token, piece in enumerate(pieces)
            if piece.startswith(b" ") or (piece and self.is_contextual)
        }
        self.varying = np.array([*others], np.intp)
        self.blank = [token for token, other in others.items() if not other]
        self.first_byte = size + len(others)
        self.end = self.first_byte + _BYTES
        spellings = (other or _NO_TEXT + b"<blank>" for other in others.values())
        singles = (bytes([byte]) for byte in range(_BYTES))
        entries = _Entries([*self.pieces, *spellings, *singles, _NO_TEXT + b"<end>"])
        self.backend = LLTokenizer(TokenizerWrapper(entries))

    def spelled(self, data: bytes) -> list[int]:
        return [self.first_byte + byte for byte in data]

    def longest_tokens(self, data: bytes) -> list[int]:
        """A likely way to write these bytes, or their start."""
        tokens, by_piece = [], self._by_piece
        while data:
            end = next((end for end in range(len(data), 0, -1) if data[:end] in by_piece), 0)
            if not end:
                break
            tokens.append(by_piece[data[:end]])
            data = data[end:]
        return tokens

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.pieces)}


class _Entries:
    """What llguidance asks of a tokenizer. With `no_forcing` it never tokenizes."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = tokens, len(tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        return []


class Matcher:
    """One sequence's place in a grammar."""

    def __init__(
        self, vocabulary: Vocabulary, backend: LLMatcher, option: str, markers: frozenset[int]
    ) -> None:
        """`option` is to blame for the grammar, and the reply writes out these `markers`."""
        self._vocabulary, self._backend = vocabulary, backend
        self._option, self._markers = option, markers
        self._known: NDArray[np.bool_] | None = None

    def fork(self) -> "Matcher":
        twin = Matcher(self._vocabulary, self._backend.deep_copy(), self._option, self._markers)
        twin._known = self._known
        return twin

    @property
    def can_end(self) -> bool:
        return bool(self._mask()[self._vocabulary.end])

    @property
    def must_end(self) -> bool:
        return self.can_end and not self.next_bytes().size

    def accepts(self, text: str) -> bool:
        """Whether the rest of an answer may be exactly this."""
        return self._takes([*self._vocabulary.spelled(text.encode()), self._vocabulary.end])

    def may_write(self, data: bytes) -> bool:
        return self._takes(self._vocabulary.spelled(data))

    def may_follow(self, tokens: list[int]) -> bool:
        """Roughly, for a draft: it takes each token for its piece."""
        return tokens[-1] in self._vocabulary.eos or self._takes(tokens)

    def allowed(self, detokenizer: Detokenizer) -> NDArray[np.bool_]:
        """For each token of the model."""
        vocabulary, mask = self._vocabulary, self._mask()
        pieces, varying = vocabulary.pieces, vocabulary.varying
        allowed, others = mask[: vocabulary.size].copy(), mask[vocabulary.size :][: len(varying)]
        healed, is_plain = detokenizer.healed, detokenizer.before is not None
        if healed and (healed != b" " or not is_plain or vocabulary.is_contextual):
            for token in vocabulary.tokenizer.index.healing(detokenizer).tolist():
                if token < vocabulary.size:
                    allowed[token] = self.may_write(detokenizer.written(token))
        elif vocabulary.is_contextual:
            for token in varying[allowed[varying] != others].tolist():
                allowed[token] ^= detokenizer.written(token) != pieces[token]
        elif varying.size and detokenizer.written(probe := int(varying[0])) != pieces[probe]:
            allowed[varying], allowed[vocabulary.blank] = others, True
        allowed[[*(vocabulary.markers - self._markers)]] = False
        allowed[vocabulary.eos] = mask[vocabulary.end]
        return allowed

    def advance(self, token: int, detokenizer: Detokenizer) -> bool:
        """False if the token breaks the grammar, as one that a checkpoint forces may."""
        vocabulary, entries = self._vocabulary, [token]
        if token not in vocabulary.tokenizer.special:
            if (data := detokenizer.written(token)) != vocabulary.pieces[token]:
                entries = vocabulary.spelled(data)
        elif not self._mask()[token]:  # it writes nothing
            entries = []
        return self.consume(entries)

    def consume(self, entries: list[int]) -> bool:
        self._known = None
        is_taken = not entries or (self._takes(entries) and self._backend.consume_tokens(entries))
        self._check_limits()
        return is_taken

    def forced_tokens(self) -> list[int]:
        """A guess at the tokens of the text that must come next."""
        ahead, forced = self, bytearray()
        while len(forced) < _MAX_FORCED and not ahead.can_end:
            if (choices := ahead.next_bytes()).size != 1:
                break
            ahead = self.fork() if ahead is self else ahead
            forced.append(int(choices[0]))
            ahead.consume(self._vocabulary.spelled(bytes(forced[-1:])))
        # A last space most likely begins the token of whatever is chosen next.
        return self._vocabulary.longest_tokens(bytes(forced).removesuffix(b" "))

    def _takes(self, entries: list[int]) -> bool:
        return self._backend.validate_tokens(entries) == len(entries)

    def next_bytes(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._mask()[self._vocabulary.first_byte : self._vocabulary.end])

    def _mask(self) -> NDArray[np.bool_]:
        if self._known is None:
            packed = np.frombuffer(self._backend.compute_bitmask(), np.uint8)
            self._check_limits()
            self._known = np.unpackbits(packed, bitorder="little").view(np.bool_)
        return self._known

    def _check_limits(self) -> None:
        if self._backend.is_error():
            reason = re.split("[;\n]", self._backend.get_error())[0]
            raise NextokError(
                Option(self._option), f" is too complex to follow ({reason:.200}); simplify it."
            )

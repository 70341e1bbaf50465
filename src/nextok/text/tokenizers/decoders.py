"""Decoders: from a vocabulary's entry to the bytes that it stands for.

The `tokenizers` library decodes only whole sequences, to whole characters. Streaming and bans
need each token's own bytes, so its decoders are restated here for one token at a time.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nextok.errors import NextokError
from nextok.text.words import is_chinese, is_chinese_punctuation

Decoder = Callable[[str], bytes]

SPACE_MARK = "▁"

# Byte-level vocabularies write a visible Latin-1 byte as itself, and the rest from U+0100 on.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + rank: byte for rank, byte in enumerate(_HIDDEN_BYTES)}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_SHARED_PUNCTUATION = "“”‘’…—·"  # Chinese when it stands beside Chinese
# WordPiece forgets the spaces around punctuation. These joints, marked by NUL, usually had none.
_UNSPACED = r"""
    \0 [.,?!] | \0 [:;)\]}%”’] $ | [(\[{“‘$£€¥] \0
  | \d [.:] \0 \d                                           # 3.5, 12:30
  | (?<![\d.]) \d{1,3} , \0 \d{3} $                         # 1,000
  | \w \0 ['/-] $ | \w [/-] \0 \w                           # well-known, and/or
  | \w ['’] \0 (?:[dmst]|ll|re|ve) $ | \b [dlo] ['’] \0 \w  # don't, o'clock
  | \b [a-z] \. \0 [b-hj-z] $                               # u.s., but not "plan b. i think"
  | \w \0 @ $ | @ \0 \w | \b www \. \0 \w | \w \. \0 (?:com|org|edu|gov) $
"""


def byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # an entry outside the byte alphabet is ordinary text
        return token.encode()


def whole_word(token: str) -> bytes:
    return b"\n" if token == "\n" else b" " + token.encode()


@dataclass(frozen=True)
class Metaspace:
    """SentencePiece's way: a mark for a space, and perhaps entries like <0xE9> for bytes."""

    replacements: tuple[tuple[str, str], ...] = ((SPACE_MARK, " "),)
    byte_fallback: bool = False

    def __call__(self, token: str) -> bytes:
        if self.byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        for old, new in self.replacements:
            token = token.replace(old, new)
        return token.encode()


@dataclass(frozen=True)
class WordPiece:
    """An entry starts a word, after a space, unless it has the prefix."""

    CONTEXT = 8  # characters: no space depends on more of the text, but for an open quote

    prefix: str | None = "##"

    def __call__(self, token: str) -> bytes:
        return self.after("", token).encode()

    def after(self, before: str, token: str) -> str:
        """A token as it is written after a text that ends in `before`."""
        if self.prefix and token.startswith(self.prefix):
            return token.removeprefix(self.prefix)
        return " " + token if token and _is_spaced(before, token) else token


def _is_spaced(before: str, token: str) -> bool:
    if re.search(_UNSPACED, f"{before}\0{token}", re.VERBOSE | re.IGNORECASE):
        return False
    if before.count('"') % 2 and '"' in (before[-1], token):  # inside a pair of quotes
        return False
    sides = before[-1:] + token[0]
    if sides.isascii():
        return True
    if any(map(is_chinese_punctuation, sides)):
        return False
    if any(map(is_chinese, sides)):  # 2024年
        sides = re.sub("[0-9]", "", sides)
    return not all(is_chinese(side) or side in _SHARED_PUNCTUATION for side in sides)


def steps(component: Any) -> list[dict[str, Any]]:
    """The settings of a `tokenizers` normalizer, pre-tokenizer or decoder, step by step."""
    return [] if component is None else list(flattened(json.loads(component.__getstate__())))


def flattened(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step.get("type") == "Sequence":
        for child in next((value for value in step.values() if isinstance(value, list)), ()):
            yield from flattened(child)
    elif step:
        yield step


def decoder_of(backend: Any) -> Decoder:
    """The equivalent of a `tokenizers.Tokenizer`'s decoder."""
    # A file without a decoder still shows, in its pre-tokenizer, how it writes spaces.
    decoder = steps(backend.decoder) or [
        step for step in steps(backend.pre_tokenizer) if step["type"] in ("ByteLevel", "Metaspace")
    ]
    match decoder:
        case []:
            return WordPiece(getattr(backend.model, "continuing_subword_prefix", None))
        case [{"type": "ByteLevel"}]:
            return byte_level
        case [{"type": "WordPiece", "prefix": prefix}]:
            return WordPiece(prefix)

    replacements = []
    byte_fallback = fused = False
    for step in decoder:
        match step:
            case {"type": "Metaspace", "replacement": mark}:
                replacements.append((mark, " "))
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                replacements.append((old, new))
            case {"type": "ByteFallback"}:
                byte_fallback = True
            case {"type": "Fuse"}:
                fused = True
            case {"type": "Strip", "content": " ", "start": 0 | 1, "stop": 0} if fused:
                pass  # the text's first space, which `Tokenizer.decode` removes
            case _:
                raise NextokError(
                    f"The tokenizer's {step['type']} decoder is not supported; use a checkpoint "
                    "with a byte-level, SentencePiece or WordPiece tokenizer."
                )
    return Metaspace(tuple(replacements), byte_fallback)

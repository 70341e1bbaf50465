"""How a file records its tokenizer: in comments, the only preamble that KenLM allows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from nextok.errors import NextokError, notices
from nextok.text.tokenizers.trained import (
    SPECIAL_TOKENS,
    CharTokenizer,
    TrainedTokenizer,
    make_tokenizer,
)
from nextok.text.words import is_chinese

SIGNATURE = "# nextok tokenizer: "

_KIND = re.compile(rf"{SIGNATURE}(\S+)")
_MERGE = re.compile(r"# nextok merge: ([^ ]+) ([^ ]+)")
# Characters that would end a field or a line go by a name, which no single character can be.
_NAMES = {" ": "<space>", **{each: f"<U+{ord(each):04X}>" for each in "\0\t\n\v\f\r"}}
_CHARACTERS = {name: character for character, name in _NAMES.items()}


def preamble_lines(tokenizer: TrainedTokenizer) -> Iterator[str]:
    yield SIGNATURE + tokenizer.kind
    for first, second in tokenizer.merges:
        yield f"# nextok merge: {first} {second}"


def written_tokens(tokenizer: TrainedTokenizer) -> list[str]:
    names = _NAMES if tokenizer.kind == "char" else {}
    return [names.get(token, token) for token in tokenizer.tokens]


@dataclass
class Preamble:
    kind: str | None = None  # None in another tool's file
    merges: list[tuple[str, str]] = field(default_factory=list)
    intermediate: bool = False  # IRSTLM's iARPA, whose values lack the lower orders' share

    def read(self, line: str) -> None:
        if line == "iARPA":
            self.intermediate = True
        elif match := _KIND.fullmatch(line):
            self.kind = match[1]
        elif match := _MERGE.fullmatch(line):
            self.merges.append((match[1], match[2]))

    def tokenizer(self, name: str, tokens: list[str], asked: str | None) -> TrainedTokenizer:
        kind = self.kind or asked or "word"
        if kind == "char":
            tokens = [_CHARACTERS.get(token, token) for token in tokens]
        if not self.kind and kind == "bpe":
            raise NextokError(
                f"{name} records no BPE merges; load it with the word tokenizer, and separate "
                "the pieces of a text with spaces."
            )
        if not self.kind and not asked and _are_chinese_characters(tokens[len(SPECIAL_TOKENS) :]):
            notices.warning(
                "The words of %s are mostly single Chinese characters; unless your text has "
                "spaces between them, load it with the char tokenizer.",
                name,
            )
        try:
            if kind == "char" and not self.kind:
                return CharTokenizer(tokens, skips_spaces=" " not in tokens)
            return make_tokenizer(kind, tokens, self.merges)
        except ValueError as error:
            raise NextokError(
                f"{name} does not fit its {kind:.20} tokenizer ({error}); correct the file."
            ) from None


def _are_chinese_characters(tokens: list[str]) -> bool:
    singles = [token for token in tokens if len(token) == 1]
    return 2 * len(singles) > len(tokens) and 2 * sum(map(is_chinese, singles)) > len(tokens)

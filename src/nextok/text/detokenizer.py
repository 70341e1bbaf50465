"""From token ids to text, a token at a time. Streams, bans, stops and `decode` all come here."""

import codecs
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from nextok.text.tokenizers.base import Span, Tokenizer


class Detokenizer(NamedTuple):
    """A place in a text. It never changes, so a fork costs nothing and it can key a cache."""

    tokenizer: "Tokenizer"
    before: str | None = None  # the last characters, if spaces depend on them; None at the start
    healed: bytes = b""  # still to be written, but left out of the text: a prompt ended with it
    partial: bytes = b""  # the start of a character that a later token completes
    shows_special: bool = False

    @classmethod
    def continuing(cls, tokenizer: "Tokenizer", ids: Sequence[int]) -> "Detokenizer":
        """The place after these tokens, even if they write nothing."""
        ordinary = (token for token in reversed(ids) if token not in tokenizer.special)
        place, last = cls(tokenizer, ""), list(islice(ordinary, 2 * tokenizer.spacing_context))
        for token in reversed(last):
            _, place = place.write(token)
        return cls(tokenizer, place.before)

    def spelling(self, token: int) -> bytes:
        """The bytes of a token here: its piece, give or take a leading space."""
        tokenizer = self.tokenizer
        if token in tokenizer.special and not self.shows_special:
            return b""
        data = tokenizer.piece_after(self.before or "", token)
        starts_text = self.before is None and tokenizer.strips_leading_space
        return data.removeprefix(b" ") if starts_text else data

    def write(self, token: int) -> tuple[str, "Detokenizer"]:
        """The whole characters that a token adds, and the place after it."""
        tokenizer, before, healed, partial, shows_special = self
        if token in tokenizer.special and not shows_special:
            return "", self
        data, unseen = self.spelling(token), b""
        if healed:
            if data.startswith(healed) or healed.startswith(data):
                unseen, data, healed = data[: len(healed)], data[len(healed) :], healed[len(data) :]
            else:  # no token could write them, or a logits_processor had the last word
                healed = b""
        data = partial + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        if context := tokenizer.spacing_context:
            before = f"{before or ''}{unseen.decode(errors='replace')}{text}"[-context:]
        return text, Detokenizer(tokenizer, before or "", healed, data[used:], shows_special)

    def finish(self) -> str:
        """What a text that ends here still lacks: U+FFFD, if a character is unfinished."""
        return self.partial.decode(errors="replace")

    def spell(self, ids: Iterable[int]) -> tuple[str, list["Span"]]:
        """The rest of a text, and the characters of it that each token has a part in."""
        place, texts, spans, length = self, [], [], 0
        for token in ids:
            text, place = place.write(token)
            texts.append(text)
            start, length = length, length + len(text)
            spans.append((start, length + bool(place.partial)))
        return "".join(texts) + place.finish(), spans


def detokenize(
    tokenizer: "Tokenizer", ids: Iterable[int], after: Sequence[int] = ()
) -> tuple[str, list["Span"]]:
    """The text of ids, and each one's span in it. They go on from any text that `after` has."""
    if tokenizer.special.issuperset(after):
        return Detokenizer(tokenizer).spell(ids)
    return Detokenizer.continuing(tokenizer, after).spell(ids)

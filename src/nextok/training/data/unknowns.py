"""Text that a tokenizer cannot spell. Its one unknown token is easy to predict, so a model would
report a fine loss on it and learn nothing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from os.path import commonprefix

import numpy as np

from nextok.errors import NextokError, notices
from nextok.text.tokenizers.base import Tokenizer
from nextok.training.data.cutting import even_blocks
from nextok.training.data.examples import Records, Text
from nextok.training.data.spool import Spool

_COUNTED_AT_ONCE = 1 << 22
_SAMPLE_PARTS, _PART_CHARACTERS = 256, 256
_SIDES = {"text": ["text"], "pairs": ["sources", "targets"], "chat": ["prompts", "answers"]}


@dataclass(frozen=True)
class Unknowns:
    tokenizer: Tokenizer
    learned: bool  # from this corpus
    refuses: bool

    def check(self, corpus: Spool, stored: Text | Records) -> None:
        """Gives the share in a file, or in each side of its records, and refuses more than half."""
        if self.tokenizer.unknown is None:
            return
        for side, name in enumerate(_SIDES[corpus.shape]):
            unknown, total = self._count(stored, side)
            if not unknown:
                continue
            if self.refuses:
                self._refuse_if_most(f"the {name} of {corpus.name}", corpus, side)
            share = f"{unknown / total:.1%}" if unknown >= total / 1000 else "under 0.1%"
            notices.warning(
                "Unknown tokens are %s of the %s of %s (%s).",
                *(share, name, corpus.name, f"{unknown:,} of {total:,}"),
            )

    def _count(self, stored: Text | Records, side: int) -> tuple[int, int]:
        ids = stored.tokens if isinstance(stored, Text) else stored.ids
        unknown = total = 0
        for start in range(0, len(ids), _COUNTED_AT_ONCE):
            part = ids[start : start + _COUNTED_AT_ONCE]
            if isinstance(stored, Records):
                part = part[stored.trained[start : start + _COUNTED_AT_ONCE] == bool(side)]
            unknown += int(np.count_nonzero(part == self.tokenizer.unknown))
            total += len(part)
        return unknown, total

    def _refuse_if_most(self, place: str, corpus: Spool, side: int) -> None:
        """Judges the text itself: end tokens, templates and white space are always known."""
        tokens, characters = Counter[bool](), Counter[bool]()
        for text in _sample(corpus, side):
            ids, spans = self.tokenizer.spans(text, target=corpus.shape == "pairs" and side == 1)
            for token, (start, end) in zip(ids, spans, strict=True):
                unknown = token == self.tokenizer.unknown
                if unknown or self.tokenizer.piece(token).strip():
                    tokens[unknown] += 1
                    characters[unknown] += len(text[start:end].strip())
        measures = {"tokens": tokens}
        if not self.learned:  # SentencePiece makes one token of a whole run of unknown characters
            measures["characters"] = characters
        for unit, counts in measures.items():
            if counts[True] > counts[False]:
                remedy = (
                    "use --tokenizer bpe, which knows every character, a larger --vocab-size, or "
                    "held-out text that is like the corpus"
                    if self.learned
                    else "start from a model that knows this language, or train a new one"
                )
                raise NextokError(
                    f"{counts[True] / counts.total():.0%} of the {unit} in {place} are unknown to "
                    f"the model's tokenizer; {remedy}."
                )


def _sample(corpus: Spool, side: int) -> Iterator[str]:
    """Short passages from all over one side, without an instruction that all records share."""
    opening = 0 if corpus.shape == "text" else _shared_opening(_texts(corpus, side))
    parts = sum(len(text) - opening for text in _texts(corpus, side)) // _PART_CHARACTERS
    passages = even_blocks((text[opening:] for text in _texts(corpus, side)), _PART_CHARACTERS)
    return islice(passages, 0, None, parts // _SAMPLE_PARTS + 1)


def _texts(corpus: Spool, side: int) -> Iterator[str]:
    for batch in corpus.batches():
        if corpus.shape == "text":
            yield batch
        elif corpus.shape == "pairs":
            yield from (f"{pair[side]}\n" for pair in batch)
        else:
            messages = (message for turns, _ in batch for message in turns)
            said = (each for each in messages if each["role"] == ("user", "assistant")[side])
            yield from (f"{each.get('content') or ''}\n" for each in said)


def _shared_opening(texts: Iterator[str]) -> int:
    """The length of the whole words with which they all begin, unless they are all the same."""
    shared = first = next(texts, "")
    for text in texts:
        if not text.startswith(shared):
            shared = commonprefix([shared, text])  # noqa: RUF071 (these are not paths)
    return 0 if shared == first else max(shared.rfind(" "), shared.rfind("\n")) + 1

"""One call of `score`: its settings, checked, and applied to any number of texts."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, Protocol

from nextok.checks import flag, integer, optional, refuse
from nextok.engines.protocol import Engine
from nextok.errors import NextokError
from nextok.scoring.passages import Framing, Passage
from nextok.scoring.results import Score, joined
from nextok.scoring.scorer import Scorer
from nextok.text.prompts import PromptEncoder

_SETTINGS = ("bos", "eos", "window", "stride")

Pair = tuple[object, object]  # a text and its context


class ScoreCall(Protocol):
    def each(
        self, pairs: Iterable[Pair | NextokError]
    ) -> Generator[Score | NextokError, None, None]:
        """A score or an error for each text and context, in order."""

    def at_once(self, texts: list[Any]) -> list[Score] | None:
        """The scores of texts without a context, if there is a quicker way to them than `each`."""

    def parts(self, pieces: Iterator[str], context: object = None) -> Iterator[Score]:
        """The scores of consecutive parts of one text, of any length, in flat memory.

        Each part's offsets count from its own start, and `joined` adds the parts up.
        """


def checked_ends(settings: Mapping[str, object]) -> list[bool | None]:
    """`bos` and `eos`, from settings that hold nothing unknown."""
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise NextokError(f"score has no setting {unknown[0]}; it has {', '.join(_SETTINGS)}.")
    return [optional(flag, name, settings.get(name)) for name in ("bos", "eos")]


class WindowedCall:
    """For a model that reads a text as one sequence, in windows if its context is limited."""

    def __init__(
        self,
        engine: Engine,
        prompts: PromptEncoder,
        decoder_start: int | None,
        end: int | None,
        masked: bool,
        settings: Mapping[str, object],
    ) -> None:
        bos, eos = checked_ends(settings)
        tokenizer, most = prompts.tokenizer, engine.context_length
        frame = len(tokenizer.leading) + len(tokenizer.trailing) if masked else 0
        window = optional(integer(2 + frame, most), "window", settings.get("window")) or most
        stride = optional(integer(1, window), "stride", settings.get("stride")) or window // 2
        if masked and (bos is False or eos):
            raise NextokError(
                "A masked model always reads its text between its special tokens, and scores "
                "neither; leave bos and eos unset."
            )
        if eos and end is None:
            raise NextokError("This model has no end token to score; leave eos unset.")
        prompts.leading(bos)
        scores_end = decoder_start is not None if eos is None else eos
        end = end if scores_end else None
        self._framing = Framing(prompts, decoder_start, bos, end, window, masked)
        self._scorer = Scorer(engine, tokenizer, window, stride, masked)

    def each(
        self, pairs: Iterable[Pair | NextokError]
    ) -> Generator[Score | NextokError, None, None]:
        parts: list[Score] = []
        error = None
        for result, last in self._scorer.score(self._passages(pairs)):
            if isinstance(result, NextokError):
                error = result
            else:
                parts.append(result)
            if last:
                yield error or (parts[0] if len(parts) == 1 else joined(parts))
                parts, error = [], None

    def parts(self, pieces: Iterator[str], context: object = None) -> Iterator[Score]:
        for result, _ in self._scorer.score(self._framing.passages(pieces, context)):
            if isinstance(result, NextokError):
                raise result
            yield result

    def at_once(self, texts: list[Any]) -> None:
        """There is none: the model's own work dwarfs that of `each`."""

    def _passages(self, pairs: Iterable[Pair | NextokError]) -> Iterator[Passage | NextokError]:
        for pair in pairs:
            if isinstance(pair, NextokError):
                yield pair
                continue
            try:
                if isinstance(pair[0], Iterator):
                    refuse("A text to score", pair[0], "a string or a list of token ids")
                yield from self._framing.passages(*pair)
            except NextokError as error:
                yield error

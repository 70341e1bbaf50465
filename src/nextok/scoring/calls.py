"""One call of `score`: its settings, checked, and applied to any number of texts."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Protocol, Self

from nextok.checks import flag, integer, optional, refuse
from nextok.engines.protocol import NO_BOUNDARY, Engine
from nextok.errors import NextokError
from nextok.scoring.passages import Framing, Passage
from nextok.scoring.results import Score, joined
from nextok.scoring.scorer import Scorer
from nextok.scoring.words import boundary_tokens
from nextok.text.prompts import PromptEncoder

MASKINGS = "word", "token"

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


@dataclass(frozen=True)
class ScoreParams:
    """The settings of `score`, as docs/scoring.md describes them. None depends on the input."""

    bos: bool | None = None
    eos: bool | None = None
    separator: str | None = None
    word_correction: bool = True
    masking: str = "word"
    entropy: bool = False
    window: int | None = None  # these two are checked against the model
    stride: int | None = None

    @classmethod
    def checked(cls, settings: Mapping[str, Any]) -> Self:
        names = [each.name for each in fields(cls)]
        if unknown := [name for name in settings if name not in names]:
            raise NextokError(f"score has no setting {unknown[0]}; it has {', '.join(names)}.")
        given = {name: value for name, value in settings.items() if value is not None}
        for name in given.keys() & {"bos", "eos", "word_correction", "entropy"}:
            given[name] = flag(name, given[name])
        params = cls(**given)
        if not isinstance(params.separator, str | None):
            refuse("separator", params.separator, "a string")
        if params.masking not in MASKINGS:
            refuse("masking", params.masking, " or ".join(map(repr, MASKINGS)))
        return params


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
        params = ScoreParams.checked(settings)
        bos, eos = params.bos, params.eos
        tokenizer, most = prompts.tokenizer, engine.context_length
        frame = len(tokenizer.leading) + len(tokenizer.trailing) if masked else 0
        window = optional(integer(2 + frame, most), "window", params.window) or most
        stride = optional(integer(1, window), "stride", params.stride) or window // 2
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
        self._framing = Framing(prompts, decoder_start, bos, params.separator, end, window, masked)
        corrects = params.word_correction and not masked
        boundary = boundary_tokens(tokenizer, engine.vocab_size) if corrects else NO_BOUNDARY
        masks_words = params.masking == "word"
        self._scorer = Scorer(
            engine, tokenizer, window, stride, masked, masks_words, boundary, params.entropy
        )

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

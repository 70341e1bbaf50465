"""The settings of `score`, and the scorer that applies them with a neural model."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from nextok.checks import flag, integer, optional, refuse
from nextok.engines.protocol import (
    LOGPROB,
    NO_BOUNDARY,
    NOT_FINITE,
    UNBOUNDED,
    Engine,
    Feed,
    State,
    Statistics,
)
from nextok.errors import ModelFault, NextokError, Option
from nextok.scoring.batching import Batch, Window
from nextok.scoring.passages import Passage, PassageEncoder, boundary_tokens, masked_word_ends
from nextok.scoring.results import Score, joined
from nextok.text.chat import check_variables
from nextok.text.prompts import PromptEncoder

MASKINGS = "word", "token"
# Passages are taken in groups of about this many tokens. A group computes a shared prefix once.
GROUP_TOKENS = 4096
_SWITCHES = {"bos", "eos", "word_correction", "entropy", "continue_final_message"}

Pair = tuple[object, object]  # a text and its context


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
    continue_final_message: bool | None = None  # these two are for a context of chat messages
    chat_template_kwargs: Mapping[str, object] | None = None
    source_lang: str | None = None  # the runtime sees to these two
    target_lang: str | None = None

    @classmethod
    def checked(cls, settings: Mapping[str, Any]) -> Self:
        names = [each.name for each in fields(cls)]
        if unknown := [name for name in settings if name not in names]:
            raise NextokError(f"score has no setting {unknown[0]}; it has {', '.join(names)}.")
        given = {name: value for name, value in settings.items() if value is not None}
        for name in given.keys() & _SWITCHES:
            given[name] = flag(name, given[name])
        params = cls(**given)
        if not isinstance(params.separator, str | None):
            refuse("separator", params.separator, "a string")
        if params.masking not in MASKINGS:
            refuse("masking", params.masking, " or ".join(map(repr, MASKINGS)))
        variables = {} if params.chat_template_kwargs is None else params.chat_template_kwargs
        if not (isinstance(variables, Mapping) and all(isinstance(k, str) for k in variables)):
            refuse("chat_template_kwargs", variables, "a mapping from names to values")
        check_variables(variables)
        return params


class Scorer(Protocol):
    """Scores any number of texts under one set of settings. `Runtime.scorer` makes one."""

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


class WindowScorer:
    """Takes a text as one sequence, in sliding windows if the model's context is limited."""

    def __init__(
        self,
        engine: Engine,
        prompts: PromptEncoder,
        decoder_start: int | None,
        end: int | None,
        masked: bool,
        settings: Mapping[str, object],
    ) -> None:
        self._params = params = ScoreParams.checked(settings)
        self._engine, self._tokenizer, self._masked = engine, prompts.tokenizer, masked
        special = len(self._tokenizer.leading + self._tokenizer.trailing) if masked else 0
        most = engine.context_length
        window = optional(integer(2 + special, most), "window", params.window) or most
        self._window = window
        self._stride = optional(integer(1, window), "stride", params.stride) or window // 2
        if masked and (params.bos is False or params.eos):
            raise NextokError(
                "A masked model always has its text between its special tokens, and scores "
                "neither; leave out ",
                *(Option("bos"), " and ", Option("eos"), "."),
            )
        if params.eos and end is None:
            raise NextokError(
                "This model has no end token to score; leave out ", Option("eos"), "."
            )
        prompts.leading(params.bos)  # refuses a start token that the model lacks
        chat = params.continue_final_message, params.chat_template_kwargs
        self._encoder = PassageEncoder(
            prompts,
            decoder_start,
            params.bos,
            params.eos,
            params.separator,
            chat,
            end,
            window,
            masked,
        )
        self._boundary = NO_BOUNDARY
        if params.word_correction and not masked:
            self._boundary = boundary_tokens(self._tokenizer, engine.vocab_size)

    def each(
        self, pairs: Iterable[Pair | NextokError]
    ) -> Generator[Score | NextokError, None, None]:
        parts: list[Score] = []
        error = None
        for result, last in self._score(self._passages(pairs)):
            if isinstance(result, NextokError):
                error = result
            else:
                parts.append(result)
            if last:
                yield error or (parts[0] if len(parts) == 1 else joined(parts))
                parts, error = [], None

    def at_once(self, texts: list[Any]) -> None:
        """There is none: the forward passes dwarf the work of `each`."""

    def parts(self, pieces: Iterator[str], context: object = None) -> Iterator[Score]:
        for result, _ in self._score(self._encoder.passages(pieces, context)):
            if isinstance(result, NextokError):
                raise result
            yield result

    def _passages(self, pairs: Iterable[Pair | NextokError]) -> Iterator[Passage | NextokError]:
        for pair in pairs:
            if isinstance(pair, NextokError):
                yield pair
                continue
            try:
                if isinstance(pair[0], Iterator):
                    refuse("A text to score", pair[0], "a string or a list of token ids")
                yield from self._encoder.passages(*pair)
            except NextokError as error:
                yield error

    def _score(
        self, passages: Iterable[Passage | NextokError]
    ) -> Iterator[tuple[Score | NextokError, bool]]:
        """Each passage's score or error, in order, and whether it ends its text."""
        carried: State | None = None  # after all but the last token of a text's earlier parts
        for group in _groups(passages):
            batch = Batch(self._engine, self._boundary, self._params.entropy)
            statistics: list[Statistics] = []
            windows: list[Window] = []
            for passage in (each for each in group if isinstance(each, Passage)):
                statistics.append(rows := np.full((len(passage.ids) + 1, 4), np.nan))
                if self._masked:
                    self._mask_each(passage, rows, batch)
                elif self._window == UNBOUNDED and not (passage.first and passage.last):
                    carried = self._engine.open() if passage.first or not carried else carried
                    self._continue(carried, passage, rows, batch)
                else:
                    windows += self._windows(passage, rows)
            batch.add_windows(windows)
            batch.finish()
            results = iter(statistics)
            for each in group:
                if isinstance(each, NextokError):
                    yield each, True
                else:
                    yield self._result(each, next(results)), each.last

    def _windows(self, passage: Passage, rows: Statistics) -> Iterator[Window]:
        """Windows start every `stride` tokens, and each scores what none before it reached."""
        tokens = passage.before + passage.ids + self._after(passage)
        before, size = len(passage.before), self._window
        stride, target = min(self._stride, size - 1), max(before, 1)  # a token needs one before it
        while target < len(tokens):
            earliest = max(0, passage.skipped + target + 1 - size)
            start = earliest + -earliest % stride - passage.skipped
            end = min(start + size, len(tokens))
            context, own = tokens[start : target - 1], rows[target - before : end - before]
            yield Window(passage.source, context, tokens[target - 1 : end], own)
            target = end

    def _continue(self, state: State, passage: Passage, rows: Statistics, batch: Batch) -> None:
        """A recurrent model carries its state from each part of a text to the next."""
        batch.add_tokens(state, passage.before + passage.ids, rows[0 if passage.before else 1 : -1])
        batch.finish()
        if after := self._after(passage):
            batch.add_tokens(state.fork(), passage.ids[-1:] + after, rows[-1:])

    def _after(self, passage: Passage) -> list[int]:
        """One more target, if the last word needs the probability of the boundary after it."""
        wanted = len(self._boundary) and any(passage.word_ends(self._tokenizer, len(passage.ids)))
        return [passage.following or 0] if wanted else []

    def _mask_each(self, passage: Passage, rows: Statistics, batch: Batch) -> None:
        """Each token takes a forward pass of its own, in the window that it is most central in."""
        leading, trailing = self._tokenizer.leading, self._tokenizer.trailing
        mask, size = self._tokenizer.mask, self._window - len(leading) - len(trailing)
        assert mask is not None
        tokens = passage.before + passage.ids
        word_ends = masked_word_ends(passage.text, passage.spans)
        for index, token in enumerate(passage.ids):
            at = len(passage.before) + index
            start = round((at - (size - 1) / 2) / self._stride) * self._stride
            start = max(0, at + 1 - size, min(start, at, len(tokens) - size))
            before, after = tokens[start:at], tokens[at + 1 : start + size]
            rest = word_ends[index] - index - 1 if self._params.masking == "word" else 0
            masks = [mask] * (1 + min(rest, len(after)))
            hidden = [*leading, *before, *masks, *after[rest:], *trailing]
            feed = Feed(self._engine.open(), hidden, [len(leading) + len(before)])
            batch.add(feed, [token], rows[index : index + 1])

    def _result(self, passage: Passage, rows: Statistics) -> Score | NextokError:
        unscored = int(bool(passage.ids) and not passage.before and not self._masked)
        logprobs = rows[unscored:-1, LOGPROB]
        if np.isnan(logprobs).any():
            return ModelFault(NOT_FINITE)
        text, spans = passage.text, passage.spans[unscored:]
        covered = text[spans[0][0] : spans[-1][1] if self._masked else None] if spans else ""
        return Score(
            float(logprobs.sum()) if len(logprobs) else None,
            len(logprobs),
            passage.ids[unscored:].count(self._tokenizer.unknown),  # type: ignore[arg-type]
            self._masked,
            len(covered),
            len(covered.encode()),
            partial(passage.describe, self._tokenizer),
            passage.unknown_bytes(self._tokenizer, unscored),
            rows,
        )


def _groups(passages: Iterable[Passage | NextokError]) -> Iterator[list[Passage | NextokError]]:
    group: list[Passage | NextokError] = []
    tokens = 0
    try:
        for passage in passages:
            group.append(passage)
            tokens += 1
            if isinstance(passage, Passage):  # a context may cost no time, but it takes memory
                tokens += len(passage.ids) + (len(passage.before) + len(passage.source)) // 128
            if tokens >= GROUP_TOKENS:
                yield group
                group, tokens = [], 0
    except Exception:  # of the input: what came before it still gets its score
        yield group
        raise
    yield group

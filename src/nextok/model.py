"""The public face of a loaded model."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from nextok.checks import flag, integer, optional
from nextok.decoding.params import PROMPT_OPTIONS, checked
from nextok.decoding.request import Candidate, Generation, Piece
from nextok.engines.protocol import NOT_FINITE, Feed, Floats, Logits, chunks
from nextok.engines.protocol import top as top_ids
from nextok.errors import ModelFault, NextokError
from nextok.runtime import Runtime, raising
from nextok.scoring.results import Score
from nextok.text.prompts import Prompt, TokenIds, is_ids, is_many

if TYPE_CHECKING:  # most programs never explain, and need not wait for these imports
    from nextok.explain.explanation import Explanation
    from nextok.explain.focus import Focus
    from nextok.explain.inquiry import Inquiry
    from nextok.explain.subject import Subject

Indices = Iterable[int] | int | None

MAX_LOGITS = 1 << 30  # in one result of `logits`: 4 GiB


class Model:
    """Made by `nextok.load`. Threads may share one, and it pickles as a reference to its files."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.tokenizer = runtime, runtime.tokenizer

    def __repr__(self) -> str:
        return f"<nextok.Model {self._runtime.name} ({self._runtime.kind})>"

    def __reduce__(self) -> tuple[object, tuple[()]]:
        return self._runtime.reload, ()

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Generation: ...
    @overload
    def generate(self, prompt: Iterator[Prompt], **options: Any) -> Iterator[Generation]: ...
    @overload
    def generate(self, prompt: Iterable[Prompt], **options: Any) -> list[Generation]: ...
    def generate(self, prompt: Any, **options: Any) -> object:
        """Continue a prompt, or answer a source. docs/decoding.md lists the options.

        A prompt is a string, a list of chat messages or a list of token ids. A list of prompts
        gives a list, and an iterator a lazy iterator; either way they run together.
        """
        if not is_many(prompt):
            (result,) = raising(self._runtime.generate_each([prompt], options, name=None))
            return result
        lazy = isinstance(prompt, Iterator)
        each = self._runtime.generate_each(
            prompt, options, check_first=not lazy, name="Prompt {}".format
        )
        results = raising(each, "Prompt")
        return results if lazy else list(results)

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Piece, None, None]:
        """`generate`, piece by piece. A beam search yields what all its beams have settled on."""
        self._runtime.require("stream")
        if is_many(prompt) and not is_ids(prompt):
            raise NextokError("stream takes one prompt; pass an iterator of many to generate.")
        request = self._runtime.request(prompt, checked({"num_return_sequences": 1} | options))
        if request.options.num_return_sequences > 1:
            raise NextokError("stream yields one sequence; use generate for num_return_sequences.")
        return self._runtime.stream(request)

    def predict(self, prompt: Prompt, top: int = 5, **options: Any) -> list[Candidate]:
        """The likeliest next tokens, with the model's own probabilities.

        It takes the options that concern the prompt, such as `bos` and `truncate`.
        """
        self._runtime.require("predict")
        top = integer(1)("top", top)
        logits, healed = self._runtime.next_logits(prompt, checked(options, PROMPT_OPTIONS))
        return self._candidates(logits, top, healed)

    def fill(self, text: str | TokenIds, top: int = 5) -> list[list[Candidate]]:
        """The likeliest tokens for each mask in a text."""
        self._runtime.require("fill")
        top, ids = integer(1)("top", top), self._runtime.prompts.encode(text, truncate=None)
        rows = self._runtime.engine.step(
            [Feed(self._runtime.engine.open(), ids, self._masks_in(ids))]
        )
        return [self._candidates(row, top) for row in rows]

    def explain(
        self,
        prompt: Prompt,
        *,
        top: int = 10,
        layers: Indices = None,
        steps: Indices = None,
        **options: Any,
    ) -> "Explanation":
        """`generate`, or `fill`, with the reasons for each token. See docs/explain.md.

        Each step lists its `top` candidates. `layers` and `steps`, which count from 0, say where
        to look inside the network; by default, at as many as keep the result small.
        """
        if self._runtime.can("generate"):
            inquiry = self._inquiry(prompt, options, top, layers, steps)
            if inquiry.request.paragraph:
                from nextok.explain.paragraph import explain_paragraph

                return explain_paragraph(inquiry, self._runtime.run)
            return inquiry.explanation(self._runtime.run(inquiry.request, inquiry.recorder))
        from nextok.explain.inquiry import explain_text

        subject, focus = self._to_explain(prompt, top, layers, steps)
        if name := next(iter(checked(options)), None):
            raise NextokError(f"{name} must be left out: {self._runtime.name} does not generate.")
        ids = self._runtime.prompts.encode(prompt, truncate=None)
        masks = self._masks_in(ids) if self._runtime.kind == "masked" else []
        return explain_text(subject, focus, ids, masks, self._runtime.token_config.missing)

    def logits(self, prompt: Prompt, *, bos: bool | None = None) -> Floats:
        """positions x vocabulary. After a source there is one position: the decoder's first."""
        self._runtime.require("logits")
        ids = self._inspected(prompt, bos)
        start = self._runtime.token_config.decoder_start
        state, ids = (
            (self._runtime.engine.open(), ids)
            if start is None
            else (self._runtime.engine.open(ids), [start])
        )
        logits = _room_for_logits(len(ids), self._runtime.engine.vocab_size)
        for part in chunks(len(ids), causal=self._runtime.kind != "masked"):
            rows = self._runtime.engine.step(
                [Feed(state, ids[part], range(part.stop - part.start))]
            )
            np.stack([_finite(row).values for row in rows], out=logits[part])
        return logits

    def embed(self, text: Prompt, *, bos: bool | None = None) -> Floats:
        """The final hidden vectors, positions x width: the encoder's, where there is one."""
        self._runtime.require("embed")
        ids = self._inspected(text, bos)
        vectors = self._runtime.engine.embed(ids)
        if not np.isfinite(vectors).all():
            raise ModelFault(NOT_FINITE)
        return vectors

    @overload
    def score(
        self, text: str | TokenIds, context: Prompt | None = None, **settings: Any
    ) -> Score: ...
    @overload
    def score(
        self, text: Iterator[str | TokenIds], context: object = None, **settings: Any
    ) -> Iterator[Score]: ...
    @overload
    def score(
        self, text: Iterable[str | TokenIds], context: object = None, **settings: Any
    ) -> list[Score]: ...
    def score(self, text: Any, context: Any = None, **settings: Any) -> object:
        """The log-probability of a text or token ids, or of each of many.

        `context` comes before the text, or is its source, and is not scored: one for all texts, or
        one each. docs/scoring.md lists the settings.
        """
        call = self._runtime.scorer(**settings)
        if not is_many(text):
            (score,) = raising(call.each([(text, context)]))
            return score
        if context is None and isinstance(text, list) and (quick := call.at_once(text)):
            return quick
        pairs = _paired(text, context) if is_many(context) else zip(text, itertools.repeat(context))
        scores = raising(call.each(pairs), "Text")
        return scores if isinstance(text, Iterator) else list(scores)

    def _inquiry(
        self,
        prompt: object,
        options: Mapping[str, object],
        top: int = 10,
        layers: Indices = None,
        steps: Indices = None,
    ) -> "Inquiry":
        """An observed request, for a caller that runs it itself."""
        from nextok.explain.inquiry import Inquiry

        self._runtime.require("generate")
        subject, focus = self._to_explain(prompt, top, layers, steps)
        given = checked(options)
        request = self._runtime.request(prompt, given)
        origins = self._runtime.generation_config.origins(given, len(request.prompt))
        return Inquiry(subject, focus, request, origins)

    def _to_explain(
        self, prompt: object, top: int, layers: Indices, steps: Indices
    ) -> tuple["Subject", "Focus"]:
        from nextok.explain.focus import checked_focus
        from nextok.explain.subject import Subject

        if is_many(prompt) and not is_ids(prompt):
            raise NextokError("explain takes one prompt; call it once for each.")
        subject = Subject(
            self._runtime.name, self._runtime.kind, self._runtime.engine, self.tokenizer
        )
        return subject, checked_focus(top, layers, steps, subject.depth)

    def _inspected(self, prompt: object, bos: object) -> list[int]:
        """The ids of a text whose every token gets a row, an unknown one too."""
        prompts, ids = self._runtime.prompts, self._runtime.prompts.body(prompt)
        prompts.note_unknown(prompt, ids)
        return prompts.framed(prompt, ids, optional(flag, "bos", bos), truncate=None)

    def _masks_in(self, ids: list[int]) -> list[int]:
        mask = self._runtime.mask()
        if masks := [index for index, token in enumerate(ids) if token == mask]:
            return masks
        raise NextokError(f"The text has no mask to fill; put {self.tokenizer.label(mask)} in it.")

    def _candidates(self, logits: Logits, count: int, start: bytes = b"") -> list[Candidate]:
        scores = _finite(logits).values.copy()
        scores[list(self._runtime.token_config.missing)] = -np.inf
        if start:
            pieces = self.tokenizer.pieces[: len(scores)]
            scores[np.flatnonzero([not piece.startswith(start) for piece in pieces])] = -np.inf
        return [
            Candidate(token, self.tokenizer.label(token), math.exp(logits.logprob(token)))
            for token in top_ids(scores, count)
        ]


def _finite(logits: Logits) -> Logits:
    if math.isnan(logits.normaliser):
        raise ModelFault(NOT_FINITE)
    return logits


def _room_for_logits(positions: int, vocab_size: int) -> Floats:
    problem = f"the limit is {MAX_LOGITS * 4 / 2**30:g} GiB"
    if positions * vocab_size <= MAX_LOGITS:
        with suppress(MemoryError):
            return np.empty((positions, vocab_size), np.float32)
        problem = "there is not that much memory"
    raise NextokError(
        f"The logits of {positions:,} positions and {vocab_size:,} tokens take "
        f"{positions * vocab_size * 4 / 2**30:,.1f} GiB, and {problem}; shorten the text, or use "
        "score."
    )


def _paired(texts: Iterable[object], contexts: Any) -> Iterator[tuple[object, object]]:
    absent = object()
    mismatch = "There must be one context for all texts, or one for each"
    if isinstance(texts, Sized) and isinstance(contexts, Sized) and len(texts) != len(contexts):
        raise NextokError(f"{mismatch}, but there are {len(contexts)} for {len(texts)}.")
    for index, pair in enumerate(itertools.zip_longest(texts, contexts, fillvalue=absent)):
        if any(each is absent for each in pair):
            raise NextokError(f"{mismatch}, but one of them ends after {index}.")
        yield pair

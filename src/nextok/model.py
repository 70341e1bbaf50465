"""The public face of a loaded model."""

import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np

from nextok.checks import flag, integer, optional
from nextok.decoding.decoder import Decoder
from nextok.decoding.defaults import Defaults, read_rules
from nextok.decoding.options import PROMPT_OPTIONS, checked
from nextok.decoding.request import Request
from nextok.decoding.results import Candidate, Generation, Piece
from nextok.engines.protocol import NOT_FINITE, Engine, Feed, Floats, Logits, chunks
from nextok.engines.protocol import top as top_ids
from nextok.errors import ModelFault, NextokError
from nextok.scoring.calls import ScoreCall, WindowedCall
from nextok.scoring.results import Score
from nextok.text.prompts import Prompt, PromptEncoder, SentenceEncoder, TokenIds, is_ids, is_many
from nextok.text.tokenizers.base import Tokenizer

if TYPE_CHECKING:  # most programs never explain, and need not wait for these imports
    from nextok.explain.explanation import Explanation
    from nextok.explain.focus import Focus
    from nextok.explain.inquiry import Inquiry
    from nextok.explain.subject import Subject

T = TypeVar("T")
Kind = Literal["decoder", "encoder-decoder", "masked", "encoder", "n-gram"]
Indices = Iterable[int] | int | None

MOST_LOGITS = 1 << 30  # in one result of `logits`: 4 GiB

_CALLS: dict[Kind, tuple[str, ...]] = {
    "decoder": ("generate", "stream", "predict", "score", "logits", "embed"),
    "encoder-decoder": ("generate", "stream", "predict", "score", "logits", "embed"),
    "masked": ("fill", "score", "logits", "embed"),
    "encoder": ("embed",),
    "n-gram": ("generate", "stream", "predict", "score", "logits"),
}


class Model:
    """Made by `nextok.load`. Threads may share one, and it pickles as a reference to its files."""

    def __init__(
        self,
        name: str,
        reload: Callable[[], "Model"],
        kind: Kind,
        engine: Engine,
        tokenizer: Tokenizer,
        generation: Mapping[str, Any],
        translates: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self._name, self._reload, self._kind, self._engine = name, reload, kind, engine
        size = engine.vocab_size
        has_source = kind == "encoder-decoder"
        self._rules = read_rules(
            generation, size, tokenizer.missing(size), tokenizer.eos, has_source, tokenizer.unknown
        )
        named = tokenizer.bos, generation.get("bos_token_id")
        bos = next((token for token in named if token in range(size)), None)
        self._prompts = (SentenceEncoder if kind == "n-gram" else PromptEncoder)(
            tokenizer,
            size,
            engine.context_length,
            bos,
            kind not in ("decoder", "n-gram"),
            translates,
        )
        self._decoder = Decoder(engine, self._prompts, Defaults(generation), self._rules)

    def __repr__(self) -> str:
        return f"<nextok.Model {self._name} ({self._kind})>"

    def __reduce__(self) -> tuple[Callable[[], "Model"], tuple[()]]:
        return self._reload, ()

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
            (result,) = _raising(self._generate_each([prompt], options, name=None))
            return result
        lazy = isinstance(prompt, Iterator)
        each = self._generate_each(prompt, options, check_first=not lazy, name="Prompt {}".format)
        results = _raising(each, "Prompt")
        return results if lazy else list(results)

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Piece, None, None]:
        """`generate`, piece by piece. A beam search yields what all its beams have settled on."""
        self._require("stream")
        if is_many(prompt) and not is_ids(prompt):
            raise NextokError("stream takes one prompt; pass an iterator of many to generate.")
        request = self._decoder.request(prompt, checked({"num_return_sequences": 1} | options))
        if request.options.num_return_sequences > 1:
            raise NextokError("stream yields one sequence; use generate for num_return_sequences.")
        return self._decoder.stream(request)

    def predict(self, prompt: Prompt, top: int = 5, **options: Any) -> list[Candidate]:
        """The likeliest next tokens, with the model's own probabilities.

        It takes the options that concern the prompt, such as `bos` and `truncate`.
        """
        self._require("predict")
        top = integer(1)("top", top)
        logits, healed = self._decoder.peek(prompt, checked(options, PROMPT_OPTIONS))
        return self._candidates(logits, top, healed)

    def fill(self, text: str | TokenIds, top: int = 5) -> list[list[Candidate]]:
        """The likeliest tokens for each mask in a text."""
        self._require("fill")
        top, ids = integer(1)("top", top), self._prompts.encode(text, truncate=None)
        rows = self._engine.step([Feed(self._engine.open(), ids, self._masks_in(ids))])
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
        if "generate" in _CALLS[self._kind]:
            inquiry = self._inquiry(prompt, options, top, layers, steps)
            if inquiry.request.paragraph:
                from nextok.explain.paragraph import explain_paragraph

                return explain_paragraph(
                    inquiry, lambda each: _raising(self._decoder.generate(each))
                )
            (generation,) = _raising(self._decoder.generate([inquiry.request]))
            return inquiry.explanation(generation)
        from nextok.explain.inquiry import explain_text

        subject, focus = self._to_explain(prompt, top, layers, steps)
        if name := next(iter(checked(options)), None):
            raise NextokError(f"{name} must be left out: {self._name} does not generate.")
        ids = self._prompts.encode(prompt, truncate=None)
        masks = self._masks_in(ids) if self._kind == "masked" else []
        return explain_text(subject, focus, ids, masks, self._rules.missing)

    def logits(self, prompt: Prompt, *, bos: bool | None = None) -> Floats:
        """positions x vocabulary. After a source there is one position: the decoder's first."""
        self._require("logits")
        ids = self._inspected(prompt, bos)
        start = self._rules.decoder_start
        state, ids = (
            (self._engine.open(), ids) if start is None else (self._engine.open(ids), [start])
        )
        logits = _room_for_logits(len(ids), self._engine.vocab_size)
        for part in chunks(len(ids), causal=self._kind != "masked"):
            rows = self._engine.step([Feed(state, ids[part], range(part.stop - part.start))])
            np.stack([_finite(row).values for row in rows], out=logits[part])
        return logits

    def embed(self, text: Prompt, *, bos: bool | None = None) -> Floats:
        """The final hidden vectors, positions x width: the encoder's, where there is one."""
        self._require("embed")
        ids = self._inspected(text, bos)
        vectors = self._engine.embed(ids)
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
        call = self._score_call(**settings)
        if not is_many(text):
            (score,) = _raising(call.each([(text, context)]))
            return score
        if context is None and isinstance(text, list) and (quick := call.at_once(text)):
            return quick
        pairs = _paired(text, context) if is_many(context) else zip(text, itertools.repeat(context))
        scores = _raising(call.each(pairs), "Text")
        return scores if isinstance(text, Iterator) else list(scores)

    def _generate_each(
        self,
        prompts: Iterable[object],
        options: Mapping[str, object],
        first_index: int = 0,
        check_first: bool = False,
        name: Callable[[int], str] | None = lambda index: f"Record {index + 1}",
    ) -> Generator[Generation | NextokError, None, None]:
        """A result or an error for each prompt. Bad options are raised at once.

        `first_index` is the first prompt's place in its file, and so decides the seeds. Given
        such a place, `name` says which prompt a notice is about.
        """
        self._require("generate")
        given = checked(options)
        self._decoder.options(given)

        def requests() -> Iterator[Request | NextokError]:
            for index, prompt in enumerate(prompts, first_index):
                try:
                    yield (
                        prompt
                        if isinstance(prompt, NextokError)
                        else self._decoder.request(prompt, given, index)
                    )
                except NextokError as error:
                    yield error

        return self._decoder.generate(
            list(_raising(requests(), "Prompt")) if check_first else requests(),
            (lambda index: name(first_index + index)) if name else None,
        )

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

        self._require("generate")
        subject, focus = self._to_explain(prompt, top, layers, steps)
        given = checked(options)
        request = self._decoder.request(prompt, given)
        origins = self._decoder.defaults.origins(given, len(request.prompt))
        return Inquiry(subject, focus, request, origins)

    def _to_explain(
        self, prompt: object, top: int, layers: Indices, steps: Indices
    ) -> tuple["Subject", "Focus"]:
        from nextok.explain.focus import checked_focus
        from nextok.explain.subject import Subject

        if is_many(prompt) and not is_ids(prompt):
            raise NextokError("explain takes one prompt; call it once for each.")
        subject = Subject(self._name, self._kind, self._engine, self.tokenizer)
        return subject, checked_focus(top, layers, steps, subject.depth)

    def _score_call(self, **settings: object) -> ScoreCall:
        self._require("score")
        if self._kind == "n-gram":
            from nextok.scoring.sentences import SentenceCall

            return SentenceCall(self._engine, self._prompts, settings)
        mask = self._mask() if self._kind == "masked" else None
        end = (
            self.tokenizer.eos
            if self.tokenizer.eos in self._rules.end
            else min(self._rules.end, default=None)
        )
        return WindowedCall(
            self._engine, self._prompts, self._rules.decoder_start, end, mask is not None, settings
        )

    def _require(self, call: str) -> None:
        if call not in (calls := _CALLS[self._kind]):
            raise NextokError(
                f"{self._name} is {'an' if self._kind[0] in 'en' else 'a'} {self._kind} model, "
                f"which cannot {call}; use {calls[0]}."
            )

    def _inspected(self, prompt: object, bos: object) -> list[int]:
        """The ids of a text whose every token gets a row, an unknown one too."""
        prompts, ids = self._prompts, self._prompts.body(prompt)
        prompts.note_unknown(prompt, ids)
        return prompts.framed(prompt, ids, optional(flag, "bos", bos), truncate=None)

    def _mask(self) -> int:
        if self.tokenizer.mask is None or self.tokenizer.mask >= self._engine.vocab_size:
            raise NextokError("The model's tokenizer has no mask token; only embed can be used.")
        return self.tokenizer.mask

    def _masks_in(self, ids: list[int]) -> list[int]:
        mask = self._mask()
        if masks := [index for index, token in enumerate(ids) if token == mask]:
            return masks
        raise NextokError(f"The text has no mask to fill; put {self.tokenizer.label(mask)} in it.")

    def _candidates(self, logits: Logits, count: int, start: bytes = b"") -> list[Candidate]:
        scores = _finite(logits).values.copy()
        scores[list(self._rules.missing)] = -np.inf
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
    problem = f"the limit is {MOST_LOGITS * 4 / 2**30:g} GiB"
    if positions * vocab_size <= MOST_LOGITS:
        with suppress(MemoryError):
            return np.empty((positions, vocab_size), np.float32)
        problem = "there is not that much memory"
    raise NextokError(
        f"The logits of {positions:,} positions and {vocab_size:,} tokens take "
        f"{positions * vocab_size * 4 / 2**30:,.1f} GiB, and {problem}; shorten the text, or use "
        "score."
    )


def _raising(results: Iterator[T | NextokError], item: str | None = None) -> Iterator[T]:
    """The results, until one is an error. With `item`, the error says which."""
    try:
        for index, result in enumerate(results):
            if isinstance(result, NextokError):
                raise NextokError(f"{item} {index}: {result}") if item else result
            yield result
    finally:
        if isinstance(results, Generator):
            results.close()  # a traceback would keep the rest of the work alive


def _paired(texts: Iterable[object], contexts: Any) -> Iterator[tuple[object, object]]:
    absent = object()
    mismatch = "There must be one context for all texts, or one for each"
    if isinstance(texts, Sized) and isinstance(contexts, Sized) and len(texts) != len(contexts):
        raise NextokError(f"{mismatch}, but there are {len(contexts)} for {len(texts)}.")
    for index, pair in enumerate(itertools.zip_longest(texts, contexts, fillvalue=absent)):
        if any(each is absent for each in pair):
            raise NextokError(f"{mismatch}, but one of them ends after {index}.")
        yield pair

"""The public face of a loaded model."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from nextok.checks import integer
from nextok.decoding.params import PROMPT_OPTIONS, DecodingParams, checked
from nextok.decoding.request import Candidate, Generation, Piece
from nextok.engines.protocol import NOT_FINITE, Feed, Floats, Logits, chunks
from nextok.engines.protocol import top as top_ids
from nextok.engines.sampler import check_finite
from nextok.errors import ModelFault, NextokError, Option
from nextok.runtime import Runtime, raising, require_one
from nextok.scoring.results import Score
from nextok.text.languages import OPTIONS as LANGUAGE_OPTIONS
from nextok.text.prompts import Prompt, TokenIds, is_ids, is_many

if TYPE_CHECKING:  # most programs never explain, and need not wait for these imports
    from nextok.explain.explanation import Explanation

Indices = Iterable[int] | int | None

MAX_LOGITS = 1 << 30  # in one result of `logits`: 4 GiB
_INPUT_OPTIONS = "bos", "continue_final_message", "chat_template_kwargs", "tools", *LANGUAGE_OPTIONS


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
        runtime = self._require("stream", prompt)
        request = runtime.request(prompt, checked({"num_return_sequences": 1} | options))
        if request.options.num_return_sequences > 1:
            wanted = Option("num_return_sequences")
            raise NextokError("stream yields one sequence; use generate for ", wanted, ".")
        return runtime.stream(request)

    def predict(self, prompt: Prompt, top: int = 5, **options: Any) -> list[Candidate]:
        """The likeliest next tokens, with the model's own probabilities.

        It takes the options that concern the prompt, such as `bos` and `truncate`.
        """
        runtime, top = self._require("predict", prompt), integer(1)("top", top)
        logits, healed = runtime.next_logits(prompt, checked(options, PROMPT_OPTIONS))
        return self._candidates(logits, top, healed)

    def fill(self, text: str | TokenIds, top: int = 5) -> list[list[Candidate]]:
        """The likeliest tokens for each mask in a text."""
        runtime, top = self._require("fill", text), integer(1)("top", top)
        ids = runtime.prompts.encode(text, truncate=None)
        rows = runtime.engine.step([Feed(runtime.engine.open(), ids, runtime.mask_positions(ids))])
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
        from nextok.explain.explainer import explain

        return explain(self._runtime, prompt, options, top, layers, steps)

    def logits(self, prompt: Prompt, **options: Any) -> Floats:
        """positions x vocabulary. After a source there is one position: the decoder's first.

        The options are `bos`, `tools`, the languages and the two others for chat templates.
        """
        runtime = self._require("logits", prompt)
        engine, languages = runtime.engine, self.tokenizer.languages
        ids, start = self._input(prompt, options, bool(languages and languages.starts_decoder))
        state, ids = (engine.open(), ids) if start is None else (engine.open(ids), [start])
        logits = _allocate_logits(len(ids), engine.vocab_size)
        for part in chunks(len(ids), causal=runtime.kind != "masked"):
            wanted = range(part.stop - part.start)
            rows = engine.step([Feed(state, ids[part], wanted, len(ids) - part.stop)])
            np.stack([check_finite(row).values for row in rows], out=logits[part])
        return logits

    def embed(
        self,
        text: Prompt | Iterable[Prompt],
        *,
        pooling: str | None = None,
        normalize: bool | None = None,
        **options: Any,
    ) -> Floats:
        """A vector for a text, or texts x width for many. See docs/embedding.md.

        `pooling` is "auto", which follows the model's sentence-transformers files, or "mean", "cls"
        or "last". Without it, this gives one text's final hidden vectors, positions x width, and
        takes the options of `logits`.
        """
        runtime = self._runtime
        if pooling is not None:
            from nextok.embedding import Embedder

            embedder, many = Embedder(runtime, pooling, normalize, options), is_many(text)
            vectors = list(
                raising(embedder.each(text if many else [text]), "Text" if many else None)
            )
            if not vectors:  # the width depends on the pooling and on the steps after it
                return np.array([*raising(embedder.each([[0]]))], np.float32)[:0]
            return np.array(vectors if many else vectors[0], np.float32)
        runtime.require("embed")
        if normalize is not None or (is_many(text) and not is_ids(text)):
            raise NextokError(
                "embed takes one prompt, and gives its hidden vectors as they are, unless it has ",
                Option("pooling", "auto"),
                ".",
            )
        hidden = runtime.engine.embed([self._input(text, options, writes=False)[0]])
        if not np.isfinite(hidden).all():
            raise ModelFault(NOT_FINITE)
        return hidden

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

    def _require(self, call: str, prompt: object) -> Runtime:
        """The runtime, if it can serve a call that takes one prompt."""
        self._runtime.require(call)
        require_one(call, prompt)
        return self._runtime

    def _input(
        self, prompt: object, options: Mapping[str, object], writes: bool
    ) -> tuple[list[int], int | None]:
        """The ids of a text whose every token gets a row, an unknown one too, and the decoder's."""
        params = DecodingParams(**(given := checked(options, _INPUT_OPTIONS)))
        prompts, config = self._runtime.translating(given, writes)
        ids = prompts.tokenize(prompt, *params.chat)
        prompts.note_unknown(prompt, ids)
        return prompts.build_input(prompt, ids, params.bos, truncate=None), config.decoder_start

    def _candidates(self, logits: Logits, count: int, start: bytes = b"") -> list[Candidate]:
        scores = check_finite(logits).values.copy()
        scores[list(self._runtime.token_config.missing)] = -np.inf
        if start:
            pieces = self.tokenizer.pieces[: len(scores)]
            scores[np.flatnonzero([not piece.startswith(start) for piece in pieces])] = -np.inf
        return [
            Candidate(token, self.tokenizer.label(token), math.exp(logits.logprob(token)))
            for token in top_ids(scores, count)
        ]


def _allocate_logits(positions: int, vocab_size: int) -> Floats:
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

"""Penalties and bans: what changes a step's scores before any token is chosen."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from nextok.decoding.draft import Draft
from nextok.decoding.filters import Ids
from nextok.decoding.options import LogitsProcessor
from nextok.decoding.request import Request
from nextok.engines.protocol import Floats
from nextok.errors import NextokError

_LARGEST = 1e38  # a penalty may make a token certain or hopeless, but not infinite


class Constraints:
    """Applied in the order that transformers applies them."""

    def __init__(self, request: Request) -> None:
        self._request, self._options, self._rules = request, request.options, request.rules
        biases = self._options.logit_bias or {}
        finite = {token: bias for token, bias in biases.items() if bias > -np.inf}
        self._biased, self._biases = _ids(list(finite)), np.array(list(finite.values()))
        self._prompt, self._missing = _ids(request.prompt), _ids(self._rules.missing)
        never = {
            "not_in_tokenizer": self._missing,
            "suppress_tokens": _ids(self._rules.suppressed),
            "logit_bias": _ids(list(biases.keys() - finite)),
        }
        self._never = [(stage, ids) for stage, ids in never.items() if ids.size]
        self._end = _ids(list(self._rules.end))

    def only_bans(self, draft: Draft) -> bool:
        """Whether `apply` will leave the score of every token that it allows as it is."""
        options = self._options
        penalties = (
            options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
        )
        return not (
            penalties or self._biased.size or options.logits_processor or self._forced(draft)
        )

    def apply(self, scores: Floats, draft: Draft) -> None:
        """Change logits, or a beam's log-probabilities, in place."""
        observer = self._request.observer
        for stage in self._stages(scores, draft):
            if observer:
                observer.rescored(stage, scores)

    def _stages(self, scores: Floats, draft: Draft) -> Iterator[str]:
        """Make each change, and then name it."""
        options = self._options
        history = self._prompt
        if options.repetition_penalty != 1 or options.no_repeat_ngram_size:
            history = np.concatenate([history, _ids(draft.token_ids)])
        yield from self._penalise(scores, history, draft)
        for stage, banned in self._bans(history, draft):
            scores[banned] = -np.inf
            yield stage
        if forced := self._forced(draft):
            scores[:] = -np.inf
            scores[list(forced)] = 0
            yield "forced_token"
        if options.logits_processor:
            tokens = self._request.prompt + draft.token_ids
            scores[:] = _process(options.logits_processor, tokens, scores)
            scores[self._missing] = -np.inf
            yield "logits_processor"

    def _penalise(self, scores: Floats, history: Ids, draft: Draft) -> Iterator[str]:
        options = self._options
        window = slice(-options.repetition_window, None)
        if self._biases.size:
            _add(scores, self._biased, self._biases)
            yield "logit_bias"
        if (penalty := options.repetition_penalty) != 1:
            seen = history[window]
            values = scores[seen]
            with np.errstate(over="ignore"):
                factor = np.float32(min(max(penalty, 1 / _LARGEST), _LARGEST))
                changed = np.where(values < 0, values * factor, values / factor)
            scores[seen] = _bounded(changed, values)
            yield "repetition_penalty"
        if options.presence_penalty or options.frequency_penalty:
            seen, counts = np.unique(_ids(draft.token_ids[window]), return_counts=True)
            with np.errstate(over="ignore"):
                _add(scores, seen, -options.presence_penalty - options.frequency_penalty * counts)
            yield "presence_frequency_penalty"

    def _bans(self, history: Ids, draft: Draft) -> Iterator[tuple[str, Ids]]:
        request, rules, new = self._request, self._rules, len(draft.token_ids)
        yield from self._never
        if new < self._options.min_new_tokens:
            yield "min_new_tokens", self._end
        if rules.suppressed_first and new == bool(rules.forced_first and len(request.prompt) == 1):
            yield "suppress_tokens", _ids(rules.suppressed_first)
        if size := self._options.no_repeat_ngram_size:
            yield "no_repeat_ngram_size", _repeats(history, size)
        if rules.suppressed_runs:
            tokens = (*request.prompt, *draft.token_ids)
            runs = rules.suppressed_runs
            endings = [run[-1] for run in runs if tokens[1 - len(run) :] == run[:-1]]
            yield "suppress_tokens", _ids(endings)
        if request.bans:
            for banned in request.bans.forbidden(draft.text, draft.partial):
                yield "bad_words", banned

    def _forced(self, draft: Draft) -> tuple[int, ...]:
        new = len(draft.token_ids)
        if self._rules.forced_last and new == self._request.limit - 1:
            return self._rules.forced_last
        return self._rules.forced_first if len(self._prompt) + new == 1 else ()


def _ids(tokens: list[int] | tuple[int, ...]) -> Ids:
    return np.array(tokens, np.intp)


def _add(scores: Floats, ids: Ids, amounts: ArrayLike) -> None:
    scores[ids] = _bounded(scores[ids] + np.clip(amounts, -_LARGEST, _LARGEST), scores[ids])


def _bounded(changed: ArrayLike, original: Floats) -> Floats:
    """Finite, but for the tokens that the model itself rules out."""
    bounded = np.minimum(np.maximum(changed, -_LARGEST), _LARGEST)
    return np.where(original == -np.inf, original, bounded)


def _repeats(history: Ids, size: int) -> Ids:
    """The tokens that have followed the last size - 1 before."""
    earlier = len(history) - size + 1
    if earlier <= 0:
        return history[:0]
    matches = np.ones(earlier, bool)
    for offset in range(size - 1):
        matches &= history[offset : offset + earlier] == history[earlier + offset]
    return history[size - 1 :][matches]


def _process(processor: LogitsProcessor, tokens: list[int], scores: Floats) -> Floats:
    returned = processor(tokens, scores.copy())
    try:
        with np.errstate(over="ignore"):
            processed = np.asarray(returned, np.float32)
    except (TypeError, ValueError):
        processed = scores[:0]
    if processed.shape != scores.shape or not processed.max() < np.inf:
        raise NextokError(
            f"logits_processor must return {len(scores):,} logits, each a number or minus infinity."
        )
    return processed

"""The logits processors: biases, penalties, bans and grammars, which change the scores."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from nextok.decoding.filters import Ids
from nextok.decoding.params import LogitsProcessor
from nextok.decoding.request import Request
from nextok.decoding.search import Observer
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Floats
from nextok.engines.sampler import LARGEST, Edit
from nextok.errors import NextokError, Option


class Constraints:
    """Applied in the order that transformers applies them."""

    def __init__(self, request: Request, observer: Observer | None) -> None:
        self._observer = observer
        self._request, self._options, self._config = request, request.options, request.token_config
        biases = self._options.logit_bias or {}
        finite = {token: bias for token, bias in biases.items() if bias > -np.inf}
        self._bias = _adding(_ids(list(finite)), list(finite.values())) if finite else None
        self._missing = _ids(self._config.missing)
        never = {
            "not_in_tokenizer": self._missing,
            "suppress_tokens": _ids(self._config.suppressed),
            "logit_bias": _ids(list(biases.keys() - finite)),
        }
        self._never = [(stage, Edit(ids)) for stage, ids in never.items() if ids.size]
        self._no_eos = Edit(_ids(list(self._config.eos)))
        options = self._options
        self._repetition_penalty = min(max(options.repetition_penalty, 1 / LARGEST), LARGEST)
        self._penalises = bool(
            options.presence_penalty or options.frequency_penalty or options.repetition_penalty != 1
        )
        amounts = (
            options.repetition_penalty - 1,
            options.presence_penalty,
            options.frequency_penalty,
        )
        # If they raise no score. A bias is made in a copy of the row, which they would not see.
        self.can_defer_penalties = self._penalises and min(amounts) >= 0 and not self._bias
        self._depends_on_tokens = self._penalises or bool(
            options.no_repeat_ngram_size or self._config.suppressed_runs or request.bans
        )

    def only_bans(self, sequence: Sequence) -> bool:
        """Whether `apply` will leave the score of every token that it allows as it is."""
        return not (self._penalises or self._bias or self._replaces_scores(len(sequence.token_ids)))

    def apply(self, scores: Floats, sequence: Sequence) -> None:
        """Change logits, or a beam's log-probabilities, in place."""
        for stage in self._stages(scores, sequence):
            if self._observer:
                self._observer.on_scores(stage, scores)

    def edits(
        self, sequence: Sequence, ahead: int = 0, penalties: bool = True
    ) -> list[Edit] | None:
        """What `apply` will do, now or so many tokens later, if that can be said without scores."""
        new = len(sequence.token_ids) + ahead
        if self._observer or self._replaces_scores(new) or (ahead and self._depends_on_tokens):
            return None
        if sequence.detokenizer.healed or sequence.matcher:  # most tokens may be banned
            return None
        return [edit for _, edit in self._edits(sequence, new, penalties)]

    def _replaces_scores(self, new: int) -> bool:
        return bool(self._options.logits_processor or self._forced(new))

    def _stages(self, scores: Floats, sequence: Sequence) -> Iterator[str]:
        """Make each change, and then name it."""
        new = len(sequence.token_ids)
        for stage, edit in self._edits(sequence, new):
            edit.apply(scores)
            yield stage
        forbidden = ~sequence.matcher.allowed(sequence.detokenizer) if sequence.matcher else None
        if forbidden is not None:
            np.putmask(scores, forbidden, -np.inf)
            yield "grammar"
        if sequence.detokenizer.healed and self._heal(scores, sequence):
            yield "token_healing"
        if forced := self._forced(new):
            scores[:] = -np.inf
            scores[list(forced)] = 0
            yield "forced_token"
        if processor := self._options.logits_processor:
            scores[:] = _process(processor, self._request.prompt + sequence.token_ids[:], scores)
            scores[self._missing] = -np.inf
            if forbidden is not None and not forced:
                np.putmask(scores, forbidden, -np.inf)
            yield "logits_processor"

    def _heal(self, scores: Floats, sequence: Sequence) -> bool:
        """Allow only the tokens that write again what was taken off the prompt, if any can."""
        allowed = self._request.tokenizer.index.healing(sequence.detokenizer)
        allowed = allowed[: allowed.searchsorted(len(scores))]
        if allowed.size:
            self._no_eos.apply(scores)
            kept = scores[allowed]
            scores[:] = -np.inf
            scores[allowed] = kept
        return bool(allowed.size)

    def _edits(
        self, sequence: Sequence, new: int, penalties: bool = True
    ) -> Iterator[tuple[str, Edit]]:
        request, options, config = self._request, self._options, self._config
        if self._bias:
            yield "logit_bias", self._bias
        if self._penalises and penalties:
            yield from self.penalties(sequence)
        yield from self._never
        if new < options.min_new_tokens:
            yield "min_new_tokens", self._no_eos
        if config.suppressed_first and new == bool(
            config.forced_first and len(request.prompt) == 1
        ):
            yield "suppress_tokens", Edit(_ids(config.suppressed_first))
        if ngrams := sequence.repetitions.ngrams:
            yield "no_repeat_ngram_size", Edit(ngrams.repeats())
        if runs := config.suppressed_runs:
            longest = max(map(len, runs))
            tokens = (*request.prompt[-longest:], *sequence.token_ids[-longest:])
            endings = [run[-1] for run in runs if tokens[1 - len(run) :] == run[:-1]]
            yield "suppress_tokens", Edit(_ids(endings))
        if bans := request.bans:
            for banned in bans.forbidden(
                sequence.ban_state, sequence.detokenizer, sequence.partial_stops
            ):
                yield "bad_words", Edit(banned)

    def penalties(self, sequence: Sequence) -> Iterator[tuple[str, Edit]]:
        options, (seen, generated, _) = self._options, sequence.repetitions
        if seen:
            yield "repetition_penalty", Edit(seen.ids, 0.0, self._repetition_penalty)
        if generated:
            with np.errstate(over="ignore"):
                added = -options.presence_penalty - options.frequency_penalty * generated.counts
            yield "presence_frequency_penalty", _adding(generated.ids, added)

    def _forced(self, new: int) -> tuple[int, ...]:
        if self._config.forced_last and new == self._request.max_tokens - 1:
            return self._config.forced_last
        return self._config.forced_first if len(self._request.prompt) + new == 1 else ()


def _ids(tokens: list[int] | tuple[int, ...]) -> Ids:
    return np.array(tokens, np.intp)


def _adding(ids: Ids, amounts: ArrayLike) -> Edit:
    return Edit(ids, np.clip(amounts, -LARGEST, LARGEST))


def _process(processor: LogitsProcessor, tokens: list[int], scores: Floats) -> Floats:
    returned = processor(tokens, scores.copy())
    try:
        with np.errstate(over="ignore"):
            processed = np.asarray(returned, np.float32)
    except (TypeError, ValueError):
        processed = scores[:0]
    if processed.shape != scores.shape or not processed.max() < np.inf:
        raise NextokError(
            Option("logits_processor"),
            f" must return {len(scores):,} logits, each a number or minus infinity.",
        )
    return processed

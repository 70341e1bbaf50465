"""Beam search, plain or sampled, step for step as transformers does it."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextok.decoding.constraints import Constraints
from nextok.decoding.filters import Ids, apply_filters, inverse_temperature, softmax_weights
from nextok.decoding.search import BeamCandidate, Observer, Search
from nextok.decoding.sequence import Sequence, random_stream
from nextok.engines.protocol import Floats, Logits, top
from nextok.engines.sampler import MAX_BEST, Prediction, SamplerOutput, SamplingParams, check_finite


class _Candidate(NamedTuple):
    priority: float  # lowest first
    beam: int
    token: int
    total: float  # the cumulative log-probability


class BeamSearch(Search):
    def __init__(self, first: Sequence, observer: Observer | None) -> None:
        super().__init__(first, observer)
        request = self.request
        self._options, self._renormalises = request.options, request.token_config.renormalise
        self._constraints = Constraints(request, observer)
        self._random = random_stream(request.seed, 0) if self._options.do_sample else None
        # With this many candidates a beam, enough go on even if each beam has every end token.
        self._per_beam = max(2, 1 + len(request.token_config.eos))
        self._count = self._per_beam * self._options.num_beams
        # Beginnings of odd spellings would crowd out a choice that has ended, so every end counts.
        self._keeps_ends = bool(self._options.choices) and not self._random

    def sampling_params(self) -> list[SamplingParams | None]:
        if self._random or self._count > MAX_BEST:
            return super().sampling_params()
        return [
            None if edits is None else SamplingParams(edits, self._count, edits_logprobs=True)
            for edits in map(self._constraints.edits, self.live)
        ]

    def advance(self, rows: list[list[Prediction]]) -> int:
        width, parents = self._options.num_beams, self.live
        predictions = [check_finite(row) for (row,) in rows]
        live: list[Sequence] = []
        children: list[Sequence | None] = []
        candidates = self._candidates(predictions)
        if self._observer:  # it also sees those that the search has no need to reach
            candidates = list(candidates)
        for rank, (_, beam, token, total) in enumerate(candidates):
            counts = rank < width or (self._keeps_ends and token in self.request.token_config.eos)
            if not counts and (len(live) == width or self._at_limit(parents[0])):
                if not self._keeps_ends:
                    break
                children.append(None)
                continue
            sequence = parents[beam].fork()
            sequence.append(token, predictions[beam].logprob(token), total)
            children.append(sequence)
            if not sequence.finish_reason:
                live.append(sequence)
                continue
            sequence.close()
            if counts:
                self.finished.append(sequence)
        self.finished = self.ranked()
        if self._options.choices:  # each once, however many ways there are to spell it
            best = {"".join(each.characters): each for each in reversed(self.finished)}
            self.finished = [each for each in self.finished if each in best.values()]
        del self.finished[width:]
        if not live and not self.finished:
            for sequence in parents:
                sequence.finish("blocked")
            self.finished = parents
        if self._observer:
            considered = [
                BeamCandidate(parents[beam], token, total, child)
                for (_, beam, token, total), child in zip_longest(candidates, children)
            ]
            self._observer.on_beam_step(considered, live, self.finished)
        self.live = live if live and self._may_improve(live[0]) else []
        for sequence in parents if self.live else parents + live:
            sequence.close()
        return len(parents) if parents[0].token_ids else width

    def _at_limit(self, parent: Sequence) -> bool:
        return len(parent.token_ids) + 1 == self.request.max_tokens

    def _may_improve(self, best: Sequence) -> bool:
        options = self._options
        if len(self.finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        gains_by_length = options.early_stopping == "never" and options.length_penalty > 0
        length = self.request.max_tokens if gains_by_length else len(best.token_ids)
        return best.score_at(length) > self.finished[-1].score

    def _candidates(self, rows: list[Prediction]) -> Iterable[_Candidate]:
        """The continuations to consider, best first."""
        on_host = self._sampled if self._random else self._best
        by_beam = [
            self._from_device(beam, row) if isinstance(row, SamplerOutput) else on_host(beam, row)
            for beam, row in enumerate(rows)
        ]
        chosen = islice(heapq.merge(*by_beam), None if self._keeps_ends else self._count)
        return sorted(chosen, key=lambda each: -each.total) if self._random else chosen

    def _from_device(self, beam: int, output: SamplerOutput) -> Iterator[_Candidate]:
        shift = output.edited_normaliser if self._renormalises else output.normaliser
        for token, score in zip(output.tokens, output.scores, strict=True):
            total = self.live[beam].cumulative_logprob + (score - shift)
            yield _Candidate(-total, beam, token, total)

    def _best(self, beam: int, logits: Logits) -> Iterator[_Candidate]:
        sequence = self.live[beam]
        if self._observer:
            self._observer.on_logits(sequence, logits)
        if not self._constraints.only_bans(sequence):  # the others act on log-probabilities
            logits = Logits(self._logprobs(logits), 0)
        self._constraints.apply(logits.values, sequence)
        tokens, scores, shift = logits.best(self._count), logits.values, logits.normaliser
        if self._renormalises and tokens:
            shift = _log_sum_exp(scores)
        for token in tokens:
            total = sequence.cumulative_logprob + (float(scores[token]) - shift)
            yield _Candidate(-total, beam, token, total)

    def _sampled(self, beam: int, logits: Logits) -> Iterator[_Candidate]:
        assert self._random
        sequence = self.live[beam]
        if self._observer:
            self._observer.on_logits(sequence, logits)
        scores = self._logprobs(logits)
        self._constraints.apply(scores, sequence)
        tokens = self._filtered(scores)
        gains = scores[tokens].astype(np.float64) * inverse_temperature(self._options.temperature)
        if self._renormalises and tokens.size:
            gains -= _log_sum_exp(gains)
        # The highest after adding Gumbel noise are a sample without replacement.
        totals = sequence.cumulative_logprob + gains
        priorities = -totals - self._random.gumbel(size=len(tokens))
        first = np.argpartition(priorities, min(self._count, len(tokens) - 1))[: self._count]
        for index in first[np.argsort(priorities[first])]:
            yield _Candidate(priorities[index], beam, int(tokens[index]), float(totals[index]))

    def _logprobs(self, logits: Logits) -> Floats:
        scores = logits.values - np.float32(logits.normaliser)
        if self._observer:
            self._observer.on_scores("log_softmax", scores)
        return scores

    def _filtered(self, scores: Floats) -> Ids:
        on_filter = self._observer.on_filter if self._observer else None
        kept = apply_filters(scores, self._options, on_filter)
        ids = np.arange(len(scores)) if kept is None or kept.ids is None else kept.ids
        ids = ids[scores[ids] > -np.inf]
        if len(ids) >= self._per_beam:
            return ids
        ids = np.array(top(scores, self._per_beam), np.intp)
        if on_filter and ids.size:
            on_filter("beam_minimum", softmax_weights(scores, ids, self._options.temperature))
        return ids


def _log_sum_exp(values: NDArray[np.floating]) -> float:
    peak = values.max()
    return float(peak + np.log(np.exp(values - peak).sum()))

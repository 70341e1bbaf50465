"""Beam search, plain or sampled, step for step as transformers does it."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextok.decoding.constraints import Constraints
from nextok.decoding.filters import Ids, coldness, survivors, weigh
from nextok.decoding.request import Request
from nextok.decoding.sampling import random_stream
from nextok.decoding.search import Observer, Offer, Search
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Floats, Logits, State, top
from nextok.engines.sampler import MOST_BEST, Prediction, SamplerOutput, SamplingParams


class _Candidate(NamedTuple):
    place: float  # in the queue to be considered; lowest first
    beam: int
    token: int
    total: float


class BeamSearch(Search):
    def __init__(self, request: Request, state: State, observer: Observer | None) -> None:
        super().__init__(request, state, observer)
        self._options = request.options
        self._constraints = Constraints(request, observer)
        self._random = random_stream(request.seed, 0) if self._options.do_sample else None
        # With this many candidates a beam, enough go on even if each beam offers every end token.
        self._each = max(2, 1 + len(request.rules.end))
        self._breadth = self._each * self._options.num_beams

    def rules(self) -> list[SamplingParams | None]:
        if self._random or self._breadth > MOST_BEST:
            return super().rules()
        return [
            None if edits is None else SamplingParams(edits, self._breadth, edits_logprobs=True)
            for edits in map(self._constraints.edits, self.live)
        ]

    def advance(self, rows: list[Prediction]) -> None:
        width, parents = self._options.num_beams, self.live
        live: list[Sequence] = []
        children = []
        candidates = self._candidates(rows)
        if self._observer:  # it also sees those that the search has no need to reach
            candidates = list(candidates)
        for rank, (_, beam, token, total) in enumerate(candidates):
            if rank >= width and (len(live) == width or self._at_limit(parents[0])):
                break
            sequence = parents[beam].fork()
            sequence.append(token, rows[beam].logprob(token), total)
            children.append(sequence)
            if not sequence.finish_reason:
                live.append(sequence)
                continue
            sequence.state.close()
            if rank < width:
                self.finished.append(sequence)
        self.finished = sorted(self.finished, key=lambda sequence: -sequence.score)[:width]
        if not live and not self.finished:
            for sequence in parents:
                sequence.finish("blocked")
            self.finished = parents
        if self._observer:
            offers = [
                Offer(parents[beam], token, total, child)
                for (_, beam, token, total), child in zip_longest(candidates, children)
            ]
            self._observer.ranked(offers, live, self.finished)
        self.live = live if live and self._may_improve(live[0]) else []
        for sequence in parents if self.live else parents + live:
            sequence.state.close()

    def _at_limit(self, parent: Sequence) -> bool:
        return len(parent.token_ids) + 1 == self.request.limit

    def _may_improve(self, best: Sequence) -> bool:
        options = self._options
        if len(self.finished) < options.num_beams:
            return True
        if options.early_stopping is True:
            return False
        gains_by_length = options.early_stopping == "never" and options.length_penalty > 0
        length = self.request.limit if gains_by_length else len(best.token_ids)
        return best.score_at(length) > self.finished[-1].score

    def _candidates(self, rows: list[Prediction]) -> Iterable[_Candidate]:
        """The continuations to consider, best first."""
        offer = self._draws if self._random else self._best
        offers = [
            self._chosen(beam, row) if isinstance(row, SamplerOutput) else offer(beam, row)
            for beam, row in enumerate(rows)
        ]
        chosen = islice(heapq.merge(*offers), self._breadth)
        return sorted(chosen, key=lambda each: -each.total) if self._random else chosen

    def _chosen(self, beam: int, choice: SamplerOutput) -> Iterator[_Candidate]:
        shift = choice.edited_normaliser if self.request.rules.renormalise else choice.normaliser
        for token, score in zip(choice.tokens, choice.scores, strict=True):
            total = self.live[beam].total + (score - shift)
            yield _Candidate(-total, beam, token, total)

    def _best(self, beam: int, logits: Logits) -> Iterator[_Candidate]:
        sequence = self.live[beam]
        if self._observer:
            self._observer.predicted(sequence, logits)
        if not self._constraints.only_bans(sequence):  # the others act on log-probabilities
            logits = Logits(self._logprobs(logits), 0)
        self._constraints.apply(logits.values, sequence)
        tokens, scores, shift = logits.best(self._breadth), logits.values, logits.normaliser
        if self.request.rules.renormalise and tokens:
            shift = _log_sum_exp(scores)
        for token in tokens:
            total = sequence.total + (float(scores[token]) - shift)
            yield _Candidate(-total, beam, token, total)

    def _draws(self, beam: int, logits: Logits) -> Iterator[_Candidate]:
        assert self._random
        sequence = self.live[beam]
        if self._observer:
            self._observer.predicted(sequence, logits)
        scores = self._logprobs(logits)
        self._constraints.apply(scores, sequence)
        tokens = self._filtered(scores)
        gains = scores[tokens].astype(np.float64) * coldness(self._options.temperature)
        if self.request.rules.renormalise and tokens.size:
            gains -= _log_sum_exp(gains)
        # The highest after adding Gumbel noise are a sample without replacement.
        totals = sequence.total + gains
        places = -totals - self._random.gumbel(size=len(tokens))
        first = np.argpartition(places, min(self._breadth, len(tokens) - 1))[: self._breadth]
        for index in first[np.argsort(places[first])]:
            yield _Candidate(places[index], beam, int(tokens[index]), float(totals[index]))

    def _logprobs(self, logits: Logits) -> Floats:
        scores = logits.values - np.float32(logits.normaliser)
        if self._observer:
            self._observer.rescored("log_softmax", scores)
        return scores

    def _filtered(self, scores: Floats) -> Ids:
        watch = self._observer.filtered if self._observer else None
        kept = survivors(scores, self._options, watch)
        ids = np.arange(len(scores)) if kept is None or kept.ids is None else kept.ids
        ids = ids[scores[ids] > -np.inf]
        if len(ids) >= self._each:
            return ids
        ids = np.array(top(scores, self._each), np.intp)
        if watch and ids.size:
            watch("beam_minimum", weigh(scores, ids, self._options.temperature))
        return ids


def _log_sum_exp(values: NDArray[np.floating]) -> float:
    peak = values.max()
    return float(peak + np.log(np.exp(values - peak).sum()))

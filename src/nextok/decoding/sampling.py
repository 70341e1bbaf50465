"""Greedy search and sampling: each sequence chooses its own next token."""

import numpy as np

from nextok.decoding.constraints import Constraints
from nextok.decoding.filters import filters_of, survivors
from nextok.decoding.request import Request
from nextok.decoding.search import Observer, Search
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Logits, State
from nextok.engines.sampler import Prediction, SamplerOutput, SamplingParams


def random_stream(seed: int | None, sequence: int) -> "np.random.Generator":
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[sequence]))


class Sampling(Search):
    def __init__(self, request: Request, state: State, observer: Observer | None) -> None:
        super().__init__(request, state, observer)
        self._constraints = Constraints(request, observer)
        self._filters = filters_of(request.options)
        self._random: dict[Sequence, np.random.Generator] = {}
        self._following: dict[
            Sequence, SamplingParams | None
        ] = {}  # told to the engine a step early
        self.sequences: list[
            Sequence
        ] = []  # live or finished, in the order of their random streams

    def rules(self) -> list[SamplingParams | None]:
        rules = []
        for sequence in self.live:
            rule = self._following.pop(sequence, None) or self._rule(sequence)
            if rule and len(sequence.token_ids) + 1 < self.request.limit:
                rule.following = self._following[sequence] = self._rule(sequence, ahead=1)
            rules.append(rule)
        return rules

    def advance(self, rows: list[Prediction]) -> None:
        options, first = self.request.options, self.live[0]
        if not first.token_ids:  # the sequences have shared the prompt, and part here
            self.live += [first.fork() for _ in range(options.num_return_sequences - 1)]
            self.sequences = self.live.copy()
            rows = [rows[0]] * len(self.live)
            for index, sequence in enumerate(self.live if options.do_sample else ()):
                self._random[sequence] = random_stream(self.request.seed, index)
        for sequence, row in zip(self.live, rows, strict=True):
            if (
                tokens := row.tokens
                if isinstance(row, SamplerOutput)
                else self._choose(row, sequence)
            ):
                logprob = row.logprob(tokens[0])
                sequence.append(tokens[0], logprob, sequence.total + logprob)
            else:
                sequence.finish("blocked")
            if self._observer:
                self._observer.chose(sequence)
            if sequence.finish_reason:
                self.finished.append(sequence)
        self.live = [sequence for sequence in self.live if not sequence.finish_reason]

    def _rule(self, sequence: Sequence, ahead: int = 0) -> SamplingParams | None:
        if (edits := self._constraints.edits(sequence, ahead)) is None:
            return None
        if not self.request.options.do_sample:
            return SamplingParams(edits)
        return SamplingParams(
            edits, best=0, filters=self._filters, uniform=self._random[sequence].random()
        )

    def _choose(self, logits: Logits, sequence: Sequence) -> list[int]:
        """One token, or none if all are forbidden."""
        if self._observer:
            self._observer.predicted(sequence, logits)
        # Sequences may share a row, and an observer must see it untouched each time.
        in_place = self._constraints.only_bans(sequence) and not self._observer
        scores = logits if in_place else Logits(logits.values.copy(), 0)
        self._constraints.apply(scores.values, sequence)
        if not self.request.options.do_sample:
            return scores.best(1)
        watch = self._observer.filtered if self._observer else None
        kept = survivors(scores.values, self.request.options, watch)
        return [kept.draw(self._random[sequence].random())] if kept else []

"""Greedy search and sampling: each sequence chooses its own next token."""

import numpy as np

from nextok.decoding.constraints import Constraints
from nextok.decoding.draft import Draft
from nextok.decoding.filters import survivors
from nextok.decoding.request import Request
from nextok.decoding.search import Search
from nextok.engines.protocol import Logits, State


def random_stream(seed: int | None, sequence: int) -> "np.random.Generator":
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[sequence]))


class Sampling(Search):
    def __init__(self, request: Request, state: State) -> None:
        super().__init__(request, state)
        self._constraints = Constraints(request)
        self._random: dict[Draft, np.random.Generator] = {}
        self.sequences: list[Draft] = []  # live or finished, in the order of their random streams

    def advance(self, logits: list[Logits]) -> None:
        options, first = self.request.options, self.live[0]
        if not first.token_ids:  # the sequences have shared the prompt, and part here
            self.live += [first.fork() for _ in range(options.num_return_sequences - 1)]
            self.sequences = self.live.copy()
            logits = logits * len(self.live)
            for index, draft in enumerate(self.live if options.do_sample else ()):
                self._random[draft] = random_stream(self.request.seed, index)
        for draft, row in zip(self.live, logits, strict=True):
            if self._observer:
                self._observer.predicted(draft, row)
            # Sequences may share a row, and an observer must see it untouched each time.
            in_place = self._constraints.only_bans(draft) and not self._observer
            scores = row if in_place else Logits(row.values.copy(), 0)
            self._constraints.apply(scores.values, draft)
            if (token := self._choose(scores, draft)) is None:
                draft.finish("blocked")
            else:
                logprob = row.logprob(token)
                draft.append(token, logprob, draft.total + logprob)
            if self._observer:
                self._observer.chose(draft)
            if draft.finish_reason:
                self.finished.append(draft)
        self.live = [draft for draft in self.live if not draft.finish_reason]

    def _choose(self, scores: Logits, draft: Draft) -> int | None:
        if not self.request.options.do_sample:
            return next(iter(scores.best(1)), None)
        watch = self._observer.filtered if self._observer else None
        kept = survivors(scores.values, self.request.options, watch)
        return kept.draw(self._random[draft].random()) if kept else None

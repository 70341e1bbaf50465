"""Greedy search and sampling: each sequence chooses its own next token."""

from collections.abc import Sequence

import numpy as np

from nextok.decoding.constraints import Constraints
from nextok.decoding.draft import Draft
from nextok.decoding.filters import filters_of, survivors
from nextok.decoding.request import Request
from nextok.decoding.search import Search
from nextok.engines.choosing import Choice, Prediction, Rule
from nextok.engines.protocol import Logits, State


def random_stream(seed: int | None, sequence: int) -> "np.random.Generator":
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[sequence]))


class Sampling(Search):
    def __init__(self, request: Request, state: State) -> None:
        super().__init__(request, state)
        self._constraints = Constraints(request)
        self._filters = filters_of(request.options)
        self._random: dict[Draft, np.random.Generator] = {}
        self._following: dict[Draft, Rule | None] = {}  # told to the engine a step early
        self.sequences: list[Draft] = []  # live or finished, in the order of their random streams

    def rules(self) -> list[Rule | None]:
        rules = []
        for draft in self.live:
            rule = self._following.pop(draft, None) or self._rule(draft)
            if rule and len(draft.token_ids) + 1 < self.request.limit:
                rule.following = self._following[draft] = self._rule(draft, ahead=1)
            rules.append(rule)
        return rules

    def advance(self, rows: Sequence[Prediction]) -> None:
        options, first = self.request.options, self.live[0]
        if not first.token_ids:  # the sequences have shared the prompt, and part here
            self.live += [first.fork() for _ in range(options.num_return_sequences - 1)]
            self.sequences = self.live.copy()
            rows = [rows[0]] * len(self.live)
            for index, draft in enumerate(self.live if options.do_sample else ()):
                self._random[draft] = random_stream(self.request.seed, index)
        for draft, row in zip(self.live, rows, strict=True):
            if tokens := row.tokens if isinstance(row, Choice) else self._choose(row, draft):
                logprob = row.logprob(tokens[0])
                draft.append(tokens[0], logprob, draft.total + logprob)
            else:
                draft.finish("blocked")
            if self._observer:
                self._observer.chose(draft)
            if draft.finish_reason:
                self.finished.append(draft)
        self.live = [draft for draft in self.live if not draft.finish_reason]

    def _rule(self, draft: Draft, ahead: int = 0) -> Rule | None:
        if (edits := self._constraints.edits(draft, ahead)) is None:
            return None
        if not self.request.options.do_sample:
            return Rule(edits)
        return Rule(edits, best=0, filters=self._filters, uniform=self._random[draft].random())

    def _choose(self, logits: Logits, draft: Draft) -> list[int]:
        """One token, or none if all are forbidden."""
        if self._observer:
            self._observer.predicted(draft, logits)
        # Sequences may share a row, and an observer must see it untouched each time.
        in_place = self._constraints.only_bans(draft) and not self._observer
        scores = logits if in_place else Logits(logits.values.copy(), 0)
        self._constraints.apply(scores.values, draft)
        if not self.request.options.do_sample:
            return scores.best(1)
        watch = self._observer.filtered if self._observer else None
        kept = survivors(scores.values, self.request.options, watch)
        return [kept.draw(self._random[draft].random())] if kept else []

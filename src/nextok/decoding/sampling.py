"""Greedy search and sampling: each sequence picks its own next tokens.

A step may verify a draft. Each position is sampled exactly as it would be without one, and a
drafted token is accepted if it is the one sampled. So a draft changes the speed and nothing else.
"""

import numpy as np

from nextok.decoding.constraints import Constraints
from nextok.decoding.filters import apply_filters, device_filters
from nextok.decoding.search import Observer, Proposer, Search
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Feed, Logits
from nextok.engines.sampler import Prediction, SamplerOutput, SamplingParams, check_finite


def random_stream(seed: int | None, sequence: int) -> "np.random.Generator":
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[sequence]))


class Sampling(Search):
    def __init__(
        self, first: Sequence, observer: Observer | None, proposer: Proposer | None
    ) -> None:
        super().__init__(first, observer)
        self._options, self._proposer = self.request.options, proposer
        self._constraints = Constraints(self.request, observer)
        self._filters = device_filters(self._options)
        self._random: dict[Sequence, np.random.Generator] = {}
        # Those that the engine was given a step early.
        self._next_params: dict[Sequence, SamplingParams | None] = {}
        self.sequences: list[Sequence] = []  # live or finished, in the order of their generators

    def feeds(self, budget: int, max_length: int) -> list[Feed]:
        if not self._proposer:
            return super().feeds(budget, max_length)
        feeds = []
        for sequence in self.live:
            draft, room = [], min(budget, max_length - len(sequence.token_ids) - 1)
            if room > 0 and sequence.can_speculate:
                draft = self._proposer(sequence, room)[:room]
            budget -= len(draft)
            feeds.append(sequence.feed(draft))
        return feeds

    def sampling_params(self) -> list[SamplingParams | None]:
        batch = []
        for sequence in self.live:
            params = self._next_params.pop(sequence, None) or self._params(sequence)
            if params and len(sequence.token_ids) + 1 < self.request.max_tokens:
                params.next_step = self._next_params[sequence] = self._params(sequence, ahead=1)
            batch.append(params)
        return batch

    def advance(self, rows: list[list[Prediction]]) -> int:
        if not self.sequences:  # they have shared the prefill, and part here
            self.live += [self.live[0].fork() for _ in range(self.request.num_sequences - 1)]
            self.sequences, rows = self.live.copy(), rows * len(self.live)
            for index, sequence in enumerate(self.live if self._options.do_sample else ()):
                self._random[sequence] = random_stream(self.request.seed, index)
        generated = sum(map(self._extend, self.live, rows))
        if ended := [sequence for sequence in self.live if sequence.finish_reason]:
            self.finished += ended
            self.live = [sequence for sequence in self.live if not sequence.finish_reason]
        return generated

    def ranked(self) -> list[Sequence]:
        """Ties go by length and then by index, never by the step in which a sequence ended."""

        def rank(sequence: Sequence) -> tuple[float, int]:
            return -sequence.score, len(sequence.token_ids) + (sequence.finish_reason == "blocked")

        return sorted((each for each in self.sequences if each.finish_reason), key=rank)

    def _extend(self, sequence: Sequence, rows: list[Prediction]) -> int:
        """Append a token from each row, while the tokens are those of the draft, and count them."""
        draft = sequence.draft
        for accepted, row in enumerate(rows):
            check_finite(row)
            tokens = row.tokens if isinstance(row, SamplerOutput) else self._sample(row, sequence)
            if tokens:
                logprob = row.logprob(tokens[0])
                sequence.append(tokens[0], logprob, sequence.cumulative_logprob + logprob)
            else:
                sequence.finish("blocked")
            if self._observer:
                self._observer.on_token(sequence)
            if sequence.finish_reason or tokens != draft[accepted : accepted + 1]:
                break
        if draft:
            sequence.accept(accepted)
        return accepted + bool(tokens)

    def _sample(self, logits: Logits, sequence: Sequence) -> list[int]:
        """One token, or none if all are forbidden."""
        if self._observer:
            self._observer.on_logits(sequence, logits)
        # Sequences may share a row, and an observer must see it untouched each time.
        in_place = self._constraints.only_bans(sequence) and not self._observer
        scores = logits if in_place else Logits(logits.values.copy(), 0)
        self._constraints.apply(scores.values, sequence)
        if not self._options.do_sample:
            return scores.best(1)
        on_filter = self._observer.on_filter if self._observer else None
        kept = apply_filters(scores.values, self._options, on_filter)
        return [kept.sample(self._random[sequence].random())] if kept else []

    def _params(self, sequence: Sequence, ahead: int = 0) -> SamplingParams | None:
        """`_sample`, as a description that a GPU can follow."""
        if (edits := self._constraints.edits(sequence, ahead)) is None:
            return None
        if not self._options.do_sample:
            return SamplingParams(edits)
        uniform = self._random[sequence].random()
        return SamplingParams(edits, best=0, filters=self._filters, uniform=uniform)

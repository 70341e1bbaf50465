"""Greedy search and sampling: each sequence picks its own next tokens.

A step may verify a draft. Each position is sampled exactly as it would be without one, and a
drafted token is accepted if it is the one sampled. So a draft changes the speed and nothing else.
"""

from nextok.decoding.constraints import Constraints
from nextok.decoding.filters import apply_filters, device_filters
from nextok.decoding.search import Observer, Search
from nextok.decoding.sequence import Sequence, Uniforms
from nextok.engines.protocol import Logits
from nextok.engines.sampler import Edit, Prediction, SamplerOutput, SamplingParams, check_finite


def sample_edited(
    logits: Logits, edits: list[Edit], sequence: Sequence, ahead: int = 0
) -> list[int]:
    """A sequence's next token, or that of so many positions later. None if all are forbidden.

    Bans are made in the row itself, since nothing asks for a banned token's score again.
    """
    if not all(edit.bans for edit in edits):
        logits = Logits(logits.values.copy(), 0)
    for edit in edits:
        edit.apply(logits.values)
    return _sample_scores(logits, sequence, ahead, None)


def _sample_scores(
    scores: Logits, sequence: Sequence, ahead: int, observer: Observer | None
) -> list[int]:
    if not sequence.uniforms:
        return scores.best(1)
    on_filter = observer.on_filter if observer else None
    kept = apply_filters(scores.values, sequence.request.options, on_filter)
    return [kept.sample(sequence.uniforms.at(len(sequence.token_ids) + ahead))] if kept else []


class Sampling(Search):
    def __init__(self, first: Sequence, observer: Observer | None) -> None:
        super().__init__(first, observer)
        self._options = self.request.options
        self._constraints = Constraints(self.request, observer)
        self._filters = device_filters(self._options)
        # Those that the engine was given a step early.
        self._next_params: dict[Sequence, SamplingParams | None] = {}
        self.sequences: list[Sequence] = []  # live or finished, in the order of their generators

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
                sequence.uniforms = Uniforms(self.request.seed, index)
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
        constraints = self._constraints
        # A token that wins without the penalties, and has none itself, wins with them too.
        defers = constraints.can_defer_penalties and not sequence.uniforms
        if (edits := constraints.edits(sequence, penalties=not defers)) is not None:
            tokens = sample_edited(logits, edits, sequence)
            if defers and tokens and sequence.repetitions.has(tokens[0]):
                # The bans are in the row by now.
                penalties = [edit for _, edit in constraints.penalties(sequence)]
                return sample_edited(logits, penalties, sequence)
            return tokens
        if self._observer:
            self._observer.on_logits(sequence, logits)
        scores = Logits(logits.values.copy(), 0)  # sequences may share the row
        constraints.apply(scores.values, sequence)
        return _sample_scores(scores, sequence, 0, self._observer)

    def _params(self, sequence: Sequence, ahead: int = 0) -> SamplingParams | None:
        """`_sample`, as a description that a GPU can follow."""
        if (edits := self._constraints.edits(sequence, ahead)) is None:
            return None
        if not sequence.uniforms:
            return SamplingParams(edits)
        uniform = sequence.uniforms.at(len(sequence.token_ids) + ahead)
        return SamplingParams(edits, best=0, filters=self._filters, uniform=uniform)

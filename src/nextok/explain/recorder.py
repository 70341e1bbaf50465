"""The observer that turns a search into steps."""

from dataclasses import replace

from nextok.decoding.filters import Distribution
from nextok.decoding.request import Generation
from nextok.decoding.search import BeamCandidate, Observer
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Floats, Logits
from nextok.explain.focus import LAST_STEPS, LISTED_STEPS, Focus
from nextok.explain.trail import Trail
from nextok.explain.tree import Tree


class Recorder(Observer):
    """A sequence's steps are its notes, so those of a pruned beam go with it.

    There is one for each token, and one more if the sequence was blocked.
    """

    def __init__(self, focus: Focus) -> None:
        self._focus = focus
        self.on_start()

    def on_start(self) -> None:
        self.tree = Tree()
        self._trails: dict[Sequence, Trail] = {}  # of the step in progress
        self._finished: list[Sequence] = []

    def on_logits(self, sequence: Sequence, logits: Logits) -> None:
        self._trails[sequence] = self._trail = Trail(logits)
        self._temperature = sequence.request.options.temperature

    def on_scores(self, stage: str, scores: Floats) -> None:
        self._trail.rescored(stage, scores)

    def on_filter(self, stage: str, kept: Distribution) -> None:
        self._trail.filtered(stage, kept, self._temperature)

    def on_token(self, sequence: Sequence) -> None:
        self._note(sequence, self._trails.pop(sequence))
        if sequence.finish_reason:
            self._finished.append(sequence)

    def on_beam_step(
        self, offers: list[BeamCandidate], live: list[Sequence], finished: list[Sequence]
    ) -> None:
        self.tree.grow(offers, live, finished)
        parents = {offer.child: offer.parent for offer in offers}
        for sequence in (*live, *finished):
            if trail := self._trails.get(
                parents.get(sequence, sequence)
            ):  # a blocked one has no child
                self._note(sequence, trail)
        self._trails, self._finished = {}, list(finished)

    def winner(self, generation: Generation) -> Sequence | None:
        """The sequence that became the result, or None if there was no room for a token."""
        matches = (
            sequence for sequence in self._finished if sequence.token_ids[:] == generation.token_ids
        )
        return next(matches, None)

    def _note(self, sequence: Sequence, trail: Trail) -> None:
        request, steps = sequence.request, sequence.notes
        token = sequence.token_ids[-1] if len(sequence.token_ids) > len(steps) else None
        position = len(request.prompt) - 1 + len(steps)
        steps.append(trail.step(token, position, steps, self._focus.top, request.tokenizer))
        passed = len(steps) - 1 - LAST_STEPS
        if passed >= LISTED_STEPS and passed not in (self._focus.steps or ()):
            steps[passed] = replace(steps[passed], stages=[], candidates=[])

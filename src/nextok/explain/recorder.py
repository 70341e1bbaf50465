"""The observer that turns a search into steps."""

from collections.abc import Sequence
from dataclasses import replace

from nextok.decoding.draft import Draft
from nextok.decoding.filters import Survivors
from nextok.decoding.observer import Observer, Offer
from nextok.decoding.results import Generation
from nextok.engines.protocol import Floats, Logits
from nextok.explain.focus import LAST_STEPS, LISTED_STEPS, Focus
from nextok.explain.trail import Trail
from nextok.explain.tree import Tree


class Recorder(Observer):
    """A draft's steps are its notes, so those of a pruned beam go with it.

    There is one for each token, and one more if the draft was blocked.
    """

    def __init__(self, focus: Focus) -> None:
        self._focus = focus
        self.started()

    def started(self) -> None:
        self.tree = Tree()
        self._trails: dict[Draft, Trail] = {}  # of the step in progress
        self._finished: list[Draft] = []

    def predicted(self, draft: Draft, logits: Logits) -> None:
        self._trails[draft] = self._trail = Trail(logits)
        self._temperature = draft.request.options.temperature

    def rescored(self, stage: str, scores: Floats) -> None:
        self._trail.rescored(stage, scores)

    def filtered(self, stage: str, kept: Survivors) -> None:
        self._trail.filtered(stage, kept, self._temperature)

    def chose(self, draft: Draft) -> None:
        self._note(draft, self._trails.pop(draft))
        if draft.finish_reason:
            self._finished.append(draft)

    def ranked(
        self, offers: Sequence[Offer], live: Sequence[Draft], finished: Sequence[Draft]
    ) -> None:
        self.tree.grow(offers, live, finished)
        parents = {offer.child: offer.parent for offer in offers}
        for draft in (*live, *finished):
            if trail := self._trails.get(parents.get(draft, draft)):  # a blocked one has no child
                self._note(draft, trail)
        self._trails, self._finished = {}, list(finished)

    def winner(self, generation: Generation) -> Draft | None:
        """The draft that became the result, or None if there was no room for a token."""
        matches = (draft for draft in self._finished if draft.token_ids[:] == generation.token_ids)
        return next(matches, None)

    def _note(self, draft: Draft, trail: Trail) -> None:
        request, steps = draft.request, draft.notes
        token = draft.token_ids[-1] if len(draft.token_ids) > len(steps) else None
        position = len(request.prompt) - 1 + len(steps)
        steps.append(trail.step(token, position, steps, self._focus.top, request.tokenizer))
        passed = len(steps) - 1 - LAST_STEPS
        if passed >= LISTED_STEPS and passed not in (self._focus.steps or ()):
            steps[passed] = replace(steps[passed], stages=[], candidates=[])

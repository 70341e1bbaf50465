"""What the scheduler asks of a way to choose tokens."""

from abc import ABC, abstractmethod

from nextok.decoding.draft import Draft
from nextok.decoding.request import Request
from nextok.decoding.results import Generation
from nextok.engines.protocol import Logits, State


class Search(ABC):
    """Starts as one empty draft, and is over when none is live."""

    def __init__(self, request: Request, state: State) -> None:
        self.request = request
        self.live = [Draft(request, state)]
        self.finished: list[Draft] = []
        self._observer = request.observer
        if self._observer:
            self._observer.started()

    @abstractmethod
    def advance(self, logits: list[Logits]) -> None:
        """Choose a token for each live draft from its logits, and close the states it drops."""

    def contenders(self) -> list[Draft]:
        """The drafts that may yet be the best."""
        return [*self.live, *sorted(self.finished, key=lambda draft: -draft.score)[:1]]

    def result(self) -> Generation:
        ranked = sorted(self.finished, key=lambda draft: -draft.score)
        best = [draft.hypothesis() for draft in ranked[: self.request.options.num_return_sequences]]
        return Generation(**vars(best[0]), seed=self.request.seed, hypotheses=best)


class Peek(Search):
    """Chooses nothing, and keeps the logits that follow the prompt."""

    def advance(self, logits: list[Logits]) -> None:
        (self.logits,) = logits
        self.live.pop().state.close()

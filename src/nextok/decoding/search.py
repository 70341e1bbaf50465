"""What the scheduler asks of a way to choose tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from nextok.decoding.draft import Draft
from nextok.decoding.request import Request
from nextok.decoding.results import Generation
from nextok.engines.choosing import Prediction, Rule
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

    def rules(self) -> list[Rule | None]:
        """How an engine could choose for each live draft. Whoever asks must follow them."""
        return [None] * len(self.live)

    @abstractmethod
    def advance(self, rows: Sequence[Prediction]) -> None:
        """Give each live draft a token from its row, and close the states that it drops."""

    def contenders(self) -> list[Draft]:
        """The drafts that may yet be the best."""
        return [*self.live, *sorted(self.finished, key=lambda draft: -draft.score)[:1]]

    def result(self) -> Generation:
        ranked = sorted(self.finished, key=lambda draft: -draft.score)
        best = [draft.hypothesis() for draft in ranked[: self.request.options.num_return_sequences]]
        return Generation(**vars(best[0]), seed=self.request.seed, hypotheses=best)


class Peek(Search):
    """Chooses nothing, and keeps the logits that follow the prompt."""

    def advance(self, rows: Sequence[Prediction]) -> None:
        assert isinstance(rows[0], Logits)
        self.logits = rows[0]
        self.live.pop().state.close()

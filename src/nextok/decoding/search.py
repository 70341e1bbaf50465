"""What the scheduler asks of a way to choose tokens, and a way to watch it choose."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from nextok.decoding.filters import Survivors
from nextok.decoding.request import Generation, Request
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Floats, Logits, State
from nextok.engines.sampler import Prediction, SamplingParams


class Offer(NamedTuple):
    """A continuation that a beam search considers."""

    parent: Sequence
    token: int
    total: float
    child: Sequence | None  # None if the search had enough without it


class Observer:
    """Give one to a `Task`, and override what is of interest.

    The calls come from whichever thread runs the step. Their arguments are lent: change nothing
    but a sequence's notes, and copy what must outlast the call.
    """

    def started(self) -> None:
        """The search begins. If the scheduler starts it over, it repeats itself."""

    def predicted(self, sequence: Sequence, logits: Logits) -> None:
        """The model's own logits for a sequence's next token. That sequence's stages follow."""

    def rescored(self, stage: str, scores: Floats) -> None:
        """A penalty or a ban has had its turn, whether or not it changed anything."""

    def filtered(self, stage: str, kept: Survivors) -> None:
        """The temperature or a filter has had its turn."""

    def chose(self, sequence: Sequence) -> None:
        """Greedy search or sampling has given a sequence its token, or found it blocked."""

    def ranked(self, offers: list[Offer], live: list[Sequence], finished: list[Sequence]) -> None:
        """A beam search has weighed these offers, best first, and holds these sequences."""


class Search(ABC):
    """Starts as one empty sequence, and is over when none is live."""

    def __init__(self, request: Request, state: State, observer: Observer | None) -> None:
        self.request = request
        self.live = [Sequence(request, state)]
        self.finished: list[Sequence] = []
        self._observer = observer
        if self._observer:
            self._observer.started()

    def rules(self) -> list[SamplingParams | None]:
        """How an engine could choose for each live sequence. Whoever asks must follow them."""
        return [None] * len(self.live)

    @abstractmethod
    def advance(self, rows: list[Prediction]) -> None:
        """Give each live sequence a token from its row, and close the states that it drops."""

    def contenders(self) -> list[Sequence]:
        """The sequences that may yet be the best."""
        return [*self.live, *sorted(self.finished, key=lambda sequence: -sequence.score)[:1]]

    def result(self) -> Generation:
        ranked = sorted(self.finished, key=lambda sequence: -sequence.score)
        best = [
            sequence.hypothesis()
            for sequence in ranked[: self.request.options.num_return_sequences]
        ]
        return Generation(**vars(best[0]), seed=self.request.seed, hypotheses=best)


class Peek(Search):
    """Chooses nothing, and keeps the logits that follow the prompt."""

    def advance(self, rows: list[Prediction]) -> None:
        assert isinstance(rows[0], Logits)
        self.logits = rows[0]
        self.live.pop().state.close()

"""The interface between the scheduler and a decoding strategy, and the hooks to observe one."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from nextok.decoding.filters import Distribution
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Floats, Logits
from nextok.engines.sampler import Prediction, SamplingParams


class BeamCandidate(NamedTuple):
    """A continuation that a beam search considers."""

    parent: Sequence
    token: int
    cumulative_logprob: float
    child: Sequence | None  # None if the search had enough beams without it


class Observer:
    """Give one to a `Task`, and override what is of interest.

    The calls come from whichever thread runs the step. Their arguments are borrowed: change nothing
    but a sequence's notes, and copy what must outlast the call.
    """

    def on_start(self) -> None:
        """The search begins. After a preemption it begins again, and repeats itself."""

    def on_logits(self, sequence: Sequence, logits: Logits) -> None:
        """The model's own logits for a sequence's next token. That sequence's stages follow."""

    def on_scores(self, stage: str, scores: Floats) -> None:
        """A penalty or a ban has been applied, whether or not it changed anything."""

    def on_filter(self, stage: str, kept: Distribution) -> None:
        """The temperature or a filter has been applied."""

    def on_token(self, sequence: Sequence) -> None:
        """Greedy search or sampling has given a sequence a token, or found it blocked."""

    def on_beam_step(
        self, candidates: list[BeamCandidate], live: list[Sequence], finished: list[Sequence]
    ) -> None:
        """A beam search has ranked these candidates, best first, and holds these sequences."""


class Search(ABC):
    """Starts as one empty sequence, and is over when none is live.

    The scheduler prefills that sequence, and gives `advance` the prompt's last row. From then on, a
    step is each live sequence's `feed`, the engine, and `advance`.
    """

    def __init__(self, first: Sequence, observer: Observer | None) -> None:
        self.request, self._observer = first.request, observer
        self.live = [first]
        self.finished: list[Sequence] = []
        if observer:
            observer.on_start()

    def sampling_params(self) -> list[SamplingParams | None]:
        """How a `Sampler` could pick each live sequence's token. Whoever asks must use them."""
        return [None] * len(self.live)

    @abstractmethod
    def advance(self, rows: list[list[Prediction]]) -> int:
        """Extend each live sequence from its rows, and return how many tokens were generated."""

    def ranked(self) -> list[Sequence]:
        """The finished sequences, best first."""
        return sorted(self.finished, key=lambda sequence: -sequence.score)

    def viable(self) -> list[Sequence]:
        """The sequences that may yet be the best."""
        return [*self.live, *self.ranked()[:1]]

"""A way to watch a search choose its tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nextok.decoding.filters import Survivors
from nextok.engines.protocol import Floats, Logits

if TYPE_CHECKING:
    from nextok.decoding.draft import Draft


class Offer(NamedTuple):
    """A continuation that a beam search considers."""

    parent: "Draft"
    token: int
    total: float
    child: "Draft | None"  # None if the search had enough without it


class Observer:
    """Set one on a `Request`, and override what is of interest.

    The calls come from whichever thread runs the step. Their arguments are lent: change nothing
    but a draft's notes, and copy what must outlast the call.
    """

    def started(self) -> None:
        """The search begins. If the scheduler starts it over, it repeats itself."""

    def predicted(self, draft: "Draft", logits: Logits) -> None:
        """The model's own logits for a draft's next token. That draft's stages follow."""

    def rescored(self, stage: str, scores: Floats) -> None:
        """A penalty or a ban has had its turn, whether or not it changed anything."""

    def filtered(self, stage: str, kept: Survivors) -> None:
        """The temperature or a filter has had its turn."""

    def chose(self, draft: "Draft") -> None:
        """Greedy search or sampling has given a draft its token, or found it blocked."""

    def ranked(
        self, offers: Sequence[Offer], live: Sequence["Draft"], finished: Sequence["Draft"]
    ) -> None:
        """A beam search has weighed these offers, best first, and holds these drafts."""

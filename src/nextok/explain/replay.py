"""Reading a finished sequence again, to watch the engine at the positions of interest.

On the CPU, results do not depend on how tokens are batched, so this is the very computation that
chose them; on a GPU it differs by rounding. Done afterwards, it is one quick pass, and only over
the hypothesis that won.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nextok.engines.protocol import NOT_FINITE, Floats, chunks
from nextok.errors import ModelFault
from nextok.explain.explanation import Focus, Omissions, Step
from nextok.text.tokenizers.base import Tokenizer

ROWS = 64  # positions: those of the chosen steps, made up to this many with the input's


@dataclass(frozen=True)
class Replay:
    source: list[int]
    prompt: list[int]
    tokens: list[int]  # the prompt, and as much of the output as the model read
    steps: list[Step]
    tokenizer: Tokenizer
    focus: Focus
    omissions: Omissions

    def rows(self) -> list[int]:
        """The positions to observe."""
        wanted = [self.steps[index].position for index in self.focus.chosen_steps(len(self.steps))]
        places = np.setdiff1d(np.arange(len(self.prompt)), wanted)
        anchors = [position for position in wanted if position < len(self.prompt)] or wanted[:1]
        distances = np.abs(places[:, None] - (anchors or [0])).min(axis=1)
        nearest = places[distances.argsort(kind="stable")[: max(0, ROWS - len(wanted))]]
        rows = sorted([*wanted, *nearest.tolist()])
        self.omissions.note("positions", len(rows), len(self.tokens))
        return rows

    def pieces(self, rows: list[int], causal: bool) -> Iterator[tuple[list[int], list[int]]]:
        """The tokens for each call to the engine, and which of them to observe."""
        for part in chunks(rows[-1] + 1 if causal else len(self.tokens), causal):
            within = [row - part.start for row in rows if part.start <= row < part.stop]
            yield self.tokens[part], within


def labelled(
    tokenizer: Tokenizer, tokens: Sequence[int], positions: Iterable[int]
) -> list[dict[str, Any]]:
    return [
        {"position": index, "token_id": tokens[index], "text": tokenizer.label(tokens[index])}
        for index in positions
    ]


def station(
    block: str, layer: int | None, part: str, vectors: Floats, count: int
) -> dict[str, Any]:
    """A point on a token's path: for each row, its vector's first values and their typical size."""
    if not np.isfinite(vectors).all():
        raise ModelFault(NOT_FINITE)
    return {
        "block": block,
        "layer": layer,
        "part": part,
        "width": vectors.shape[1],
        "values": rounded(vectors[:, :count]),
        "rms": rounded(np.sqrt(np.square(vectors, dtype=np.float64).mean(axis=1))),
    }


def rounded(values: Any) -> Any:
    """As lists, with few digits: these figures are most of a page's size."""
    return values.astype(np.float64).round(4).tolist()

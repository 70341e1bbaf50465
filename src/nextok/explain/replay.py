"""Running a finished sequence through the engine again, to observe the positions of interest.

On the CPU, results do not depend on how tokens are batched, so this is the very computation that
chose them; on a GPU it differs by rounding. Done afterwards, it is one quick pass, and only over
the hypothesis that won.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nextok.engines.protocol import NOT_FINITE, Feed, Floats, ObservedRecurrent, chunks
from nextok.errors import ModelFault
from nextok.explain.explanation import Lookup, Omissions, Selection, Step
from nextok.ngram.engine import NgramEngine
from nextok.text.tokenizers.base import Tokenizer

ROWS = 64  # positions: those of the chosen steps, made up to this many with the input's
RECURRENT_VALUES = 32  # shown of each vector


@dataclass(frozen=True)
class Replay:
    source: list[int]
    prompt: list[int]
    tokens: list[int]  # the prompt, and as much of the output as the model was fed
    steps: list[Step]
    tokenizer: Tokenizer
    selection: Selection
    omissions: Omissions

    def rows(self) -> list[int]:
        """The positions to observe."""
        wanted = [
            self.steps[index].position for index in self.selection.chosen_steps(len(self.steps))
        ]
        others = np.setdiff1d(np.arange(len(self.prompt)), wanted)
        anchors = [position for position in wanted if position < len(self.prompt)] or wanted[:1]
        distances = np.abs(others[:, None] - (anchors or [0])).min(axis=1)
        nearest = others[distances.argsort(kind="stable")[: max(0, ROWS - len(wanted))]]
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


def path_point(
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


def inspect_recurrent(engine: ObservedRecurrent, replay: Replay) -> dict[str, Any]:
    """An RNN's or an LSTM's state after each token."""
    spec, rows, state = engine.spec, replay.rows(), engine.open()
    layers = replay.selection.chosen_layers(spec.layers)
    replay.omissions.note("layers", len(layers), spec.layers)
    vectors: dict[tuple[str, int | None, str], list[Floats]] = defaultdict(list)
    for tokens, within in replay.pieces(rows, causal=True):
        if not within:
            engine.step([Feed(state, tokens, ())])
            continue
        embedding, *cells = engine.observe(state, tokens)
        vectors["embedding", None, "token"].append(embedding.output[within])
        for layer in layers:
            for part, values in cells[layer].parts.items():
                vectors["recurrent", layer, part].append(values[within])
    stack = {
        "name": "decoder",
        "layers": spec.layers,
        "rows": labelled(replay.tokenizer, replay.tokens, rows),
        "path": [
            path_point(*key, np.concatenate(parts), RECURRENT_VALUES)
            for key, parts in vectors.items()
        ],
        "attention": [],
    }
    return {
        "architecture": spec.cell,
        "width": spec.width,
        "state_size": spec.layers * spec.width * (2 if spec.cell == "lstm" else 1),
        "stacks": [stack],
    }


def inspect_ngram(engine: NgramEngine, replay: Replay) -> tuple[list[Step], dict[str, Any]]:
    """The steps gain the n-grams that were looked up for their tokens."""

    def with_lookups(step: Step) -> Step:
        if step.token_id is None or not step.candidates:
            return step
        history = replay.tokens[max(0, step.position - engine.order) : step.position + 1]
        lookups = [
            Lookup([replay.tokenizer.label(token) for token in context], logprob, backoff)
            for context, logprob, backoff in engine.observe(history, step.token_id)
        ]
        return replace(step, lookups=lookups)

    inside = {"architecture": "n-gram", "order": engine.order, "stacks": []}
    return [with_lookups(step) for step in replay.steps], inside

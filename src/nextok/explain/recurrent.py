"""Inside an RNN or an LSTM: the state after each token."""

from collections import defaultdict
from typing import Any

import numpy as np

from nextok.engines.protocol import Feed, Floats, ObservedRecurrent
from nextok.explain.replay import Replay, labelled, station

SAMPLES = 32  # values of each vector


def look_into_recurrent(engine: ObservedRecurrent, replay: Replay) -> dict[str, Any]:
    spec, rows, state = engine.spec, replay.rows(), engine.open()
    layers = replay.focus.chosen_layers(spec.layers)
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
        "path": [station(*key, np.concatenate(parts), SAMPLES) for key, parts in vectors.items()],
        "attention": [],
    }
    return {
        "architecture": spec.cell,
        "width": spec.width,
        "state_size": spec.layers * spec.width * (2 if spec.cell == "lstm" else 1),
        "stacks": [stack],
    }

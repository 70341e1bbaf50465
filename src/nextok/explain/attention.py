"""A stack's attention maps, cut down to a size that a page can hold."""

from bisect import bisect_right
from typing import Any

import numpy as np

from nextok.engines.protocol import Floats, Observation
from nextok.explain.explanation import spread
from nextok.explain.replay import Replay, labelled, rounded

MOST_KEYS = 96
WEIGHTS = 250_000  # in a stack's maps, unless the caller chooses the layers
MOST_WEIGHTS = 4_000_000


def describe_attention(
    seen: dict[str, Observation],
    stack: str,
    layers: list[int],
    tokens: list[int],
    rows: list[int],
    replay: Replay,
) -> dict[str, Any]:
    """`weights[head][row]` of a map ends where the causal mask begins."""
    described: dict[str, Any] = {"attention": []}
    # For each kind of attention: its weights by layer, its keys, and how many of them a row sees.
    kinds: dict[str, tuple[dict[int, Floats], list[int], list[int]]] = {}
    for kind, field, read in (
        ("attention", "keys", tokens),
        ("cross_attention", "source_keys", replay.source),
    ):
        maps = {
            int(name.split(".")[1]): each.weights
            for name, each in seen.items()
            if name.endswith(f".{kind}") and each.weights is not None
        }
        if not maps:
            continue
        keys = _heaviest_keys(list(maps.values()))
        of_source = read is replay.source  # as the encoder's own attention is, too
        replay.omissions.note("source_keys" if of_source else "keys", len(keys), maps[0].shape[2])
        described[field] = labelled(replay.tokenizer, read, keys)
        causal = (stack, kind) == ("decoder", "attention")
        kinds[kind] = maps, keys, [bisect_right(keys, row) if causal else len(keys) for row in rows]
        if kind == "cross_attention":
            described["alignment"] = rounded(_alignment(list(maps.values()))[:, keys])

    each_layer = sum(len(maps[0]) * sum(visible) for maps, _, visible in kinds.values())
    budget = WEIGHTS if replay.focus.layers is None else MOST_WEIGHTS
    shown = spread(layers, max(1, budget // each_layer))
    replay.omissions.note("attention_layers", len(shown), len(layers))
    for layer in shown:
        for kind, (maps, keys, visible) in kinds.items():
            weights = [
                [row[:count] for row, count in zip(head, visible, strict=True)]
                for head in rounded(maps[layer][:, :, keys])
            ]
            cross = kind == "cross_attention"
            described["attention"].append({"layer": layer, "cross": cross, "weights": weights})
    return described


def _heaviest_keys(maps: list[Floats]) -> list[int]:
    """The positions that draw the most attention from any one row, in order."""
    drawn = sum(weights.sum(axis=0) for weights in maps)
    return sorted(np.argsort(-np.max(drawn, axis=0), kind="stable")[:MOST_KEYS].tolist())


def _alignment(maps: list[Floats]) -> Floats:
    """rows x source: the mean over the later layers' heads.

    Early layers tend to look at the source of the token just read, not of the one to come.
    """
    later = maps[len(maps) // 2 :]
    return np.asarray(np.mean([weights.mean(axis=0) for weights in later], axis=0))

"""Inside a Transformer: the path of each token, the logit lens, and the attention maps."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nextok import spec
from nextok.engines.protocol import Feed, Floats, Logits, Observation, ObservedTransformer
from nextok.explain.explanation import Guess, Step, spread
from nextok.explain.replay import ROWS, Replay, labelled, path_point, rounded

VALUES = 8  # shown of each vector
MAX_KEYS = 96
WEIGHTS = 250_000  # in a stack's attention maps, unless the caller chooses the layers
MAX_WEIGHTS = 4_000_000
_GUESSES_AT_ONCE = 120  # each needs a vocabulary of logits

_POSITIONS = {
    spec.LearnedPositions: "learned",
    spec.SinusoidalPositions: "sinusoidal",
    spec.RotaryPositions: "rotary",
    spec.RelativePositions: "relative",
}


def inspect_transformer(
    engine: ObservedTransformer, replay: Replay
) -> tuple[list[Step], dict[str, Any]]:
    rows, source_rows = replay.rows(), list(range(min(len(replay.source), ROWS)))
    replay.omissions.note("source_positions", len(source_rows), len(replay.source))
    seen = _observe(engine, replay, rows, source_rows)
    stacks = []
    for name, stack in engine.spec.stacks.items():
        of_source = name == "encoder" and bool(replay.source)
        tokens, positions = (replay.source, source_rows) if of_source else (replay.tokens, rows)
        layers = replay.selection.chosen_layers(stack.layers)
        replay.omissions.note("layers", len(layers), stack.layers)
        own = {key: each for key, each in seen.items() if key.startswith(name)}
        stacks.append(
            _shape(name, stack)
            | {
                "rows": labelled(replay.tokenizer, tokens, positions),
                "path": list(_path(own, layers)),
            }
            | _attention(own, name, layers, tokens, positions, replay)
        )
    # The last stack is the one that feeds the head.
    outputs = {layer: seen[f"{name}.{layer}.feed_forward"].output for layer in layers}
    inside = {"architecture": "transformer", "width": engine.spec.width, "stacks": stacks}
    return _with_guesses(engine, replay, rows, outputs), inside


def _observe(
    engine: ObservedTransformer, replay: Replay, rows: list[int], source_rows: list[int]
) -> dict[str, Observation]:
    calls: dict[str, list[Observation]] = defaultdict(list)
    state = engine.open(replay.source)
    try:
        for tokens, within in replay.pieces(rows, causal=bool(engine.spec.decoder)):
            if not (within or source_rows):
                engine.step([Feed(state, tokens, ())])
                continue
            for each in engine.observe(state, tokens, within, source_rows):
                calls[each.name].append(each)
    finally:
        state.close()
    return {name: _joined(calls.pop(name)) for name in list(calls)}


def _joined(calls: list[Observation]) -> Observation:
    name, names, last = calls[-1]
    parts = {part: np.concatenate([each.parts[part] for each in calls]) for part in names}
    if last is None:
        return Observation(name, parts)
    maps = [each.weights for each in calls if each.weights is not None]
    padded = [np.pad(each, [(0, 0), (0, 0), (0, last.shape[2] - each.shape[2])]) for each in maps]
    return Observation(name, parts, np.concatenate(padded, axis=1))


def _shape(name: str, stack: spec.Stack) -> dict[str, Any]:
    """The page describes a stack by its first layer."""
    attention, feed_forward = stack.bodies(spec.Attention)[0], stack.bodies(spec.FeedForward)[0]
    embedding, first = stack.embedding, stack.sublayers[0]
    positions, norm = embedding.positions or attention.positions, first.pre_norm or first.post_norm
    return {
        "name": name,
        "layers": stack.layers,
        "heads": attention.heads,
        "head_width": attention.head_width,
        "positions": positions and _POSITIONS[type(positions)],
        "embedding_scale": embedding.scale,
        "segments": bool(embedding.token_types),
        "norm": norm and norm.kind,
        "norm_first": bool(first.pre_norm),
        "activation": feed_forward.activation,
        "gated": feed_forward.gated,
    }


def _path(seen: dict[str, Observation], layers: list[int]) -> Iterator[dict[str, Any]]:
    stream = None  # the residual stream as it enters a sublayer
    for name, observation in seen.items():
        _, *number, block = name.split(".")
        layer = int(number[0]) if number else None
        for part, vectors in observation.parts.items() if layer in (None, *layers) else ():
            if part == "sum" and stream is not None:  # the engine adds as it multiplies
                yield path_point(block, layer, "update", vectors - stream, VALUES)
            yield path_point(block, layer, part, vectors, VALUES)
        stream = observation.output


def _with_guesses(
    engine: ObservedTransformer, replay: Replay, rows: list[int], outputs: dict[int, Floats]
) -> list[Step]:
    row_of = {position: row for row, position in enumerate(rows)}
    asked = [(step, layer) for step in replay.steps if step.position in row_of for layer in outputs]
    guesses: dict[int, list[Guess]] = defaultdict(list)
    for start in range(0, len(asked), _GUESSES_AT_ONCE):
        batch = asked[start : start + _GUESSES_AT_ONCE]
        vectors = np.stack([outputs[layer][row_of[step.position]] for step, layer in batch])
        for (step, layer), logits in zip(batch, engine.logit_lens(vectors), strict=True):
            if not math.isnan(logits.normaliser):
                guesses[step.index].append(_guess(layer, logits, step.token_id, replay))
    return [replace(step, guesses=guesses[step.index]) for step in replay.steps]


def _guess(layer: int, logits: Logits, chosen: int | None, replay: Replay) -> Guess:
    (best,) = logits.best(1)
    probability = rank = None
    if chosen is not None:
        probability = math.exp(logits.logprob(chosen))
        rank = 1 + int(np.count_nonzero(logits.values > logits.values[chosen]))
    label = replay.tokenizer.label(best)
    return Guess(layer, best, label, math.exp(logits.logprob(best)), probability, rank)


def _attention(
    seen: dict[str, Observation],
    stack: str,
    layers: list[int],
    tokens: list[int],
    rows: list[int],
    replay: Replay,
) -> dict[str, Any]:
    """The maps, cut to fit a page. `weights[head][row]` ends where the causal mask begins."""
    described: dict[str, Any] = {"attention": []}
    # For each kind of attention: its weights by layer, its keys, and how many of them a row sees.
    kinds: dict[str, tuple[dict[int, Floats], list[int], list[int]]] = {}
    for kind, field, attended in (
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
        of_source = attended is replay.source  # as the encoder's own attention is, too
        replay.omissions.note("source_keys" if of_source else "keys", len(keys), maps[0].shape[2])
        described[field] = labelled(replay.tokenizer, attended, keys)
        causal = (stack, kind) == ("decoder", "attention")
        kinds[kind] = maps, keys, [bisect_right(keys, row) if causal else len(keys) for row in rows]
        if kind == "cross_attention":
            described["alignment"] = rounded(_alignment(list(maps.values()))[:, keys])

    each_layer = sum(len(maps[0]) * sum(visible) for maps, _, visible in kinds.values())
    budget = WEIGHTS if replay.selection.layers is None else MAX_WEIGHTS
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
    return sorted(np.argsort(-np.max(drawn, axis=0), kind="stable")[:MAX_KEYS].tolist())


def _alignment(maps: list[Floats]) -> Floats:
    """rows x source: the mean over the later layers' heads.

    Early layers tend to look at the source of the token just fed, not of the one to come.
    """
    later = maps[len(maps) // 2 :]
    return np.asarray(np.mean([weights.mean(axis=0) for weights in later], axis=0))

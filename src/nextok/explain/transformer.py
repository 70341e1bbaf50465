"""Inside a Transformer: the path of each token, and each layer's best guess."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from nextok import spec
from nextok.engines.protocol import Feed, Floats, Logits, Observation, ObservedTransformer
from nextok.explain.attention import describe_attention
from nextok.explain.explanation import Guess, Step
from nextok.explain.replay import ROWS, Replay, labelled, station

SAMPLES = 8  # values of each vector
_GUESSES_AT_ONCE = 120  # each needs a vocabulary of logits

_POSITIONS = {
    spec.LearnedPositions: "learned",
    spec.SinusoidalPositions: "sinusoidal",
    spec.RotaryPositions: "rotary",
    spec.RelativePositions: "relative",
}


def look_into_transformer(
    engine: ObservedTransformer, replay: Replay
) -> tuple[list[Step], dict[str, Any]]:
    rows, source_rows = replay.rows(), list(range(min(len(replay.source), ROWS)))
    replay.omissions.note("source_positions", len(source_rows), len(replay.source))
    seen = _observe(engine, replay, rows, source_rows)
    stacks = []
    for name, stack in engine.spec.stacks.items():
        of_source = name == "encoder" and bool(replay.source)
        tokens, places = (replay.source, source_rows) if of_source else (replay.tokens, rows)
        layers = replay.focus.chosen_layers(stack.layers)
        replay.omissions.note("layers", len(layers), stack.layers)
        own = {key: each for key, each in seen.items() if key.startswith(name)}
        stacks.append(
            _shape(name, stack)
            | {"rows": labelled(replay.tokenizer, tokens, places), "path": list(_path(own, layers))}
            | describe_attention(own, name, layers, tokens, places, replay)
        )
    # The last stack is the one that the head reads.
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
                yield station(block, layer, "update", vectors - stream, SAMPLES)
            yield station(block, layer, part, vectors, SAMPLES)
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

"""Running a finished sequence through the engine again, to observe the positions of interest.

On the CPU, results do not depend on how tokens are batched, so this is the very computation that
chose them; on a GPU it differs by rounding. Done afterwards, it is one quick pass, and only over
the hypothesis that won.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from nextok import spec
from nextok.engines.protocol import (
    NOT_FINITE,
    Engine,
    Feed,
    Floats,
    Logits,
    Observation,
    ObservedRecurrent,
    ObservedTransformer,
    chunks,
)
from nextok.errors import ModelFault
from nextok.explain.explanation import Guess, Lookup, Omissions, Selection, Step, spread
from nextok.ngram.engine import NgramEngine
from nextok.text.tokenizers.base import Tokenizer

ROWS = 64  # positions: those of the chosen steps, made up to this many with the input's
TRANSFORMER_VALUES, RECURRENT_VALUES = 8, 32  # shown of each vector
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


def inspect(engine: Engine, replay: Replay) -> tuple[list[Step], dict[str, Any] | None]:
    """The steps, with whatever the engine adds to them, and what went on inside it."""
    model = getattr(engine, "spec", None)
    if isinstance(engine, NgramEngine):
        return _inspect_ngram(engine, replay)
    if model is None or replay.selection.layers == []:
        return replay.steps, None
    if isinstance(model, spec.Recurrent):
        return replay.steps, _inspect_recurrent(cast(ObservedRecurrent, engine), replay)
    return _inspect_transformer(cast(ObservedTransformer, engine), replay)


def labelled(
    tokenizer: Tokenizer, tokens: Sequence[int], positions: Iterable[int]
) -> list[dict[str, Any]]:
    return [
        {"position": index, "token_id": tokens[index], "text": tokenizer.label(tokens[index])}
        for index in positions
    ]


def _path_point(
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
        "values": _rounded(vectors[:, :count]),
        "rms": _rounded(np.sqrt(np.square(vectors, dtype=np.float64).mean(axis=1))),
    }


def _rounded(values: Any) -> Any:
    """As lists, with few digits: these figures are most of a page's size."""
    return values.astype(np.float64).round(4).tolist()


def _inspect_recurrent(engine: ObservedRecurrent, replay: Replay) -> dict[str, Any]:
    """An RNN's or an LSTM's state after each token."""
    model, rows, state = engine.spec, replay.rows(), engine.open()
    layers = replay.selection.chosen_layers(model.layers)
    replay.omissions.note("layers", len(layers), model.layers)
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
        "layers": model.layers,
        "rows": labelled(replay.tokenizer, replay.tokens, rows),
        "path": [
            _path_point(*key, np.concatenate(parts), RECURRENT_VALUES)
            for key, parts in vectors.items()
        ],
        "attention": [],
    }
    return {
        "architecture": model.cell,
        "width": model.width,
        "state_size": model.layers * model.width * (2 if model.cell == "lstm" else 1),
        "stacks": [stack],
    }


def _inspect_ngram(engine: NgramEngine, replay: Replay) -> tuple[list[Step], dict[str, Any]]:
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


def _inspect_transformer(
    engine: ObservedTransformer, replay: Replay
) -> tuple[list[Step], dict[str, Any]]:
    """The path of each token, the logit lens, and the attention maps."""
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
    """The page describes a stack by its first layer, and its first attention."""
    attention = stack.first(spec.Attention) or spec.Attention(0, 0, 0, 1)
    feed_forward = stack.bodies(spec.FeedForward)[0]
    embedding, first = stack.embedding, stack.sublayers[0]
    positions, norm = (
        embedding.positions or attention.positions,
        first.pre_norm or first.post_norm or stack.final_norm,
    )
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
                yield _path_point(block, layer, "update", vectors - stream, TRANSFORMER_VALUES)
            yield _path_point(block, layer, part, vectors, TRANSFORMER_VALUES)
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
        replay.omissions.note(
            "source_keys" if of_source else "keys", len(keys), _any(maps).shape[2]
        )
        described[field] = labelled(replay.tokenizer, attended, keys)
        causal = (stack, kind) == ("decoder", "attention")
        kinds[kind] = maps, keys, [bisect_right(keys, row) if causal else len(keys) for row in rows]
        if kind == "cross_attention":
            described["alignment"] = _rounded(_alignment(list(maps.values()))[:, keys])

    layers = [layer for layer in layers if all(layer in maps for maps, *_ in kinds.values())]
    if not (kinds and layers):  # in a hybrid, most layers have no attention
        return described
    each_layer = sum(len(_any(maps)) * sum(visible) for maps, _, visible in kinds.values())
    budget = WEIGHTS if replay.selection.layers is None else MAX_WEIGHTS
    shown = spread(layers, max(1, budget // each_layer))
    replay.omissions.note("attention_layers", len(shown), len(layers))
    for layer in shown:
        for kind, (maps, keys, visible) in kinds.items():
            weights = [
                [row[:count] for row, count in zip(head, visible, strict=True)]
                for head in _rounded(maps[layer][:, :, keys])
            ]
            cross = kind == "cross_attention"
            described["attention"].append({"layer": layer, "cross": cross, "weights": weights})
    return described


def _any(maps: dict[int, Floats]) -> Floats:
    return next(iter(maps.values()))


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

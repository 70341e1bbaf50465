"""A Transformer's spec and tensors as native layers, and the engine protocol over them."""

from collections.abc import Iterator, Sequence

import numpy as np

from nextok import spec
from nextok.engines import _native as native
from nextok.engines.cpu.common import (
    logits_room,
    predictions,
    wanted_rows,
    within_memory,
)
from nextok.engines.cpu.weights import Weights
from nextok.engines.locks import Lock
from nextok.engines.positions import position_tables
from nextok.engines.protocol import (
    LONGEST_CONTEXT,
    NO_BOUNDARY,
    STEP_TOKENS,
    Feed,
    Floats,
    Logits,
    Observation,
    State,
    Statistics,
    Tokens,
    chunks,
)
from nextok.spec import Transformer, sublayers

_NONE = np.empty(0, np.float32)


class Assembly:
    def __init__(self, model: spec.Transformer, weights: Weights) -> None:
        self._model, self._weights, self._tensors = model, weights, weights.tensors
        tied = model.head is not None and model.head.tied
        self.tokens = self._head_matrix("tokens") if tied else weights.embedding("tokens")
        self.encoder = self._stack("encoder") if model.encoder else None
        self.decoder = self._stack("decoder") if model.decoder else None
        self.head = self._head(model.head) if model.head else None

    def _stack(self, name: str) -> native.Stack:
        stack = self._model.stacks[name]
        attention = stack.attention
        return native.Stack(
            stack.embedding_scale,
            self._positions(name),
            self._norm(f"{name}.embedding_norm", stack) if stack.embedding_norm else None,
            native.Heads(
                attention.heads, attention.kv_heads, attention.head_width, attention.scale
            ),
            [self._sublayer(sublayer, stack) for sublayer in spec.sublayers(self._model, name)],
            self._norm(f"{name}.final_norm", stack) if stack.norm_first else None,
        )

    def _positions(self, name: str) -> native.Positions:
        tables = position_tables(self._model, name, self._tensors)
        return native.Positions(*(_NONE if each is None else each.ravel() for each in tables))

    def _sublayer(self, sublayer: spec.Sublayer, stack: spec.Stack) -> native.Sublayer:
        name, body = sublayer.name, sublayer.body
        norm = self._norm(f"{name}.norm", stack)
        if isinstance(body, spec.FeedForward):
            parts = ("gate", "up") if body.gated else ("up",)
            up, down = self._linear(name, *parts, gated=body.gated), self._linear(name, "down")
            activation = native.Activation[body.activation]
            return native.Sublayer(norm, native.FeedForward(up, down, activation, body.gated))
        attention = native.Attention(
            self._linear(name, "query", *(() if sublayer.cross else ("key", "value"))),
            self._linear(name, "key", "value") if sublayer.cross else None,
            self._linear(name, "output"),
            self._norm(f"{name}.query_norm", stack) if body.qk_norm else None,
            self._norm(f"{name}.key_norm", stack) if body.qk_norm else None,
        )
        return native.Sublayer(norm, attention)

    def _head(self, head: spec.Head) -> native.Head:
        *_, stack = self._model.stacks.values()
        return native.Head(
            self.tokens if head.tied else self._head_matrix("head.weight"),
            head.scale,
            self._linear("head", "transform") if head.transform else None,
            native.Activation[head.transform or "none"],
            self._norm("head.norm", stack) if head.transform else None,
        )

    def _norm(self, name: str, stack: spec.Stack) -> native.Norm:
        bias = self._tensors[f"{name}.bias"].values() if stack.norm.kind == "layer" else _NONE
        return native.Norm(self._tensors[f"{name}.weight"].values(), bias, stack.norm.epsilon)

    def _linear(self, name: str, *parts: str, gated: bool = False) -> native.Matrix:
        return self._weights.linear(*(f"{name}.{part}" for part in parts), gated=gated)

    def _head_matrix(self, weight: str) -> native.Matrix:
        names = (name for name, _ in spec.tensor_shapes(self._model))
        *_, last_norm = (name for name in names if name.endswith("norm.weight"))
        return self._weights.head(weight, last_norm)


class TransformerEngine:
    step_tokens = STEP_TOKENS

    def __init__(self, spec: Transformer, weights: Weights) -> None:
        self.spec, parts = spec, Assembly(spec, weights)
        self.context_length = min(spec.context_length, LONGEST_CONTEXT)
        shared = self.context_length, weights.kv_format, weights.threads
        self._model = self._embedder = native.Transformer(
            parts.tokens, parts.encoder, parts.decoder, parts.head, *shared
        )
        if spec.encoder and spec.decoder:
            self._embedder = native.Transformer(parts.tokens, parts.encoder, None, None, *shared)
        self._lock = Lock()
        self.vocab_size = spec.vocab_size
        self.cache_bytes_per_token = self._model.cache_bytes_per_token
        self.weight_bytes = weights.bytes

    @property
    def cache_bytes_in_use(self) -> int:
        return self._model.cache_bytes_in_use

    def open(self, source: Tokens = ()) -> State:
        return self._model.open(source)

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        states, tokens, wanted = _flatten(batch)
        logits = logits_room(len(wanted), self.vocab_size)
        with within_memory(), self._lock.turn():
            summaries = self._model.predict(states, tokens, wanted, logits)
        return predictions(logits, summaries, self.vocab_size)

    def score(
        self,
        batch: Sequence[Feed],
        targets: Tokens,
        boundary: Floats = NO_BOUNDARY,
        entropy: bool = False,
    ) -> Statistics:
        results = np.empty((len(targets), 4))
        with within_memory(), self._lock.turn():
            self._model.score(*_flatten(batch), targets, boundary, entropy, results)
        return results

    def embed(self, tokens: Tokens) -> Floats:
        state = self._embedder.open(())
        vectors = np.empty((len(tokens), self.spec.width), np.float32)
        for part in chunks(len(tokens), causal=not self.spec.encoder):
            with within_memory(), self._lock.turn():
                rows = range(part.stop - part.start)
                self._embedder.embed([state], [tokens[part]], rows, vectors[part])
        return vectors

    def observe(
        self,
        state: State,
        tokens: Tokens,
        rows: Sequence[int] | None = None,
        source_rows: Sequence[int] = (),
    ) -> list[Observation]:
        rows = range(len(tokens)) if rows is None else rows
        with within_memory(), self._lock.turn():
            of_source, of_tokens = self._model.observe(state, tokens, rows, source_rows)
        *_, last = self.spec.stacks
        return [
            *self._named("encoder", of_source, len(source_rows)),
            *self._named(last, of_tokens, len(rows)),
        ]

    def read_out(self, vectors: Floats) -> list[Logits]:
        logits = logits_room(len(vectors), self.vocab_size)
        with within_memory(), self._lock.turn():
            summaries = self._model.read_out(np.ascontiguousarray(vectors), logits)
        return predictions(logits, summaries, self.vocab_size)

    def _named(
        self, stack: str, seen: list[native.Observation], rows: int
    ) -> Iterator[Observation]:
        if not (seen and rows):
            return
        middle = [sublayer.name for sublayer in sublayers(self.spec, stack)]
        names = [f"{stack}.embedding", *middle, f"{stack}.final_norm"]
        for name, each in zip(names, seen, strict=False):  # not every stack has a final norm
            parts = {part: values.reshape(rows, -1) for part, values in each.parts.items()}
            weights = each.weights.reshape(-1, rows, each.keys) if each.keys else None
            yield Observation(name, parts, weights)


def _flatten(batch: Sequence[Feed]) -> tuple[list[State], list[Tokens], list[int]]:
    return [feed.state for feed in batch], [feed.tokens for feed in batch], wanted_rows(batch)

"""A Transformer's spec and tensors as native layers, and the engine protocol over them."""

from collections.abc import Iterator, Mapping, Sequence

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
from nextok.engines.positions import attention_positions, embedding_positions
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
    unsupported,
)
from nextok.spec import Transformer

_NONE = np.empty(0, np.float32)


class _NativeLayers:
    """A spec as the structs of native/layers.h. Their matrices fill up as the weights load."""

    def __init__(self, model: spec.Transformer, weights: Weights) -> None:
        self._model, self._weights, self._tensors = model, weights, weights.tensors
        tied = model.head is not None and model.head.tied
        self.tokens = self._head_matrix("tokens") if tied else weights.embedding("tokens")
        self.encoder = self._stack("encoder", model.encoder) if model.encoder else None
        self.decoder = self._stack("decoder", model.decoder) if model.decoder else None
        self.head = self._head(model.head) if model.head else None

    def _stack(self, name: str, stack: spec.Stack) -> native.Stack:
        model, tensors = self._model, self._tensors
        embedding = native.Embedding(
            stack.embedding.scale,
            _table(embedding_positions(model, name, tensors)),
            self._norm(f"{name}.embedding_norm", stack.embedding.norm),
        )
        positions = {
            body: [*map(_table, attention_positions(model, name, body, tensors))]
            for body in stack.bodies(spec.Attention)
        }
        sublayers = []
        for sublayer in stack.sublayers:
            pre_norm, output_norm, post_norm = (self._norm(*each) for each in sublayer.norms)
            body, scale = self._body(sublayer, positions), sublayer.residual_scale
            sublayers.append(native.Sublayer(body, pre_norm, output_norm, post_norm, scale))
        final_norm = self._norm(f"{name}.final_norm", stack.final_norm)
        return native.Stack(embedding, sublayers, final_norm)

    def _body(
        self, sublayer: spec.Sublayer, positions: Mapping[spec.Attention, list[native.Table]]
    ) -> native.Attention | native.CrossAttention | native.FeedForward:
        name = sublayer.name

        def linear(*parts: str, gated: bool = False) -> native.Matrix:
            return self._weights.linear(*(f"{name}.{part}" for part in parts), gated=gated)

        match body := sublayer.body:
            case spec.Attention():
                qkv, output = linear("query", "key", "value"), linear("output")
                return native.Attention(self._heads(name, body), qkv, output, *positions[body])
            case spec.CrossAttention():
                query, kv, output = linear("query"), linear("key", "value"), linear("output")
                return native.CrossAttention(self._heads(name, body), query, kv, output)
            case spec.FeedForward():
                up = linear("gate", "up", gated=True) if body.gated else linear("up")
                activation = native.Activation[body.activation]
                return native.FeedForward(up, linear("down"), activation, body.gated)
        raise unsupported("CPU", f"{body.kind} sublayers")

    def _heads(self, name: str, body: spec.MultiHead) -> native.Heads:
        norms = (self._norm(f"{name}.{part}_norm", body.qk_norm) for part in ("query", "key"))
        return native.Heads(body.heads, body.kv_heads, body.head_width, body.scale, *norms)

    def _head(self, head: spec.Head) -> native.Head:
        weights, transform = self._weights, head.transform
        return native.Head(
            self.tokens if head.tied else self._head_matrix("head.weight"),
            head.scale,
            weights.linear("head.transform") if transform else None,
            native.Activation[transform.activation if transform else "none"],
            self._norm("head.norm", transform.norm) if transform else None,
        )

    def _head_matrix(self, name: str) -> native.Matrix:
        norm = self._model.last_norm
        return self._weights.head(name, norm and f"{norm}.weight")

    def _norm(self, name: str, norm: spec.Norm | None) -> native.Norm | None:
        if not norm:
            return None
        bias = self._tensors[f"{name}.bias"].values() if norm.kind == "layer" else _NONE
        return native.Norm(self._tensors[f"{name}.weight"].values(), bias, norm.epsilon)


def _table(values: Floats | None) -> native.Table:
    return native.Table(_NONE if values is None else values.ravel())


class TransformerEngine:
    step_tokens = STEP_TOKENS

    def __init__(self, spec: Transformer, weights: Weights) -> None:
        self.spec, parts = spec, _NativeLayers(spec, weights)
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

    def logit_lens(self, vectors: Floats) -> list[Logits]:
        logits = logits_room(len(vectors), self.vocab_size)
        with within_memory(), self._lock.turn():
            summaries = self._model.logit_lens(np.ascontiguousarray(vectors), logits)
        return predictions(logits, summaries, self.vocab_size)

    def _named(
        self, stack: str, seen: list[native.Observation], rows: int
    ) -> Iterator[Observation]:
        if not (seen and rows):
            return
        middle = [sublayer.name for sublayer in self.spec.stacks[stack].sublayers]
        names = [f"{stack}.embedding", *middle, f"{stack}.final_norm"]
        for name, each in zip(names, seen, strict=False):  # not every stack has a final norm
            parts = {part: values.reshape(rows, -1) for part, values in each.parts.items()}
            weights = each.weights.reshape(-1, rows, each.keys) if each.keys else None
            yield Observation(name, parts, weights)


def _flatten(batch: Sequence[Feed]) -> tuple[list[State], list[Tokens], list[int]]:
    return [feed.state for feed in batch], [feed.tokens for feed in batch], wanted_rows(batch)

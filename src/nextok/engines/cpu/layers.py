"""A Transformer's spec as the structs of native/layers.h."""

from collections.abc import Mapping

import numpy as np

from nextok import spec
from nextok.engines import _native as native
from nextok.engines.cpu.weights import Weights
from nextok.engines.positions import attention_positions, embedding_positions, for_long_texts
from nextok.engines.protocol import Floats, unsupported

_NONE = np.empty(0, np.float32)
_Body = (
    native.Attention
    | native.CrossAttention
    | native.FeedForward
    | native.Convolution
    | native.LinearAttention
)


class NativeLayers:
    """Their matrices fill up as the weights load. `long` chooses the side of a `LongRope`."""

    def __init__(self, model: spec.Transformer, weights: Weights, long: bool) -> None:
        self._long = long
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
            self._weights.linear("widen") if model.token_width else None,
        )
        positions = {}
        for each in stack.bodies(spec.Attention):
            tables = attention_positions(
                model, name, for_long_texts(each) if self._long else each, tensors
            )
            positions[each] = _table(tables.frequencies), _table(tables.bias)
        sublayers = []
        for sublayer in stack.sublayers:
            pre_norm, output_norm, post_norm = (self._norm(*each) for each in sublayer.norms)
            body, scale = self._body(sublayer, positions), sublayer.residual_scale
            sublayers.append(
                native.Sublayer(body, pre_norm, output_norm, post_norm, scale, sublayer.parallel)
            )
        final_norm = self._norm(f"{name}.final_norm", stack.final_norm)
        return native.Stack(embedding, sublayers, final_norm)

    def _body(
        self,
        sublayer: spec.Sublayer,
        positions: Mapping[spec.Attention, tuple[native.Table, native.Table]],
    ) -> _Body:
        name = sublayer.name

        def linear(*parts: str, gated: bool = False) -> native.Matrix:
            return self._weights.linear(*(f"{name}.{part}" for part in parts), gated=gated)

        def projection(*parts: str, exact: bool = False) -> list[native.Matrix]:
            return self._weights.projection(*(f"{name}.{part}" for part in parts), exact=exact)

        match body := sublayer.body:
            case spec.Attention():
                qkv = projection("query", "key", "value", *["gate"] * body.gated)
                settings = *positions[body], body.amplitude, body.window or 0, body.gated
                return native.Attention(self._heads(name, body), qkv, linear("output"), *settings)
            case spec.CrossAttention():
                query, kv, output = linear("query"), linear("key", "value"), linear("output")
                return native.CrossAttention(self._heads(name, body), query, kv, output)
            case spec.FeedForward():
                up = linear("gate", "up", gated=True) if body.gated else linear("up")
                activation = native.Activation[body.activation]
                return native.FeedForward(up, linear("down"), activation, body.gated)
            case spec.Convolution():
                return native.Convolution(linear("input"), linear("output"), self._filter(name))
            case spec.LinearAttention(heads, key_heads, key_width, value_width):
                norm = self._norm(f"{name}.head_norm", body.norm)
                assert norm
                return native.LinearAttention(
                    *(heads, key_heads, key_width, value_width, body.alternating),
                    projection("qkv", "gate"),
                    projection("strength", "decay", exact=True),  # their errors would compound
                    linear("output"),
                    self._filter(name),
                    _table(self._tensors[f"{name}.decay_bias"].values()),
                    _table(self._tensors[f"{name}.decay_log"].values()),
                    norm,
                )
        raise unsupported("CPU", f"{body.kind} sublayers")

    def _filter(self, name: str) -> native.Filter:
        weights = self._tensors[f"{name}.filter.weight"].values()[:, 0]
        bias = self._tensors.get(f"{name}.filter.bias")
        channels, taps = weights.shape
        return native.Filter(
            channels, taps, _table(weights.T), _table(bias.values() if bias else None)
        )

    def _heads(self, name: str, body: spec.MultiHead) -> native.Heads:
        norms = (self._norm(f"{name}.{part}_norm", body.qk_norm) for part in ("query", "key"))
        return native.Heads(body.heads, body.kv_heads, body.head_width, body.scale, *norms)

    def _head(self, head: spec.Head) -> native.Head:
        weights, transform = self._weights, head.transform
        before = "head.transform" if transform else self._model.token_width and "narrow"
        return native.Head(
            self.tokens if head.tied else self._head_matrix("head.weight"),
            head.scale,
            weights.linear(before) if before else None,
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

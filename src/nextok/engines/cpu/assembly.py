"""A spec and its tensors, as the native module's layers."""

from collections.abc import Mapping

import numpy as np

from nextok import spec
from nextok.checkpoints.tensors import Tensor
from nextok.engines import _native as native
from nextok.engines.calls import stored
from nextok.engines.positions import position_tables

_NONE = np.empty(0, np.float32)


class Assembly:
    """Lays a model out. Its matrices are empty until `loader` has done its work."""

    def __init__(self, model: spec.Transformer, tensors: Mapping[str, Tensor], int8: bool) -> None:
        self._model, self._tensors, self._int8 = model, tensors, int8
        self.loader = native.Loader()
        self.bytes = 0
        tied = model.head is not None and model.head.tied
        self.tokens = (
            self._head_matrix("tokens")
            if tied
            else self._matrix([stored(self._tensors, "tokens", None)], False, [])
        )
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
        names = [(f"{name}.{part}.weight", f"{name}.{part}.bias") for part in parts]
        return self._matrix([stored(self._tensors, *pair) for pair in names], gated, [])

    def _head_matrix(self, weight: str) -> native.Matrix:
        """The head's inputs can differ widely in size, which in T5 causes most of int8's error.

        The norm before it says which are large, and their weights get finer steps.
        """
        balance = _NONE
        if self._int8:
            names = (name for name, _ in spec.tensor_shapes(self._model))
            *_, last_norm = (name for name in names if name.endswith("norm.weight"))
            with np.errstate(all="ignore"):
                gains = np.abs(self._tensors[last_norm].values())
                balance = np.nan_to_num(np.sqrt(gains.mean() / gains), nan=1).clip(1 / 8, 8)
        return self._matrix([stored(self._tensors, weight, "head.bias")], False, balance.tolist())

    def _matrix(
        self, parts: list[native.Stored], gated: bool, balance: list[float]
    ) -> native.Matrix:
        matrix = self.loader.add(parts, gated, self._int8, balance)
        self.bytes += matrix.bytes
        return matrix

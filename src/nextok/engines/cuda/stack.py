"""An encoder's or a decoder's weights, as the two kinds of pass use them."""

from dataclasses import dataclass

from torch import Tensor

from nextok import spec
from nextok.engines.cuda.layers import Linear, Loader, Norm
from nextok.engines.positions import position_tables


@dataclass(frozen=True)
class Embedding:
    tokens: Tensor
    scale: float = 1.0
    added: Tensor | None = None  # positions x width
    frequencies: Tensor | None = None  # of rotary positions, for each pair of a head's numbers


@dataclass(frozen=True)
class Attention:
    shape: spec.Attention
    layer: int
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    bias: Tensor | None = None  # heads x offsets of a key from its query, with 0 in the middle
    across: Linear | None = None  # for cross-attention: keys and values from the encoder's output


@dataclass(frozen=True)
class Sublayer:
    """x + outward(inward(x)), with any attention between the two."""

    name: str
    inward: Linear
    attention: Attention | None
    outward: Linear
    norm_after: Norm | None


class Stack:
    def __init__(self, model: spec.Transformer, name: str, tokens: Tensor, loader: Loader) -> None:
        self.name, self.shape = name, model.stacks[name]
        stack, tables = self.shape, position_tables(model, name, loader.tensors)
        added, frequencies, bias = (
            each if each is None else loader.floats(each) for each in tables
        )
        self.embedding = Embedding(tokens, stack.embedding_scale, added, frequencies)
        self.embedding_norm = loader.norm(f"{name}.embedding_norm", stack)
        self.sublayers = [self._load(each, bias, loader) for each in spec.sublayers(model, name)]
        self.final_norm = loader.norm(f"{name}.final_norm", stack)

    def _load(self, sublayer: spec.Sublayer, bias: Tensor | None, loader: Loader) -> Sublayer:
        name, body, stack = sublayer.name, sublayer.body, self.shape
        norm = loader.norm(f"{name}.norm", stack)
        before, after = (norm, None) if stack.norm_first else (None, norm)
        if isinstance(body, spec.FeedForward):
            parts = ("gate", "up") if body.gated else ("up",)
            up = Linear(*loader.affine(name, *parts), before, body.activation, body.gated)
            return Sublayer(name, up, None, Linear(*loader.affine(name, "down")), after)
        own = () if sublayer.cross else ("key", "value")
        attention = Attention(
            body,
            int(name.split(".")[1]),
            loader.norm(f"{name}.query_norm", stack),
            loader.norm(f"{name}.key_norm", stack),
            None if sublayer.cross else bias,
            Linear(*loader.affine(name, "key", "value")) if sublayer.cross else None,
        )
        inward = Linear(*loader.affine(name, "query", *own), before)
        return Sublayer(name, inward, attention, Linear(*loader.affine(name, "output")), after)

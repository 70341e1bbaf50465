"""What describes a family. Its names are data, so they serve for writing as well as for reading."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextok.checkpoints.config import Config
from nextok.checkpoints.tensors import Tensor
from nextok.spec import Head, Shape, Spec, Transformer


@dataclass(frozen=True)
class Source:
    """Where and how a checkpoint stores one of the spec's tensors."""

    name: str
    transposed: bool = False  # inputs x outputs
    part: int = 0  # which of the `shares` of the outputs
    shares: tuple[int, ...] = (1,)  # in proportion
    groups: int = 1  # how often the shares take turns, as when they are interleaved by head
    row: bool = False  # a vector stored as a matrix of one row
    less_one: bool = False  # a norm's weight, stored as its difference from 1

    def stored_shape(self, shape: Shape) -> Shape:
        shape = (shape[0] * sum(self.shares) // self.shares[self.part], *shape[1:])
        if self.row:
            return (1, *shape)
        return shape[::-1] if self.transposed else shape

    def extract(self, stored: Tensor) -> Tensor:
        tensor = stored.transposed() if self.transposed else stored
        if self.row:
            tensor = replace(tensor, shape=tensor.shape[1:], strides=tensor.strides[1:])
        if self.less_one:
            return Tensor.of(tensor.values() + 1)
        turn = tensor.shape[0] // self.groups
        unit = turn // sum(self.shares)
        start, count = unit * sum(self.shares[: self.part]), unit * self.shares[self.part]
        if self.groups == 1:
            return tensor.rows(start, count)
        firsts = range(start, tensor.shape[0], turn)
        return tensor.select([row for first in firsts for row in range(first, first + count)])

    def join(self, parts: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        """The stored tensor, from what `extract` gives for each of its parts."""
        whole = parts[0] - 1 if self.less_one else parts[0]
        if len(parts) > 1:
            turns = np.concatenate([part.reshape(self.groups, -1) for part in parts], axis=1)
            whole = turns.reshape(-1, *whole.shape[1:])
        whole = whole.T if self.transposed else whole
        return whole[None] if self.row else whole


# The spec's names to the checkpoint's, with {} for a layer's number. An entry is for one tensor,
# or for a module, whose ".weight" and ".bias" follow from it.
Names = Mapping[str, str | Source]


QKV = "attention.query", "attention.key", "attention.value"
# In a multimodal checkpoint, the text model's names contain this. Its other parts are not run.
TEXT_MODEL = "language_model."
OTHER_MODALITIES = r"(vision_tower|visual|multi_modal_projector)\..+"


def tying(head: Head) -> dict[str, Any]:
    return {"tie_word_embeddings": head.tied}


@dataclass(frozen=True)
class Family:
    name: str  # the config's model_type
    read_spec: Callable[[Config], Spec]
    defaults: Mapping[str, Any]  # transformers' values for absent keys
    names: Names  # empty if they are the spec's
    prefix: str = ""  # what names lose when a model is saved without its head
    varying_names: Callable[[Transformer], Names] | None = None  # more, which depend on the spec
    # The modules that use a tied tensor. Each may store a copy of its own, which then prevails.
    copies: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    always_shares: bool = False  # transformers ties those copies even if the head is not tied
    ignored: tuple[str, ...] = ()  # patterns of plain names that a language model has no use for
    kept: tuple[str, ...] = ()  # likewise, but other tasks use them, so fine-tuning keeps them
    aliases: Mapping[str, str] = field(default_factory=dict)  # other spellings of config keys
    head_settings: Callable[[Head], dict[str, Any]] = tying
    multimodal: str | None = None  # the model_type that has such a model as its text_config
    opens_as_text: bool = False  # AutoModelForCausalLM too leaves out such a one's other parts

    def source(self, spec: Spec, name: str) -> Source:
        """Where the tensor that `tensor_shapes(spec)` calls `name` is stored."""
        if not self.names or not isinstance(spec, Transformer):
            return Source(name)
        names = {**self.names, **self.varying_names(spec)} if self.varying_names else self.names
        return look_up(names, name)

    def plain(self, stored_name: str) -> str:
        """A stored name without the prefix, and without TensorFlow's words for a norm's tensors."""
        name = stored_name.replace(TEXT_MODEL, "").removeprefix(self.prefix)
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def matches(self, stored_name: str, patterns: tuple[str, ...]) -> bool:
        return any(re.fullmatch(pattern, self.plain(stored_name)) for pattern in patterns)


def look_up(names: Names, name: str) -> Source:
    key, suffix = re.sub(r"\d+", "{}", name), ""
    if key not in names:
        key, _, leaf = key.rpartition(".")
        suffix = f".{leaf}"
    entry = names[key]
    source = Source(entry) if isinstance(entry, str) else entry
    return replace(source, name=source.name.format(*re.findall(r"\d+", name)) + suffix)


def fused(module: Source, *ours: str) -> dict[str, Source]:
    """Several of the spec's modules, stored as one. Their shares are equal, unless it has some."""
    shares = module.shares if len(module.shares) > 1 else (1,) * len(ours)
    return {name: replace(module, part=part, shares=shares) for part, name in enumerate(ours)}


def nested(ours: str, theirs: str, names: Names) -> dict[str, str | Source]:
    """A table with a prefix added on each side."""
    return {
        f"{ours}.{key}": f"{theirs}.{entry}"
        if isinstance(entry, str)
        else replace(entry, name=f"{theirs}.{entry.name}")
        for key, entry in names.items()
    }

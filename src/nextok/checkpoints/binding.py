"""Matches the tensors that a checkpoint stores with those its spec needs, accounting for all."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from nextok.checkpoints.config import Config
from nextok.checkpoints.families.family import Family, Source
from nextok.checkpoints.tensors import StoredTensors, Tensor, Unsupported
from nextok.errors import NextokError
from nextok.spec import Shape, Spec, Transformer, tensor_shapes

_TASK_HEAD = re.compile(r"(classifier|classification_head|multiple_choice_head|qa_outputs|score)\.")


class _Inventory:
    """The stored tensors, found under any spelling of their names, and which were asked for."""

    def __init__(self, folder: Path, family: Family, stored: StoredTensors) -> None:
        self.folder, self.family, self.stored = folder, family, stored
        self.spellings = {family.plain(name): name for name in stored}
        self.unclaimed = set(stored)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.family.plain(name) in self.spellings

    def claim(self, source: Source, shape: Shape) -> Tensor:
        if source.name not in self:
            raise NextokError(
                f"{self.folder} lacks the tensor {source.name}, which its config.json calls for; "
                "check that the config and the weights belong to the same, complete model."
            )
        name = self.spellings[self.family.plain(source.name)]
        self.unclaimed.discard(name)
        tensor = self.stored[name]
        if isinstance(tensor, Unsupported):
            raise NextokError(
                f"{self.folder} stores {name} as {tensor.dtype}, which nextok does not support; "
                "choose a checkpoint in float32, float16 or bfloat16."
            )
        if tensor.shape != (expected := source.stored_shape(shape)):
            raise NextokError(
                f"In {self.folder}, {name} has the shape {list(tensor.shape)}, but config.json "
                f"calls for {list(expected)}; check that they belong to the same model."
            )
        return source.extract(tensor)


def bind(
    folder: Path, family: Family, config: Config, stored: StoredTensors
) -> tuple[Spec, dict[str, Tensor]]:
    if task_heads := [name for name in stored if _TASK_HEAD.match(name)]:
        raise NextokError(
            f"{folder} has a task head ({_listed(task_heads)}), which nextok does not run; "
            "choose the language model that it was fine-tuned from."
        )
    inventory = _Inventory(folder, family, stored)
    spec = family.read_spec(config, inventory)
    tensors = {name: _resolve(inventory, spec, name, shape) for name, shape in tensor_shapes(spec)}
    if isinstance(spec, Transformer) and spec.head and spec.head.tied:
        # As in transformers, a head whose stored values differ is untied, whatever the config says.
        head, tokens = family.source(spec, "head.weight"), tensors["tokens"]
        source = head if head.name in inventory else _original(inventory, spec, "tokens")
        if not (weight := inventory.claim(source, tokens.shape)).equals(tokens):
            spec = replace(spec, head=replace(spec.head, tied=False))
            tensors["head.weight"] = weight
    if unexplained := [name for name in inventory.unclaimed if not family.ignores(name)]:
        raise NextokError(
            f"{folder} holds {_listed(unexplained)}, for which the {family.name} model in its "
            "config.json has no place; check that the config and the weights belong together."
        )
    return spec, tensors


def _original(inventory: _Inventory, spec: Spec, name: str) -> Source:
    """Tied tensors may be stored under any one of their names."""
    family = inventory.family
    sources = [family.source(spec, name), *map(Source, family.copies.get(name, ()))]
    if name == "tokens" and isinstance(spec, Transformer) and spec.head and spec.head.tied:
        sources.append(family.source(spec, "head.weight"))
    return next((source for source in sources if source.name in inventory), sources[0])


def _resolve(inventory: _Inventory, spec: Spec, name: str, shape: Shape) -> Tensor:
    original = inventory.claim(_original(inventory, spec, name), shape)
    users = inventory.family.copies.get(name, ())
    first, *others = [
        inventory.claim(Source(user), shape) if user in inventory else original for user in users
    ] or [original]
    if not all(first.equals(other) for other in others):
        raise NextokError(
            f"In {inventory.folder}, {' and '.join(users)} differ, which nextok does not support; "
            "choose a checkpoint whose encoder and decoder share their embeddings."
        )
    return first


def _listed(names: Collection[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(sorted(names)[:shown]) + rest

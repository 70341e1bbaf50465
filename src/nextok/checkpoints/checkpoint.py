"""A checkpoint folder, opened: its spec, its tensors under the spec's names, and its settings."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nextok.checkpoints.config import Config, read_generation
from nextok.checkpoints.families import read_config
from nextok.checkpoints.families.family import Family, Source
from nextok.checkpoints.files import damaged, find_entry, text_files, weight_files
from nextok.checkpoints.safetensors_file import read_safetensors, verify_safetensors
from nextok.checkpoints.tensors import StoredTensors, Tensor, Unsupported
from nextok.errors import NextokError, notices
from nextok.spec import (
    Attention,
    FeedForward,
    LearnedPositions,
    MultiHead,
    RelativePositions,
    Shape,
    SinusoidalPositions,
    Spec,
    Transformer,
    tensor_shapes,
)

_TASK_HEAD = re.compile(r"(classifier|classification_head|multiple_choice_head|qa_outputs|score)\.")
# The sizes that the engines can run, far above those of any real model.
_MAX_ROWS = (1 << 24) - 1
_MAX_INPUTS = 1 << 20
# These tables are computed, so no file's size bounds them.
_MAX_SINUSOIDS = 1 << 26
_MAX_DISTANCES = 1 << 22


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    family: str
    spec: Spec
    tensors: dict[str, Tensor]  # exactly the names and shapes of `tensor_shapes(spec)`
    generation: dict[str, Any]  # "eos_token_id" is always there, and always a list


def open_checkpoint(folder: Path) -> Checkpoint:
    """Check the config against the files' headers, and the checksums of a model saved by nextok.

    The weights stay on disk until they are read.
    """
    family, config = read_config(folder)
    if config.get("auto_map"):
        notices.warning(
            "%s comes with its own code, which nextok never runs; loading it as plain %s.",
            folder,
            family.name,
        )
    stored = read_weights(folder)
    if (entry := find_entry(folder)).suffix == ".safetensors":
        verify_safetensors(entry, text_files(folder))
    spec, tensors = _bind(folder, family, config, stored)
    _check_limits(config.path, spec)
    return Checkpoint(folder, family.name, spec, tensors, read_generation(config))


def read_weights(folder: Path) -> StoredTensors:
    """The tensors of one file or of all its shards, under their stored names."""
    entry = find_entry(folder)
    if "safetensors" in entry.name:
        read = read_safetensors
    else:
        from nextok.checkpoints.torch_file import read_torch as read  # zipfile is slow to import

    tensors: StoredTensors = {}
    for path in weight_files(entry):
        shard = read(path)
        if repeated := shard.keys() & tensors.keys():
            raise damaged(path, f"another shard also holds {min(repeated)}")
        tensors |= shard
    return tensors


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


def _bind(
    folder: Path, family: Family, config: Config, stored: StoredTensors
) -> tuple[Spec, dict[str, Tensor]]:
    """Matches the stored tensors with those that the spec needs, accounting for every one."""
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


def _check_limits(path: Path, spec: Spec) -> None:
    for what, size, most in _sizes(spec):
        if size > most:
            raise NextokError(
                f"In {path}, the {what} is {size:,}, and nextok's limit is {most:,}; "
                "correct the file or choose a smaller model."
            )


def _sizes(spec: Spec) -> Iterator[tuple[str, int, int]]:
    yield "vocabulary size", spec.vocab_size, _MAX_ROWS
    yield "width", spec.width, _MAX_INPUTS
    if not isinstance(spec, Transformer):
        return
    for stack in spec.stacks.values():
        for each in stack.bodies(MultiHead):
            yield "number of heads", each.heads, 1 << 12
            yield "width of a head", each.head_width, min(1 << 14, _MAX_INPUTS // each.heads)
        for feed_forward in stack.bodies(FeedForward):
            yield "feed-forward width", feed_forward.width, _MAX_INPUTS
        for attention in stack.bodies(Attention):
            if isinstance(attention.positions, RelativePositions):
                reach = min(attention.positions.max_distance, spec.context_length)
                yield "reach of the relative positions", reach, _MAX_DISTANCES // attention.heads
        match stack.embedding.positions:
            case LearnedPositions():
                yield "context length", spec.context_length, _MAX_ROWS
            case SinusoidalPositions():
                most = min(_MAX_ROWS, _MAX_SINUSOIDS // spec.width)
                yield "context length", spec.context_length, most

"""The set of weight files in a folder: one file, or an index and its shards."""

from collections.abc import Container
from pathlib import Path, PureWindowsPath
from typing import TypeGuard

from nextok.checkpoints.files import damaged, read_json
from nextok.checkpoints.safetensors_file import read_safetensors
from nextok.checkpoints.tensors import StoredTensors
from nextok.errors import NextokError

_ENTRIES = (  # best first
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def find_entry(folder: Path) -> Path:
    return folder / choose_entry(folder, file_names(folder), folder / "config.json")


def choose_entry(model: object, files: Container[str], config: Path) -> str:
    """Which of a model's files holds its weights or their index."""
    named = read_json(config).get("transformers_weights") if config.exists() else None
    if named is not None:
        if not _is_plain(named) or not named.endswith((".safetensors", ".safetensors.index.json")):
            raise NextokError(
                f"In {config}, transformers_weights is {named!a:.80}; name a safetensors file or "
                "index in that same folder."
            )
        if named not in files:
            raise NextokError(
                f"{model} lacks {named}, which its config.json names as transformers_weights; "
                "add that file, or remove the setting."
            )
        return named
    for entry in _ENTRIES:
        if entry in files:
            return entry
    raise NextokError(
        f"{model} has neither model.safetensors nor pytorch_model.bin, whole or in shards; "
        "choose a checkpoint in one of these formats."
    )


def weight_files(entry: Path) -> list[Path]:
    if entry.suffix != ".json":
        return [entry]
    shards = read_json(entry).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise damaged(entry, "it has no weight_map")
    for name in shards.values():
        if not _is_plain(name):
            raise damaged(entry, f"the shard {name!r} is not a file in the same folder")
    return [entry.with_name(name) for name in sorted(set(shards.values()))]


def _is_plain(name: object) -> TypeGuard[str]:
    """Whether it is a file's name, with no folder."""
    if not isinstance(name, str) or not name.isprintable() or not name.strip("."):
        return False
    # Windows paths know both separators and drives, so this is the stricter test anywhere.
    return PureWindowsPath(name).name == name


def file_names(folder: Path) -> set[str]:
    """Leaves out links whose target has been deleted."""
    return {path.name for path in folder.glob("*") if path.is_file()}


def read_weights(folder: Path) -> StoredTensors:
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

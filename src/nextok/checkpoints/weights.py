"""The set of weight files in a folder: one file, or an index and its shards."""

from collections.abc import Container
from pathlib import Path, PureWindowsPath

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


def choose_entry(model: object, files: Container[str]) -> str:
    """Which of a model's files holds its weights or their index."""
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
        # Windows paths know both separators and drives, so this is the stricter test anywhere.
        plain = isinstance(name, str) and name.isprintable() and name.strip(".")
        if not plain or PureWindowsPath(name).name != name:
            raise damaged(entry, f"the shard {name!r} is not a file in the same folder")
    return [entry.with_name(name) for name in sorted(set(shards.values()))]


def file_names(folder: Path) -> set[str]:
    """Leaves out links whose target has been deleted."""
    return {path.name for path in folder.glob("*") if path.is_file()}


def read_weights(folder: Path) -> StoredTensors:
    entry = choose_entry(folder, file_names(folder))
    if "safetensors" in entry:
        read = read_safetensors
    else:
        from nextok.checkpoints.torch_file import read_torch as read  # zipfile is slow to import

    tensors: StoredTensors = {}
    for path in weight_files(folder / entry):
        shard = read(path)
        if repeated := shard.keys() & tensors.keys():
            raise damaged(path, f"another shard also holds {min(repeated)}")
        tensors |= shard
    return tensors

"""A checkpoint folder, opened: its spec, its tensors under the spec's names, and its settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nextok.checkpoints.binding import bind
from nextok.checkpoints.families import read_config
from nextok.checkpoints.generation import read_generation
from nextok.checkpoints.hub import text_files
from nextok.checkpoints.limits import check_limits
from nextok.checkpoints.safetensors_file import verify_safetensors
from nextok.checkpoints.tensors import Tensor
from nextok.checkpoints.weights import find_entry, read_weights
from nextok.errors import notices
from nextok.spec import Spec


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
    spec, tensors = bind(folder, family, config, stored)
    check_limits(config.path, spec)
    return Checkpoint(folder, family.name, spec, tensors, read_generation(config))

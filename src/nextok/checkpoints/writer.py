"""Saves a model into a folder that exists. A failure to write is an OSError."""

import json
import shutil
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nextok.checkpoints.checkpoint import Checkpoint, read_weights
from nextok.checkpoints.config import PLAIN_PAIRS, Config
from nextok.checkpoints.families import FAMILIES, bert, own, qwen3, t5
from nextok.checkpoints.families.family import TEXT_MODEL, Family
from nextok.checkpoints.files import read_json, text_files
from nextok.checkpoints.safetensors_file import write_safetensors
from nextok.checkpoints.tensors import Tensor
from nextok.errors import NextokError
from nextok.spec import Spec, Transformer, tensor_shapes

Arrays = Mapping[str, NDArray[np.float32]]

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# They name files that are left behind, or describe an earlier training.
_STALE_SETTINGS = ("auto_map", "transformers_weights", PLAIN_PAIRS)


def write_checkpoint(
    folder: Path,
    spec: Spec,
    tensors: Arrays,
    generation: Mapping[str, Any],
    plain_pairs: bool = False,
) -> None:
    """In a family that transformers opens, if one expresses the spec, or else in nextok's own.

    `generation` holds keys of generation_config.json. A tokenizer that is already in the folder
    gets checksums too.
    """
    generation = {key: value for key, value in generation.items() if value not in (None, [])}
    family, settings = _describe(spec)
    # An explicit null keeps a family's default id away.
    token_ids = {key: generation.get(key) for key in _TOKEN_IDS}
    config = {"model_type": family.name, **settings, **token_ids, "dtype": "float32"}
    stored = _stored(family, spec, tensors)
    if not isinstance(spec, Transformer) or spec.decoder:
        _write_json(folder / "generation_config.json", generation)
    _write_model(folder, config, stored, plain_pairs)


def write_like(
    folder: Path,
    original: Checkpoint,
    tensors: Arrays,
    plain_pairs: bool = False,
    generation: Mapping[str, Any] = {},
) -> None:
    """The original with new values, in float32, and with its settings and its tokenizer.

    `generation` holds any keys of generation_config.json that change.
    """
    family, spec = FAMILIES[original.family], original.spec
    config = read_json(original.folder / "config.json")
    config = {key: value for key, value in config.items() if key not in _STALE_SETTINGS}
    config |= {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    if family is own.FAMILY:
        config |= own.write_config(spec)
    elif isinstance(spec, Transformer) and spec.head:  # the stored values may have untied it
        config |= family.head_settings(spec.head)

    stored, before = _stored(family, spec, tensors), read_weights(original.folder)
    if not any(name.startswith(family.prefix) for name in before):
        stored = {name.removeprefix(family.prefix): values for name, values in stored.items()}
    if nested := {family.plain(name): name for name in before if TEXT_MODEL in name}:
        stored = {nested.get(family.plain(name), name): values for name, values in stored.items()}
    for name, tensor in before.items():
        if family.matches(name, family.kept) and isinstance(tensor, Tensor):
            stored[name] = tensor.values()
    for path in text_files(original.folder):
        copy = folder / path.relative_to(original.folder)
        copy.parent.mkdir(exist_ok=True)
        with suppress(shutil.SameFileError):
            shutil.copyfile(path, copy)
    if generation:
        _write_json(folder / "generation_config.json", {**original.generation, **generation})
    _write_model(folder, config, stored, plain_pairs)


def _describe(spec: Spec) -> tuple[Family, dict[str, Any]]:
    """The first family whose nearest config reads back as that very spec."""
    modules: list[Any] = [bert, qwen3, t5, own] if isinstance(spec, Transformer) else [own]
    for module in modules:
        # A family may lack a stack, a body or a tensor's name, or refuse a setting.
        with suppress(LookupError, NextokError):
            family, settings = module.FAMILY, module.write_config(spec)
            names = {family.source(spec, name).name for name, _ in tensor_shapes(spec)}
            config = Config(Path(), settings, tensors=names).with_defaults(family.defaults)
            if family.read_spec(config) == spec:
                return family, settings
    raise ValueError("no family's config can express this spec")


def _stored(family: Family, spec: Spec, tensors: Arrays) -> dict[str, NDArray[np.float32]]:
    """The tensors under the family's names and in its layouts."""
    shapes = {name: values.shape for name, values in tensors.items()}
    if misfits := shapes.items() ^ dict(tensor_shapes(spec)).items():
        raise ValueError(f"the tensor {min(misfits)[0]} does not fit the spec")
    sources = {name: family.source(spec, name) for name in tensors}
    shares = defaultdict(list)
    for name in sorted(tensors, key=lambda name: sources[name].part):
        shares[sources[name].name].append(tensors[name])
    firsts = [source for source in sources.values() if source.part == 0]
    stored = {source.name: source.join(shares[source.name]) for source in firsts}
    # In transformers, one setting ties the head and every other copy.
    if isinstance(spec, Transformer) and spec.head and not (spec.head.tied or family.always_shares):
        for name, users in family.copies.items():
            stored |= dict.fromkeys(users, stored[sources[name].name])
    return stored


def _write_model(folder: Path, config: dict[str, Any], stored: Arrays, plain_pairs: bool) -> None:
    _write_json(folder / "config.json", config | ({PLAIN_PAIRS: True} if plain_pairs else {}))
    write_safetensors(folder / "model.safetensors", stored, text_files(folder))


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

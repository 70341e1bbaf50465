"""Saves a LoRA adapter as PEFT does, under the names that transformers gives its base's modules."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextok.checkpoints.adapters import BASE_CHECKSUM, PREFIX
from nextok.checkpoints.checkpoint import Checkpoint
from nextok.checkpoints.families import FAMILIES
from nextok.checkpoints.families.family import OTHER_MODALITIES, TEXT_MODEL
from nextok.checkpoints.files import ADAPTER_CONFIG, ADAPTER_ENTRIES, read_json, text_files
from nextok.checkpoints.hub import hub_name
from nextok.checkpoints.safetensors_file import Floats, saved_checksum, write_safetensors
from nextok.checkpoints.tensors import Tensor
from nextok.checkpoints.writer import copy_text_files, write_json
from nextok.spec import Spec, Transformer, tensor_shapes
from nextok.text.tokenizers.config import TokenizerConfig


class Adapted(NamedTuple):
    module: str  # as transformers names it
    outputs: int  # of that module
    rows: NDArray[np.intp]  # those of them that are this matrix's


def adapted_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    """Every matrix of a sublayer, by the spec's name."""
    matrices = ((name, shape) for name, shape in tensor_shapes(spec) if len(shape) == 2)
    return {name: shape for name, shape in matrices if re.fullmatch(r"\w+\.\d+\..+\.weight", name)}


def adapted_matrices(base: Checkpoint) -> dict[str, Adapted]:
    family, found = FAMILIES[base.family], {}
    within = TEXT_MODEL * (_is_multimodal(base) and not family.opens_as_text)
    for name, shape in adapted_shapes(base.spec).items():
        source = replace(family.source(base.spec, name), transposed=False)
        outputs, _ = source.stored_shape(shape)
        rows = source.extract(Tensor.of(np.arange(outputs, dtype=np.float32))).values()
        module = source.name.removesuffix(".weight").replace("model.", f"model.{within}", 1)
        found[name] = Adapted(module, outputs, rows.astype(np.intp))
    return found


def _is_multimodal(base: Checkpoint) -> bool:
    return bool(read_json(base.folder / "config.json")["model_type"] != base.family)


def write_adapter(
    folder: Path,
    base: Checkpoint,
    alpha: float,
    tensors: Mapping[str, Floats],
    generation: Mapping[str, Any],
) -> None:
    """With the base's tokenizer, and with the keys of generation_config.json that change."""
    # If only config.json implies its class, as for GPT-2, transformers would misread a copy.
    if TokenizerConfig(base.tokenizer_folder).get("tokenizer_class"):
        copy_text_files(base.tokenizer_folder, folder, lambda name: name != "config.json")
    if generation:
        write_json(folder / "generation_config.json", {**base.generation, **generation})
    spec, (name, revision) = base.spec, hub_name(base.folder) or (str(base.folder), None)
    assert isinstance(spec, Transformer)
    modules = {name.rpartition(".lora_")[0] for name in tensors}
    within = any(TEXT_MODEL in module for module in modules)
    first = FAMILIES[base.family].source(spec, next(iter(adapted_shapes(spec))))
    config = {
        "peft_type": "LORA",
        "task_type": spec.decoder and ("SEQ_2_SEQ_LM" if spec.encoder else "CAUSAL_LM"),
        "base_model_name_or_path": name,
        "revision": revision,
        "r": next(len(values) for name, values in tensors.items() if ".lora_A." in name),
        "lora_alpha": alpha,
        "target_modules": sorted({re.split(r"\.\d+\.", module)[-1] for module in modules}),
        "exclude_modules": f".*{OTHER_MODALITIES}" if within else None,
        "fan_in_fan_out": first.transposed,
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)
    stored = {PREFIX + name: values for name, values in tensors.items()}
    checksum = saved_checksum(base.folder / "model.safetensors")
    notes = {BASE_CHECKSUM: checksum} if checksum else {}
    write_safetensors(folder / ADAPTER_ENTRIES[0], stored, text_files(folder), notes=notes)

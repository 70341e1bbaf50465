"""The checkpoint families: one module each, which translates a config and names to the spec.

To add one, add a module that defines `FAMILY`, as qwen2.py does, and a layout of the same name in
tests/tiny.py. The tests then compare it with transformers on every engine.
"""

from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from nextok.checkpoints.config import PLAIN_PAIRS, Config
from nextok.checkpoints.families.family import Family
from nextok.checkpoints.files import read_json
from nextok.errors import NextokError, Option

_MODULES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
FAMILIES: dict[str, Family] = {
    module.FAMILY.name: module.FAMILY for module in _MODULES if hasattr(module, "FAMILY")
}
_MULTIMODAL = {each.multimodal: each for each in FAMILIES.values() if each.multimodal}
_OUTER_KEYS = "tie_word_embeddings", "bos_token_id", "eos_token_id", "auto_map", PLAIN_PAIRS


def read_config(folder: Path) -> tuple[Family, Config]:
    """A folder's family, and its config with that family's defaults."""
    path = folder / "config.json"
    if not path.exists():
        raise NextokError(
            f"{folder} has no config.json; name the folder that holds the config and the weights."
        )
    config = Config(path, read_json(path))
    model_type, known = config.get("model_type"), sorted({*FAMILIES, *_MULTIMODAL})
    if config.get("auto_map") and model_type not in known:
        raise NextokError(
            f"In {path}, the model_type {model_type!r} needs the checkpoint's own code (auto_map), "
            f"which nextok never runs; choose one of the families {', '.join(known)}."
        )
    model_type = config.one_of("model_type", *known)
    if config.get("quantization_config"):
        raise NextokError(
            f"{path} has a quantization_config, and nextok does not read quantised checkpoints; "
            "load a GGUF file, or the original model with ",
            Option("precision", "int8"),
            ".",
        )
    if model_type in _MULTIMODAL:
        text = config.part("text_config").with_defaults(
            {"model_type": _MULTIMODAL[model_type].name}
        )
        outer = {key: config.get(key) for key in _OUTER_KEYS if config.get(key) is not None}
        config = text.with_values(outer)
    family = config.choice("model_type", FAMILIES)
    aliased = {key: config.get(alias) for alias, key in family.aliases.items() if config.get(alias)}
    return family, config.with_defaults({**family.defaults, **aliased})

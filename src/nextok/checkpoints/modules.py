"""What sentence-transformers' files say to do with a model's hidden vectors."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nextok.checkpoints.checkpoint import read_weights
from nextok.checkpoints.config import Config
from nextok.checkpoints.files import damaged, load_json, read_json
from nextok.checkpoints.tensors import Tensor
from nextok.errors import NextokError, Option

Floats = NDArray[np.float32]
Step = Callable[[Floats], Floats]  # of one vector
Find = Callable[[str], Path | None]  # a file of the model by its name, if there is one

# The modes of pooling, by the switches that named them before sentence-transformers 6.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Step] = {
    "torch.nn.modules.linear.Identity": lambda x: x,
    "torch.nn.modules.activation.Tanh": np.tanh,
    "torch.nn.modules.activation.ReLU": lambda x: x.clip(min=0),
}
_POOLED = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}


def normalised(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12))


@dataclass(frozen=True)
class Modules:
    modes: tuple[str, ...]  # of pooling; their results are joined
    steps: tuple[Step, ...] = ()
    max_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""  # goes before each text
    pools_prompt: bool = True


def read_modules(find: Find) -> Modules | None:
    if not (path := find("modules.json")):
        return None
    entries = load_json(path)
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise damaged(path, "it does not hold a list of modules")
    kinds = [
        re.sub(r"^sentence_transformers\.(\w+\.)*", "", str(each.get("type"))) for each in entries
    ]
    folders = [str(each.get("path", "")) for each in entries]
    if (
        kinds[:2] != ["Transformer", "Pooling"]
        or not {"Dense", "Normalize"}.issuperset(kinds[2:])
        or folders[0]
        or not all(re.fullmatch(r"\w[\w.-]*", folder) for folder in folders[1:])
    ):
        raise NextokError(
            f"{path} lists {', '.join(kinds):.200}, but nextok runs only a Transformer in that "
            "same folder, Pooling, and then Dense and Normalize; choose another model, or ",
            Option("pooling", "mean"),
            ".",
        )

    def config(name: str, required: bool = False) -> Config:
        if (file := find(name)) is None and required:
            raise NextokError(f"{path.parent} lacks {name}; download or copy the model again.")
        return Config(file or path, read_json(file) if file else {})

    pooling, own = config(f"{folders[1]}/config.json", True), config("sentence_bert_config.json")
    own.require(transformer_task="feature-extraction", processing_kwargs={})
    if "message" in own.section("modality_config"):  # each text would go through a chat template
        raise own.unsupported("modality_config", "only for text")
    steps = [
        _dense(config(f"{folder}/config.json", True), folder, find)
        if kind == "Dense"
        else normalised
        for kind, folder in zip(kinds[2:], folders[2:], strict=True)
    ]
    whole, prompt = config("config_sentence_transformers.json"), ""
    if whole.get("default_prompt_name") is not None:
        prompt = whole.choice("default_prompt_name", whole.section("prompts"))
        if not isinstance(prompt, str):
            raise whole.invalid("prompts", "an object of strings")
    if whole.get("truncate_dim") is not None:
        kept = whole.size("truncate_dim")
        steps.append(lambda vector: vector[:kept])
    if own.get("max_seq_length") is not None:
        most = own.size("max_seq_length")
    else:  # transformers writes 1e30 for no limit
        most = config("tokenizer_config.json").get("model_max_length")
    return Modules(
        _read_modes(pooling),
        tuple(steps),
        most if type(most) is int and most > 0 else None,
        own.flag("do_lower_case"),
        prompt,
        pooling.flag("include_prompt", True),
    )


def _read_modes(config: Config) -> tuple[str, ...]:
    if (named := config.get("pooling_mode")) is None:
        chosen = [mode for key, mode in _MODES.items() if config.flag(f"pooling_mode_{key}")]
        return tuple(chosen or ["mean"])
    modes = named if isinstance(named, list) and named else [named]
    if not all(mode in [*_MODES.values()] for mode in modes):
        raise config.unsupported("pooling_mode", f"among {', '.join(_MODES.values())}")
    return tuple(modes)


def _dense(config: Config, folder: str, find: Find) -> Step:
    config.require(use_residual=False, **_POOLED)
    tanh = {"activation_function": "torch.nn.modules.activation.Tanh"}
    activation = config.with_defaults(tanh).choice("activation_function", _ACTIVATIONS)
    if not find(f"{folder}/model.safetensors"):
        find(f"{folder}/pytorch_model.bin")
    stored = read_weights(config.path.parent)
    inputs, outputs = config.size("in_features"), config.size("out_features")
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
    if config.flag("bias", True):
        shapes["linear.bias"] = (outputs,)
    tensors = {name: each for name, each in stored.items() if isinstance(each, Tensor)}
    if {name: each.shape for name, each in tensors.items()} != shapes:
        raise damaged(config.path, "it does not describe the weights beside it")
    weight, *bias = (tensors[name].values() for name in shapes)

    def dense(vector: Floats) -> Floats:
        if len(vector) != inputs:
            raise config.invalid("in_features", f"{len(vector)}, the width of what it is given")
        return activation(sum(bias, weight @ vector))

    return dense

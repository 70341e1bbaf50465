"""Typed access to config.json and generation_config.json. A bad value is an error that names it."""

import json
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from nextok.checkpoints.files import read_json
from nextok.errors import NextokError
from nextok.spec import Activation

T = TypeVar("T")
Name = TypeVar("Name", bound=str)

ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "relu2": "relu_squared",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
# The usual name of each activation, which is the first above.
ACTIVATION_NAMES = {activation: name for name, activation in reversed(ACTIVATIONS.items())}
# nextok's own key in config.json, which transformers keeps and ignores. It marks a decoder that
# learned each target straight after its source, with no template between them.
PLAIN_PAIRS = "trained_on_plain_pairs"
_MAX_SIZE = 2**31 - 1
_MAX_LAYERS = 4096


@dataclass(frozen=True)
class Config:
    """Where a method takes a `default`, it stands for a value that is absent or null."""

    path: Path
    values: Mapping[str, Any]
    within: str = ""  # the keys that lead to these values, each followed by a dot
    tensors: Container[str] = ()  # the stored names, for what only they can tell

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Fill in absent keys. An explicit null stays."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return replace(self, values={**self.values, **values})

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= _MAX_SIZE:
            raise self.invalid(key, f"a whole number from {least} to {_MAX_SIZE:,}")
        return value

    def layers(self, key: str, default: int | None = None) -> int:
        """A spec lists every layer, so this limit cannot wait until the spec is built."""
        if (count := self.size(key, default)) > _MAX_LAYERS:
            raise self.unsupported(key, f"at most {_MAX_LAYERS:,}")
        return count

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-37 < value < 1e38:
            raise self.invalid(key, "a positive number that float32 can hold")
        return float(value)

    def flag(self, key: str, default: bool | None = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        return tuple(self.each(key, count, Config.number))

    def each(self, key: str, count: int, read: Callable[[Self, str], T]) -> list[T]:
        """A list of so many values, as `read` takes them."""
        if not isinstance(values := self.get(key), list) or len(values) != count:
            raise self.invalid(key, f"a list of {count} values")
        items = {f"{key}[{index}]": value for index, value in enumerate(values)}
        return [read(replace(self, values=items), name) for name in items]

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return value

    def part(self, key: str) -> Self:
        """An object that must be there."""
        if not isinstance(values := self.get(key), dict):
            raise self.invalid(key, "an object")
        return replace(self, values=values, within=f"{self.within}{key}.")

    def one_of(self, key: str, *names: Name) -> Name:
        if (value := self.get(key)) not in names:
            raise self.unsupported(key, f"one of {', '.join(names)}")
        return names[names.index(value)]

    def choice(self, key: str, options: Mapping[str, T]) -> T:
        return options[self.one_of(key, *options)]

    def quotient(self, key: str, divisor_key: str) -> int:
        quotient, remainder = divmod(self.size(key), self.size(divisor_key))
        if remainder:
            raise self.invalid(key, f"a multiple of {divisor_key} ({self.size(divisor_key)})")
        return quotient

    def require(self, **settings: object) -> None:
        """Refuse any other value of settings for which nextok implements only one."""
        for key, supported in settings.items():
            if self.get(key, supported) != supported:
                raise self.unsupported(key, json.dumps(supported))

    def invalid(self, key: str, expected: str) -> NextokError:
        return NextokError(f"{self._setting(key)}, but it must be {expected}; correct the file.")

    def unsupported(self, key: str, supported: str) -> NextokError:
        return NextokError(
            f"{self._setting(key)}, which nextok does not support; "
            f"choose a checkpoint where it is {supported}."
        )

    def _setting(self, key: str) -> str:
        value = json.dumps(self.values[key])[:80] if key in self.values else "missing"
        return f"In {self.path}, {self.within}{key} is {value}"


# What older checkpoints keep in config.json, among the model's other settings.
_GENERATION_KEYS = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "top_h"),
    *("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "guidance_scale", "num_return_sequences"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping"),
    *("repetition_penalty", "encoder_repetition_penalty", "exponential_decay_length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "renormalize_logits"),
    *("bad_words_ids", "force_words_ids", "sequence_bias"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
}


def read_generation(config: Config) -> dict[str, Any]:
    """A checkpoint's own decoding settings, under transformers' names."""
    path = config.path.with_name("generation_config.json")
    if path.exists():
        own = Config(path, read_json(path))
    else:
        own = Config(config.path, {key: config.get(key) for key in sorted(_GENERATION_KEYS)})
    settings = {key: config.get(key) for key in ("bos_token_id", "decoder_start_token_id")}
    settings |= {key: value for key, value in own.values.items() if value is not None}
    settings["eos_token_id"] = list(dict.fromkeys(_end_tokens(own) + _end_tokens(config)))
    return {
        key: value
        for key, value in settings.items()
        if value is not None and key != "transformers_version" and not key.startswith("_")
    }


def _end_tokens(config: Config) -> list[int]:
    value = config.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        raise config.invalid("eos_token_id", "a token id or a list of them")
    return tokens

"""What a checkpoint's small files say about its tokenizer."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from nextok.errors import NextokError

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order in which transformers gives ids to those that the vocabulary lacks.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame a file for any failure to make sense of it."""
    try:
        yield
    except (NextokError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic inside `tokenizers` is no Exception
        raise NextokError(
            f"Cannot read {path} ({error}); download or save the model's tokenizer again."
        ) from error


def read_object(path: Path) -> dict[str, Any]:
    with reading(path):
        value = json.loads(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it is not a JSON object")
        return value


class Settings:
    """tokenizer_config.json, merged with the older files that it replaced."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._values = self._optional("tokenizer_config.json")
        self.added_tokens_file = folder / "tokenizer_config.json"
        if "added_tokens_decoder" not in self._values:
            self.added_tokens_file = folder / "added_tokens.json"
            self._values |= self._optional("special_tokens_map.json")
        config = self._optional("config.json")
        self.model_type = str(config.get("model_type"))
        declared = self._values.get("tokenizer_class") or config.get("tokenizer_class") or ""
        self.class_name = str(declared).removesuffix("Fast")

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name)
        return default if value is None else value

    def named_tokens(self, defaults: Mapping[str, str]) -> dict[str, AddedToken]:
        """The special tokens with a role, such as "eos_token". A null removes a default."""
        values: dict[str, Any] = dict.fromkeys(_ROLES) | dict(defaults) | self._values
        if isinstance(extra := self.get("extra_special_tokens"), dict):
            values |= extra
        return {
            name: added_token(value, special=True)
            for name, value in values.items()
            if value not in (None, "")
            and (name in _ROLES or (name.endswith("_token") and isinstance(value, str)))
        }

    def extra_tokens(self) -> list[AddedToken]:
        """The special tokens without a role."""
        extra = self.get("extra_special_tokens")
        if not extra or isinstance(extra, dict):
            extra = self.get("additional_special_tokens", [])
        return [added_token(value, special=True) for value in extra]

    def added_tokens(self) -> dict[int, AddedToken]:
        """Tokens that are matched whole before the text is split, by id."""
        if "added_tokens_decoder" in self._values:
            entries = self.get("added_tokens_decoder", {})
            return {int(token_id): added_token(value) for token_id, value in entries.items()}
        entries = self._optional("added_tokens.json")
        with reading(self.added_tokens_file):
            return {int(token_id): added_token(content) for content, token_id in entries.items()}

    def chat_template(self) -> str | None:
        path = self._folder / "chat_template.jinja"
        if path.is_file():
            with reading(path):
                return path.read_text(encoding="utf-8") or None
        template = self.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        if isinstance(template, dict):
            template = template.get("default")
        if not isinstance(template, str | None):
            raise ValueError("chat_template is not a string")
        return template or None

    def _optional(self, name: str) -> dict[str, Any]:
        path = self._folder / name
        return read_object(path) if path.is_file() else {}


def added_token(value: str | dict[str, Any], **overrides: bool) -> AddedToken:
    fields = {"content": value} if isinstance(value, str) else value
    if not isinstance(fields, dict) or not isinstance(fields.get("content"), str):
        raise ValueError(f"{value!r:.40} is not a token")
    flags = {flag: fields[flag] for flag in _FLAGS if flag in fields}
    return AddedToken(fields["content"], **flags | overrides)

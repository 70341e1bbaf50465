"""Which files make up a checkpoint, and opening them with a clear error for each way they break."""

import json
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path, PureWindowsPath
from typing import Any, TypeGuard

from nextok.errors import NextokError

_ENTRIES = (  # the file that holds the weights or lists their shards, best first
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_ENTRIES = "adapter_model.safetensors", "adapter_model.bin"
# A model runs without these, but differently, so it matters whether its repository has them.
SETTINGS_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")
VOCABULARIES = (  # any one of these makes a tokenizer
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("vocab.json", "source.spm", "target.spm"),
    ("spiece.model",),
    ("tokenizer.model",),
    ("sentencepiece.bpe.model",),
    ("vocab.txt",),
)
# In the order of download: a vocabulary that is whole shows that the files before it arrived.
SMALL_FILES = (
    *SETTINGS_FILES,
    *("special_tokens_map.json", "added_tokens.json"),
    *dict.fromkeys(name for files in VOCABULARIES for name in files),
)
GGUF_MAGIC = b"GGUF"
_GGUF_PART = re.compile(r"(.*)-\d{5}-of-(?!00000)(\d{5})(\.gguf)", re.IGNORECASE)
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def open_file(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise NextokError(
                    f"{path} is a Git LFS pointer, not the file itself; "
                    "run `git lfs pull` in its folder."
                )
            file.seek(0)
            yield file
    except OSError as error:
        raise NextokError(
            f"Cannot read {path} ({error.strerror or error}); "
            "check that the checkpoint is complete and that you may read it."
        ) from error


def load_json(path: Path) -> object:
    with open_file(path) as file:
        try:
            return json.load(file)
        except (ValueError, RecursionError) as error:
            raise damaged(path, f"it is not valid JSON: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := load_json(path), dict):
        raise damaged(path, "it does not hold a JSON object")
    return content


def damaged(path: Path, reason: str) -> NextokError:
    return NextokError(f"{path} is damaged ({reason}); {_remedy(path)}.")


def truncated(path: Path) -> NextokError:
    return NextokError(f"{path} is truncated at {path.stat().st_size:,} bytes; {_remedy(path)}.")


def _remedy(path: Path) -> str:
    # The Hub's cache would link a deleted snapshot file to the same broken blob again.
    if path.is_symlink():
        return f"delete {path.resolve()} and download it again"
    return "delete it and download or copy it again"


def text_files(folder: Path) -> list[Path]:
    """Those of a model's files that are not weights: its settings, tokenizer and templates."""
    paths = [
        folder / name
        for name in ("config.json", ADAPTER_CONFIG, *SMALL_FILES, "chat_template.json")
    ]
    paths += sorted(folder.glob("additional_chat_templates/*.jinja"))
    return [path for path in paths if path.is_file()]


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def has_vocabulary(folder: Path) -> bool:
    return any(map(file_names(folder).issuperset, VOCABULARIES))


def adapter_entry(adapter: object, files: Container[str]) -> str:
    if entry := next((each for each in ADAPTER_ENTRIES if each in files), None):
        return entry
    raise NextokError(f"{adapter} has {ADAPTER_CONFIG} but no {ADAPTER_ENTRIES[0]}; add that file.")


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


def is_gguf(path: Path) -> bool:
    """By its name, or by its first bytes, since some programs keep models under their hashes."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix.lower() == ".gguf" or file.read(len(GGUF_MAGIC)) == GGUF_MAGIC
    return False


def gguf_parts(path: Path) -> list[Path]:
    """The files of a model that may be split, given any one of them."""
    if not (split := _GGUF_PART.fullmatch(path.name)):
        return [path]
    stem, count, suffix = split.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}{suffix}") for n in range(int(count))]


def _is_plain(name: object) -> TypeGuard[str]:
    """Whether it is a file's name, with no folder."""
    if not isinstance(name, str) or not name.isprintable() or not name.strip("."):
        return False
    # Windows paths know both separators and drives, so this is the stricter test anywhere.
    return PureWindowsPath(name).name == name


def file_names(folder: Path) -> set[str]:
    """Leaves out links whose target has been deleted."""
    return {path.name for path in folder.glob("*") if path.is_file()}

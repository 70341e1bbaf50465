"""Which files make up a model, and whether they are still the same."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from nextok.checkpoints.checksums import file_checksum
from nextok.checkpoints.hub import is_folder, locate, text_files
from nextok.checkpoints.ngram_paths import ARRAYS, DESCRIPTION, ngram_path
from nextok.checkpoints.weights import find_entry, weight_files
from nextok.errors import NextokError


def model_files(name: str, revision: str | None = None) -> list[Path]:
    """The files that `load` reads, given the same arguments."""
    path = ngram_path(name) or locate(name, revision)
    if not path.is_dir():
        return [path]
    files = {*text_files(path), path / DESCRIPTION, path / ARRAYS}
    with suppress(NextokError):  # an n-gram model, or a fault that loading explains
        entry = find_entry(path)
        files |= {entry, *weight_files(entry)}
    return sorted(filter(Path.is_file, files))


def fingerprint(name: str, revision: str | None = None) -> str:
    """Equal for a model and its copies. It reads the files, unless a Hub commit names them."""
    if not ngram_path(name) and not is_folder(name):
        return locate(name, revision).name
    sums = " ".join(map(file_checksum, model_files(name)))
    return hashlib.sha256(sums.encode()).hexdigest()[:32]


def stamps(name: str) -> list[tuple[int, int]]:
    """What changes when a model on this disk is written to, at no cost in reading."""
    with suppress(OSError, NextokError):
        return [(each.st_size, each.st_mtime_ns) for each in map(os.stat, model_files(name))]
    return []

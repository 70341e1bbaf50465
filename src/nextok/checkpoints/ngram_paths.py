"""Tells an n-gram model from any other by its path, at no cost to the start-up of the others."""

import os
from pathlib import Path

from nextok.checkpoints.files import near_paths
from nextok.errors import NextokError

DESCRIPTION, ARRAYS = "ngram.json", "ngram.bin"
ARPA_ENDINGS = (".arpa", ".arpa.gz")


def ngram_path(name: str) -> Path | None:
    """The ARPA file or the folder of an n-gram model that a name stands for, if it does."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    named_so = name.lower().endswith((*ARPA_ENDINGS, ".lm", ".lm.gz"))
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        return path if _holds(path, DESCRIPTION) or _holds(path, ARRAYS) else None
    if os.path.isfile(path):  # noqa: PTH113
        if path.name in (DESCRIPTION, ARRAYS):
            return path.parent
        return path if named_so or not _holds(path.parent, "config.json") else None
    if named_so:
        raise NextokError(f"There is no file {name!r}; {near_paths(path) or 'check the path.'}")
    return None


def _holds(folder: Path, name: str) -> bool:
    return os.path.lexists(folder / name)

"""Opening a checkpoint's files, with a clear error for each way in which one can be broken."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

from nextok.errors import NextokError

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(path: Path) -> Iterator[BufferedReader]:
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


def read_json(path: Path) -> dict[str, Any]:
    with reading(path) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise damaged(path, f"it is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise damaged(path, "it does not hold a JSON object")
    return content


def near_paths(missing: Path) -> str | None:
    """Asks about what exists and is spelt like a path, in the first part of it that does not."""
    from difflib import get_close_matches

    with suppress(OSError, ValueError, StopIteration):
        parent = next(filter(Path.is_dir, missing.parents))
        wrong, *rest = missing.relative_to(parent).parts
        paths = {each.name.lower(): each.joinpath(*rest) for each in parent.iterdir()}
        close = get_close_matches(wrong.lower(), paths, n=10)
        if near := [str(paths[name]) for name in close if paths[name].exists()]:
            return f"did you mean {' or '.join(near[:3])}?"
    return None


def damaged(path: Path, reason: str) -> NextokError:
    return NextokError(f"{path} is damaged ({reason}); {_remedy(path)}.")


def truncated(path: Path) -> NextokError:
    return NextokError(f"{path} is truncated at {path.stat().st_size:,} bytes; {_remedy(path)}.")


def _remedy(path: Path) -> str:
    # The Hub's cache would link a deleted snapshot file to the same broken blob again.
    if path.is_symlink():
        return f"delete {path.resolve()} and download it again"
    return "delete it and download or copy it again"

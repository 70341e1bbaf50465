"""Puts a file or a folder in its place so that a kill or a full disk leaves the last whole one."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE


def replace_file(path: Path, text: str) -> None:
    new = partial_file(path)
    try:
        new.write_text(text, encoding="utf-8")
        _sync(new)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def partial_file(path: Path) -> Path:
    """What a kill during `replace_file` may leave behind."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def staging(path: Path, prefix: str) -> Iterator[Path]:
    """A free name on the same disk, at which to make what will replace `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(".partial", prefix, path.parent))
    try:
        yield folder / path.name
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_staging(path: Path, prefix: str) -> None:
    """Removes what a killed process has left."""
    for stale in path.parent.glob(f"{prefix}*.partial"):
        if not any(stale.glob("*.old")):  # which may be the only whole copy
            shutil.rmtree(stale, ignore_errors=True)


def sync_tree(path: Path) -> None:
    for each in [*path.rglob("*"), path]:
        _sync(each)


def put_in_place(new: Path, path: Path) -> None:
    """`new` is from `staging`, which deletes a folder that it replaces, and has been synced."""
    with suppress(OSError):  # what was private stays so
        shutil.copymode(path, new)
    if new.is_dir() and path.exists():
        _replace_folder(new, path)
    else:
        new.replace(path)
    _sync(path.parent)


def carry_additions(old: Path, new: Path) -> None:
    """Keep the files that only `old` has. A link keeps an open log file alive too."""

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    def replaced(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if (new / Path(folder).relative_to(old) / name).is_file()]

    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=replaced,
        copy_function=link,
        dirs_exist_ok=True,
    )


def _replace_folder(new: Path, old: Path) -> None:
    """Leaves the old folder beside where the new one was."""
    if sys.platform == "linux":  # which can exchange the two in one step
        import ctypes

        with suppress(AttributeError):  # an old C library
            exchange = ctypes.CDLL(None).renameat2
            if exchange(_CURRENT_FOLDER, bytes(new), _CURRENT_FOLDER, bytes(old), _EXCHANGE) == 0:
                return
    aside = new.with_name(f"{new.name}.old")
    try:
        old.rename(aside)
        new.rename(old)
    finally:
        if not old.exists():
            aside.rename(old)


def _sync(path: Path) -> None:
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # not every system can sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

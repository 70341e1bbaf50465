"""Puts a model in its place so that a kill or a full disk leaves the last whole one there."""

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nextok.errors import NextokError

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE


class Destination:
    """Checked when it is made, so that no work is spent on a model that cannot be saved."""

    def __init__(self, out: str, files: Sequence[str] | None, overwrite: bool) -> None:
        """`files` are those of the model's folder, or None if the model is one file.

        The first is one that no other kind of folder has.
        """
        self._name, self._files, self._overwrite = out, files, overwrite
        with self._reporting():
            self.path = Path(os.path.expanduser(out)).resolve()  # noqa: PTH111 (Path's may raise)
            self._check()
            ancestor = next(parent for parent in self.path.parents if parent.exists())
            Path(tempfile.mkdtemp(dir=ancestor, prefix=".")).rmdir()

    def spare(self, inputs: Sequence[str]) -> None:
        for name in inputs:
            with suppress(OSError, ValueError):  # one of the two is not there
                if self.path.is_file() and self.path.samefile(name):
                    raise NextokError(
                        f"{self._name} is also an input, and would be lost; choose another path "
                        "for the model."
                    )

    def save(self, write: Callable[[Path], None]) -> None:
        """`write` makes the file that it is given, or fills the empty folder."""
        with self._reporting():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            staging = Path(tempfile.mkdtemp(".partial", ".nextok-", self.path.parent))
            try:
                new = staging / self.path.name
                if self._files is not None:
                    new.mkdir()
                write(new)
                for path in [*new.glob("*"), new]:
                    _sync(path)
                self._check()  # something may have appeared there meanwhile
                with suppress(OSError):  # what was private stays so
                    shutil.copymode(self.path, new)
                if self._files is None or not self.path.exists():
                    new.replace(self.path)
                else:
                    _replace_folder(new, self.path)
                _sync(self.path.parent)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _check(self) -> None:
        path, name = self.path, self._name
        if not path.exists():
            return
        if self._files is None and not path.is_file():
            raise NextokError(f"{name} is not a regular file; choose another path for the model.")
        if self._files is not None:
            if not path.is_dir():
                raise NextokError(
                    f"{name} is a file, and this model is a folder; choose another path."
                )
            present = sorted(entry.name for entry in path.iterdir())
            own = self._files if self._files[0] in present else ()
            if others := [each for each in present if each not in own or (path / each).is_dir()]:
                raise NextokError(
                    f"{name} holds {others[0]}, which belongs to no such model and would be "
                    "lost; choose a new or empty folder."
                )
            if path.samefile(os.curdir):
                raise NextokError(f"{name} is the current folder; name a new folder for the model.")
            if not present:
                return
        elif not path.stat().st_size:
            return
        if not self._overwrite:
            raise NextokError(
                f"{name} exists already; choose another path, or replace it with --overwrite "
                "(overwrite=True in Python)."
            )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError) as error:  # the last two are for bad paths
            cause = getattr(error, "strerror", None) or error
            raise NextokError(
                f"Cannot save the model at {self._name} ({cause}); choose a place that you may "
                "write to and that has room."
            ) from error


def _replace_folder(new: Path, old: Path) -> None:
    """Leaves the old folder beside where the new one was."""
    if sys.platform == "linux":  # which can exchange the two in one step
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

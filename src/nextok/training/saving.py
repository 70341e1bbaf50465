"""Puts a model in its place so that a kill or a full disk leaves the last whole one there."""

import ctypes
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nextok.checkpoints import ngrams
from nextok.errors import NextokError

RUN_RECORD = "training/run.json"  # in a neural model's folder
_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE


class Destination:
    """Checked when it is made, so that no work is spent on a model that cannot be saved."""

    def __init__(self, out: str, is_folder: bool, overwrite: bool, resume: bool = False) -> None:
        self.name, self._is_folder, self._overwrite = out, is_folder, overwrite
        with self.reporting():
            self.path = Path(os.path.expanduser(out)).resolve()  # noqa: PTH111 (Path's may raise)
            self.resumed = resume and (self.path / RUN_RECORD).exists()
            self._ours = self.resumed  # whether what is there is an earlier save of this run
            if resume and not self.resumed and (self.path / "config.json").exists():
                raise NextokError(
                    f"{out} holds a model without {RUN_RECORD}, so there is no run to resume; go "
                    "on from the model with --from, into another folder."
                )
            self._check()
            ancestor = next(parent for parent in self.path.parents if parent.exists())
            Path(tempfile.mkdtemp(dir=ancestor, prefix=".")).rmdir()
            # Of the hidden folders that hold work in progress beside the model.
            self._prefix = f".nextok-{hashlib.sha256(bytes(self.path)).hexdigest()[:12]}-"

    @contextmanager
    def scratch(self, rank: int) -> Iterator[Path]:
        """An empty folder on the model's disk. What a killed run has left is cleared away."""
        from filelock import FileLock, Timeout

        with self.reporting():
            folder = self.path.with_name(f"{self._prefix}{rank}")
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / "lock")
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise NextokError(
                    f"Another run is training into {self.name}; choose another path."
                ) from None
            for stale in folder / "corpus", *folder.parent.glob(f"{self._prefix}*.partial"):
                if not any(stale.glob("*.old")):  # which may be the only whole model
                    shutil.rmtree(stale, ignore_errors=True)
            (folder / "corpus").mkdir()
        try:
            yield folder / "corpus"
        finally:
            lock.release()
            shutil.rmtree(folder, ignore_errors=True)

    def spare(self, inputs: Sequence[str]) -> None:
        for name in inputs:
            with suppress(OSError, ValueError):  # one of the two is not there
                if self.path.is_file() and self.path.samefile(name):
                    raise NextokError(
                        f"{self.name} is also an input, and would be lost; choose another path "
                        "for the model."
                    )

    def save(self, write: Callable[[Path], None]) -> None:
        """`write` makes the file that it is given, or fills the empty folder."""
        with self.reporting():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            staging = Path(tempfile.mkdtemp(".partial", self._prefix, self.path.parent))
            try:
                new = staging / self.path.name
                if self._is_folder:
                    new.mkdir()
                write(new)
                for path in [*new.rglob("*"), new]:
                    _sync(path)
                self._check()  # something may have appeared there meanwhile
                if self._ours and self.path.is_dir():
                    _carry_additions(self.path, new)
                with suppress(OSError):  # what was private stays so
                    shutil.copymode(self.path, new)
                if not self._is_folder or not self.path.exists():
                    new.replace(self.path)
                else:
                    _replace_folder(new, self.path)
                _sync(self.path.parent)
                self._ours = True
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _check(self) -> None:
        path, name = self.path, self.name
        if not path.exists():
            return
        if not self._is_folder and not path.is_file():
            raise NextokError(f"{name} is not a regular file; choose another path for the model.")
        if self._is_folder:
            if not path.is_dir():
                raise NextokError(
                    f"{name} is a file, and this model is a folder; choose another path."
                )
            if path.samefile(os.curdir):
                raise NextokError(f"{name} is the current folder; name a new folder for the model.")
            if os.path.ismount(path):  # which cannot be renamed
                raise NextokError(f"{name} is a mount point; name a new folder inside it.")
            if self._ours:
                return
            present, own = sorted(entry.name for entry in path.iterdir()), _model_files(path)
            if others := [each for each in present if each not in own]:
                raise NextokError(
                    f"{name} holds {others[0]}, which belongs to no such model and would be "
                    "lost; choose a new or empty folder."
                )
            if not present:
                return
        elif not path.stat().st_size:
            return
        if not self._overwrite:
            resume = "go on with --resume, " if (path / RUN_RECORD).exists() else ""
            raise NextokError(
                f"{name} exists already; choose another path, {resume}or replace it with "
                "--overwrite (overwrite=True in Python)."
            )

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError) as error:  # the last two are for bad paths
            cause = getattr(error, "strerror", None) or error
            raise NextokError(
                f"Cannot save the model at {self.name} ({cause}); choose a place that you may "
                "write to and that has room."
            ) from error


def replace_file(path: Path, text: str) -> None:
    new = path.with_name(f".{path.name}.partial")
    try:
        new.write_text(text, encoding="utf-8")
        _sync(new)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)


def _model_files(folder: Path) -> Collection[str]:
    """The entries of a folder that training put there."""
    if (folder / ngrams.FILES[0]).exists():
        return [name for name in ngrams.FILES if not (folder / name).is_dir()]
    with suppress(OSError, ValueError, KeyError, TypeError):
        return set(json.loads((folder / RUN_RECORD).read_bytes())["files"])
    return ()


def _carry_additions(old: Path, new: Path) -> None:
    """Keep what the user has put in a run's folder. A link keeps an open log file alive too."""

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

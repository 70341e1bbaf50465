"""What may be replaced at `out`, and what a killed run leaves beside it."""

import json
import os
import shutil
from pathlib import Path

import pytest

from nextok import NextokError
from nextok.training.saving import RUN_RECORD, Destination

posix = pytest.mark.skipif(os.name != "posix", reason="links and pipes")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def destination(out="model", is_folder=True, overwrite=False, resume=False):
    return Destination(out, is_folder, overwrite, resume)


def write_run(folder):
    (folder / "training").mkdir()
    (folder / "config.json").write_text("{}")
    (folder / RUN_RECORD).write_text(json.dumps({"files": ["config.json"]}))


def test_an_empty_folder_or_file_is_taken_without_asking():
    Path("model").mkdir(), Path("model.arpa").touch()
    destination().save(write_run)
    destination("model.arpa", is_folder=False).save(lambda path: path.write_text("new"))
    assert (Path("model", RUN_RECORD).is_file(), Path("model.arpa").read_text()) == (True, "new")


@pytest.mark.parametrize(
    ("name", "message"), [("notes.txt", "would be lost"), ("config.json", "no run to resume")]
)
def test_resuming_claims_no_folder_without_a_run(name, message):
    Path("model").mkdir(), Path("model", name).write_text("mine")
    with pytest.raises(NextokError, match=message):
        destination(resume=True)


def test_what_appears_during_training_is_not_replaced():
    ours = destination()
    destination().save(write_run)
    with pytest.raises(NextokError, match="exists already"):
        ours.save(lambda folder: (folder / "ours").touch())
    assert not list(Path().rglob("ours"))


def test_a_place_that_cannot_be_written_is_refused_before_the_work():
    Path("file").touch()
    with pytest.raises(NextokError, match="Cannot save"):
        destination("file/deep/model")


def test_a_mount_point_is_refused(monkeypatch):
    Path("model").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "model")
    with pytest.raises(NextokError, match="is a mount point"):
        destination()


@posix
@pytest.mark.parametrize("make", ["mkdir", "mkfifo"])
def test_only_a_regular_file_is_replaced_by_a_file(make):
    getattr(os, make)("model.arpa")
    with pytest.raises(NextokError, match="not a regular file"):
        destination("model.arpa", is_folder=False, overwrite=True)


@posix
def test_a_link_to_the_folder_stays_a_link():
    Path("disk").mkdir(), Path("model").symlink_to("disk")
    destination().save(write_run)
    assert Path("model").is_symlink() and Path("disk", RUN_RECORD).is_file()


@posix
def test_a_link_inside_the_folder_is_the_users():
    destination().save(write_run)
    Path("model/training").symlink_to(Path(shutil.move("model/training", "elsewhere")).absolute())
    with pytest.raises(NextokError, match="holds training, which"):
        destination(overwrite=True)


def test_the_next_run_clears_what_a_killed_one_left_and_nothing_of_another_model():
    with destination().scratch(0) as scratch:
        staged = scratch.parent.with_name(f"{scratch.parent.name}x.partial")
    scratch.mkdir(parents=True), (scratch / "corpus.ids").touch(), staged.mkdir()
    with destination("other").scratch(0):
        assert staged.exists()
        with destination().scratch(0) as again:
            assert (again, list(again.iterdir()), staged.exists()) == (scratch, [], False)
    assert not list(Path().iterdir())

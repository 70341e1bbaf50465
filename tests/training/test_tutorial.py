import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nextok.cli.main import main
from nextok.loading import DEFAULT_MODEL

DOCS = Path(__file__).parents[2] / "docs"
needs_shell = pytest.mark.skipif(
    sys.platform == "win32", reason="the tutorial is for a POSIX shell"
)


def blocks(page):
    return re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def test_both_languages_have_the_same_commands():
    assert blocks("tutorial.zh.md") == blocks("tutorial.md")


def follow(block, capsys, steps):
    """What its last command prints."""
    if not block.startswith("nextok"):
        script = block.replace("python ", f"{shlex.quote(sys.executable)} ")
        return subprocess.run(["sh", "-ec", script], check=True, capture_output=True).stdout
    for line in re.sub(r"--minutes \d+", f"--steps {steps} --threads 1", block).splitlines():
        capsys.readouterr()
        assert main(shlex.split(line)[1:]) == 0, line
    return capsys.readouterr().out


@needs_shell
def test_the_tutorial_runs_with_steps_for_its_minutes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    *_, last = (follow(block, capsys, 150) for block in blocks("tutorial.md")[1:-4])
    ranking = re.findall(r"runs/(\w+)", last)
    assert sorted(ranking[:2]) == ["gpt", "lstm"] and ranking[2:] == ["bigram"]


@needs_shell
def test_its_adapter_learns_on_a_tiny_model(tmp_path, monkeypatch, capsys, tiny_folder):
    monkeypatch.chdir(tmp_path)
    Path("runs/multi30k").mkdir(parents=True)
    for name in "train", "val", "test_2016_flickr":
        Path(f"runs/multi30k/{name}.de").write_text("die Katze\n" * 4)
        Path(f"runs/multi30k/{name}.en").write_text("the cat sat on the mat\n" * 4)
    own = (each.replace(DEFAULT_MODEL, str(tiny_folder("llama"))) for each in blocks("tutorial.md"))
    *_, scores = (follow(block, capsys, 60) for block in list(own)[-3:])
    before, after = map(float, scores.split())
    assert before < 10 < 90 < after

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nextok.cli.main import main

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    return re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def test_both_languages_have_the_same_commands():
    assert blocks("tutorial.zh.md") == blocks("tutorial.md")


@pytest.mark.skipif(sys.platform == "win32", reason="the tutorial is for a POSIX shell")
def test_the_tutorial_runs_with_steps_for_its_minutes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for block in blocks("tutorial.md")[1:]:  # the first installs
        if not block.startswith("nextok"):
            script = block.replace("python ", f"{shlex.quote(sys.executable)} ")
            subprocess.run(["sh", "-ec", script], check=True)
            continue
        for line in re.sub(r"--minutes \d+", "--steps 150 --threads 1", block).splitlines():
            capsys.readouterr()
            assert main(shlex.split(line)[1:]) == 0, line
    ranking = re.findall(r"runs/(\w+)", capsys.readouterr().out)
    assert sorted(ranking[:2]) == ["gpt", "lstm"] and ranking[2:] == ["bigram"]

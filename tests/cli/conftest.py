import io
import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from nextok.cli.main import main


def _not_json(constant):
    raise AssertionError(f"{constant} is not strict JSON")


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.status == 0, self.err
        return self.out.split("\n")[:-1]

    @property
    def objects(self):
        return [json.loads(line, parse_constant=_not_json) for line in self.lines]

    @property
    def refusal(self):
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self
        return self.err


@pytest.fixture(autouse=True)
def _offline_in_a_scratch_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys, monkeypatch, tiny_folder):
    """Runs a command in this process. `model` names a tiny layout."""

    def run(*words, model="llama", stdin=""):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        chosen = ["-m", tiny_folder(model), "--threads", 1] if model else []
        capsys.readouterr()
        status = main([str(word) for word in (*words[:1], *chosen, *words[1:])])
        return Run(status, *capsys.readouterr())

    return run


@pytest.fixture
def spawn(tiny_folder):
    """Starts a command in a process of its own, with pipes unless told otherwise."""
    processes = []

    def start(command, *words, model="llama", env=None, python=(), **streams):
        line = [sys.executable, *python, "-m", "nextok", command, "-m", tiny_folder(model)]
        line += ["--threads", "1", *(str(w) if isinstance(w, int) else w for w in words)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(subprocess.Popen(line, env=os.environ | (env or {}), **pipes | streams))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()

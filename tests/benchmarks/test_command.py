import sys

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import conversion


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The command, with no data sets."""

    def run(*arguments):
        monkeypatch.setattr(conversion, "CACHE", tmp_path)
        monkeypatch.setattr(sys, "argv", ["benchmarks", "--data", f"{tmp_path}/absent", *arguments])
        return command.main(), *capsys.readouterr()

    return run


def test_without_a_gpu_its_cases_stop_with_one_sentence(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, err = run("gpu")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "need an NVIDIA GPU" in err


def test_all_is_everything_but_the_gpus_cases():
    everything, on_gpu = (set(command.CHOICES[name]) for name in ("all", "gpu"))
    assert on_gpu == {case for case, name in command.NAMES.items() if name.startswith("gpu-")}
    assert everything == command.NAMES.keys() - on_gpu


def test_a_rehearsal_says_so_judges_nothing_and_outlives_a_failed_case(run):
    status, out, err = run("gpu-multi30k", "gpu-sampling", "--rehearse", "--pairs", "1")
    assert status == 1
    assert "gpu-multi30k failed" in err
    assert "rehearsal on the CPU" in out
    work, *_, target = out.splitlines()[-1].split("|")[1:-1]
    assert "top-p 0.9" in work
    assert not target.strip()

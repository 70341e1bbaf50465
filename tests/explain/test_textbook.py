"""The textbook example, with little training."""

import runpy
import sys
from pathlib import Path

import nextok

EXAMPLE = Path(__file__).parents[2] / "examples" / "textbook.py"


def test_two_tokens_become_a_distribution(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["textbook", "--out", str(tmp_path / "model"), "--steps", "5"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    out = capsys.readouterr().out
    tokenizer = nextok.load(tmp_path / "model").tokenizer
    assert [tokenizer.label(token) for token in tokenizer.encode("我喜欢")] == ["我", "喜欢"]
    shapes = ["[2]", "[2 x 256]", "[2 x 2]", "1.00 masked", "[2 x 1024]", "[1 x 860]", "我喜欢 + "]
    places = [out.index(shape) for shape in shapes]
    assert places == sorted(places)
    assert "喜欢" in (tmp_path / "model.html").read_text(encoding="utf-8")

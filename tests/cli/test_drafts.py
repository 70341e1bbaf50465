"""--draft and --no-speculate, and the tokens a step that a command reports."""

import re
from pathlib import Path

import pytest

from nextok.decoding import speculation

WORDS = "--max-new-tokens", "40", "--min-new-tokens", "40"


@pytest.mark.parametrize("source", [["the cat"], ["--input", "in.txt"]])
def test_a_draft_model_changes_only_the_tokens_a_step(source, cli, tiny_folder, monkeypatch):
    monkeypatch.setattr(speculation, "perf_counter", lambda: 0.0)  # so the prior costs hold
    Path("in.txt").write_text("the cat\n")
    plain = cli("generate", *source, *WORDS, "--no-speculate")
    drafted = cli("generate", *source, *WORDS, "--draft", str(tiny_folder("llama")))
    assert drafted.out == plain.out != ""
    assert "1.00 tokens a step" in plain.err
    assert float(re.search(r"([\d.]+) tokens a step", drafted.err)[1]) > 1.3

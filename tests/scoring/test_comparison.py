"""Bits per character must mean the same for an n-gram, a recurrent model and a Transformer."""

import json
import math

import pytest
import specs

import nextok
from nextok.checkpoints.writer import write_checkpoint
from nextok.cli.main import main

TEXT = "the quick fox,\n\n我住在北京.\nit jumps over lazy dogs. " * 3 + "end"
NEURAL = {"lstm": specs.recurrent(), "gpt": specs.qwen3(), "classic": specs.classic()}


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    """The neural models find every token equally likely, so each costs log2(VOCAB) bits."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_bytes(f"{TEXT}\n".replace("\n", "\r\n").encode())
    nextok.train("text.txt", arch="ngram", out="ngram", order=2, tokenizer="char")
    for name, spec in NEURAL.items():
        zeros = {key: 0 * values for key, values in specs.save(tmp_path / name, spec).items()}
        write_checkpoint(tmp_path / name, spec, zeros, {"bos_token_id": 1})

    def run(*flags):
        capsys.readouterr()
        models = [word for name in [*NEURAL, "ngram"] for word in ("-m", name)]
        assert main(["score", *models, "--input", "text.txt", "--json", *flags]) == 0
        out = capsys.readouterr().out
        rows = {row["model"]: row for row in map(json.loads, out.splitlines())}
        for row in map(rows.get, NEURAL):
            assert row["perplexity"] == pytest.approx(specs.VOCAB)
            assert row["bits_per_char"] == pytest.approx(math.log2(specs.VOCAB))
        return rows

    return run


def characters(row):
    return round(-row["logprob"] / math.log(2) / row["bits_per_char"])


@pytest.mark.parametrize("flags", [[], ["--no-bos"], ["--window", "16", "--stride", "4"]], ids=str)
def test_every_model_pays_for_every_line_feed_of_a_file(flags, compare):
    rows = compare(*flags)
    ngram = rows.pop("ngram")
    assert (ngram["count"], characters(ngram)) == (len(TEXT) + 1, len(TEXT))
    assert {row["count"] for row in rows.values()} == {len(TEXT) - ("--no-bos" in flags)}


def test_every_model_pays_for_the_same_part_of_a_line(compare):
    rows = compare("--lines")
    expected = len(TEXT.replace("\n", ""))
    assert {(row["count"], characters(row)) for row in rows.values()} == {(expected, expected)}

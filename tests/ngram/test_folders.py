"""Model folders: old ones, moved ones and damaged ones."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ngram.reference import SAM, estimate

import nextok
from nextok import NextokError, _ngram

# Trigram models of SAM, as releases saved them. They must open for ever: never remake them.
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURES / "ngram-v1-word", tmp_path / "moved")


@pytest.mark.parametrize("name", ["word", "char", "bpe", "word-checksums"])
def test_format_version_1_opens_whole(name):
    model, kind = nextok.load(FIXTURES / f"ngram-v1-{name}"), name.partition("-")[0]
    words = model.tokenizer.tokens
    sentences = [[words[token] for token in model.tokenizer.encode(line)[1:]] for line in SAM]
    start = {"word": "I am Sam", "char": "I   a m", "bpe": "I Ġam Ġ Sam"}[kind]
    assert " ".join(sentences[0]).startswith(start)
    p = estimate(sentences, 3, vocabulary=words)
    for line, sentence in zip(SAM, sentences, strict=True):  # these reach every n-gram
        for length, row in enumerate(model.logits(line)):
            history = ("<s>", *sentence[:length])
            expected = [-math.inf if w == "<s>" else math.log(p(w, history)) for w in words]
            np.testing.assert_allclose(row, expected, atol=1e-5)


def test_arrays_without_a_checksum_are_checked_as_they_are_used(folder):
    size = (folder / "ngram.bin").stat().st_size
    (folder / "ngram.bin").write_bytes(b"\xff" * size)
    model = nextok.load(folder)
    for call in model.score, model.generate, model.logits, lambda text: model.score(text, "I"):
        with pytest.raises(NextokError, match="damaged"):
            call(" am")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ngram.bin", lambda data: data[:-4], "truncated"),
        ("ngram.bin", lambda data: data + b"1234", "longer than"),
        ("ngram.json", lambda data: data[:-5], "not valid JSON"),
        ("ngram.json", lambda data: data.replace(b": 1,", b": 2,"), "version 2.* upgrade"),
        ("ngram.json", lambda data: data.replace(b"[13", b"[14"), "14 unigrams for 13 tokens"),
        ("ngram.json", lambda data: data.replace(b"[13", b"[-1"), "lacks"),
        ("ngram.json", lambda data: data.replace(b"]", b", 4000000000]"), "truncated"),
        ("tokenizer.json", lambda data: data.replace(b'"I":3', b'"I":4'), "gaps or repeats"),
        ("tokenizer.json", lambda data: data.replace(b'"</s>":2', b'"x":2'), "does not begin"),
        (
            "tokenizer.json",
            lambda data: data.replace(b'"I"', b'"\\ud800"'),
            r"tokenizer\.json is damaged",
        ),
        ("tokenizer.json", lambda data: json.dumps([]).encode(), r"tokenizer\.json is damaged"),
        ("tokenizer_config.json", lambda data: b"{}", r"config\.json .* no kind of tokenizer"),
    ],
)
def test_damaged_files_are_named(name, change, message, folder):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(NextokError, match=message):
        nextok.load(folder)


@pytest.mark.parametrize("name", ["ngram.bin", "tokenizer.json"])
def test_a_flipped_bit_fails_its_checksum(name, tmp_path):
    folder = shutil.copytree(FIXTURES / "ngram-v1-word-checksums", tmp_path / "model")
    data = bytearray((folder / name).read_bytes())
    data[data.index(b"eggs") if name == "tokenizer.json" else -1] ^= 1
    (folder / name).write_bytes(data)
    with pytest.raises(NextokError, match=f"{name} .*checksum"):
        nextok.load(folder)


def test_a_model_in_use_outlives_its_file(folder):
    script = """
import os, sys, nextok
model = nextok.load(sys.argv[1])
before = model.score("I am Sam")
os.truncate(sys.argv[1] + "/ngram.bin", 0)
assert model.score("I am Sam") == before
"""
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == 0


def test_missing_files_are_named(folder):
    for path in list(folder.iterdir()):
        path.rename(aside := folder.parent / "aside")
        with pytest.raises(NextokError, match=path.name):
            nextok.load(folder)
        aside.rename(path)


def test_any_content_gives_a_result_or_is_called_damaged(folder):
    """This folder has no checksums. Each word of its arrays is overwritten in turn."""
    intact, random = np.fromfile(folder / "ngram.bin", "<u4"), np.random.default_rng(0)

    def outcome(values):
        values.tofile(folder / "ngram.bin")
        model = nextok.load(folder)
        try:
            scores = [model.score(line).logprob for line in SAM]
            figures = np.concatenate([scores, *(model.logits(line).ravel() for line in SAM)])
        except NextokError as error:
            assert "damaged" in str(error)
            return None
        assert not np.isnan(figures).any()
        return figures.tolist()

    expected, outcomes = outcome(intact), []
    for index in range(len(intact)):
        values = intact.copy()
        values[index] = random.integers(31 if index % 2 else 2**32)  # a likely index, or any bits
        outcomes.append(outcome(values))
    refused, unchanged = outcomes.count(None), outcomes.count(expected)
    assert expected is not None and 0 < refused < len(intact) / 2
    assert refused + unchanged < len(intact)


def test_the_native_boundary_checks_its_arguments(model):
    trie, ids, floats = model._runtime.engine._trie, np.zeros(3, np.uint32), np.zeros(3, np.float32)
    vocabulary = _ngram.Vocabulary(["a"])
    for call in [
        lambda: _ngram.Trie([]),
        lambda: _ngram.Trie([(ids, ids, floats, floats)]),
        lambda: _ngram.Vocabulary(["a", "a"]),
        lambda: trie.score([10**6]),
        lambda: trie.predict([0], floats),
        lambda: trie.predict([10**6], np.zeros(model.tokenizer.size, np.float32)),
        lambda: trie.find(np.zeros((1, 9), np.uint32)),
        lambda: trie.score_sentences(ids, np.array([4]), True, True),
        lambda: trie.score_sentences(ids, np.array([2, 1]), True, True),
        lambda: _ngram.parse_entries(b"0", 0, vocabulary, 1),
        lambda: _ngram.format_entries(vocabulary, ids[:, None] + 1, floats, floats),
        lambda: _ngram.format_entries(vocabulary, ids[:2, None], floats, floats),
    ]:
        with pytest.raises(ValueError):
            call()


def test_settings_that_do_not_apply(folder, caplog, tmp_path):
    with pytest.raises(NextokError, match="no revisions"):
        nextok.load(folder, revision="main")
    with pytest.raises(NextokError, match="Only an ARPA file takes tokenizer"):
        nextok.load(tmp_path, tokenizer="char")
    assert nextok.load(folder, precision="int8").score("I") == nextok.load(folder).score("I")
    assert "only full precision" in caplog.text

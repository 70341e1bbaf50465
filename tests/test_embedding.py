"""Pooled vectors, against sentence-transformers, and `nextok embed`."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import nextok
from nextok import NextokError
from nextok.cli.main import main

TEXTS = ["The quick brown fox", "北京是中国的首都。", "a", "the cat sat on the mat " * 9, " Paris "]
PIPELINES = {
    "mean": ("bert-bare", {}, {}),
    "joined": ("roberta", {"pooling_mode": ["cls", "max", "mean_sqrt_len_tokens"]}, {}),
    "last": ("qwen3", {"pooling_mode": "lasttoken"}, {"default_prompt_name": "query"}),
    "without the prompt": (
        "distilbert",
        {"pooling_mode": "weightedmean", "include_prompt": False},
        {"default_prompt_name": "query"},
    ),
}


def saved(folder, source, pooling, settings):
    torch.manual_seed(0)
    first = modules.Transformer(str(source), max_seq_length=30)
    first.modality_config.pop("message", None)
    pooled = modules.Pooling(40, **pooling)
    dense = modules.Dense(pooled.get_embedding_dimension(), 12)
    steps = [first, pooled, dense, modules.Normalize()]
    SentenceTransformer(modules=steps, prompts={"query": "what is: "}, **settings).save(str(folder))
    return folder


@pytest.fixture(scope="module")
def folder(tiny_folder, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("embedder"), tiny_folder("bert-bare"), {}, {})


@pytest.mark.parametrize("name", PIPELINES)
def test_auto_runs_the_checkpoints_modules(name, tiny_folder, tmp_path):
    layout, *settings = PIPELINES[name]
    saved(tmp_path, tiny_folder(layout), *settings)
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    assert_allclose(nextok.load(tmp_path).embed(TEXTS, pooling="auto"), expected, atol=1e-5)


def test_the_earlier_spellings(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    listed = json.loads((tmp_path / "modules.json").read_bytes())
    for each in listed:
        each["type"] = f"sentence_transformers.models.{each['type'].rpartition('.')[2]}"
    tiny.write_json(tmp_path / "modules.json", listed)
    tiny.write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 9})
    switches = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    tiny.write_json(
        tmp_path / "1_Pooling/config.json", {"word_embedding_dimension": 40, **switches}
    )
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS)
    assert_allclose(nextok.load(tmp_path).embed(TEXTS, pooling="auto"), expected, atol=1e-5)

    tiny.write_json(tmp_path / "modules.json", [*listed, {"type": "own.Module", "path": "x"}])
    with pytest.raises(NextokError, match=r'lists .*own\.Module.* pooling="mean"'):
        nextok.load(tmp_path).embed(TEXTS, pooling="auto")


@pytest.mark.hub
def test_a_real_model_equals_sentence_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [*TEXTS, "", "long " * 400]
    expected = SentenceTransformer(name).encode(texts)
    assert_allclose(nextok.load(name).embed(texts, pooling="auto"), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["bert-bare", "gpt2", "t5", "lfm2", "phi3-longrope"])
def test_a_named_pooling_is_of_each_texts_own_vectors(name, tiny_model):
    model, texts = tiny_model(name), TEXTS * 9
    hidden = [model.embed(text) for text in texts]
    for pooling, pool in (
        ("mean", lambda x: x.mean(0)),
        ("cls", lambda x: x[0]),
        ("last", lambda x: x[-1]),
    ):
        assert_array_equal(model.embed(iter(texts), pooling=pooling), [*map(pool, hidden)])
    assert_array_equal(model.embed(texts[0], pooling="auto"), hidden[0].mean(0))
    assert_allclose(
        np.linalg.norm(model.embed(texts, pooling="cls", normalize=True), axis=1), 1, 1e-6
    )


def test_options_and_errors(folder, caplog):
    model = nextok.load(folder)
    loose = model.embed(TEXTS, pooling="auto", normalize=False)
    assert_allclose(
        loose / np.linalg.norm(loose, axis=1)[:, None],
        model.embed(TEXTS, pooling="auto"),
        atol=1e-6,
    )
    assert "Truncated the text from 56 tokens to 30" in caplog.text
    assert model.embed([], pooling="auto").shape == (0, loose.shape[1])
    for options, message in [
        ({"pooling": "auto", "truncate": False}, "Text 3: The text has 56 tokens"),
        ({"pooling": "max"}, "pooling must be 'auto'"),
        ({"normalize": True}, 'pooling="auto"'),
    ]:
        with pytest.raises(NextokError, match=message):
            model.embed(TEXTS, **options)


def test_the_command(folder, tmp_path, capsys):
    expected = nextok.load(folder).embed(TEXTS, pooling="auto")
    lines = [json.dumps({"text": text}) for text in TEXTS]
    (texts := tmp_path / "texts.jsonl").write_text("\n".join(['{"text": [-1]}', *lines, "{"]))
    command, array = ["embed", "-m", str(folder)], tmp_path / "vectors.npy"
    assert main([*command, TEXTS[1]]) == 0
    assert_array_equal(np.float32(json.loads(capsys.readouterr().out)), expected[1])

    np.save(array, np.ones(2))
    command += ["-i", str(texts), "--column", "text"]
    assert main([*command, "-o", str(array)]) == 2
    assert np.load(array).tolist() == [1, 1]
    assert main([*command, "-o", str(array), "--on-error", "skip"]) == 0
    assert_array_equal(np.load(array), np.pad(expected, [(1, 1), (0, 0)], constant_values=np.nan))
    assert main([*command, "-o", str(tmp_path / "vectors.jsonl"), "--on-error", "skip"]) == 0
    rows = [*map(json.loads, (tmp_path / "vectors.jsonl").read_text("utf-8").splitlines())][1:-1]
    assert [row["text"] for row in rows] == TEXTS
    assert_array_equal(np.float32([row["embedding"] for row in rows]), expected)

"""int4: its calibration, and a cache that can cost time but never change a result."""

import os
import pickle
import random
import shutil

import numpy as np
import pytest
import specs
from toy import ordinary_ids

import nextok
from nextok.checkpoints.writer import write_checkpoint
from nextok.cli.main import main
from nextok.engines.cpu import calibration, int4
from nextok.engines.cpu.weights import Weights

IDS = ordinary_ids(30)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEXTOK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(altered):
    return altered("llama")


def logits(folder, precision="int4", **settings):
    return nextok.load(folder, precision=precision, **settings).logits(IDS)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def forbid_quantising(monkeypatch):
    monkeypatch.setattr(calibration, "calibrate", pytest.fail)
    monkeypatch.setattr(Weights, "loading", pytest.fail)


@pytest.mark.parametrize("name", ["gpt2", "llama-bfloat16", "qwen3", "t5", "marian", "bert"])
def test_every_kind_of_transformer_stays_near(name, tiny_folder):
    full, int8, four = (logits(tiny_folder(name), each) for each in ("full", "int8", "int4"))
    assert error(int8, full) < error(four, full) < 0.6  # unrelated logits give 1.4


def test_an_encoder_and_an_lstm_stay_near(tiny_folder, tmp_path):
    specs.save(tmp_path / "lstm", specs.recurrent())
    for folder in tiny_folder("bert-bare"), tmp_path / "lstm":
        full, four = (nextok.load(folder, precision=p).embed([5, 6, 7]) for p in ("full", "int4"))
        assert 0 < error(four, full) < 0.2


def test_calibration_protects_the_weights_of_large_inputs(tmp_path, monkeypatch):
    spec = specs.qwen3()
    tensors = specs.save(tmp_path / "model", spec)
    for name in tensors:  # the same function, with a few inputs a hundred times the rest
        if name.endswith(("attention.norm.weight", "feed_forward.norm.weight")):
            tensors[name][:2] *= 100
        elif name.split(".")[-2:-1] in (["query"], ["key"], ["value"], ["gate"], ["up"]):
            tensors[name][:, :2] /= 100
    write_checkpoint(tmp_path / "model", spec, tensors, {})

    def logits(precision):
        return nextok.load(tmp_path / "model", precision=precision).logits(range(5, 30))

    calibrated = error(logits("int4"), logits("full"))
    monkeypatch.setenv("NEXTOK_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(calibration, "calibrate", lambda *_: {})
    assert calibrated < error(logits("int4"), logits("full")) / 3


def test_the_second_load_reads_the_cache(folder, cache, monkeypatch):
    model = nextok.load(folder, precision="int4", threads=1)
    assert [path.stat().st_mode & 0o077 for path in (cache, *cache.iterdir())] == [0, 0]
    forbid_quantising(monkeypatch)
    assert np.array_equal(logits(folder, threads=3), model.logits(IDS))
    assert np.array_equal(pickle.loads(pickle.dumps(model)).logits(IDS), model.logits(IDS))


def test_quantising_is_repeatable_on_any_threads(folder, cache):
    expected = logits(folder, threads=1)
    shutil.rmtree(cache)
    assert np.array_equal(logits(folder, threads=3), expected)


def test_a_damaged_cache_is_made_again(folder):
    expected, chance = logits(folder), random.Random(0)
    path = int4.cache_file(folder)
    whole = path.read_bytes()
    header = whole.index(b"\n", 12)
    damaged = [b"", b"0\n\n", b"not a cache", whole[: header // 2], whole[:header], whole[:-1]]
    damaged.append(whole[:-8192] + whole[-4096:] + whole[-8192:-4096])  # two pages swapped
    damaged.append(whole[:-16] + whole[-8:] + whole[-16:-8])  # two words, which a sum would miss
    for place in 0, header, *chance.sample(range(header), 4), *chance.sample(range(len(whole)), 8):
        damaged.append(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
    for content in damaged:
        path.write_bytes(content)
        assert np.array_equal(logits(folder), expected)
        assert path.read_bytes() == whole


def test_other_weights_of_the_same_size_and_date_are_quantised_anew(folder):
    before, weights = logits(folder), folder / "model.safetensors"
    status, content = weights.stat(), weights.read_bytes()
    weights.write_bytes(content[:-4000] + bytes(4000))
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = logits(folder)
    assert not np.array_equal(after, before)
    assert np.array_equal(after, logits(shutil.copytree(folder, folder.with_name("copy"))))


def test_an_unwritable_cache_costs_only_time(folder, cache, caplog):
    expected = logits(folder)
    shutil.rmtree(cache)
    cache.write_text("in the way")
    assert np.array_equal(logits(folder), expected)
    assert "set NEXTOK_CACHE" in caplog.text


def test_the_cache_of_a_deleted_model_goes(altered, cache):
    kept, deleted, new = (altered("llama") for _ in range(3))
    logits(kept), logits(deleted)
    shutil.rmtree(deleted)
    logits(new)
    assert set(cache.iterdir()) == {int4.cache_file(kept), int4.cache_file(new)}


def test_weights_that_are_not_finite_are_an_error(tmp_path):
    spec = specs.qwen3()
    tensors = specs.save(tmp_path / "model", spec)
    tensors["decoder.0.feed_forward.up.weight"][3, 3] = np.inf
    write_checkpoint(tmp_path / "model", spec, tensors, {})
    with pytest.raises(nextok.NextokError, match="not finite"):
        nextok.load(tmp_path / "model", precision="int4").logits([5, 6])


def test_info_shows_the_cache(folder, cache, capsys):
    logits(folder)
    size = int4.cache_file(folder).stat().st_size
    for words, path in ([], cache), ([str(folder)], int4.cache_file(folder)):
        assert main(["info", *words]) == 0
        assert f"{path} ({size / 1e6:,.1f} MB)" in capsys.readouterr().out

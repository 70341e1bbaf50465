"""What nextok saves: damage is refused, a user's changes are not, and a pickle notices both."""

import copy
import json
import os
import pickle
import random
import shutil
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import nextok
from nextok import NextokError, loading
from nextok.checkpoints import checksums
from nextok.checkpoints.checkpoint import open_checkpoint
from nextok.checkpoints.hub import model_files
from nextok.checkpoints.writer import write_like
from nextok.training.checkpointing import TrainerState, restore_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures"
CORPUS = FIXTURES / "run-v1/corpus.txt"
SETTINGS = {
    "ngram": {"arch": "ngram"},
    "gpt": {"layers": 1, "width": 8, "context_length": 8, "steps": 2, "threads": 1},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    for name, settings in SETTINGS.items():
        nextok.train(CORPUS, out=root / name, **settings)
    return root


@contextmanager
def flipped(path, bit):
    content = path.read_bytes()
    changed = bytearray(content)
    changed[bit // 8] ^= 1 << bit % 8
    path.write_bytes(changed)
    try:
        yield
    finally:
        path.write_bytes(content)


def model_in(folder):
    model = nextok.load(folder, threads=1)
    vocabulary = [model.tokenizer.label(token) for token in range(model.tokenizer.size)]
    ids = model.tokenizer.encode(CORPUS.read_text("utf-8"))[:6]
    return vocabulary, ids, model.logits(ids).tobytes(), model.generate("", max_new_tokens=3).text


def run_in(folder):
    arrays = safetensors.numpy.load_file(folder.parent / "state")
    tensors = {name: torch.zeros(values.shape) for name, values in arrays.items()}
    restore_tensors(folder, tensors)
    return TrainerState.read(folder), {name: t.numpy().tobytes() for name, t in tensors.items()}


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_flipped_bit_is_refused_or_changes_nothing(kind, saved, tmp_path):
    folder, chance = shutil.copytree(saved / kind, tmp_path / kind), random.Random(0)
    paths = sorted(filter(Path.is_file, folder.rglob("*")))
    if kind == "gpt":
        shutil.copy(folder / "training/state.safetensors", tmp_path / "state")
    for path in paths:
        read = run_in if path.parent.name == "training" else model_in
        expected = read(folder)
        content, bits = path.read_bytes(), chance.sample(range(8 * path.stat().st_size), 80)
        if path.name == "generation_config.json":  # where a changed digit is an edit
            bits = [bit for bit in bits if not chr(content[bit // 8]).isdigit()]
        refused = 0
        for bit in bits:
            with flipped(path, bit):
                try:
                    assert read(folder) == expected, (path, bit)
                except NextokError:
                    refused += 1
        assert refused or path.name in ("metrics.jsonl", "loss.png"), path


@pytest.mark.parametrize("folder", ["ngram-v1-word-checksums", "run-v2/model"])
def test_stored_checksums_keep_their_meaning(folder, tmp_path):
    folder = shutil.copytree(FIXTURES / folder, tmp_path / "copy")
    paths = [path for path in model_files(str(folder)) if path.name != "ngram.json"]
    assert len(paths) >= 3
    for path in paths:
        bit = 8 * (
            path.read_bytes().rindex(b" ") if path.suffix == ".json" else path.stat().st_size - 4
        )
        with flipped(path, bit), pytest.raises(NextokError, match=f"{path.name} is damaged"):
            nextok.load(folder)


@given(st.binary(min_size=1, max_size=300), st.data())
def test_any_one_bit_of_a_setting_is_damage(tmp_path_factory, content, data):
    (path := tmp_path_factory.getbasetemp() / "config.json").write_bytes(content)
    saved, bit = checksums.text_checksum(path), data.draw(st.integers(0, 8 * len(content) - 1))
    checksums.verify_text(path, saved)
    with flipped(path, bit), pytest.raises(NextokError, match="if you edited it"):
        checksums.verify_text(path, saved)


@pytest.mark.parametrize("digit", "0123456789")
def test_any_digit_of_a_default_may_be_edited_but_no_letter_may_flip(digit, tmp_path):
    (path := tmp_path / "generation_config.json").write_text('{"top_p": 0.6}')
    saved = checksums.text_checksum(path)
    with flipped(path, 8 * 3), pytest.raises(NextokError, match="damaged"):
        checksums.verify_text(path, saved)
    with flipped(path, 8 * 12 + 6), pytest.raises(NextokError, match="damaged"):  # 6 becomes v
        checksums.verify_text(path, saved)
    path.write_text(f'{{"top_p": 0.{digit}}}')
    checksums.verify_text(path, saved)


def test_a_digit_that_differs_by_one_bit_gets_a_notice(saved, tmp_path, caplog):
    folder = shutil.copytree(saved / "gpt", tmp_path / "model")
    defaults = folder / "generation_config.json"
    defaults.write_text(edited := defaults.read_text().replace('_id": 1', '_id": 3', 1))
    open_checkpoint(folder)
    assert "generation_config.json, a 3 was a 1" in caplog.text
    caplog.clear()
    defaults.write_text(edited + "\n")
    open_checkpoint(folder)
    assert not caplog.text


def test_a_checksum_is_the_crc_of_each_four_megabytes(tmp_path):
    data = np.random.default_rng(0).integers(0, 256, 9_000_001, np.uint8)
    blocks = [data[start : start + 2**22] for start in range(0, len(data), 2**22)]
    expected = "".join(f"{zlib.crc32(block):08x}" for block in blocks)
    assert checksums.checksum(np.split(data, [0, 7, 2**22, 2**22, 2**23 + 5])) == expected
    (path := tmp_path / "file").write_bytes(b"header" + data.tobytes())
    assert checksums.file_checksum(path, 6) == expected
    read = np.empty_like(data)
    assert checksums.file_checksum(path, 6, read.data) == expected
    np.testing.assert_array_equal(read, data)
    with pytest.raises(NextokError, match="truncated"):
        checksums.file_checksum(path, 7, read.data)


def test_users_may_edit_and_replace_a_models_files(saved, tmp_path):
    folder = shutil.copytree(saved / "gpt", tmp_path / "model")
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace('embeddings": 8', 'embeddings": 6'))
    defaults = folder / "generation_config.json"
    defaults.write_text(defaults.read_text().replace('"bos_token_id": 1', '"bos_token_id": 3'))
    assert open_checkpoint(folder).generation["bos_token_id"] == 3
    tiny.edit_json(defaults, max_new_tokens=2)
    model = nextok.load(folder)
    assert (model._runtime.engine.context_length, len(model.generate([3]).token_ids)) == (6, 2)

    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    theirs.lm_head.weight.data *= 2
    theirs.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    np.testing.assert_allclose(nextok.load(folder).logits([3]), 2 * model.logits([3]), atol=1e-5)


def test_a_fine_tuned_model_s_template_has_a_checksum(tiny_folder, tmp_path):
    original = open_checkpoint(tiny_folder("llama"))
    write_like(tmp_path, original, {name: each.values() for name, each in original.tensors.items()})
    with flipped(tmp_path / "chat_template.jinja", 80), pytest.raises(NextokError, match="damaged"):
        nextok.load(tmp_path)


@pytest.mark.parametrize("out", ["ngram", "ngram.arpa", "gpt"])
def test_a_pickled_model_loads_only_the_files_that_it_had(out, tmp_path):
    path, settings = tmp_path / out, SETTINGS[out.partition(".")[0]]
    model, unpickled = nextok.train(CORPUS, out=path, **settings), nextok.load(path)
    pickled, expected = pickle.dumps(model), model.logits([3]).tolist()
    assert copy.deepcopy(model).logits([3]).tolist() == expected

    aside = shutil.move(path, tmp_path / "aside")
    nextok.train(CORPUS, out=path, **settings, **{"seed" if out == "gpt" else "order": 2})
    for call in lambda: pickle.loads(pickled), lambda: pickle.dumps(unpickled):
        with pytest.raises(NextokError, match="has changed since"):
            call()

    shutil.move(path, tmp_path / "other")
    shutil.move(aside, path)
    for each in model_files(str(path)):  # as in a copy on another machine
        os.utime(each, (0, 0))
    assert pickle.loads(pickled).logits([3]).tolist() == expected


@pytest.mark.parametrize("name", ["model.safetensors", "generation_config.json"])
def test_a_pickle_notices_a_change_to_another_program_s_model(name, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("gpt2"), tmp_path / "model")
    pickled = pickle.dumps(nextok.load(folder))
    (folder / "notes.json").write_text(json.dumps("no part of the model"))
    pickle.loads(pickled)
    middle = 4 * (folder / name).stat().st_size
    with flipped(folder / name, middle), pytest.raises(NextokError, match="has changed since"):
        pickle.loads(pickled)


def test_a_folder_that_is_saved_while_it_loads_is_refused(saved, tmp_path, monkeypatch):
    def opened(folder):
        os.utime(folder / "model.safetensors", (0, 0))
        return open_checkpoint(folder)

    monkeypatch.setattr(loading, "open_checkpoint", opened)
    with pytest.raises(NextokError, match="changed while they were read"):
        nextok.load(shutil.copytree(saved / "gpt", tmp_path / "model"))

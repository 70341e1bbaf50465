"""Tokenizer files that are unusual, damaged or absent."""

import shutil

import pytest
import tokenizers
from text.tokenizer_cases import byte_level, gpt2_files, write
from tokenizers import decoders, models, pre_tokenizers

from nextok.errors import NextokError
from nextok.text.tokenizers.loading import load_tokenizer


def test_gaps_in_the_vocabulary(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\na\n")
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.size, tokenizer.missing(10)) == (8, [5, 8, 9])
    assert tokenizer.pieces[5:] == [b"", b" b", b" a"]
    with pytest.raises(NextokError, match="no token 5"):
        tokenizer.decode([5])


def test_a_gap_in_a_large_vocabulary(tmp_path):
    ids = {f"w{i}": i for i in range(3000) if i != 7}
    tokenizers.Tokenizer(models.WordLevel(ids, "w0")).save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.size, tokenizer.missing(3001)) == (3000, [7, 3000])


def test_a_vocabulary_of_another_kind_is_used_as_stored(tmp_path):
    backend = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 1}))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, config={"model_type": "gpt2"})
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.size, tokenizer.encode("b a"), tokenizer.decode([1, 0])) == (2, [1, 0], "b a")
    with pytest.raises(NextokError, match="cannot encode"):
        tokenizer.encode("c")


def test_an_unsupported_decoder_is_named(tmp_path):
    backend = byte_level()
    backend.decoder = decoders.CTC()
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(NextokError, match="CTC decoder"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("llama3", "tokenizer.json"),
        ("llama3", "tokenizer_config.json"),
        ("gpt2 files", "vocab.json"),
        ("gpt2 older files", "added_tokens.json"),
        ("llama2 model", "tokenizer.model"),
        ("t5 model", "spiece.model"),
        ("marian", "target.spm"),
        ("marian", "vocab.json"),
    ],
)
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b"[1]"])
def test_a_damaged_file_is_named(folder_of, tmp_path, name, file, damage):
    shutil.copytree(folder_of(name), tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(NextokError, match=f"Cannot read .*{file} "):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("gpt2 files", "merges.txt", "merges.txt"),
        ("marian", "vocab.json", "vocab.json"),
        ("marian", "source.spm", "source.spm"),
        ("llama3", "tokenizer.json", "holds no tokenizer"),
    ],
)
def test_an_absent_file_is_named(folder_of, tmp_path, name, file, message):
    shutil.copytree(folder_of(name), tmp_path, dirs_exist_ok=True)
    (tmp_path / file).unlink()
    with pytest.raises(NextokError, match=message):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [{"added_tokens_decoder": [1]}, {"eos_token": {}}, {"chat_template": 5}, {"bos_token": 5}],
)
def test_a_setting_of_the_wrong_shape(tmp_path, settings):
    gpt2_files(tmp_path, **settings)
    with pytest.raises(NextokError, match=r"tokenizer_config\.json"):
        load_tokenizer(tmp_path)

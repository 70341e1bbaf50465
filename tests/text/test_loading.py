"""Tokenizer files that are unusual, damaged or absent."""

import json
import shutil

import pytest
import tokenizers
from text.tokenizer_cases import FRAGMENTS, bert_file, byte_level, cases, gpt2_files, write
from tokenizers import decoders, models, normalizers, pre_tokenizers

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
    [
        {"added_tokens_decoder": [1]},
        {"eos_token": {}},
        {"chat_template": 5},
        {"bos_token": 5},
        {"tokenizer_class": "T5Tokenizer", "extra_ids": 100_001},
    ],
)
def test_a_setting_of_the_wrong_shape(tmp_path, settings):
    gpt2_files(tmp_path, **settings)
    with pytest.raises(NextokError, match=r"tokenizer_config\.json"):
        load_tokenizer(tmp_path)


@cases("smollm2")
def test_smollm2_keeps_its_digit_splitting(ours, name):
    assert [*map(ours(name).label, ours(name).encode("a   12"))] == ["a", "   ", "1", "2"]


@pytest.mark.parametrize("name", ["llama2", "llama3", "qwen"])
@pytest.mark.parametrize(
    "declared",
    ["NoSuchTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast", "BartTokenizer"],
)
def test_no_class_or_setting_overrules_the_file(folder_of, tmp_path, name, declared):
    shutil.copyfile(folder_of(name) / "tokenizer.json", path := tmp_path / "tokenizer.json")
    settings = {"add_prefix_space": True, "add_eos_token": True, "add_bos_token": False}
    settings |= {"added_tokens_decoder": {70: {"content": "cat sat"}}, "pad_token": "Hello world"}
    write(tmp_path, tokenizer_config={"tokenizer_class": declared, **settings})
    reference = tokenizers.Tokenizer.from_file(str(path))
    reference.no_truncation()
    reference.no_padding()
    text = " ".join(FRAGMENTS)
    assert load_tokenizer(tmp_path).encode(text) == reference.encode(text).ids


def test_settings_add_the_tokens_and_roles_that_the_file_lacks(tmp_path):
    backend = byte_level()
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    size = backend.get_vocab_size()
    added = {size: {"content": "<tool>"}, size + 1: {"content": "<|turn|>", "special": True}}
    settings = {"tokenizer_class": "NoSuchTokenizer", "added_tokens_decoder": added}
    write(tmp_path, config={"model_type": "gpt2"}, tokenizer_config=settings)
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("<tool><|turn|>") == [size, size + 1]
    assert (tokenizer.eos, tokenizer.special) == (size - 1, {size - 1, size + 1})


def test_an_unknown_class_of_a_bare_vocabulary_follows_the_model(folder_of, ours, tmp_path):
    shutil.copytree(folder_of("bart files"), tmp_path, dirs_exist_ok=True)
    write(tmp_path, tokenizer_config={"tokenizer_class": "NoSuchTokenizer"})
    assert load_tokenizer(tmp_path).encode("a cat") == ours("bart files").encode("a cat")


def test_qwen2_s_type_outranks_the_class_that_it_names(folder_of, ours, tmp_path):
    shutil.copytree(folder_of("qwen files"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "tokenizer_config.json").read_bytes())
    config["tokenizer_class"] = "GPT2Tokenizer"
    write(tmp_path, config={"model_type": "qwen2"}, tokenizer_config=config)
    assert load_tokenizer(tmp_path).encode("in 2024") == ours("qwen files").encode("in 2024")


def test_dropout_is_ignored(tmp_path):
    backend = byte_level()
    expected = backend.encode("the cat sat").ids
    backend.model.dropout = 1.0
    backend.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).encode("the cat sat") == expected


def adding(content, offset=0, **flags):
    def damage(stored):
        plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
        token_id = stored["added_tokens"][-1]["id"] + 1 + offset
        stored["added_tokens"].append({"id": token_id, "content": content, **plain, **flags})
        stored["normalizer"] = json.loads(normalizers.BertNormalizer().__getstate__())

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (adding(""), "is empty"),
        (adding("\u200b", normalized=True), "normalised"),
        (adding(" ", lstrip=True), "stripped"),
        (adding("<x>", offset=5), "is given the id"),
        (adding("<x>", offset=-1), "is given the id"),
        (adding("a"), "is given the id"),
        (lambda f: f["model"].update(continuing_subword_prefix="#"), "subword prefix"),
        (lambda f: f["model"]["vocab"].update({"!": 2**32 - 1}), "limit"),
        (lambda f: f["post_processor"]["processors"][1].update(special_tokens={}), "not define"),
        (lambda f: f.update(normalizer={"type": "Precompiled", "precompiled_charsmap": None}), ""),
        (lambda f: f.update(normalizer={"type": "Precompiled", "precompiled_charsmap": ""}), ""),
    ],
)
def test_a_malformed_file_is_refused_before_rust_panics(
    folder_of, tmp_path, capfd, damage, message
):
    stored = json.loads((folder_of("llama3") / "tokenizer.json").read_bytes())
    damage(stored)
    write(tmp_path, tokenizer=stored)
    with pytest.raises(NextokError, match=rf"tokenizer\.json .*{message}"):
        load_tokenizer(tmp_path)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("added", [{"<x>": 5000}, {"<x>": 5}, {"": 5000}, {"<x>": "a"}])
def test_bad_added_tokens_beside_a_bare_vocabulary(tmp_path, added):
    bert_file(tmp_path)
    write(tmp_path, added_tokens=added)
    with pytest.raises(NextokError, match=r"added_tokens\.json"):
        load_tokenizer(tmp_path)


def test_a_panic_while_encoding_is_an_error(tmp_path):
    backend = byte_level()
    backend.normalizer = normalizers.Precompiled(b"\4\0\0\0" + bytes(5))  # a table of one entry
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(NextokError, match="again"):
        load_tokenizer(tmp_path).encode("北")

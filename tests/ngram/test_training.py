"""`nextok.train`: its arguments, its corpus, its memory and what it saves."""

import errno
import gzip
import os
import subprocess
import sys
import tracemalloc

import pytest
from ngram.reference import SAM, zipf_lines

import nextok
from nextok import NextokError
from nextok.files import saving
from nextok.training import memory, ngram


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sam.txt").write_text("\n".join(SAM))
    return lambda corpus="sam.txt", **given: nextok.train(
        corpus, **{"arch": "ngram", "out": "model"} | given
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"minutes": 2}, "An n-gram model has no setting minutes"),
        ({"oder": 2}, "no setting oder"),
        ({"order": 0}, "order must be an integer from 1 to 10"),
        ({"order": 11}, "order must be an integer from 1 to 10"),
        ({"tokenizer": "letters"}, "tokenizer must be"),
        ({"tokenizer": "bpe", "vocab_size": 100}, "vocab_size must be an integer from 259"),
        ({"smoothing": "good-turing"}, "smoothing must be"),
        ({"add_k": 0}, "add_k must be"),
        ({"add_k": 1, "smoothing": "mle"}, "add_k belongs to add-k"),
        ({"prune": -1}, "prune must be"),
        ({"prune": [0, 2, 1]}, "never fall"),
        ({"prune": [0, 1, 1, 1]}, "from 1 to 3 counts"),
        ({"prune": [1, 1]}, "use vocab_size"),
        ({"corpus": []}, "The corpus must be"),
        ({"corpus": ["sam.txt", "absent.txt"]}, "absent.txt does not exist"),
        ({"corpus": os.devnull}, r"no text .* \(0 words on 0 lines\)"),
        ({"valid": "absent.txt"}, "absent.txt does not exist"),
        ({"encoding": "klingon"}, "not a text encoding"),
        ({"corpus": "-", "valid": "-"}, "only once"),
        ({"out": "-"}, "out must be"),
        ({"out": None}, "out must be"),
        ({"out": "a\0b"}, "Cannot save"),
        ({"out": "sam.txt/model"}, "Cannot save"),
        ({"out": "sam.txt", "overwrite": True}, "is a file"),
        ({"out": ".", "overwrite": True}, "is the current folder"),
    ],
)
def test_bad_arguments_leave_nothing(given, message, train, tmp_path):
    with pytest.raises(NextokError, match=message):
        train(**given)
    assert [path.name for path in tmp_path.iterdir()] == ["sam.txt"]


def test_files_of_every_form_give_the_same_model(train, tmp_path):
    lines = ["我们今天去北京看朋友。", "他说明天会下雨。", "", "你们喜欢学习中文吗？"]
    text = "\n".join(lines) + "\n"
    forms = {
        "plain": [text.encode()],
        "marked": [text.replace("\n", "\r\n").encode("utf-8-sig")],
        "wide": [text.replace("\n", "\r").encode("utf-16")],
        "zipped": [gzip.compress(text[:-1].encode("gb18030"))],
        "several": [lines[0].encode(), b"", "\n".join(lines[1:]).encode()],
    }
    for name, contents in forms.items():
        paths = [tmp_path / f"{name}{index}" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        assert train(paths, out=f"{name}.arpa").tokenizer.kind == "char"
    assert len({(tmp_path / f"{name}.arpa").read_bytes() for name in forms}) == 1


def test_sentence_markers_in_a_corpus(trained, caplog):
    plain = trained(SAM).logits(SAM[0]).tolist()
    assert trained([f"<s> {line} </s>" for line in SAM]).logits(SAM[0]).tolist() == plain
    assert "Left out" not in caplog.text
    assert trained(["I <s> am </s> Sam", *SAM[1:]]).logits(SAM[0]).tolist() == plain
    assert "Left out 2 <s> and </s>" in caplog.text


def test_an_upper_case_unknown_word_is_pointed_out(trained, caplog):
    assert trained(["a <unk> b"]).score("<unk>").unknown == 1 and "<UNK>" not in caplog.text
    assert trained(["a <UNK> b"]).score("<UNK>").unknown == 0 and "write <unk>" in caplog.text


@pytest.mark.parametrize("tokenizer", ["word", "char"])
@pytest.mark.parametrize("line", ["猫吃鱼。", "猫 吃  鱼", "猫\n\n\n"])
def test_mostly_unknown_held_out_text_is_refused(line, tokenizer, train, tmp_path):
    (tmp_path / "zh.txt").write_text(f"{line}\n" * 9, encoding="utf-8")
    with pytest.raises(NextokError, match=r"100% of the tokens in the text of zh\.txt are unknown"):
        train(valid="zh.txt", tokenizer=tokenizer)
    assert not (tmp_path / "model").exists()
    train(valid="zh.txt", tokenizer="bpe")


def test_the_unknown_share_of_a_corpus_is_given_and_over_half_refused(trained, caplog):
    trained(["a a b c"])
    assert "Unknown" not in caplog.text
    trained(["a a b c"], vocab_size=4)
    assert "Unknown tokens are 50.0% of the text of" in caplog.text and "(2 of 4)" in caplog.text
    with pytest.raises(NextokError, match=r"60% of the tokens .* a larger vocab_size"):
        trained(["a a b c d"], vocab_size=4)
    trained(["<unk> <unk> a"])  # no vocabulary would know more of it


def test_held_out_perplexity(train, tmp_path, caplog):
    (tmp_path / "valid.txt").write_text("I am ham\nSam flies\n")
    score = train(valid="valid.txt").score("I am ham\nSam flies\n")
    assert f"perplexity {score.perplexity:.2f} over 7 tokens (1 unknown)" in caplog.text


@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.parametrize("out", ["deep/model", "deep/model.arpa"])
def test_a_model_is_replaced_only_when_asked(out, platform, train, tmp_path, monkeypatch):
    first = train(out=out, order=1)
    with pytest.raises(NextokError, match="exists already"):
        train(out=out, order=2)
    assert nextok.load(out)._runtime.engine.order == 1
    monkeypatch.setattr(saving, "sys", type("System", (), {"platform": platform}))
    second = train(out=out, order=2, overwrite=True)
    assert nextok.load(out).score("I am") == second.score("I am") != first.score("I am")
    assert len(list((tmp_path / "deep").iterdir())) == 1


@pytest.mark.parametrize(
    ("precious", "given"),
    [
        ("text.arpa", {"corpus": "text.arpa", "out": "./text.arpa"}),
        ("text.arpa", {"valid": "text.arpa", "out": "text.arpa"}),
        ("model/tokenizer.json", {}),
        ("model/ngram.json/notes", {}),
    ],
)
def test_only_a_model_is_ever_replaced(precious, given, train, tmp_path):
    (tmp_path / precious).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / precious).write_text("I am precious")
    with pytest.raises(NextokError, match="would be lost"):
        train(overwrite=True, **given)
    assert (tmp_path / precious).read_text() == "I am precious"


@pytest.mark.skipif(os.name != "posix", reason="these are POSIX permissions")
@pytest.mark.parametrize(("out", "mode"), [("model", 0o700), ("model.arpa", 0o400)])
def test_a_private_model_stays_private(out, mode, train, tmp_path):
    train(out=out)
    (tmp_path / out).chmod(mode)
    train(out=out, overwrite=True)
    assert (tmp_path / out).stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("out", ["model", "model.arpa"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_last_model(failure, out, train, tmp_path, monkeypatch):
    before = train(out=out, order=1).score("I am")

    def fail(descriptor):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(NextokError if isinstance(failure, OSError) else KeyboardInterrupt):
        train(out=out, order=2, overwrite=True)
    assert nextok.load(out).score("I am") == before
    assert {path.name for path in tmp_path.iterdir()} == {"sam.txt", out}


def test_a_kill_while_saving_leaves_the_last_model(train, tmp_path):
    before = train(order=1).score("I am")
    script = (
        "import os, nextok; os.fsync = lambda _: os._exit(9);"
        "nextok.train('sam.txt', arch='ngram', out='model', overwrite=True)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 9
    assert nextok.load("model").score("I am") == before
    train(overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {"sam.txt", "model"}


def test_a_corpus_that_cannot_fit_is_refused_before_the_work(train, tmp_path, monkeypatch):
    (tmp_path / "big.txt").write_text("a b c d e f g h\n" * 100_000)
    (tmp_path / "big.gz").write_bytes(gzip.compress((tmp_path / "big.txt").read_bytes(), 1))
    monkeypatch.setattr(ngram, "estimate", pytest.fail)
    for name, available, message in [
        ("big.txt", 20e6, r"3-grams of about (99.|1,00.),... tokens needs about 4. MB .* 20 MB is"),
        ("big.txt", 1e6, "1,600,000 bytes of text"),
        ("big.gz", 1e6, "bytes of text"),
    ]:
        limit_memory(monkeypatch, available)
        with pytest.raises(NextokError, match=message):
            train(name)


def limit_memory(monkeypatch, available):
    for module in memory, ngram:
        monkeypatch.setattr(module, "available_bytes", lambda: available)


@pytest.mark.parametrize(("order", "kind"), [(2, "word"), (10, "word"), (5, "char")])
def test_the_memory_asked_for_is_about_what_is_used(order, kind, train, tmp_path, monkeypatch):
    lines = zipf_lines(30_000, words=2000)
    text = "\n".join(" ".join(lines[start : start + 20]) for start in range(0, len(lines), 20))
    (tmp_path / "long.txt").write_text(text)
    train(out="warm")
    tracemalloc.start()
    train("long.txt", order=order, tokenizer=kind)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    limit_memory(monkeypatch, peak)
    with pytest.raises(NextokError, match="needs about"):
        train("long.txt", order=order, tokenizer=kind, out="refused")
    limit_memory(monkeypatch, 3 * peak)
    train("long.txt", order=order, tokenizer=kind, out="allowed")


@pytest.mark.parametrize(
    "files",
    [
        {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable:    4 kB\n"},
        {
            "proc/self/cgroup": "0::/a/b\n",
            "sys/fs/cgroup/a/b/memory.max": "max\n",
            "sys/fs/cgroup/a/memory.max": "5000\n",
            "sys/fs/cgroup/a/memory.stat": "file 3000\nanon 904\n",
        },
        {"proc/self/cgroup": "4:memory:/\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096"},
    ],
)
def test_available_memory(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available_bytes(tmp_path) == 4096

import gzip
import io
import os
import random
import re
import sys
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextok.errors import NextokError
from nextok.files.reading import read_lines, read_text

DATA = Path(__file__).parents[3] / "shared" / "data"
MIXED = "他说 龘𠮷😀 ok\n\nGrüße\u2028\u0085\u3000\x0b\x0c end\n"


@pytest.fixture
def save(tmp_path):
    def save(data):
        path = tmp_path / "input.txt"
        path.write_bytes(data)
        return path

    return save


class Trickle(io.BytesIO):
    def __init__(self, data, size):
        super().__init__(data)
        self.size = size

    def readinto(self, buffer):
        return super().readinto(memoryview(buffer)[: self.size])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
)
def test_unicode_forms_agree(save, encoding, ending, pack):
    path = save(pack(MIXED.replace("\n", ending).encode(encoding)))
    assert read_text(path) == MIXED
    assert list(read_lines(path)) == MIXED.split("\n")[:-1]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("你好", "gbk"),
        ("这很难。\n多少钱？", "gbk"),
        ("Line 1, with 北京 in it.", "gbk"),
        ("謝謝你的幫忙！我們明天見。", "gbk"),
        ("他说这个字是𠮷，不是别的字。", "gb18030"),
        ("你好", "big5"),
        ("我們今天去學校讀書。", "big5"),
        ("Il a été élu par les habitants du village.", "cp1252"),
        ("Don’t go.", "cp1252"),
        ("café", "cp1252"),
        ("« Déjà vu »", "cp1252"),
        ("Größe\nÄrger", "cp1252"),
        ("Привет, как дела?", "cp1251"),
        ("今日はいい天気ですね。", "shift_jis"),
    ],
)
def test_short_legacy_files_are_guessed_with_a_notice(save, caplog, text, encoding):
    assert read_text(save(text.encode(encoding))) == text
    assert "with encoding" in caplog.text


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the shared corpora")
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("tatoeba-zh-en/test.zh", "gbk"),
        ("tatoeba-zh-en/train.zh", "big5"),
        ("luxun/test.txt", "gb18030"),
        ("multi30k/raw/val.de", "cp1252"),
    ],
)
def test_real_text_three_lines_at_a_time(save, name, encoding):
    lines = (DATA / name).read_text("utf-8").split("\n")
    lines = [line for line in lines if line.encode(encoding, "ignore").decode(encoding) == line]
    for start in range(0, 300, 3):
        text = "\n".join(lines[start : start + 3])
        assert read_text(save(text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "big5", "cp1252"])
@pytest.mark.parametrize("before", [0, 262_143, 3_000_000])
def test_long_files_whose_first_foreign_byte_comes_late(save, encoding, before):
    foreign = "Die Männer überqueren die Straße.\n" if encoding == "cp1252" else "今天我去上海。\n"
    text = ("plain words\n" * 300_000)[:before] + foreign * 30_000
    assert read_text(save(text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "gb18030"])
def test_a_long_chinese_file(save, encoding):
    text = "他说 龘𠮷😀 ok，我们今天去学校读书。\n" * 30_000
    assert read_text(save(text.encode(encoding))) == text


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"one\ntw\ro\nthree\n", ["one", "tw\ro", "three"]),
        (b"one\nt\rw\ro\r!\n", ["one", "t\rw\ro\r!"]),
        (b"one\ntw\ro\nthree\r", ["one", "tw\ro", "three"]),
        (b"o\rne\r\ntwo\r\n", ["o\rne", "two"]),
        (b"one\r\r\ntwo\r\r\n", ["one", "two"]),
        (b"one\r\ntwo\nthree\r", ["one", "two", "three"]),
        (b"one\rtwo\rthree\n", ["one", "two", "three"]),
        ("one\n".encode("utf-8-sig") * 2, ["one", "one"]),
        ("one\n".encode("utf-16") * 2, ["one", "one"]),
    ],
)
def test_stray_returns_and_joined_files(save, data, lines):
    assert list(read_lines(save(data))) == lines


@pytest.mark.parametrize("ending", ["\r\n", "\r\r\n"])
def test_a_stray_return_is_text_wherever_a_chunk_ends(save, monkeypatch, ending):
    path = save(ending.join(["o\rne", "two", "three", "four"]).encode())
    for size in range(12, 25):
        monkeypatch.setattr("nextok.files.reading._CHUNK", size)
        assert list(read_lines(path)) == ["o\rne", "two", "three", "four"]


@given(
    lines=st.lists(st.text("ab\u2028é你😀")),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    size=st.integers(1, 9),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_lines_match_python_wherever_a_pipe_cuts(lines, ending, encoding, size, pack):
    text = ending.join(lines)
    expected = io.StringIO(text, newline=None).read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", io.TextIOWrapper(Trickle(pack(text.encode(encoding)), size)))
        assert read_text("-") == expected


def test_a_pipe_gets_each_line_at_once(monkeypatch):
    source, sink = os.pipe()
    with os.fdopen(source) as stdin, ThreadPoolExecutor() as pool, os.fdopen(sink, "wb", 0) as feed:
        monkeypatch.setattr(sys, "stdin", stdin)
        lines = read_lines("-")
        for sent in ["a\r", "\n今天天气很好。\n", "b\n"]:
            feed.write(sent.encode("gbk"))
            assert pool.submit(next, lines).result(timeout=20) == sent.strip()


@pytest.mark.parametrize(
    ("data", "encoding", "before"),
    [
        ("一\n二\n".encode() + b"bad \xff\nafter\n", None, ["一", "二"]),
        ("café\nok\n".encode() + b"na\xefve\n", None, ["café", "ok"]),
        ("a\nb\n你好世界".encode()[:-1], None, ["a", "b"]),
        (b"a\nb\n\x81 \x8d\x98\x98\xff\n", None, ["a", "b"]),
        ("a\nb\n谢谢你。".encode("gbk"), None, ["a", "b"]),  # by chance, mostly valid UTF-8
        (b"a\nb\ncaf\xe9\n", "utf-8", ["a", "b"]),
        ("a\nb\nc".encode("utf-16")[:-1], None, ["a", "b"]),
    ],
)
def test_a_bad_byte_is_reported_after_the_lines_before_it(save, data, encoding, before):
    lines = read_lines(save(data), encoding)
    assert [next(lines) for _ in before] == before
    with pytest.raises(NextokError, match=r"input\.txt, line 3 .*with encoding"):
        next(lines)


@pytest.mark.parametrize(
    ("written", "named"),
    [("euc_kr", "EUC-KR"), ("utf-8-sig", "utf-8"), ("utf-16-be", "utf-16"), ("utf-16", "utf-16le")],
)
def test_a_named_encoding_needs_no_notice(save, caplog, written, named):
    assert read_text(save("안녕 ok\n".encode(written)), named) == "안녕 ok\n"
    assert not caplog.text


@pytest.mark.parametrize("text", ["Il a été élu.\0\nVoilà.\n", "plain\0\nwords here\n"])
def test_a_stray_nul_is_text(save, text):
    assert read_text(save(text.encode())) == text


def test_unreadable_inputs_name_their_cause(save, tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as book:
        book.writestr("sheet.xml", "<cells/>")
    packed = gzip.compress(b"some words\n" * 50)
    for data, cause in [
        (archive.getvalue(), "binary"),
        (random.Random(0).randbytes(3000), "binary"),
        (packed[:-12], "truncated"),
        (packed[:12] + b"\xff" * 20, "damaged"),
    ]:
        with pytest.raises(NextokError, match=cause):
            read_text(save(data))
    for path, cause in [
        (tmp_path, "is a folder"),
        (tmp_path / "absent", "does not exist"),
        ("a text in place of a path\n" * 999, "^.{60} is a text, not a path"),
    ]:
        with pytest.raises(NextokError, match=cause):
            read_text(path)
    for name in ["klingon", "base64", "idna", ""]:
        with pytest.raises(NextokError, match=re.escape(f"{name!r} is not a text encoding")):
            read_text(save(b"a"), name)


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="needs file permissions")
def test_permission(save):
    path = save(b"a")
    path.chmod(0)
    with pytest.raises(NextokError, match="permissions"):
        read_text(path)


def test_memory_does_not_grow_with_the_file(save):
    path = save(("今天 a long line " * 20 + "\n").encode() * 60_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_lines(path)) == 60_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("system", "encoding", "line"),
    [
        ("cp936", "gbk", "猫吃鱼，猫吃鱼。"),
        ("cp936", "utf-8", "猫吃鱼"),
        ("cp936", "big5", "我們今天在臺北學習語言模型，這是一個很有意思的題目。" * 9),
        ("cp950", "big5", "貓"),
        ("cp932", "shift_jis", "猫"),
    ],
)
def test_a_short_echo_is_in_the_systems_code_page(system, encoding, line, monkeypatch):
    monkeypatch.setattr("locale.getencoding", lambda: system)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{line}\r\n".encode(encoding))))
    assert list(read_lines("-")) == [line]


def test_an_echo_in_another_code_page_is_refused(monkeypatch):
    monkeypatch.setattr("locale.getencoding", lambda: "cp936")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café\r\n".encode("cp1252"))))
    with pytest.raises(NextokError, match=r"line 1 is not valid GB18030.*with encoding"):
        list(read_lines("-"))

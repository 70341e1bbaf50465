import codecs
import csv
import io
import json
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextok.errors import NextokError
from nextok.files.records import Source
from nextok.files.writing import Writer, output_format

INPUTS = {
    "in.txt": 'a b\n\na b\nno\n"你 好\n',
    "in.csv": 'Title\nid;text\n1;"a\n""b"" c"\n;\n2;a b\n2;a b\n3;no;extra\n4;no\n5;你 好\n',
    "in.jsonl": '{"text": "a b"}\n\nbroken\n{"text": "no"}\n{"text": "你 好", "late": 1}\n',
}


@pytest.fixture
def save(tmp_path):
    def save(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def run(path, output, mode="one", **options):
    """Process a file as the commands do. Returns the indices of the records it worked on."""
    fields = {"one": ["text"], "words": ["text", "size"], "filter": []}[mode]
    worked = []
    with (
        Source(path) as source,
        Writer(output, source, fields, several_rows=mode == "words", **options) as writer,
    ):
        for record in source:
            assert record.index == writer.covered + len(worked)
            worked.append(record.index)
            if record.error:
                writer.skip(record)
            elif mode == "one":
                writer.write(record, {"text": record.text + '"\n!'})
            elif mode == "words":
                words = [word for word in record.text.split(" ") if word]
                writer.write(record, *({"text": word, "size": len(word)} for word in words))
            elif " " in record.text:
                writer.write(record)
    return worked


def table(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter, strict=True))


@pytest.mark.parametrize(
    ("name", "as_json", "expected"),
    [
        (None, False, "csv"),
        ("-", True, "jsonl"),
        ("out", False, "csv"),
        ("out.txt", False, "lines"),
        ("out.txt", True, "jsonl"),
        ("out.TSV", True, "tsv"),
    ],
)
def test_choice_of_format(save, name, as_json, expected):
    with Source(save("in.csv", "text\na\n")) as source:
        assert output_format(name, source, as_json) == expected


@given(text=st.text('a\\n\n\r\t,"\u2028你😀', max_size=12))
def test_any_result_survives_every_format(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("out")
    (folder / "in.txt").write_text("a\n")
    for suffix in ("txt", "csv", "tsv", "jsonl"):
        with (
            Source(folder / "in.txt") as source,
            Writer(folder / f"out.{suffix}", source, ["text"]) as writer,
        ):
            writer.write(next(source), {"text": text})
    line, after = re.split("[\r\n]", (folder / "out.txt").read_bytes().decode())
    escapes = {"n": "\n", "r": "\r", "\\": "\\"}
    assert (re.sub(r"\\(.)", lambda match: escapes[match[1]], line), after) == (text, "")
    assert table(folder / "out.csv") == [["input", "text"], ["a", text]]
    assert table(folder / "out.tsv", "\t") == [["input", "text"], ["a", text]]
    assert json.loads((folder / "out.jsonl").read_bytes()) == {"input": "a", "text": text}


def test_colliding_names_lose_nothing(save, tmp_path):
    path = save("in.csv", "text,input_text,output_text\na,b,c\n")
    run(path, tmp_path / "out.csv")
    run(path, tmp_path / "out.jsonl")
    assert table(tmp_path / "out.csv")[0] == [*table(path)[0], "output_output_text"]
    assert json.loads((tmp_path / "out.jsonl").read_bytes()) == {
        "input_input_text": "a",
        "input_text": "b",
        "output_text": "c",
        "text": 'a"\n!',
    }


def test_json_is_strict_utf8_whatever_the_locale(save, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", stdout)
    path = save("in.jsonl", '{"text": "你", "note": "\\ud800", "old": NaN}\n')
    with Source(path) as source, Writer(None, source, ["a", "b"]) as writer:
        writer.write(next(source), {"a": [math.inf, np.float32(0.5)], "b": np.arange(2)})
    assert stdout.buffer.getvalue().decode() == (
        '{"text": "你", "note": "\\ud800", "old": null, "a": [null, 0.5], "b": [0, 1]}\n'
    )


def test_a_row_for_each_word_with_late_keys_and_empty_records(save, tmp_path):
    run(save("in.jsonl", INPUTS["in.jsonl"]), tmp_path / "out.csv", "words")
    assert (tmp_path / "out.csv").read_bytes().startswith(codecs.BOM_UTF8)
    assert table(tmp_path / "out.csv") == [
        ["text", "late", "line", "output_text", "size"],
        ["a b", "", "1", "a", "1"],
        ["a b", "", "1", "b", "1"],
        ["", "", "2", "", ""],
        ["", "", "3", "", ""],
        ["no", "", "4", "no", "2"],
        ["你 好", "1", "5", "你", "1"],
        ["你 好", "1", "5", "好", "1"],
    ]


def test_the_filter_copies_header_and_records(save, tmp_path):
    kept = 'sep=;\n id ;"Text"\n"1";a b\n'
    run(save("in.csv", kept + "2;no\n"), tmp_path / "out.csv", "filter")
    assert (tmp_path / "out.csv").read_bytes() == kept.encode()


@pytest.mark.parametrize("mode", ["one", "words", "filter"])
@pytest.mark.parametrize("suffix", ["txt", "csv", "jsonl"])
@pytest.mark.parametrize("name", INPUTS)
def test_resuming_from_every_byte_gives_the_same_file(save, tmp_path, name, suffix, mode):
    path, output = save(name, INPUTS[name]), tmp_path / f"out.{suffix}"
    everything = run(path, output, mode, resume=True)
    whole = output.read_bytes()
    for size in range(len(whole) + 1):
        output.write_bytes(whole[:size])
        worked = run(path, output, mode, resume=True)
        assert output.read_bytes() == whole, size
    assert worked == (everything[-1:] if mode == "words" else [])


@pytest.mark.parametrize("mode", ["one", "words", "filter"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize("other", ["text\na b\nx y\n", "text\na b\n", "prompt\na b\nc d\n"])
def test_resume_refuses_the_output_of_another_input(save, tmp_path, other, suffix, mode):
    output = tmp_path / f"out.{suffix}"
    run(save("in.csv", "text\na b\nc d\n"), output, mode)
    before = output.read_bytes()
    with pytest.raises(NextokError, match="Cannot resume"):
        run(save("other.csv", other), output, mode, resume=True)
    assert output.read_bytes() == before


def test_old_content_lasts_until_a_record_is_written_and_flushed(save):
    path, output = save("in.txt", "a\n"), save("out.txt", "old and long\n")
    with pytest.raises(KeyboardInterrupt), Source(path) as source, Writer(output, source, ["x"]):
        raise KeyboardInterrupt
    assert output.read_bytes() == b"old and long\n"
    with Source(path) as source, Writer(output, source, ["x"]) as writer:
        writer.write(next(source), {"x": "new"})
        assert output.read_bytes() == b"new\n"
    run(save("empty.txt", ""), output)
    assert output.read_bytes() == b""


def test_unusable_outputs_are_refused(save, tmp_path):
    path = save("in.txt", "a\n")
    (tmp_path / "link.txt").hardlink_to(path)
    for output, message in [
        (path, "is the input file"),
        (tmp_path / "link.txt", "is the input file"),
        (tmp_path / "absent" / "out.txt", "Cannot write"),
        (tmp_path, "Cannot write"),
        (tmp_path / "out.txt.gz", r"Cannot write \.gz"),
    ]:
        with pytest.raises(NextokError, match=message):
            run(path, output)
    with pytest.raises(NextokError, match="--resume"):
        run(path, "-", resume=True)
    assert path.read_bytes() == b"a\n"


def test_a_full_disk_keeps_what_was_written(save, tmp_path):
    resource = pytest.importorskip("resource")
    path, output = save("in.txt", "some words\n" * 100), tmp_path / "out.txt"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(NextokError, match=r"kept.*--resume"):
            run(path, output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert output.read_bytes() == (b'some words"\\n!\n' * 100)[:1000]

import codecs
import csv
import gzip
import io
import json
import math
import re
from contextlib import suppress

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


def run(path, output, mode="one", stop=None, **options):
    """Process a file as the commands do. Returns the indices of the records it worked on."""
    fields = {"one": ["text"], "words": ["text", "size"], "filter": []}[mode]
    worked = []
    with (
        suppress(KeyboardInterrupt),
        Source(path) as source,
        Writer(output, source, fields, several_rows=mode == "words", **options) as writer,
    ):
        for record in source.records:
            if record.index == stop:
                raise KeyboardInterrupt
            worked.append(record.index)
            (text,) = record.texts
            if record.error or (mode == "filter" and " " not in text):
                writer.skip(record)
            elif mode == "words":
                words = [word for word in text.split(" ") if word]
                writer.write(record, *({"text": word, "size": len(word)} for word in words))
            else:
                writer.write(record, {"text": text + '"\n!'})
    return worked


def content(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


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
            writer.write(next(source.records), {"text": text})
    line, after = re.split("[\r\n]", (folder / "out.txt").read_bytes().decode())
    escapes = {"n": "\n", "r": "\r", "\\": "\\"}
    assert (re.sub(r"\\(.)", lambda match: escapes[match[1]], line), after) == (text, "")
    assert table(folder / "out.csv") == [["input", "text"], ["a", text]]
    assert table(folder / "out.tsv", "\t") == [["input", "text"], ["a", text]]
    assert json.loads((folder / "out.jsonl").read_bytes()) == {"input": "a", "text": text}


@pytest.mark.parametrize("mode", ["one", "words", "filter"])
@pytest.mark.parametrize("name", [*INPUTS, "empty.txt"])
def test_a_json_file_is_an_array_of_the_lines_of_json(save, tmp_path, name, mode):
    path, array, lines = save(name, INPUTS.get(name, "")), tmp_path / "a.json", tmp_path / "a.jsonl"
    run(path, array, mode), run(path, lines, mode)
    items = [*map(json.loads, lines.read_bytes().splitlines())]
    assert json.loads(array.read_bytes()) == items
    with Source(array, columns=["text"] * (mode != "filter")) as source:
        assert [record.fields for record in source.records] == items


@pytest.mark.parametrize("name", ["out.json", "out.json.gz"])
def test_an_array_is_closed_after_ctrl_c(save, tmp_path, name):
    run(save("in.txt", "a\nb\nc\n"), tmp_path / name, stop=2)
    assert [each["input"] for each in json.loads(content(tmp_path / name))] == ["a", "b"]


def test_an_output_that_is_standard_output_is_appended_to(save, monkeypatch):
    log = save("log.txt", "earlier\n")
    with log.open("a") as stdout:
        monkeypatch.setattr("sys.stdout", stdout)
        run(save("in.txt", "a b\n"), log, "filter")
    assert log.read_text() == "earlier\na b\n"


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
        writer.write(next(source.records), {"a": [math.inf, np.float32(0.5)], "b": np.arange(2)})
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
        ["", "", "3", "", ""],
        ["no", "", "4", "no", "2"],
        ["你 好", "1", "5", "你", "1"],
        ["你 好", "1", "5", "好", "1"],
    ]


def test_the_filter_copies_header_and_records(save, tmp_path):
    kept = 'sep=;\n id ;"Text"\n"1";a b\n'
    run(save("in.csv", kept + "2;no\n"), tmp_path / "out.csv", "filter")
    assert (tmp_path / "out.csv").read_bytes() == kept.encode()


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_text_stays_text_in_a_spreadsheet_and_figures_stay_figures(save, tmp_path, suffix):
    formulas = ["=2*A1", "@x", "+x", "-x", " =1+1", "\t=1", "-1+2", "=1"]
    harmless = ["-3.5", "+1", "-1,5", "-1e-3", "-", "a=b"]
    lines = (json.dumps({"text": text, "=key": -2}) + "\n" for text in formulas + harmless)
    output = tmp_path / f"out.{suffix}"
    with Source(save("in.jsonl", "".join(lines))) as source, Writer(output, source, "ab") as writer:
        for record in source.records:
            writer.write(record, {"a": record.texts[0], "b": -0.5})
    header, *rows = table(output, "," if suffix == "csv" else "\t")
    assert header == ["text", "'=key", "a", "b"]
    cells = ["'" + text for text in formulas] + harmless
    assert rows == [[cell, "-2", cell, "-0.5"] for cell in cells]
    with Source(output, columns=["a"]) as source:
        texts = [record.texts[0].strip() for record in source.records]
    assert texts == [text.strip() for text in formulas + harmless]


def test_semicolons_come_with_decimal_commas(save, tmp_path):
    path, output = save("in.csv", "text;price\nv1.2;3,5\n"), tmp_path / "out.csv"
    with Source(path) as source, Writer(output, source, "abcd") as writer:
        writer.write(next(source.records), {"a": -1.5, "b": np.float32(0.25), "c": 7, "d": "1.5"})
    assert table(output, ";")[1] == ["v1.2", "3,5", "-1,5", "0,25", "7", "1.5"]


@pytest.mark.parametrize("stop", [None, 500])
def test_an_output_named_gz_is_compressed_and_valid_even_if_unfinished(save, tmp_path, stop):
    path = save("in.txt", "the same few words on every line\n" * 1000)
    plain, packed = tmp_path / "out.csv", tmp_path / "out.csv.gz"
    run(path, plain, stop=stop), run(path, packed, stop=stop)
    assert content(packed) == content(plain)
    assert packed.stat().st_size < plain.stat().st_size / 4


def test_several_inputs_share_one_table(save, tmp_path):
    paths = save("a.csv", "id,text\n1,a\n"), save("b.jsonl", '{"Prompt": "b", "id": 2}\n')
    with Source(*paths) as source, Writer(tmp_path / "out.csv", source, ["n"]) as writer:
        for record in source.records:
            writer.write(record, {"n": f"{record.index}{record.texts[0]}"})
    assert table(tmp_path / "out.csv") == [
        ["id", "text", "Prompt", "file", "n"],
        ["1", "a", "", str(paths[0]), "0a"],
        ["2", "", "b", str(paths[1]), "1b"],
    ]


@pytest.mark.parametrize("mode", ["one", "words", "filter"])
@pytest.mark.parametrize("suffix", ["txt", "csv", "jsonl", "json", "csv.gz", "json.gz"])
@pytest.mark.parametrize("name", INPUTS)
def test_resuming_after_any_record_gives_the_same_file(save, tmp_path, name, suffix, mode):
    path, output = save(name, INPUTS[name]), tmp_path / f"out.{suffix}"
    everything = run(path, output, mode, resume=True)
    whole, stored = content(output), output.read_bytes()
    run(path, output, mode, resume=True)
    assert output.read_bytes() == stored  # a finished output stays as it is
    for stop in everything[1:]:
        run(path, output, mode, stop=stop)
        if output.stat().st_size:
            output.write_bytes(output.read_bytes() + b'half a "row')
            assert run(path, output, mode, resume=True) == everything[stop:]
            assert content(output) == whole
            assert sorted(tmp_path.iterdir()) == sorted([path, output])


def test_an_output_that_lost_its_end_resumes_from_an_earlier_record(save, tmp_path):
    path, output = save("in.txt", "=a b\n" * 24), tmp_path / "out.csv"
    run(path, output)
    whole = output.read_bytes()
    for size in range(len("\ufeffinput,text\n".encode()), len(whole), 7):
        run(path, output, stop=23)
        output.write_bytes(output.read_bytes()[:size])
        assert len(run(path, output, resume=True)) <= 25 - whole[:size].count(b"!") // 2
        assert output.read_bytes() == whole


def test_a_group_is_resumed_whole(save, tmp_path):
    path, output = save("in.txt", "a\nb\nc\nd\n"), tmp_path / "out.txt"
    with suppress(KeyboardInterrupt), Source(path) as source, Writer(output, source, "x") as writer:
        for _ in range(2):
            writer.write_group([(next(source.records), [{"x": "1"}]) for _ in range(2)])
        raise KeyboardInterrupt
    output.write_bytes(b"1\n1\n1\n")
    with Source(path) as source, Writer(output, source, "x", resume=True) as writer:
        assert (writer.covered, next(source.records).texts) == (2, ["c"])


@pytest.mark.parametrize("mode", ["one", "words", "filter"])
@pytest.mark.parametrize("suffix", ["txt", "csv", "jsonl"])
def test_resume_refuses_what_the_record_does_not_match(save, tmp_path, suffix, mode):
    path, output = save("in.csv", "text\na b\nc d\ne f\n"), tmp_path / f"out.{suffix}"
    run(path, output, mode, stop=2, run={"model": "one"})

    def refused(path, message, model="one"):
        before = output.read_bytes()
        with pytest.raises(NextokError, match=f"Cannot resume .*{message}"):
            run(path, output, mode, resume=True, run={"model": model})
        assert output.read_bytes() == before

    refused(path, "another model", model="two")
    refused(save("other.csv", "text\na b\nx y\ne f\n"), "not the first of the input")
    refused(save("other.csv", "text\na b\n"), "not the first of the input")
    for unrelated in "x\n", "my own notes\n" * 99:
        output.write_text(unrelated)
        refused(path, "has been changed")


@pytest.mark.parametrize("mode", ["one", "words", "filter"])
@pytest.mark.parametrize("suffix", ["txt", "csv", "jsonl"])
def test_an_output_without_a_record_is_never_touched(save, tmp_path, suffix, mode):
    """As the first release left an unfinished one, and as any unrelated file is."""
    path, output = save("in.csv", "text\na b\nc d\ne f\n"), tmp_path / f"out.{suffix}"
    run(path, output, mode)
    whole = output.read_bytes()
    rows = re.match(rb"(?s).*?\n(?=[^\n]*e f|4\te)", whole)[0]
    cut = [whole[:size] for size in (*range(4, len(rows), 5), len(whole) - 1)]
    for before in *cut, b"my own notes\n", b"my own notes\n" * 99:
        output.write_bytes(before)
        with pytest.raises(NextokError, match=r"Cannot resume .*finish it with that version"):
            run(path, output, mode, resume=True)
        assert output.read_bytes() == before
        assert sorted(tmp_path.iterdir()) == sorted([path, output])


def test_a_file_in_the_place_of_the_record_is_spared(save, tmp_path):
    mine = save("out.txt.resume", "mine")
    with pytest.raises(NextokError, match="is not nextok's"):
        run(save("in.txt", "a\n"), tmp_path / "out.txt")
    assert mine.read_text() == "mine"


def test_two_runs_cannot_share_an_output(save, tmp_path):
    path, output = save("in.txt", "a\n"), tmp_path / "out.txt"
    (tmp_path / "link.txt").symlink_to(output)
    with Source(path) as source, Writer(output, source, ["x"]) as writer:
        writer.write(next(source.records), {"x": "first"})
        for name in "out.txt", "link.txt":
            with pytest.raises(NextokError, match="another run is writing it"):
                run(path, tmp_path / name)
    assert output.read_bytes() == b"first\n"


def test_old_content_lasts_until_a_record_is_written_and_flushed(save):
    path, output = save("in.txt", "a\n"), save("out.txt", "old and long\n")
    with pytest.raises(KeyboardInterrupt), Source(path) as source, Writer(output, source, ["x"]):
        raise KeyboardInterrupt
    assert output.read_bytes() == b"old and long\n"
    with Source(path) as source, Writer(output, source, ["x"]) as writer:
        writer.write(next(source.records), {"x": "new"})
        assert output.read_bytes() == b"new\n"
    with pytest.raises(NextokError, match="input empty"):
        run(save("empty.txt", ""), output)
    assert output.read_bytes() == b"new\n"
    run(path, output, "filter")  # which keeps nothing
    assert output.read_bytes() == b""


def test_unusable_outputs_are_refused(save, tmp_path):
    path = save("in.txt", "a\n")
    (tmp_path / "link.txt").hardlink_to(path)
    for output, message in [
        (path, "is the input file"),
        (tmp_path / "link.txt", "is the input file"),
        (tmp_path / "absent" / "out.txt", "Cannot write"),
        (tmp_path, "Cannot write"),
        (tmp_path / "out.xlsx", r"Cannot write \.xlsx"),
        (tmp_path / "out.npy", r"Cannot write \.npy"),
    ]:
        with pytest.raises(NextokError, match=message):
            run(path, output)
    with pytest.raises(NextokError, match="--resume"):
        run(path, "-", resume=True)
    assert path.read_bytes() == b"a\n"


def test_a_full_disk_keeps_what_was_written(save, tmp_path):
    resource = pytest.importorskip("resource")
    path, output = save("in.txt", "some words\n" * 1000), tmp_path / "out.txt"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(NextokError, match=r"kept.*--resume"):
            run(path, output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert output.read_bytes() == (b'some words"\\n!\n' * 1000)[:5000]
    run(path, output, resume=True)
    assert output.read_bytes() == b'some words"\\n!\n' * 1000

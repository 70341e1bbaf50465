import csv
import gzip
import io
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextok.errors import NextokError
from nextok.files.records import Source


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        path = tmp_path / name
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        with Source(path, **options) as source:
            return list(source)

    return read


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.txt", 'a,b\n\n{"text": 1}', ["a,b", "", '{"text": 1}']),
        ("a.csv", "id;text\r\n1;a, b\r\n", ["a, b"]),
        ("a.csv", "sep=|\nid|text\n1|a;b\n", ["a;b"]),
        ("a.CSV", 'id, Text \n1, "a, b"\n', ["a, b"]),
        ("a.csv", '"wrapped\nname",text\n1,"a\r\nb"\n', ["a\nb"]),
        ("a.csv", "id,text,note\n1,a\n\n,,\n2\n3,b,c,,\n", ["a", "", "", "", "b"]),
        ("a.csv", "Export, March\n\nid;prompt\n1;a\n", ["a"]),
        ("a.csv", "Export,,\nid,text,\n1,a,\n", ["a"]),
        ("a.csv", "# saved today\ntext\na\n", ["a"]),
        (
            "a.csv",
            'sentence\nHello, you\n"a;b"\n"Hi" she said\ntext\n',
            ["Hello, you", "a;b", '"Hi" she said', "text"],
        ),
        ("a.csv", ",sentence\n0,a\n", ["a"]),
        ("a.csv", "id,text\n1," + "哈" * 200_000, ["哈" * 200_000]),
        ("a.csv", "id,text\n", []),
        ("a.csv", "", []),
        ("a.tsv", 'id\ttext\n1\t"Go\n2\tnow."\n3\t"Hi"\n', ['"Go', 'now."', '"Hi"']),
        ("a.tsv", 'id\ttext\n1\t"Hi," I said\n2\t"open\n3\tb\n', ['"Hi," I said', '"open', "b"]),
        ("a.tsv", 'id\ttext\n1\t"a\nb"\n2\t"""c"""\n3\t"d, e"\n', ["a\nb", '"c"', "d, e"]),
        ("a.tsv", '"id"\t"text"\n"1"\t"a"\n', ["a"]),
        ("a.tsv.gz", gzip.compress("id\ttext\n1\t你好\n".encode("utf-16"), mtime=0), ["你好"]),
        ("a.jsonl", '"a"\n\n{"id": 1, "Prompt": "b\u2028"}\n[1, 2]', ["a", "", "b\u2028", [1, 2]]),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', [[{"role": "user"}]]),
        ("a.jsonl", '{"sentence": "a"}', ["a"]),
        ("a.jsonl", '"a"\n"b"', ["a", "b"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_forms_that_people_save(read, name, data, texts):
    records = read(name, data)
    assert [record.text for record in records] == texts
    assert [record.index for record in records] == list(range(len(texts)))
    assert not any(record.error for record in records)


@given(
    rows=st.lists(st.lists(st.text('ab ,;"\n你', max_size=6), min_size=3, max_size=3), max_size=6),
    delimiter=st.sampled_from(",;"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_reads_what_the_csv_module_writes(tmp_path_factory, rows, delimiter, quoting):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
            [["a", "text", "b"], *rows]
        )
    with Source(path) as source:
        records = list(source)
    assert [list(record.fields.values()) for record in records] == rows
    assert source.header + "".join(r.raw + "\n" for r in records) == path.read_text("utf-8")


@pytest.mark.parametrize(
    ("header", "row"),
    [("", '{"q": "a", "c": "b"}'), ("c,q\n", "b,a"), ("q\tc\n", "a\tb")],
)
def test_a_pipe_is_told_by_content_and_not_waited_for(monkeypatch, header, row):
    read_end, write_end = os.pipe()
    with (
        os.fdopen(read_end) as stdin,
        ThreadPoolExecutor() as pool,
        os.fdopen(write_end, "wb", 0) as feed,
    ):
        monkeypatch.setattr(sys, "stdin", stdin)
        feed.write(f"{header}{row}\n".encode())
        first = pool.submit(lambda: next(Source("-", column="Q", context_column="c")))
        record = first.result(timeout=20)
    assert (record.text, record.context) == ("a", "b")


def test_duplicate_and_empty_names_keep_every_cell(read, caplog):
    [record] = read("a.csv", "text,,text,text_3\na,b,c,d\n")
    assert record.fields == {"text": "a", "column_2": "b", "text_3_3": "c", "text_3": "d"}
    assert "several columns" in caplog.text


def test_lines_count_titles_and_quoted_newlines(read, caplog):
    records = read("a.csv", 'sep=,\nTitle\nid,text\n1,"a\nb"\n2,c\n')
    assert [record.line for record in records] == [4, 6]
    assert "line 3" in caplog.text


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("a.csv", "id,body\n1,a\n", {}, "--column one of 'id', 'body'"),
        ("a.csv", "Title\nid;body\n1;a\n", {}, "--column one of 'id', 'body'"),
        ("a.tsv", "Title\nid\tbody\n1\ta\n2\n3\tb\n", {}, "--column one of 'id', 'body'"),
        ("a.csv", "id,text\n1,a\n", {"column": "x"}, "no column 'x'.*'id', 'text'"),
        ("a.csv", "id,text\n1,a\n", {"context_column": "x"}, "--context-column"),
        ("a.jsonl", '{"id": 1, "body": "a"}', {}, "--column one of 'id', 'body'"),
        ("a.jsonl", '{"text": "a"}', {"column": "x"}, "no column 'x'"),
        ("a.json", json.dumps([{"text": "a"}]), {}, "one JSON document"),
        ("a.csv", "```csv\ntext,id\na,1\n```\n", {}, "Markdown fence"),
        ("a.txt", "\n```\ntext\na\n```\n", {"column": "text"}, "Markdown fence"),
    ],
)
def test_a_wrong_column_is_refused_on_opening(read, name, data, options, message):
    with pytest.raises(NextokError, match=message):
        read(name, data, **options)


@pytest.mark.parametrize(
    "bad",
    [
        b'{"text": "cut',
        b'{"id": 1}',
        b'{"text": null}',
        b'{"text": [1, true]}',
        b'{"text": "\\ud800"}',
        b'{"text": "\xff"}',
        b"[" * 100_000,
    ],
    ids=lambda bad: repr(bad[:20]),
)
def test_a_bad_json_line_is_one_record(read, bad):
    first, second = read("a.jsonl", bad + '\n{"text": "你"}\n'.encode())
    assert "a.jsonl, line 1 " in first.error
    assert (second.text, second.error) == ("你", None)


@pytest.mark.parametrize("bad", [b'1,"open', b"1,a,b", b"1,\xff", b'1,"a" b'])
def test_a_bad_row_is_one_record(read, bad):
    first, *rest = read("a.csv", b"id,text\n" + bad + '\n2,你\n3,"c"\n'.encode())
    assert "a.csv, line 2 " in first.error
    assert [(record.line, record.text) for record in rest] == [(3, "你"), (4, "c")]


def test_an_undecodable_line_is_kept_as_escapes(read):
    bad, good = read("a.txt", b"a\xffb\nc\n", encoding="utf-8")
    assert (bad.raw, bad.text, good.text) == ("a\\xffb", "", "c")
    assert "--encoding" in bad.error


def test_progress_follows_the_records(tmp_path, monkeypatch):
    path = tmp_path / "a.txt"
    path.write_bytes(b"123456789\n" * 100)
    with Source(path) as source:
        assert [record.bytes_read for record in source] == list(range(10, 1001, 10))
        assert source.bytes_read == source.total_bytes == 1000
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\n")))
    assert Source("-").total_bytes is None

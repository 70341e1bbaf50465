import csv
import gzip
import io
import json
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import openpyxl
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from nextok.errors import NextokError
from nextok.files.records import Source


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        path = tmp_path / name
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        with Source(path, **options) as source:
            return list(source.records)

    return read


@pytest.mark.parametrize(
    ("name", "data", "texts"),
    [
        ("a.txt", 'a,b\n\n{"text": 1}', ["a,b", "", '{"text": 1}']),
        ("a.csv", "id;text\r\n1;a, b\r\n", ["a, b"]),
        ("a.csv", "sep=|\nid|text\n1|a;b\n", ["a;b"]),
        ("a.CSV", 'id, Text \n1, "a, b"\n', ["a, b"]),
        ("a.csv", '"wrapped\nname",text\n1,"a\r\nb"\n', ["a\nb"]),
        ("a.csv", "id,text,note\n1,a\n\n,,\n2\n3,b,c,,\n", ["a", "", "b"]),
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
        ("a.jsonl", '"a"\n\n{"id": 1, "Prompt": "b\u2028"}\n[1, 2]', ["a", "b\u2028", [1, 2]]),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', [[{"role": "user"}]]),
        ("a.jsonl", '{"sentence": "a"}', ["a"]),
        ("a.jsonl", '"a"\n"b"', ["a", "b"]),
        # One column, without a header or below a title.
        ("a.csv", "The cat sleeps.\nA dog, too.\n", ["The cat sleeps.", "A dog, too."]),
        ("a.csv", "the cat sleeps\nthe dog barks\n", ["the cat sleeps", "the dog barks"]),
        ("a.tsv", "今天天气很好\n我们去学校\n", ["今天天气很好", "我们去学校"]),
        ("a.csv", "It is here.\ntext\nSo it is.\n", ["It is here.", "text", "So it is."]),
        ("a.csv", "word\ntext\nword\n", ["text", "word"]),
        ("a.csv", "Sentences for March\ntext\nA cat.\n", ["A cat."]),
        ("a.csv", "Sentences, March\nsentence\nA cat.\n", ["A cat."]),
        ("a.csv", "Report\n\ntext\nA cat.\n", ["A cat."]),
        ("a.csv", "Report,\n,\nsentence,\nA cat.,\n", ["A cat."]),
        ("a.csv", "A cat.,\nA dog.,\n", ["A cat.", "A dog."]),
        ("a.csv", "we read the text\nit is long\n", ["we read the text", "it is long"]),
        # An apostrophe that marks a cell as text, and those that are text.
        (
            "a.csv",
            "text\n'=1+1\n'- I don't\n'--' it is\n'Tis\n",
            ["=1+1", "- I don't", "'--' it is", "'Tis"],
        ),
        # Quotes at the start and the end of different rows.
        ("a.tsv", 'text\tid\n"Go\t1\nnow."\t2\n', ['"Go', 'now."']),
        ("a.tsv", 'id\ttext\n1\t"Go, go\n2\tand\n3\tnow."\n', ['"Go, go', "and", 'now."']),
        # Padding, stray returns and joined files.
        ("a.csv", 'id , text , n\n1 ,  a b  , 2\n2 , "c, ""d"" " , 3\n', ["a b", 'c, "d"']),
        ("a.csv", 'id,text\n"1",a\rb\n2,c\rd\n', ["a\rb", "c\rd"]),
        ("a.csv", 'id,text\r1,"a\nb\nc\nd"\r', ["a\nb\nc\nd"]),
        ("a.csv", "\ufeffid,text\n1,a\n" * 2, ["a", "a"]),
        ("a.csv", "\ufefftext\na\n" * 2, ["a", "a"]),
        ("a.txt", "\ufeffa\n" * 2, ["a", "a"]),
        ("a.jsonl", '\ufeff{"text": "a"}\n' * 2, ["a", "a"]),
        # JSON documents.
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.json", "[]", []),
        ("a.json", "[1, 2]\n[3]\n", [[1, 2], [3]]),
        ("a.json", '[{"role": "User "}]\n' * 2, [[{"role": "user"}]] * 2),
        ("a.json", '[\n {"text": "a"},\n {"text": ["b\\n", "c"]}\n]\n', ["a", "b\nc"]),
        ("a.jsonl", '[{"text": "a"}, {"text": "b"}]', ["a", "b"]),
        ("a.jsonl", '{\n "text": "a"\n}\n{\n "text": "b"\n}\n', ["a", "b"]),
        ("a.jsonl", '["a", "b"]\n', ["a\nb"]),
        ("a.jsonl", '{"doc": {"body": "a"}}\n', ["a"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_forms_that_people_save(read, name, data, texts):
    records = read(name, data)
    assert [record.texts[0] for record in records] == texts
    assert [record.index for record in records] == list(range(len(texts)))
    assert not any(record.error for record in records)


@given(
    rows=st.lists(
        st.lists(
            st.text('ab ,;"\n你', max_size=6).map(lambda cell: f"<{cell}>"), min_size=3, max_size=3
        ),
        max_size=6,
    ),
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
        records = list(source.records)
    assert [list(record.fields.values()) for record in records] == rows
    assert source.files[0].header + "".join(r.raw + "\n" for r in records) == path.read_text(
        "utf-8"
    )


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
        first = pool.submit(lambda: next(Source("-", columns=["Q"], context_column="c").records))
        record = first.result(timeout=20)
    assert (record.texts[0], record.context) == ("a", "b")


@pytest.mark.parametrize(
    ("data", "column", "texts"),
    [
        ("cat\ndog\n", "cat", ["dog"]),
        ("cat\ndog\n", "column_1", ["cat", "dog"]),
        ("text\ndog\n", "column_1", ["text", "dog"]),
        ("Stimuli\nSatz\nEin Hund.\n", "satz", ["Ein Hund."]),
        ("1,A cat.\n2,A dog.\n", "column_2", ["A cat.", "A dog."]),
        ("id,\n1,A cat.\n", "column_2", ["A cat."]),
        ("text,text\na,b\n", "text_2", ["b"]),
    ],
)
def test_the_flag_decides_what_the_first_row_is(read, data, column, texts):
    assert [record.texts[0] for record in read("a.csv", data, columns=[column])] == texts


@pytest.mark.parametrize("data", ['text\n"Go\nnow."\n', 'id\ttext\n1\t"Go\n2\n3\tnow."\n'])
def test_tsv_lines_that_may_be_one_row_are_not_merged(read, data):
    first, *_, last = read("a.tsv", data)
    assert "line 2 " in str(first.error) and "either one row or several" in str(first.error)
    assert last.texts == ['now."']


def test_a_joined_table_with_its_columns_in_another_order_is_not_misread(read):
    assert "another order" in str(read("a.csv", "id,text\n1,a\ntext,id\nb,2\n")[1].error)


def test_nested_keys_and_several_columns(read):
    data = '{"n": {"item": 7}, "translation": {"en": "a", "de": "b"}}\n{"translation": 1}'
    good, bad = read(
        "a.jsonl", data, columns=["translation.de", "Translation.EN"], group_columns=["n.item"]
    )
    assert (good.texts, good.group, good.error) == (["b", "a"], ("7",), None)
    assert "line 2 has no key" in str(bad.error)


def test_a_group_key_may_be_typed_in_full_width(read):
    records = read("a.csv", "item,text\n1,a\n\uff11,b\n2,c\n", group_columns=["item"])
    assert [record.group for record in records] == [("1",), ("1",), ("2",)]


def test_parquet_gives_nested_null_and_binary_texts(tmp_path):
    rows = [{"pair": {"en": "a"}, "raw": "é".encode()}, {"pair": {"en": None}, "raw": b"b"}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    with Source(tmp_path / "a.parquet", columns=["pair.en", "raw"]) as source:
        assert [record.texts for record in source.records] == [["a", "é"], ["", "b"]]


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.txt", ""), ("a.csv", 'id,text\n1,"'), ("a.jsonl", '{"text": "'), ("a.json", '["')],
)
def test_an_endless_line_is_refused_at_the_limit(read, monkeypatch, name, start):
    for module in "reading", "records":
        monkeypatch.setattr(f"nextok.files.{module}.MOST_RECORD_BYTES", 1 << 20)
    data = gzip.compress(f"{start}😀".encode()) + gzip.compress(b"a" * (1 << 20)) * 1000
    tracemalloc.start()
    try:
        with pytest.raises(NextokError, match="longer than the limit of 1 MiB"):
            read(name + ".gz", data)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_an_array_is_read_wherever_its_chunks_end(read, monkeypatch):
    texts = ["a", 'b "\\ 😀' * 9, "", "c"]
    data = json.dumps([{"n": -1.5e3, "ok": True, "text": text} for text in texts])
    for size in range(1, 40):
        monkeypatch.setattr("nextok.files.reading._CHUNK", size)
        assert [record.texts[0] for record in read("a.json", data)] == texts


def test_a_workbook_gives_the_sheet_with_the_column(tmp_path, caplog):
    book = openpyxl.Workbook()
    for _ in range(9):
        book.active.append(["Exported today"])
    sheet = book.create_sheet("Data")
    for row in [
        [],
        [None, "Title"],
        [None, "id", "text"],
        [None, 1, " =a\nb "],
        [],
        [None, 2, 1984],
    ]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    with Source(tmp_path / "a.xlsx") as source:
        rows = [(each.line, each.fields["id"], *each.texts) for each in source.records]
    assert rows == [(4, "1", "=a\nb"), (6, "2", "1984")]
    assert "'Data'" in caplog.text


@pytest.mark.parametrize(
    ("name", "module"), [("a.xlsx", "python_calamine"), ("a.parquet", "pyarrow.parquet")]
)
def test_a_missing_extra_is_named(read, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(NextokError, match=r"nextok\[tables\]"):
        read(name, "anything")


def test_duplicate_and_empty_names_keep_every_cell(read, caplog):
    [record] = read("a.csv", "text,,text,text_3\na,b,c,d\n")
    assert record.fields == {"text": "a", "column_2": "b", "text_3_3": "c", "text_3": "d"}
    assert "; column chooses another" in caplog.text


def test_lines_count_titles_and_quoted_newlines(read, caplog):
    records = read("a.csv", 'sep=,\nTitle\nid,text\n1,"a\nb"\n2,c\n')
    assert [record.line for record in records] == [4, 6]
    assert "line 3" in caplog.text


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("a.csv", "id,body\n1,a\n", {}, "set column to one of 'id', 'body'"),
        ("a.csv", "Title\nid;body\n1;a\n", {}, "set column to one of 'id', 'body'"),
        ("a.tsv", "Title\nid\tbody\n1\ta\n2\n3\tb\n", {}, "set column to one of 'id', 'body'"),
        ("a.csv", "id,text\n1,a\n", {"columns": ["x"]}, "no column 'x'.*'id', 'text'"),
        ("a.csv", "id,text\n1,a\n", {"context_column": "x"}, "set context_column to"),
        ("a.jsonl", '{"id": 1, "body": "a"}', {}, "set column to one of 'id', 'body'"),
        ("a.jsonl", '{"text": "a"}', {"columns": ["x"]}, "no column 'x'"),
        ("a.json", '[\n{"text": "a"},\n{"text": oops}]', {}, "line 3 is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n', {}, "ends before its array does"),
        ("a.csv", "cat\ndog\n", {}, "header or a record; set column to one of 'cat'.*'column_1'"),
        ("a.csv", "Yes\nIt is so.\n", {}, "either its header or a record"),
        ("a.xlsx", "text\na\n", {}, "Cannot read .* as a workbook"),
        ("a.parquet", "text\na\n", {}, "Cannot read .* as a Parquet file"),
        ("a.csv", "```csv\ntext,id\na,1\n```\n", {}, "Markdown fence"),
        ("a.txt", "\n```\ntext\na\n```\n", {"columns": ["text"]}, "Markdown fence"),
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
    assert "a.jsonl, line 1 " in str(first.error)
    assert (second.texts[0], second.error) == ("你", None)


@pytest.mark.parametrize("bad", [b'1,"open', b"1,a,b", b"1,\xff", b'1,"a" b'])
def test_a_bad_row_is_one_record(read, bad):
    first, *rest = read("a.csv", b"id,text\n" + bad + '\n2,你\n3,"c"\n'.encode())
    assert "a.csv, line 2 " in str(first.error)
    assert [(record.line, record.texts[0]) for record in rest] == [(3, "你"), (4, "c")]


def test_an_undecodable_line_is_kept_as_escapes(read):
    bad, good = read("a.txt", b"a\xffb\nc\n", encoding="utf-8")
    assert (bad.raw, *bad.texts, *good.texts) == ("a\\xffb", "", "c")
    assert bad.error.options == ["encoding"]


def test_progress_follows_the_records(tmp_path, monkeypatch):
    path = tmp_path / "a.txt"
    path.write_bytes(b"123456789\n" * 100)
    with Source(path) as source:
        assert [record.bytes_read for record in source.records] == list(range(10, 1001, 10))
        assert source.total_bytes == 1000
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\n")))
    assert Source("-").total_bytes is None

"""However people save their records, every command gives the results of the clean file."""

import csv
import gzip
import io
import json
import random
from functools import partial
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

ENGLISH = "the cat sleeps", "A dog, too.", 'She said "no"', "one; two | three", "=2*A1", "1984"
ENGLISH += '"Go', 'now."', "back\\slash", "{braces}", "it's here"
FOREIGN = {
    "gb18030": ("今天天气很好。", "我们去学校读书，好吗？"),
    "big5": ("我們今天去學校讀書。", "謝謝你的幫忙！"),
    "cp1252": ("Il a été élu.", "Die Männer überqueren die Straße."),
}
UNICODE = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"
KINDS = "txt", "csv", "csv", "tsv", "jsonl", "json", "xlsx", "parquet"
NGRAM = "--arch", "ngram", "--order", 3, "--tokenizer", "char", "--threads", 1, "--overwrite"
COMMANDS = {
    "score": ("score", "-m", "model", "--lines", "-o", "out.txt", "-i"),
    "generate": ("generate", "-m", "model", "--seed", 1, "--do-sample", "--max-new-tokens", 4),
    "train": ("train", *NGRAM, "--out", "out.arpa"),
}
COMMANDS["generate"] += "-o", "out.txt", "-i"


@pytest.fixture
def run(cli):
    run = partial(cli, model=None)
    Path("corpus.txt").write_text("\n".join(sum(FOREIGN.values(), ENGLISH)), "utf-8")
    assert run("train", *NGRAM, "--out", "model", "corpus.txt").status == 0
    return run


def table_rows(rng, texts):
    """With or without other columns, padding, a title and empty rows."""
    names = rng.choice([["text"], ["id", "text"], ["Text", "id", "note"]])
    pad = rng.choice(["{}", "{}", " {} "]).format
    rows = [[pad(text if n.lower() == "text" else "7") for n in names] for text in texts]
    for _ in range(rng.randrange(3)):
        rows.insert(rng.randint(0, len(rows)), rng.choice([[], [""] * len(names)]))
    return [*rng.choice([[], [["Export of March"]], [["Export of March"], []]]), names, *rows]


def spelled(rng, kind, texts):
    if kind == "txt":
        return "\n".join(texts)
    objects = [{"id": number, "text": text} for number, text in enumerate(texts)]
    dump = partial(json.dumps, ensure_ascii=rng.random() < 0.3)
    if kind == "jsonl":
        return rng.choice(["\n", "\n\n"]).join(map(dump, rng.choice([objects, texts])))
    if kind == "json":
        return dump(rng.choice([objects, texts]), indent=rng.choice([None, 2]))
    delimiter = "\t" if kind == "tsv" else rng.choice(",;\t|")
    quoting, table = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), io.StringIO()
    writer = csv.writer(table, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows(table_rows(rng, texts))
    return table.getvalue()[:-1]


def saved(rng, texts, legacy):
    path = Path(f"saved.{(kind := rng.choice(KINDS))}")
    if kind == "parquet":
        parquet.write_table(pyarrow.table({"id": range(len(texts)), "text": texts}), path)
    elif kind == "xlsx":
        book = openpyxl.Workbook()
        for number, row in enumerate(table_rows(rng, texts), 1):
            for column, text in enumerate(row, 1):
                book.active.cell(number, column, text).data_type = "s"  # never a formula
        book.save(path)
    else:
        text = spelled(rng, kind, texts) + rng.choice(["", "\n"])
        text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        data = text.encode(rng.choice([*UNICODE, legacy, legacy]))
        if rng.random() < 0.2:
            path, data = Path(f"{path}.gz"), gzip.compress(data)
        path.write_bytes(data)
    return path


def results(run, command, path, *flags):
    outcome = run(*COMMANDS[command], path, *flags)
    assert outcome.status == 0, (outcome.err, Path(path).read_bytes())
    return Path("out.arpa" if command == "train" else "out.txt").read_bytes()


@pytest.mark.parametrize(("command", "cases"), [("score", 150), ("generate", 20), ("train", 20)])
def test_any_saved_form_gives_the_results_of_the_clean_file(run, command, cases):
    for seed in range(cases):
        rng = random.Random(f"{command} {seed}")
        legacy = rng.choice(list(FOREIGN))
        texts = [*rng.sample(ENGLISH, rng.randint(1, 5)), *FOREIGN[legacy]]
        rng.shuffle(texts)
        Path("clean.txt").write_text("\n".join(texts) + "\n", "utf-8")
        path = saved(rng, texts, legacy)
        assert results(run, command, path) == results(run, command, "clean.txt"), path.read_bytes()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_damaged_file_is_refused_with_its_cause(run, command):
    for name, data, cause in [
        ("a.txt", "我们去学校\n".encode() + b"a\xff\n", "line 2 is not valid UTF-8"),
        ("a.txt.gz", gzip.compress(b"the cat\n" * 99)[:-9], "truncated"),
        ("a.csv", b"id,text\n1,the cat\n2,A dog, too.\n", "line 3 has 3 cells"),
        ("a.tsv", b'text\n"Go\nnow."\n', "either one row or several"),
        ("a.jsonl", b'{"text": "the cat"}\n{"text": "the', "line 2 is not valid JSON"),
    ]:
        Path(name).write_bytes(data)
        outcome = run(*COMMANDS[command], name)
        assert outcome.status == 2 and cause in outcome.err


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", "text,body\nno,the cat\nno,a dog\n", "body"),
        ("a.jsonl", '{"t": {"en": "the cat", "de": "no"}}\n{"t": {"en": "a dog"}}', "t.en"),
    ],
)
def test_an_ngram_learns_the_column_and_not_the_syntax(run, name, content, column):
    Path(name).write_text(content)
    Path("clean.txt").write_text("the cat\na dog\n")
    assert results(run, "train", name, "--column", column) == results(run, "train", "clean.txt")


def test_formulas_and_decimal_commas_survive_resuming(run):
    command = "score", "-m", "model", "-i", "a.csv", "-o"
    Path("a.csv").write_text('id;text\n1;=2*A1\n2;"open\n')
    assert "line 3" in run(*command, "out.csv.gz").refusal
    Path("a.csv").write_text("id;text\n1;=2*A1\n2;@the cat\n")
    assert "Resuming after 1 record" in run(*command, "out.csv.gz", "--resume").err
    expected = [each["logprob"] for each in run(*command[:-1], "--json").objects]
    with gzip.open("out.csv.gz", "rt", encoding="utf-8-sig") as file:
        rows = [(row["text"], row["logprob"]) for row in csv.DictReader(file, delimiter=";")]
    figures = [repr(logprob).replace(".", ",") for logprob in expected]
    assert rows == list(zip(["'=2*A1", "'@the cat"], figures, strict=True))
    again = run("score", "-m", "model", "-i", "out.csv.gz", "--json").objects
    assert [each["logprob"] for each in again] == expected


def test_a_piped_conversation_may_come_from_windows(cli):
    talk, text = partial(cli, "chat", "--max-new-tokens", 3, "--seed", 1, "--json"), "Hi\n你好\n"
    expected = talk(stdin=text).objects
    assert len(expected) == 2
    for encoding in "utf-8-sig", "utf-16", "gbk":
        assert talk(stdin=text.replace("\n", "\r\n").encode(encoding)).objects == expected

"""Which files count as text, pairs or conversations, and how they are split."""

import csv
import gzip
import io
import json
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextok.errors import NextokError
from nextok.files.datasets import read_examples
from nextok.training.dataset import hold_out_records, prepare
from nextok.training.settings import checked_job

PAIRS = [
    ("Well, yes, I think so; maybe.", "嗯，我想是吧。"),
    ('He said "no" twice.', "他说了两次“不”。"),
    ("Good morning!", "早上好！"),
    ("Where is it?", "它在哪里？"),
]
PROSE = "".join(f"Line {number}, with 北京 in it.\n" for number in range(40))
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def run(tmp_path):
    def run(*paths, kind="decoder", tokenizer="char", vocab_size=None, **given):
        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        job = checked_job(paths, "model", None, given)
        return prepare(scratch, job.corpus, job.valid, kind, tokenizer, vocab_size)

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


def table(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def lines(values):
    return "".join(f"{value}\n" for value in values)


def json_lines(values):
    return lines(map(json.dumps, values))


def keyed(source, target, **others):
    return json_lines({**others, target: b, source: a} for a, b in PAIRS)


def text_of(prepared):
    return prepared.tokenizer.decode(np.append(prepared.train.tokens, prepared.valid.tokens))


def pairs_of(prepared, *parts):
    decode = prepared.tokenizer.decode
    return [
        (decode([*source, *tokens[~trained]]), decode(tokens[trained]))
        for part in parts or (prepared.train, prepared.valid)
        for source, tokens, trained in part
    ]


TEXTS = {
    "windows.txt": PROSE.replace("\n", "\r\n").encode("utf-16"),
    "unfinished.txt": PROSE[:-1],
    "packed.gz": gzip.compress(PROSE.encode("gb18030"), mtime=0),
    "rows.csv": table(
        [("id", "text", "source"), *((1, line, "web") for line in PROSE.splitlines())]
    ),
    "one.csv": table([["sentence"], *([line] for line in PROSE.splitlines())]),
    "objects.jsonl": json_lines({"text": line} for line in [*PROSE.splitlines(), None]),
    "unnamed": json_lines({"text": line} for line in PROSE.splitlines()),
    "bare.csv": table([line] for line in PROSE.splitlines()),
    "lines.jsonl": json_lines([{"text": PROSE.splitlines()}]),
    "strings.json": json.dumps(PROSE.splitlines()),
    "strings.jsonl": json_lines([PROSE]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_form_of_a_text_gives_the_same_ids(run, write, name):
    prepared = run(write(name, TEXTS[name]))
    assert text_of(prepared) == PROSE
    assert prepared.fingerprint == run(write("plain.txt", PROSE)).fingerprint


ONE_FILE = {
    "bare.tsv": lines(map("\t".join, PAIRS)),
    "quoted.tsv": lines(
        "\t".join('"' + t.replace('"', '""') + '"' for t in pair) for pair in PAIRS
    ),
    "trailing.tsv": lines(f"{a}\t{b}\t" for a, b in PAIRS),
    "ragged.tsv": lines(["Alone.", *map("\t".join, PAIRS), "Alone too."]),
    "bare.csv": table(PAIRS),
    "languages.tsv": table([("en", "zh"), *PAIRS], "\t"),
    "semicolons.csv": table([("English text", "中文"), *PAIRS], ";"),
    "named.csv": table([("Target", "id", "Source"), *((b, 7, a) for a, b in PAIRS)]),
    "named": table([("source", "target"), *PAIRS]),
    "asking": table([("question", "answer", "Checked?"), *((*pair, "no") for pair in PAIRS)]),
    "titled.csv": table([("My pairs",), (), ("src", "tgt"), *PAIRS, ("", "")]),
    "prompts.jsonl": keyed("prompt", "completion", id=3),
    "array.json": json.dumps([{"src": a, "tgt": b} for a, b in PAIRS], indent=2),
    "array": json.dumps([{"src": a, "tgt": b} for a, b in PAIRS]),
    "nested.jsonl": json_lines({"translation": {"en": a, "zh": b}} for a, b in PAIRS),
    "prompts": keyed("question", "answer"),
}


@pytest.mark.parametrize("kind", ["decoder", "encoder-decoder"])
@pytest.mark.parametrize("name", ONE_FILE)
def test_pairs_in_one_file(run, write, name, kind):
    assert sorted(pairs_of(run(write(name, ONE_FILE[name]), kind=kind))) == sorted(PAIRS)


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.jsonl", keyed("en", "zh", id=1), {"column": "EN", "target_column": "zh"}),
        ("a.jsonl", keyed("en", "zh"), {"column": "en"}),
        (
            "a.jsonl",
            json_lines({"id": 1, "translation": {"zh": b, "en": a}} for a, b in PAIRS),
            {"column": "translation.en", "target_column": "translation.zh"},
        ),
        ("a.jsonl", keyed("target", "source"), {"target_column": "source"}),
        ("a.txt", lines(map("\t".join, PAIRS)), {}),
        (
            "a.txt",
            lines(f"{b}\tCC-BY\t{a}" for a, b in PAIRS),
            {"column": "column_3", "target_column": "column_1"},
        ),
    ],
)
def test_chosen_columns(run, write, name, content, columns):
    prepared = run(write(name, content), kind="encoder-decoder", **columns)
    assert sorted(pairs_of(prepared)) == sorted(PAIRS)


@pytest.mark.parametrize(
    "opening", ['The "question" and the "answer"', "Input, output, and all the rest.", "```python"]
)
def test_prose_is_no_table_whatever_it_opens_with(run, write, opening):
    text = f"{opening}\n\n{PROSE}"
    assert text_of(run(write("a.txt", text))) == text


@pytest.mark.parametrize("by_flags", [False, True])
@pytest.mark.parametrize(("passage", "target"), [("input", "output"), ("context", "response")])
@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_alpaca_and_dolly_keep_what_the_instruction_is_about(
    run, write, name, passage, target, by_flags
):
    keys = "instruction", passage, target, "text"
    rows = [("Translate.", a, b, "whole") for a, b in PAIRS] + [("Greet me.", "", "Hi!", "whole")]
    objects = [dict(zip(keys, row, strict=True)) for row in rows]
    path = write(name, json.dumps(objects) if name == "a.json" else table([keys, *rows]))
    columns = {"column": "instruction", "target_column": target} if by_flags else {}
    expected = [(f"Translate.\n\n{a}", b) for a, b in PAIRS] + [("Greet me.", "Hi!")]
    assert sorted(pairs_of(run(path, **columns))) == sorted(expected)


@pytest.mark.parametrize("name", ["a.json", "unnamed"])
def test_sharegpt_gives_the_usual_messages(write, name):
    turns = [("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello")]
    record = {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}
    (example,) = read_examples(write(name, json.dumps([record])), ("text", "pairs", "chat"), None)
    assert example[:2] == ("chat", [{"role": "system", "content": "Be brief."}, *CHAT])


def test_a_stray_return_shifts_no_pair(run, write):
    source, target = write("a.en", "one\ntw\ro\nthree\n"), write("a.de", "ONE\nTWO\nTH\rREE\n")
    pairs = pairs_of(run(source, target=[target], kind="encoder-decoder"))
    assert sorted(pairs) == [("one", "ONE"), ("three", "TH\rREE"), ("tw\ro", "TWO")]


def test_empty_rows_of_aligned_tables_shift_no_pair(run, write):
    source, target = write("a.csv", "text\na\n\nc\nd\n"), write("b.csv", "text\nA\nB\n\nD\n")
    assert sorted(pairs_of(run(source, target=[target]))) == [("a", "A"), ("d", "D")]


def test_only_ascii_white_space_is_blank(run, write):
    texts = [PROSE[:-1], "\u3000", "\u2028"]
    assert text_of(run(write("a.jsonl", json_lines(texts)))) == lines(texts)
    pairs = [*PAIRS, ("\u3000", "\x85")]
    assert sorted(pairs_of(run(write("a.csv", table(pairs))))) == sorted(pairs)


def test_a_column_alone_is_text_to_a_decoder(run, write):
    prepared = run(write("a.jsonl", keyed("prompt", "completion")), column="prompt")
    assert text_of(prepared) == lines(source for source, _ in PAIRS)


def test_aligned_files_and_one_notice_for_empty_sides(run, write, caplog):
    sources, targets = zip(PAIRS[0], ("", "空"), *PAIRS[1:], ("alone", " "), strict=True)
    source, target = write("a.en", lines(sources)), write("a.zh", lines(targets) + "\n\n")
    held_out = write("b.tsv", lines(map("\t".join, [("source", "target"), *PAIRS[:2]])))
    prepared = run(source, target=[target], valid=[held_out], kind="encoder-decoder")
    assert pairs_of(prepared, prepared.train) == PAIRS
    assert pairs_of(prepared, prepared.valid) == PAIRS[:2]
    assert prepared.references == [target for _, target in PAIRS[:2]]
    assert caplog.messages == [
        f"Skipped 2 records with an empty side, starting at {source}, line 2."
    ]


def test_standard_input(run, write, monkeypatch):
    with Path(write("piped", PROSE)).open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert text_of(run("-", tokenizer="bpe")) == PROSE


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.txt", "", {}, "0 words in 0 characters"),
        ("a.txt", " \n\n", {}, "0 words in 3 characters"),
        ("a.txt", "tiny", {}, "5 tokens, and at least 16"),
        ("a.txt", b"ok\n\xff\n", {"encoding": "utf-8"}, "line 2 is not valid UTF-8"),
        ("a.txt", PROSE, {"kind": "encoder-decoder"}, "holds plain text.*with target,"),
        ("a.txt", PROSE, {"valid_target": ["b"]}, "valid_target has no sources"),
        ("a.txt", PROSE, {"valid": ["-"], "target": ["-"]}, "only once"),
        ("a.txt", PROSE, {"target": ["b", "c"]}, "number 1, the target files 2"),
        ("a.txt", "北京是中国的首都，我住在北京。\n" * 9, {"tokenizer": "word"}, "char or bpe"),
        ("a.tsv", ONE_FILE["bare.tsv"], {"tokenizer": "word"}, "char or bpe"),
        ("a.txt", PROSE, {"tokenizer": "bpe", "vocab_size": 259, "kind": "masked"}, "260"),
        ("a.tsv", "source\ttarget\na\tb\na\tc\n", {}, "2 records with 1 source"),
        ("a.tsv", "source\ttarget\na\t\n", {}, "only 1 record with an empty side"),
        ("a.tsv", ONE_FILE["bare.tsv"] * 2 + "a\tb\tc\n", {}, "line 9 has 3 cells"),
        ("a.tsv", f"```tsv\n{ONE_FILE['bare.tsv']}```\n", {}, "Markdown fence"),
        ("a.csv", table([["messages"], [json.dumps(CHAT)]]), {}, "line 2 has .* in a string"),
        ("a.jsonl", json_lines([{"Messages": str(CHAT)}]), {}, "line 1 has .* in a string"),
        ("a.csv", ONE_FILE["named.csv"], {"target_column": "zh"}, "target_column to one of 'Tar"),
        ("a.csv", ONE_FILE["named.csv"], {"kind": "masked"}, "no obvious text column"),
        ("a.jsonl", keyed("prompt", "output", question=""), {}, "no obvious source and target"),
        ("a.csv", table([("Hello", "Hallo"), *PAIRS]), {}, "either its header or a record"),
        ("a.jsonl", '{"prompt": "a"}\n' + keyed("prompt", "completion"), {}, "line 1 has no key"),
        ("a.jsonl", json_lines([CHAT]), {}, "no chat template"),
        ("a.jsonl", json_lines([CHAT]), {"kind": "masked"}, "holds conversations"),
        ("a.jsonl", json_lines([CHAT, [{"by": "gpt"}]]), {}, 'line 2: .* no "role"'),
        ("a.jsonl", json_lines([CHAT, "text"]), {}, "line 2 holds plain text, after conv"),
        ("a.jsonl", json_lines([CHAT[:1]]), {}, "no answer by the assistant"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else None,
)
def test_refusals(run, write, name, content, settings, message):
    with pytest.raises(NextokError, match=message):
        run(write(name, content), **settings)


def test_parallel_files_must_match(run, write):
    source, target = write("a.en", "a\nb\nc\n"), write("a.de", "x\ny\n")
    with pytest.raises(NextokError, match=r"a\.en has 3 lines and .*a\.de has 2"):
        run(source, target=[target])
    with pytest.raises(NextokError, match=r"holds plain text.*with valid_target,"):
        run(source, target=[source], valid=[source])


@pytest.mark.parametrize(("length", "held_out"), [(20, 2), (1000, 50)])
def test_the_end_of_a_short_text_is_held_out(run, write, length, held_out):
    prepared = run(write("a.txt", "a" * (length - held_out) + "b" * (held_out - 1)))
    assert prepared.tokenizer.decode(prepared.valid.tokens) == "b" * (held_out - 1) + "\n"
    assert len(prepared.train.tokens) == length - held_out


def test_passages_from_all_over_a_long_text_are_held_out(run, write):
    text = "".join(letter * 100_000 for letter in "abcdefgh") + "\n"
    prepared = run(write("a.txt", text))
    assert sorted(text_of(prepared)) == sorted(text)
    held_out = prepared.tokenizer.decode(prepared.valid.tokens)
    assert (len(held_out), set(held_out)) == (32_768, set("abcdefgh"))


def test_held_out_pairs_are_scattered_and_share_no_source(run, write):
    pairs = [(f"Source {number % 200}.", f"Target {number}.") for number in range(400)]
    prepared = run(write("a.csv", table(pairs)), kind="encoder-decoder")
    train, valid = (pairs_of(prepared, part) for part in (prepared.train, prepared.valid))
    assert sorted(train + valid) == sorted(pairs)
    assert len(valid) == 20
    assert not dict(train).keys() & dict(valid).keys()
    assert len({pairs.index(pair) // 50 for pair in valid}) > 4
    assert prepared.references == [target for _, target in valid]


@settings(max_examples=40)
@given(st.lists(st.sampled_from([1, 1, 2, 30, 900, 30_000]), min_size=2, max_size=30))
def test_both_parts_get_records_however_the_sources_repeat(counts):
    hashes = np.arange(len(counts), dtype=np.uint64).repeat(counts)
    chosen = hold_out_records(hashes, "corpus")
    assert 0 < chosen.sum() <= max(min(len(hashes) // 20, 1000), min(counts))
    assert not np.isin(hashes[~chosen], hashes[chosen]).any()
    assert not chosen.all()


@pytest.mark.parametrize("tokenizer", ["char", "word", "bpe"])
def test_the_fingerprint_follows_the_data(run, write, tokenizer):
    path = write("a.txt", PROSE)
    first = run(path, tokenizer=tokenizer)
    again, resumed = run(path, tokenizer=tokenizer), run(path, tokenizer=first.tokenizer_folder)
    assert first.fingerprint == again.fingerprint == resumed.fingerprint
    assert (resumed.tokenizer_folder, resumed.generation) == (first.tokenizer_folder, {})
    other = write("b.txt", PROSE.replace("Line 7", "Line 8"))
    assert run(other, tokenizer=first.tokenizer_folder).fingerprint != first.fingerprint


def test_pickles_refer_to_the_files(run, write):
    text = run(write("a.txt", PROSE * 20))
    records = run(write("a.tsv", lines(f"{a * 200}\t{b}" for a, b in PAIRS)))
    for prepared, content in (text, text_of), (records, pairs_of):
        expected, stored = content(prepared), pickle.dumps(prepared)
        assert content(pickle.loads(stored)) == expected
        assert len(stored) < 3000

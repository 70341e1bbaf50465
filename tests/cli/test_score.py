import csv
import gzip
import json
import math
import tracemalloc
from pathlib import Path

import pytest
import torch

import nextok
from nextok.scoring import passages

LINES = ["the cat is", "", "北京 is the", "a"]
TEXT = "the cat is in 北京, and 龘 is not.\n" * 12


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


def read_table(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def spans(items):
    return [(each.text, each.start, each.end, each.logprob) for each in items]


def spans_of(rows):
    def logprob(row):
        return None if row["logprob"] in (None, "") else float(row["logprob"])

    return [(row["text"], int(row["start"]), int(row["end"]), logprob(row)) for row in rows]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(passages, "PART_CHARACTERS", 64)
    monkeypatch.setattr(passages, "MARGIN", 32)


def test_a_text_scores_as_in_transformers(cli, oracle, tiny_model):
    tokenizer = tiny_model("gpt2").tokenizer
    ids = torch.tensor([tokenizer.encode("<|endoftext|>the cat is")])
    perplexity = math.exp(oracle("gpt2")(ids, labels=ids).loss)
    (result,) = cli("score", "the cat is", "--json", model="gpt2").objects
    assert result["perplexity"] == pytest.approx(perplexity, 1e-4)
    assert result["count"] == ids.shape[1] - 1
    assert f"{result['perplexity']:,.2f}" in cli("score", "the cat is", model="gpt2").out


@pytest.mark.parametrize(
    ("name", "words", "settings"),
    [
        ("gpt2", "--bos --eos", {"bos": True, "eos": True}),
        ("gpt2", "--window 8 --stride 3", {"window": 8, "stride": 3}),
        ("gpt2", "--prefix a", {"context": "a"}),
        ("gpt2", "--context a --separator=", {"context": "a", "separator": ""}),
        ("bert", "--masking token", {"masking": "token"}),
        ("t5", "--context cat --prefix say: --no-eos", {"context": "say:cat", "eos": False}),
    ],
)
def test_settings_reach_the_model(cli, tiny_model, name, words, settings):
    text = "the cat is in 北京, and the cat is not"
    expected = tiny_model(name).score(text, **settings).logprob
    for way in [], ["--lines"]:
        (result,) = cli("score", text, *way, *words.split(), "--json", model=name).objects
        assert result["logprob"] == expected


def test_figures_that_are_not_finite_are_null(cli):
    run = cli("score", "a", "--no-bos", "--json", model="gpt2")
    assert [run.objects[0][name] for name in ("count", "logprob", "perplexity")] == [0, None, None]
    assert "No token was scored" in run.err


def test_a_masked_model_says_what_it_gives(cli):
    assert "pseudo-log-likelihood" in cli("score", "the cat", model="bert").out
    run = cli("score", "the cat", "--lines", "--json", model="bert")
    assert run.objects[0]["pseudo"]
    assert "pseudo-log-likelihood" in run.err


@pytest.mark.parametrize("unit", ["tokens", "words"])
def test_a_file_in_parts_has_the_spans_of_the_whole(cli, tiny_model, small_parts, unit):
    score = tiny_model("gpt2").score(TEXT.removesuffix("\n"))
    expected = spans(getattr(score, unit))
    words = "score", "--input", write("in.txt", TEXT), f"--{unit}"
    (result,) = cli(*words, "--json", model="gpt2").objects
    assert (result["logprob"], spans_of(result[unit])) == (score.logprob, expected)
    cli(*words, "--output", "out.csv", model="gpt2")
    rows = read_table("out.csv")
    assert spans_of(rows) == expected
    assert float(rows[1]["bits"]) == pytest.approx(-expected[1][3] / math.log(2))
    table = cli(*words, model="gpt2").lines[1 : len(expected) + 1]
    assert [tuple(map(int, row.split()[:2])) for row in table] == [span[1:3] for span in expected]


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_the_last_line_end_is_no_part_of_a_text(cli, tiny_model, monkeypatch, ending):
    monkeypatch.setattr("nextok.files.reading._CHUNK", 5)
    text = "the cat\n\n\nis in\n北京"
    (result,) = cli("score", "--json", stdin=text + ending).objects
    assert result["logprob"] == tiny_model("llama").score(text).logprob


def test_an_empty_text_still_gives_valid_output(cli):
    assert cli("score", "", "--words", "--json").objects[0]["words"] == []
    cli("score", "", "--words", "--output", "out.csv")
    assert Path("out.csv").read_text(encoding="utf-8-sig").startswith("token_id,text,")


@pytest.mark.parametrize("way", [["--words"], ["--lines"]])
def test_a_longer_file_takes_no_more_memory(cli, monkeypatch, way):
    monkeypatch.setattr(passages, "PART_CHARACTERS", 1024)
    monkeypatch.setattr("nextok.scoring.scorer.GROUP_TOKENS", 256)
    monkeypatch.setattr("nextok.files.reading._CHUNK", 1024)

    def peak(copies):
        words = "score", "-i", write("in.txt", TEXT * copies), "-o", "out.jsonl", "--window", 16
        tracemalloc.start()
        try:
            assert cli(*words, *way).status == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(50) < 1.3 * peak(10)


def test_the_input_is_never_overwritten(cli):
    assert "is the input" in cli("score", "-i", write("in.txt", TEXT), "-o", "in.txt").refusal
    assert Path("in.txt").read_text(encoding="utf-8") == TEXT


def test_lines_are_scored_one_by_one(cli, tiny_model):
    expected = [tiny_model("llama").score(line).logprob for line in LINES]
    stdin = "\r\n".join(LINES)
    assert [
        r["logprob"] for r in cli("score", "--lines", "--json", stdin=stdin).objects
    ] == expected
    run = cli("score", "--lines", stdin=stdin)
    cells = [line.split("\t")[0] for line in run.lines]
    assert [float(cell) if cell else None for cell in cells] == expected
    assert "Columns: logprob, count" in run.err


def test_a_table_keeps_its_columns_with_a_row_for_each_word(cli, tiny_model):
    write("in.csv", "id,source,target\n7,the cat,is a cat\n8,,北京\n")
    words = "--column", "target", "--context-column", "source", "--prefix", "say: ", "--words"
    cli("score", "-i", "in.csv", "-o", "out.csv", *words, model="t5")
    rows = read_table("out.csv")
    for name, source, target in ("7", "the cat", "is a cat"), ("8", "", "北京"):
        expected = tiny_model("t5").score(target, context="say: " + source)
        assert spans_of(row for row in rows if row["id"] == name) == spans(expected.words)


def test_each_column_of_a_minimal_pair_gets_its_own_figures(cli, tiny_model):
    pairs, model = [("the cat is", "cat the is"), ("北京 is", "is 北京 a")], tiny_model("llama")
    write("in.csv", "good,bad\n" + "".join(f"{good},{bad}\n" for good, bad in pairs))
    words = "score", "-i", "in.csv", "--column", "good", "--column", "bad"
    cli(*words, "-o", "out.csv")
    figures = [[float(r["good_logprob"]), float(r["bad_logprob"])] for r in read_table("out.csv")]
    assert figures == [[model.score(text).logprob for text in pair] for pair in pairs]
    rows = cli(*words, "--words", "--json").objects
    own = [row for row in rows if (row["line"], row["column"]) == (3, "bad")]
    assert spans_of(own) == spans(model.score(pairs[1][1]).words)
    worst = [max(model.score(text).perplexity for text in pair) for pair in pairs]
    kept = cli(*words, "--max-perplexity", min(worst)).lines
    assert kept == ["good,bad", ",".join(pairs[worst.index(min(worst))])]


@pytest.mark.parametrize("way", [[], ["--lines"], ["--words"]])
def test_several_inputs_are_each_scored(cli, tiny_model, way):
    texts = {"a.txt": "the cat is", "b.txt": "北京 is the"}
    inputs = [word for name, text in texts.items() for word in ("-i", write(name, text))]
    results = cli("score", *inputs, *way, "--json").objects
    assert [(result["file"], result["logprob"]) for result in results] == [
        (name, tiny_model("llama").score(text).logprob) for name, text in texts.items()
    ]


def test_the_filter_copies_passing_records(cli, tiny_model):
    texts = ["the cat is", "北京 is the", "is a the", "cat cat cat"]
    perplexities = [score.perplexity for score in tiny_model("llama").score(texts)]
    limit = sorted(perplexities)[1]
    lines = [f'{{"text":"{text}",  "n":1.0}}' for text in texts]
    run = cli("score", "-i", write("in.jsonl", "\n".join(lines)), "--max-perplexity", limit)
    assert run.lines == [line for line, p in zip(lines, perplexities, strict=True) if p <= limit]
    assert "kept 2" in run.err


@pytest.mark.parametrize("way", [[], ["--words"], ["--max-perplexity", 1e9]])
def test_a_bad_line_is_passed_by_resuming_with_skip(cli, way):
    write("in.jsonl", '"the cat"\n"is a"\n{oops\n"北京 is"\n')
    words = "score", "-i", "in.jsonl", *way
    stopped = cli(*words, "-o", "out.jsonl")
    assert stopped.status == 2
    assert "line 3" in stopped.err
    assert "is a" in Path("out.jsonl").read_text(encoding="utf-8")
    cli(*words, "-o", "out.jsonl", "--resume", "--on-error", "skip")
    assert Path("out.jsonl").read_text(encoding="utf-8") == cli(*words, "--on-error", "skip").out


@pytest.mark.parametrize("way", [[], ["--lines"]])
def test_models_are_ranked_by_bits_per_character(cli, tiny_folder, tiny_model, way):
    text, names = "the cat is 龘\nis the cat", ["gpt2", "bert", "llama"]
    words = "score", *way, *(word for name in names for word in ("-m", tiny_folder(name)))
    results = cli(*words, "--json", model=None, stdin=gzip.compress(text.encode())).objects
    assert results == sorted(results, key=lambda result: result["bits_per_char"])
    texts = text.split("\n") if way else [text]
    assert {result["model"]: result["logprob"] for result in results} == {
        str(tiny_folder(name)): sum(s.logprob for s in tiny_model(name).score(texts))
        for name in names
    }
    table = cli(*words, "-i", write("in.txt", text), model=None).lines[1:]
    assert [row.split()[4] for row in table] == [result["model"] for result in results]
    assert sum(row.endswith("[pseudo-log-likelihood, 1 unknown]") for row in table) == 1


def test_a_column_of_chats_takes_the_options_of_a_chat(cli, altered):
    folder, chat = altered("llama"), [{"role": "assistant", "content": "the"}]
    (folder / "chat_template.jinja").write_text("{{ mood }}{{ messages[0].content }}.")
    write("in.jsonl", json.dumps({"text": "fox", "chat": chat}))
    words = "score", "-m", folder, "-i", "in.jsonl", "--context-column", "chat"
    words += "--no-continue-final-message", "--chat-template-kwargs", '{"mood": "a "}'
    (result,) = cli(*words, model=None).objects
    model = nextok.load(folder)
    assert result["logprob"] == model.score("fox", "a the.", bos=False).logprob


def test_a_missing_source_is_refused_even_when_skipping(cli):
    run = cli("score", "--lines", "--on-error", "skip", model="t5", stdin="a fox\na dog\n")
    assert "--context" in run.refusal

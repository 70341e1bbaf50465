"""A table with a word a row, and the filter."""

import csv
import json
import math
import re
from pathlib import Path

import pytest

import nextok
from nextok.errors import NextokError
from nextok.scoring import corpus

STORIES = {"1": "the cat is in the house", "2": "a dog is not, and the cat is"}


def write_rows(rows, header=("item", "word")):
    with Path("in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def story_rows():
    return [(item, word) for item, text in STORIES.items() for word in text.split()]


def run(cli, *flags, **options):
    words = "score", "-i", "in.csv", "--column", "word", "--group", "item", "--json"
    return cli(*words, *flags, **{"model": "gpt2"} | options)


@pytest.mark.parametrize("model", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize("correction", [True, False])
def test_each_row_gets_the_figures_of_its_word(cli, tiny_model, model, correction):
    write_rows(story_rows())
    rows = run(cli, "--entropy", *["--no-word-correction"] * (not correction), model=model).objects
    scores = tiny_model(model).score(STORIES.values(), entropy=True, word_correction=correction)
    words = [word for score in scores for word in score.words]
    assert [(row["item"], row["word"]) for row in rows] == story_rows()
    assert [row["logprob"] for row in rows] == pytest.approx([word.logprob for word in words])
    assert [row["bits"] for row in rows] == pytest.approx([word.bits for word in words])
    assert [(row["entropy"], row["rank"]) for row in rows] == [(w.entropy, w.rank) for w in words]


def test_a_groups_rows_may_stand_anywhere(cli):
    numbered = [(item, word, str(n)) for n, (item, word) in enumerate(story_rows())]
    write_rows(numbered, ("item", "word", "n"))
    expected = run(cli).objects
    order = [0, 6, 1, 7, 8, 2, 3, 9, 10, 11, 4, 12, 13, 5]
    write_rows([numbered[index] for index in order], ("item", "word", "n"))
    assert run(cli).objects == [expected[index] for index in order]


def test_a_key_may_have_several_columns(cli):
    write_rows(
        [("1", side, word) for side in "ab" for word in ("the", "cat")], ("item", "side", "word")
    )
    logprobs = [row["logprob"] for row in run(cli, "--group", "side").objects]
    assert logprobs[:2] == logprobs[2:]


@pytest.mark.parametrize(
    ("words", "flags", "text"),
    [
        (["the", "cat", ",", "(", "a", ")", "is", "n't", "."], [], "the cat, (a) isn't."),
        (["a", '"', "the cat", '"', "is"], [], 'a "the cat" is'),
        (["我", "住在", "北京", "。"], [], "我住在北京。"),
        (["the", "", "cat"], [], "the cat"),
        (["the", "cat", "."], ["--separator", " "], "the cat ."),
    ],
)
def test_rows_are_joined_as_in_running_text(cli, tiny_model, words, flags, text):
    write_rows([("1", word) for word in words])
    rows = run(cli, "--no-word-correction", *flags).objects
    assert [row["logprob"] is None for row in rows] == [not word for word in words]
    total = sum(row["logprob"] or 0 for row in rows)
    assert total == pytest.approx(tiny_model("gpt2").score(text).logprob)


def test_a_token_in_two_rows_is_shared(cli, tiny_model):
    write_rows([("1", "a th"), ("1", "e")])
    result = run(cli, "--separator=", "--no-word-correction")
    whole = tiny_model("gpt2").score("a the")
    assert sum(row["logprob"] for row in result.objects) == pytest.approx(whole.logprob)
    rows = [row["logprob"] for row in result.objects]
    assert rows[1] == pytest.approx(whole.tokens[-1].logprob / len(whole.tokens[-1].text))
    assert "Rows share 1 token" in result.err


def test_a_group_takes_its_context_from_its_first_row(cli, tiny_model):
    write_rows([("1", "a", "the cat"), ("1", "fox", "")], ("item", "word", "source"))
    rows = run(cli, "--context-column", "source", "--prefix", "say: ", model="t5").objects
    words = tiny_model("t5").score("a fox", "say: the cat").words
    assert [row["logprob"] for row in rows] == pytest.approx([word.logprob for word in words[:2]])


def test_a_row_without_its_key_is_refused(cli):
    write_rows([("1", "the"), ("", "cat")])
    assert "in.csv, line 3 has no 'item'" in run(cli).err
    write_rows([("", "a"), ("1", "the"), ("", "cat")])
    assert re.findall(r"line (\d)", run(cli, "--on-error", "skip").err) == ["2", "4"]


@pytest.mark.parametrize("bad", [5, [5]])
def test_a_bad_row_costs_its_whole_group(cli, bad):
    rows = [{"item": 1, "word": "a"}, {"item": 1, "word": bad}, {"item": 2, "word": "the"}]
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = "score", "-i", "in.jsonl", "--column", "word", "--group", "item"
    assert "in.jsonl, line 2" in cli(*words).refusal
    skipped = cli(*words, "--on-error", "skip").objects
    assert [row["bits"] is None for row in skipped] == [True, True, False]


def test_resuming_cuts_no_group(cli, monkeypatch):
    write_rows([("1", "the"), ("2", "a"), ("1", "cat"), ("3", "is"), ("4", "a"), ("3", "not")])
    run(cli, "-o", "whole.jsonl")
    calls, regions = iter(range(3)), corpus.regions

    def failing(*arguments):
        if next(calls, None) is None:
            raise NextokError("Stopped.")
        return regions(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(corpus, "regions", failing)
        assert run(cli, "-o", "cut.jsonl").status == 2
    assert Path("cut.jsonl").read_text().count("\n") == 3
    assert run(cli, "-o", "cut.jsonl", "--resume").status == 0
    assert Path("cut.jsonl").read_text() == Path("whole.jsonl").read_text()


def test_entropy_goes_with_tokens_or_words(cli, tiny_model):
    expected = tiny_model("llama").score("the cat", entropy=True).tokens
    (result,) = cli("score", "the cat", "--tokens", "--entropy", "--json").objects
    by_line = cli("score", "the cat", "--tokens", "--entropy", "--lines", "--json").objects
    for rows in result["tokens"], by_line:
        assert [(r["entropy"], r["rank"]) for r in rows] == [(t.entropy, t.rank) for t in expected]
    assert "entropy     rank" in cli("score", "the cat", "--words", "--entropy").out
    assert "add --tokens" in cli("score", "the cat", "--entropy").refusal


def kept(cli, texts, limit, *flags, **options):
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    rows = cli("score", "-i", "in.jsonl", "--max-perplexity", limit, *flags, **options).objects
    return [row["text"] for row in rows]


def test_the_filter_drops_what_is_empty_or_mostly_unknown(cli):
    Path("corpus.txt").write_text("the <unk> sat\n<unk> <unk> <unk>\nthe cat sat\n\n" * 20)
    nextok.train("corpus.txt", arch="ngram", order=3, out="trigram")
    junk = ["xqz jjjw kkkp", "他说了一句话", "", " \n ", "the cat sat 他说了一句很长很长的话"]
    junk += ["<unk> <unk> <unk> sat"]
    assert all(score.perplexity < 1e9 for score in nextok.load("trigram").score(junk))
    good = ["the cat sat", "the dog sat"]
    assert kept(cli, [*junk, *good], 1e9, "-m", "trigram", model=None) == good


@pytest.mark.parametrize(
    "padding", ["\n", " ", "\r\n \t", "\u3000", "\u200b", " \u2060", "\ufe0f\0"]
)
def test_padding_earns_nothing_from_the_filter(cli, tiny_model, padding):
    text = "xqz\nvvk"
    texts = [text, text + 40 * padding, 40 * padding + text, f"xqz{40 * padding}\nvvk"]
    perplexity = tiny_model("llama").score(text).perplexity
    assert kept(cli, texts, math.floor(perplexity)) == []
    assert kept(cli, texts, math.ceil(perplexity)) == texts


def test_the_filter_keeps_one_character_of_each_run():
    assert corpus.without_padding("a\u200b  b\u200c\u200cc\u200dd\te") == "a b\u200cc\u200dd\te"

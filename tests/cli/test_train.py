"""`nextok train`, and the other commands on what it makes."""

import math
from functools import partial
from pathlib import Path

import pytest
from ngram.reference import SAM

import nextok

TRAIN = "train", "sam.txt", "--arch", "ngram"


@pytest.fixture
def run(cli):
    Path("sam.txt").write_text("\n".join(SAM))
    return partial(cli, model=None)


def test_the_textbook_bigram_through_every_command(run):
    (line,) = run(*TRAIN, "--order", 2, "--smoothing", "mle", "--out", "sam.arpa").lines
    assert line.startswith("Saved sam.arpa: 28 n-grams up to order 2, from 17 word tokens")
    model = "-m", "sam.arpa"
    assert run("generate", *model, "I do").lines == [" not like green eggs and ham"]
    best = run("predict", *model, "I", "--json").objects[0]
    assert (best["text"], best["probability"]) == (" am", pytest.approx(2 / 3))
    possible, impossible = run("score", *model, "--lines", "--json", stdin="I am Sam\nam\n").objects
    assert (possible["logprob"], impossible["logprob"]) == (pytest.approx(-math.log(9)), None)
    (facts,) = run("info", "sam.arpa", "--json").objects
    assert (facts["kind"], facts["ngrams"], facts["tokenizer"]) == ("n-gram", [13, 15], "word")
    assert "13 + 15" in run("info", "sam.arpa").out
    assert "no chat template" in run("chat", *model, "I").refusal


def test_flags_mean_what_the_keywords_do(run):
    flags = "--order", 4, "--tokenizer", "char", "--vocab-size", 12, "--add-k", 0.5
    result = run(
        "train", "-", "sam.txt", "--arch", "ngram", *flags, "--prune", "0,0,1", "-o", "a.arpa",
        "--valid", "sam.txt", "--json", stdin="\n".join(SAM[:2]),
    )  # fmt: skip
    Path("two.txt").write_text("\n".join(SAM[:2]))
    settings = {"order": 4, "tokenizer": "char", "vocab_size": 12, "add_k": 0.5, "prune": [0, 0, 1]}
    model = nextok.train(["two.txt", "sam.txt"], arch="ngram", out="b.arpa", **settings)
    assert Path("a.arpa").read_bytes() == Path("b.arpa").read_bytes()
    perplexity = result.objects[0]["valid"]["perplexity"]
    assert perplexity == pytest.approx(model.score("\n".join(SAM)).perplexity)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("train", "sam.txt", "--out", "m", "--order", 2), "pass --arch ngram"),
        (TRAIN, "--out is missing"),
        ((*TRAIN, "--out", "m", "--from", "x"), "has no setting --from;"),
        (
            ("train", "sam.txt", "-o", "m", "--from", "x", "--vocab-size", 9),
            "leave --vocab-size out",
        ),
        ((*TRAIN, "--out", "m", "--order", 11), "--order must be"),
        ((*TRAIN, "--out", "m", "--prune", "1,x"), "--prune must be an integer"),
        ((*TRAIN, "--out", "m", "--prune", "1,1"), "use --vocab-size"),
        ((*TRAIN, "--out", "m", "--add-k", 1, "--smoothing", "mle"), "--add-k belongs"),
    ],
)
def test_refusals(words, message, run):
    assert message in run(*words).refusal


def test_overwriting(run):
    assert run(*TRAIN, "--out", "m").status == 0
    assert run(*TRAIN, "--out", "m").refusal.endswith("replace it with --overwrite.\n")
    assert "perplexity" in run(*TRAIN, "--out", "m", "--overwrite", "--valid", "sam.txt").lines[1]


def test_filtering_a_corpus(run):
    run(*TRAIN, "--out", "m")
    lines = "I am Sam\nham pigs green\nSam I am\n"
    kept = run("score", "-m", "m", "--max-perplexity", 5, stdin=lines).lines
    assert kept == ["I am Sam", "Sam I am"]


def test_another_tools_character_model_in_a_comparison(run, tiny_folder):
    Path("zh.txt").write_text("北 京\n南 京\n", encoding="utf-8")
    nextok.train("zh.txt", arch="ngram", out="zh.arpa")
    Path("zh.lm").write_bytes(Path("zh.arpa").read_bytes().partition(b"\n")[2])
    models = "-m", "zh.lm", "-m", tiny_folder("llama")
    rows = run("score", "北京", *models, "--tokenizer", "char", "--json").objects
    (ngram,) = (row for row in rows if row["model"] == "zh.lm")
    assert (len(rows), ngram["logprob"]) == (2, nextok.load("zh.arpa").score("北 京").logprob)

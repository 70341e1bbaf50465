import json
import os
from pathlib import Path

import pytest
import runs
from hypothesis import given
from hypothesis import strategies as st

from nextok import NextokError
from nextok.cli.main import main
from nextok.training.memory import count_parameters
from nextok.training.plan import DataSize, Hardware, Planner
from nextok.training.settings import CHECKS, Settings

LAPTOP = Hardware(1e11)


def make_plan(*facts):
    return Planner(*facts).choose()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"arch": "cnn"}, "arch must be ngram, gpt, rnn, lstm, seq2seq or bert"),
        ({"widht": 3}, "did you mean width"),
        ({"order": 3}, 'pass arch="ngram"'),
        ({"out": "a.arpa"}, 'pass arch="ngram"'),
        ({"out": "a.gguf"}, "afterwards with `nextok export`"),
        ({"arch": "循环"}, "not '循环'"),
        ({"minutes": 0}, "minutes must be a positive number"),
        ({"minutes": float("nan")}, "minutes must be"),
        ({"minutes": 1, "steps": 1}, "minutes cannot go with steps"),
        ({"dropout": 1}, "dropout must be"),
        ({"layers": True}, "layers must be an integer"),
        ({"heads": 5}, "32, cannot be shared equally among 5 heads"),
        ({"heads": 32}, "odd share"),
        ({"arch": "lstm", "heads": 2}, "An LSTM has no attention"),
        ({"arch": "bert", "preset": "classic"}, "for gpt and seq2seq"),
        ({"arch": "bert", "context_length": 2}, "above 2 for BERT"),
        ({"arch": "seq2seq", "context_length": 2}, r"records are longer than 2 tokens"),
        ({"mask_rate": 0.2}, "Only BERT"),
        ({"accumulate": 9}, "batch of 8 cannot be split 9 ways"),
        ({"width": 1 << 20}, "needs about .* of memory"),
        ({"device": "tpu"}, "device must be cpu or cuda"),
        ({"resume": True, "overwrite": True}, "choose one"),
        ({"corpus": os.devnull}, "0 words in 0 characters"),
        ({"config": "absent.toml"}, "does not exist"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing(given, message, train):
    with pytest.raises(NextokError, match=message):
        train(**given)
    assert not list(Path().iterdir())


def test_flags_prevail_over_the_toml_file(train, corpora, capsys):
    recipe = 'arch = "lstm"\nminutes = 3\nwidth = 16\nlearning-rate = 0.003\nbatch_size = 3\n'
    Path("recipe.toml").write_text(recipe, encoding="utf-8-sig")
    flags = "--config recipe.toml --steps 2 --batch-size 2 --no-tied --threads 1 --json -o model"
    assert main(["train", str(corpora / "text.txt"), *flags.split()]) == 0
    result, record = json.loads(capsys.readouterr().out), runs.record()
    assert (result["arch"], result["steps"], result["valid_loss"]) == (
        "lstm",
        2,
        record["best_loss"],
    )
    assert record["choices"] == {"arch": "lstm", "width": 16, "tied": False}
    assert (record["plan"]["learning_rate"], record["plan"]["batch_size"]) == (0.003, 2)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("width: 3", "is not TOML"),
        ("width = " + "9" * 5000, "is not TOML"),
        ("width = " + "[" * 5000, "is not TOML"),
        ("batch-size = 2\nbatch_size = 3", "sets both batch-size and batch_size"),
    ],
    ids=["syntax", "digits", "depth", "twice"],
)
def test_a_bad_toml_file_is_refused(recipe, message, train):
    Path("recipe.toml").write_text(recipe)
    with pytest.raises(NextokError, match=message):
        train(config="recipe.toml")


ARCHS = st.sampled_from(["gpt", "rnn", "lstm", "seq2seq", "bert"])
MINUTES = st.floats(0.01, 10_000)
TEXTS = st.builds(DataSize, st.integers(5, 60_000), st.integers(50, 10**10), st.just(0), st.just(0))


@given(ARCHS, MINUTES, TEXTS, st.floats(1e9, 1e15))
def test_every_plan_holds_values_that_a_user_could_give(arch, minutes, data, flops):
    plan, _ = make_plan(arch, Settings(minutes=minutes), data, Hardware(flops, 3), None)
    for name, value in vars(plan).items():
        if name in CHECKS and name not in ("lora_rank", "lora_alpha", "precision"):
            assert CHECKS[name](name, value) == value
    assert plan.batch_size >= 3 * plan.accumulate


@given(ARCHS, MINUTES, TEXTS)
def test_more_time_or_text_never_gives_a_smaller_model(arch, minutes, data):
    def size(minutes, data):
        return count_parameters(make_plan(arch, Settings(minutes), data, LAPTOP, None)[1])

    more = data._replace(tokens=data.tokens * 3)
    assert size(minutes, data) <= min(size(minutes * 3, data), size(minutes, more))


def test_the_time_and_the_text_both_size_the_model():
    def width(minutes, tokens):
        return make_plan("gpt", Settings(minutes), DataSize(100, tokens), LAPTOP, None)[1].width

    assert width(1, 10**9) < width(1000, 10**9) > width(1000, 10**4)


@given(MINUTES, TEXTS)
def test_minutes_never_change_a_given_shape_or_the_classic_depth(minutes, data):
    settings = Settings(minutes, layers=5, width=40, heads=2, ff=7, context_length=9)
    _, spec = make_plan("gpt", settings, data, LAPTOP, None)
    stack = spec.decoder
    attention, feed_forward = stack.sublayers[:2]
    shape = stack.layers, spec.width, attention.body.heads, feed_forward.body.width
    assert (*shape, spec.context_length) == (5, 40, 2, 7, 9)
    _, classic = make_plan("seq2seq", Settings(minutes, preset="classic"), data, LAPTOP, None)
    assert classic.encoder.layers == classic.decoder.layers == 6


@given(ARCHS, st.integers(1, 10**6), TEXTS)
def test_with_steps_the_machine_decides_nothing(arch, steps, data):
    slow, fast = (
        make_plan(arch, Settings(steps=steps), data, Hardware(f), None) for f in (1e9, 1e14)
    )
    assert slow == fast

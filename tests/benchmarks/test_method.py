import numpy as np
import pytest
import torch

from benchmarks import settings, speculation, tuning
from benchmarks.divergence import divergence
from benchmarks.inputs import Run
from benchmarks.pairing import Answer, BenchmarkError, Turn


def test_the_divergence_is_pytorchs():
    reference, other = np.random.default_rng(0).normal(0, 3, (2, 5, 40)).astype(np.float32)
    logprobs = (torch.tensor(each).double().log_softmax(1) for each in (other, reference))
    expected = torch.nn.functional.kl_div(*logprobs, reduction="batchmean", log_target=True)
    assert divergence(reference, other) == pytest.approx(float(expected))


@pytest.mark.parametrize("quick", [False, True])
def test_tuning_keeps_the_gains_but_nothing_from_a_quick_run(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "SAVED", tmp_path / "settings.json")
    default = {"a": "0", "b": "0", "c": "0"}
    choice = settings.Choice("peer", default, [{"a": "1"}, {"a": "2"}, {"b": "1"}, {"c": "1"}])
    turns = [[Turn(rate, 1)] for rate in (10, 13, 12, 11, 9)]
    list(tuning._choose(Run(1, tmp_path, quick), choice, "tokens", turns))
    assert choice.best() == (default if quick else {"a": "1", "b": "1", "c": "0"})


@pytest.fixture
def ask(monkeypatch, tmp_path):
    """Two tasks of six prompts, each of one token."""
    tasks = {"even": [[n] for n in range(0, 12, 2)], "odd": [[n] for n in range(1, 12, 2)]}
    monkeypatch.setattr(speculation, "real_prompts", lambda _: tasks)
    monkeypatch.setattr(speculation, "_chats", lambda _: [[-1]])
    return lambda pairs, *sides: speculation._ask(Run(pairs, tmp_path, False), 2, *sides)


def test_the_sides_take_turns_at_prompts_that_never_come_twice(ask):
    seen = []
    ask(3, *[lambda prompt, _: seen.extend(prompt)] * 2)
    assert seen[::2] == seen[1::2]
    assert sorted(seen[::2]) == list(range(-1, 12))
    with pytest.raises(BenchmarkError, match="lower --pairs or --prompts"):
        ask(4, lambda *_: None)


def test_speculation_is_judged_by_its_worst_task_and_by_its_tokens(ask):
    def drafting(prompt, _):
        return Answer(Turn(12, 4), 12, [0]) if prompt[0] % 2 else Answer(Turn(12, 1), 4, [1])

    answers = ask(3, drafting, lambda *_: Answer(Turn(12, 3), 12, [1]))
    overall, even, _, worst, same = speculation._against_plain("work", *answers, 1.1)
    assert overall[3:] == ("1.20x (1.20-1.20)", "1.1x: met")
    assert even.ours == "12.0 tokens/s, 3.00 a step"
    assert worst.work.endswith("odd")
    assert worst[3:] == ("0.75x (0.75-0.75)", "0.97x: **missed**")
    assert (same.ours, same.target) == ("6 of 12", "all: **missed**")

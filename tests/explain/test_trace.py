"""The tree of a beam search, against the search worked out from the logits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import END, arbitrary_logits, toy

SIZE = 5


def with_paths(levels):
    """Each node gains the tokens that lead to it."""
    for before, level in zip([None, *levels], levels, strict=False):
        for node in level:
            earlier = before[node["parent"]]["path"] if before else ()
            node["path"] = (*earlier, node["token_id"])
    return levels


@given(st.integers(0, 1000), st.integers(2, 4), st.sampled_from([True, False, "never"]))
def test_the_tree_is_the_search(salt, beams, early_stopping):
    logits = arbitrary_logits(SIZE, salt)
    options = {"num_beams": beams, "num_return_sequences": beams, "early_stopping": early_stopping}
    explanation = toy("abcd", logits).explain([END], max_new_tokens=6, **options)
    levels = with_paths(explanation.to_dict()["beams"])
    live = {(): 0.0}
    for level in levels:
        offers = {}
        for path, total in live.items():
            scores = logits([END, *path])
            for token, logprob in enumerate(scores - np.logaddexp.reduce(scores)):
                offers[*path, token] = total + logprob
        best = sorted(offers, key=offers.get, reverse=True)[: 2 * beams]
        assert [node["path"] for node in level] == best
        totals = [offers[path] for path in best]
        assert [node["total"] for node in level] == pytest.approx(totals, abs=1e-4)
        going_on = [path for path in best if path[-1] != END and len(path) < 6][:beams]
        alive = "abandoned" if level is levels[-1] else "kept"
        assert [node["path"] for node in level if node["fate"] == alive] == going_on
        live = {path: offers[path] for path in going_on}

    nodes = [node for level in levels for node in level]
    results = {tuple(each.token_ids): each.score for each in explanation.generation.hypotheses}
    assert {node["path"]: node["score"] for node in nodes if node["fate"] == "finished"} == results
    assert [node["token_id"] for node in nodes if node["best"]] == explanation.generation.token_ids


def test_a_wide_or_long_search_is_cut_but_keeps_the_result(tiny_model):
    wide = tiny_model("gpt2").explain([7], num_beams=30, max_new_tokens=5, min_new_tokens=5)
    facts = wide.to_dict()
    best = [node["path"] for node in with_paths(facts["beams"])[-1] if node["best"]]
    assert best == [tuple(wide.generation.token_ids)]
    assert max(map(len, facts["beams"])) <= 32
    assert facts["beam_offers"] == [60] * 5
    assert facts["omitted"]["finished"] == {"shown": 16, "total": 30}
    ended = {node["score"] for node in facts["beams"][-1]}
    assert ended >= {each["score"] for each in facts["finished"]}
    shown = sum(map(len, facts["beams"]))
    assert facts["omitted"]["beam_offers"] == {"shown": shown, "total": 5 * 60}

    model = toy("abcd", arbitrary_logits(SIZE))
    facts = model.explain([END], num_beams=2, min_new_tokens=260, max_new_tokens=260).to_dict()
    assert facts["omitted"] == {"beam_steps": {"shown": 256, "total": 260}}


def test_a_runner_up_keeps_its_line_in_the_tree():
    # The last two of 17 beams are sure of their next token, and so overtake the others.
    model = toy(
        "abcdefghijklmnopq",
        lambda tokens: -0.01 * np.arange(18) + 99 * (np.arange(18) == 1) * (tokens[-1] >= 16),
    )
    facts = model.explain([END], num_beams=17, min_new_tokens=2, max_new_tokens=2).to_dict()
    assert [each["text"] for each in facts["finished"][:2]] == ["pa", "qa"]
    assert [node["path"] for node in with_paths(facts["beams"])[1][:2]] == [(16, 1), (17, 1)]


def test_sampled_beams_take_back_what_they_need():
    model = toy("abcd", lambda _: [-9, 3, 2, 1, 0])
    step = model.explain([END], num_beams=2, top_k=1, max_new_tokens=1, seed=0).steps[0]
    stages = [(stage.name, stage.remaining) for stage in step.stages]
    assert stages == [("model", 5), ("log_softmax", 5), ("top_k", 1), ("beam_minimum", 2)]
    assert [each.removed_by for each in step.candidates] == [None, None, *["top_k"] * 3]

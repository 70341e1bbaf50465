"""The steps: that they are `generate`'s own, and say truly what each stage did."""

import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from tiny import CONTEXT
from toy import END, arbitrary_logits, ordinary_ids, scripted, toy, tracked

import nextok
from nextok import NextokError
from nextok.decoding.scheduler import cache_tokens
from nextok.model import Model

SEARCHES = {
    "greedy": {},
    "sampling": {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "num_return_sequences": 3},
    "beam": {"num_beams": 3},
    "sampled_beam": {"num_beams": 3, "temperature": 1.2, "top_p": 0.8},
}
PENALTIES = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "bad_words": ["the"]}


def chosen(step):
    return next(each for each in step.candidates if each.token_id == step.token_id)


def removers(step):
    return {each.text: each.removed_by for each in step.candidates}


@pytest.mark.parametrize("penalties", [{}, PENALTIES], ids=["plain", "penalised"])
@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", ["gpt2", "qwen2", "t5", "bart", "n-gram", "lstm"])
def test_an_explanation_is_of_what_generate_gives(name, search, penalties, models):
    model, prompt = models(name), [7, 9, 8]
    options = SEARCHES[search] | penalties | {"seed": 5, "max_new_tokens": 9, "min_new_tokens": 3}
    explanation, expected = model.explain(prompt, **options), model.generate(prompt, **options)
    steps = explanation.steps
    assert explanation.generation == expected
    assert [step.token_id for step in steps] == expected.token_ids
    assert [step.logprob for step in steps] == expected.logprobs
    assert_allclose([step.total for step in steps], np.cumsum(expected.logprobs))
    for step in steps:
        assert chosen(step).removed_by is None
        assert math.log(chosen(step).probabilities[0]) == pytest.approx(step.logprob, abs=1e-6)
    facts = explanation.to_dict()
    assert facts["search"] == search
    assert json.loads(json.dumps(facts, allow_nan=False)) == facts


def test_the_six_logits():
    model = toy("ABCDEF", lambda _: [-math.inf, 2.15, 1.80, 1.20, 0.60, 0.20, -0.10])
    (step,) = model.explain([END], max_new_tokens=1, temperature=0.8, top_k=3, top_p=0.8).steps
    stages = [(stage.name, stage.remaining) for stage in step.stages]
    assert stages == [("model", 6), ("temperature", 6), ("top_k", 3), ("top_p", 2)]
    expected = [
        [0.4460, 0.2880, 0.1360, 0.0643, 0.0390, 0.0268],
        [0.5127, 0.3310, 0.1564, 0, 0, 0],
        [0.6077, 0.3923, 0, 0, 0, 0],
    ]
    probabilities = np.transpose([each.probabilities[1:] for each in step.candidates])
    assert_allclose(probabilities, expected, atol=5e-5)
    assert list(removers(step).values()) == [None, None, "top_p", "top_k", "top_k", "top_k"]


def test_each_stage_does_what_transformers_does(tiny_model, oracle):
    prompt = ordinary_ids(12)
    options = {"repetition_penalty": 1.6, "no_repeat_ngram_size": 1, "temperature": 0.7}
    options |= {"top_k": 30, "top_p": 0.9, "min_p": 0.05}
    processors = [
        lambda ids, scores: scores,
        transformers.RepetitionPenaltyLogitsProcessor(1.6),
        transformers.NoRepeatNGramLogitsProcessor(1),
        transformers.TemperatureLogitsWarper(0.7),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.05),
    ]
    explanation = tiny_model("gpt2").explain(prompt, top=100, max_new_tokens=5, seed=0, **options)
    for step in explanation.steps:
        assert [stage.name for stage in step.stages] == ["model", *options]
        ids = torch.tensor([prompt + explanation.generation.token_ids[: step.index]])
        scores = oracle("gpt2")(ids).logits[:, -1]
        listed = [each.token_id for each in step.candidates]
        for index, (stage, process) in enumerate(zip(step.stages, processors, strict=True)):
            before, scores = scores, process(ids, scores)
            expected = torch.distributions.Categorical(logits=scores[0])
            logits = [each.logits[index] for each in step.candidates]
            shares = [each.probabilities[index] for each in step.candidates]
            assert_allclose(logits, scores[0, listed], atol=1e-4)
            assert_allclose(shares, expected.probs[listed], atol=1e-5)
            assert stage.remaining == scores.isfinite().sum()
            removed = before.isfinite()[0] & ~scores.isfinite()[0]
            chances = before[0].softmax(-1)[removed].sort(descending=True).values[:100]
            assert stage.removed == removed.sum()
            assert_allclose([each.probability for each in stage.best_removed], chances, atol=1e-5)
            assert stage.entropy == pytest.approx(float(expected.entropy()), abs=1e-4)


@given(
    st.lists(st.integers(-40, 40).map(lambda value: value / 4), min_size=2, max_size=12),
    st.fixed_dictionaries(
        {"temperature": st.sampled_from([1e-40, 0.5, 1, 3])},
        optional={
            "top_k": st.integers(0, 14),
            "top_p": st.sampled_from([1e-9, 0.3, 0.9]),
            "min_p": st.sampled_from([0.1, 1]),
            "temperature_last": st.booleans(),
        },
    ),
)
def test_the_last_stage_is_what_is_drawn_from(logits, options):
    model = toy("abcdefghijk"[: len(logits) - 1], lambda _: logits)
    (step,) = model.explain([END], top=12, max_new_tokens=1, seed=0, **options).steps
    expected = nextok.distribution(logits, **options)
    assert len(step.candidates) == len(logits)
    for each in step.candidates:
        assert each.probabilities[-1] == pytest.approx(expected[each.token_id], abs=1e-6)
        assert (each.removed_by is None) == math.isfinite(each.logits[-1])
    remaining = [stage.remaining for stage in step.stages]
    assert remaining == sorted(remaining, reverse=True)
    assert remaining[-1] == list(removers(step).values()).count(None)


def test_each_ban_is_named():
    def without_e(tokens, logits):
        logits[5] = -math.inf
        return logits

    model = toy([" a", " b", " c", " d", " e", " f"], lambda _: [9, 8, 7, 6, 5, 4, 3])
    bans = {"min_new_tokens": 1, "no_repeat_ngram_size": 1, "bad_words": ["b", "d"]}
    bans |= {"logit_bias": {3: -math.inf, 6: 1}, "logits_processor": without_e}
    (step,) = model.explain([1], max_new_tokens=1, **bans).steps
    assert removers(step) == {
        "</s>": "min_new_tokens",
        " a": "no_repeat_ngram_size",
        " b": "bad_words",
        " c": "logit_bias",
        " d": "bad_words",
        " e": "logits_processor",
        " f": None,
    }
    assert chosen(step).logits[:2] == [3, 4]


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    "grammar",
    [
        {"json_schema": {"enum": [{"the": None}, {"fox": 12}]}},
        {"regex": "the (quick|brown) fox"},
        {"choices": ["the fox", "a dog"]},
        {"grammar": 'start: "the " ("fox" | "dog")'},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_grammar_is_a_stage_of_every_step(grammar, search, tiny_model):
    model, options = tiny_model("gpt2"), grammar | SEARCHES[search] | {"seed": 0}
    explanation = model.explain([7], **options)
    assert explanation.generation == model.generate([7], **options)
    assert [step.token_id for step in explanation.steps] == explanation.generation.token_ids
    for step in explanation.steps:
        (stage,) = [stage for stage in step.stages if stage.name == "grammar"]
        assert stage.removed + stage.remaining == step.stages[0].remaining
        assert chosen(step).removed_by is None
    ((name, value),) = grammar.items()
    assert explanation.to_dict()["options"][name]["value"] == value


def test_how_a_grammar_ends_a_text(altered, tiny_model):
    def ending(model, **options):
        facts = model.explain([7], **options).to_dict()["ending"]
        return facts["reason"], facts["detail"], facts["step"]

    endless = nextok.load(altered("gpt2"))
    endless._runtime.token_config = replace(endless._runtime.token_config, eos=frozenset())
    assert ending(endless, choices=["a"]) == ("grammar_complete", "a", None)
    assert ending(tiny_model("gpt2"), choices=["a,b"], stop=",") == ("stop_string", ",", None)
    forced = nextok.load(altered("bart", forced_bos_token_id=9))
    assert ending(forced, choices=["zz"]) == ("grammar_broken", forced.tokenizer.label(9), None)


def test_a_token_from_far_down_is_listed_once_it_leads():
    model = toy("abcdef", lambda _: [6, 5, 4, 3, 2, 1, 0])
    (step,) = model.explain([END], top=2, max_new_tokens=1, logit_bias={6: 10}).steps
    assert [each.text for each in step.candidates] == ["</s>", "a", "f"]


def test_a_forced_token_comes_back(altered):
    model = nextok.load(altered("bart", forced_eos_token_id=2))
    explanation = model.explain("a fox", max_new_tokens=2, min_new_tokens=2)
    last = explanation.steps[-1]
    assert (last.stages[-1].name, last.stages[-1].remaining) == ("forced_token", 1)
    assert -math.inf in chosen(last).logits
    assert chosen(last).removed_by is None
    assert explanation.to_dict()["ending"]["reason"] == "max_new_tokens"


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    ("options", "reason", "detail"),
    [
        ({}, "end_token", "</s>"),
        ({"max_new_tokens": 2}, "max_new_tokens", 2),
        ({"max_new_tokens": 0}, "max_new_tokens", 0),
        ({"stop": ["ree", "o th", "zero"]}, "stop_string", "o th"),
    ],
)
def test_why_it_ended(options, reason, detail, beams):
    model = scripted(["one", " two", " three"])
    ending = model.explain([END], num_beams=beams, length_penalty=0, **options).to_dict()["ending"]
    assert ending == {"reason": reason, "detail": detail, "step": None}


@pytest.mark.parametrize("stop", ["three", "\ntwo th"])
def test_a_stop_string_after_a_line_break_is_named(stop):
    model = scripted([" one", "\n", " two", " three"])
    model.tokenizer.line_feed = 2  # as in a vocabulary of words, which drops the space after it
    ending = model.explain([END], stop=[stop, "four"]).to_dict()["ending"]
    assert (ending["reason"], ending["detail"]) == ("stop_string", stop)


def test_no_filter_is_blamed_for_ids_that_the_tokenizer_lacks(tiny_model):
    model = tiny_model("qwen2")
    assert model.tokenizer.size < model._runtime.engine.vocab_size
    steps = model.explain("a fox", top=1, temperature=2, seed=0, max_new_tokens=4).steps
    plain = [step.stages for step in steps if len(step.stages) == 2]
    assert {stage.remaining for stages in plain for stage in stages} == {model.tokenizer.size}


@pytest.mark.parametrize(
    ("options", "name", "used"),
    [
        ({"temperature": 0}, "temperature", True),
        ({"temperature": 0.5, "do_sample": False}, "temperature", False),
        ({"tool_choice": "none"}, "tool_choice", False),
        ({"parallel_tool_calls": False}, "parallel_tool_calls", False),
        ({"length_penalty": 2}, "length_penalty", False),
        ({"length_penalty": 2, "num_beams": 2}, "length_penalty", True),
        ({"length_penalty": 2, "top_k": 2, "num_return_sequences": 2}, "length_penalty", True),
    ],
)
def test_an_option_is_used_if_it_has_a_say(options, name, used):
    facts = scripted("ab").explain([END], max_new_tokens=2, **options).to_dict()
    assert facts["options"][name]["used"] == used


def test_ending_at_a_full_context(tiny_model):
    facts = tiny_model("gpt2").explain(ordinary_ids(CONTEXT - 2), min_new_tokens=5).to_dict()
    assert (facts["ending"]["reason"], facts["ending"]["detail"]) == ("context", CONTEXT)


@pytest.mark.parametrize("search", [{}, {"temperature": 1}, {"num_beams": 2}])
def test_a_blocked_ending_shows_what_forbade_each_token(search):
    model = toy("ab", lambda _: [0, 2, 1])
    explanation = model.explain([1], min_new_tokens=9, no_repeat_ngram_size=1, **search)
    ending = explanation.to_dict()["ending"]
    assert [step.text for step in explanation.steps] == ["b"]
    assert (ending["reason"], ending["step"]["token_id"]) == ("blocked", None)
    assert [each["removed_by"] for each in ending["step"]["candidates"]] == [
        "no_repeat_ngram_size",
        "no_repeat_ngram_size",
        "min_new_tokens",
    ]


def test_where_each_option_came_from(altered):
    model = nextok.load(altered("gpt2", top_p=0.7, top_k=5, max_length=6))
    explanation = model.explain([7, 8], top_k=9, repetition_penalty=1.0)
    options = explanation.to_dict()["options"]
    origins = {name: (each["value"], each["origin"]) for name, each in options.items()}
    assert {name: pair for name, pair in origins.items() if pair[1] != "default"} == {
        "max_new_tokens": (4, "checkpoint"),
        "do_sample": (True, "implied"),
        "top_k": (9, "caller"),
        "top_p": (0.7, "checkpoint"),
        "seed": (explanation.generation.seed, "random"),
        "repetition_penalty": (1.0, "caller"),
    }
    assert options["top_p"]["used"]
    assert not model.explain([7, 8]).to_dict()["options"]["top_p"]["used"]


def test_part_of_a_character_is_shown_as_bytes():
    explanation = scripted(["北".encode()[:2], "北".encode()[2:]]).explain([END])
    assert [step.text for step in explanation.steps] == ["\\xe5\\x8c", "\\x97", "</s>"]
    assert explanation.generation.text == "北"


@pytest.mark.parametrize("beams", [1, 3])
def test_a_search_that_is_preempted_is_explained_once(beams, monkeypatch):
    monkeypatch.setattr("nextok.decoding.scheduler.FIRST_RESERVE", 4)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "num_beams": beams}
    model = Model(runtime := tracked("abcde", arbitrary_logits(6)))
    expected = model.explain([END], **options).to_dict()
    size = sum(cache_tokens(runtime.request([END], {"num_beams": n}), 4) for n in (1, beams))
    runtime.scheduler.set_cache_size(size, 0)
    next(older := model.stream([1], **options | {"num_beams": 1}))
    assert model.explain([END], **options).to_dict() == expected
    assert list(older) and runtime.scheduler.stats.generated_tokens > 8 + 2 * 8 * beams


def test_threads_explain_at_once_and_leave_no_cache(tiny_model):
    model = tiny_model("t5")

    def explain(seed):
        return model.explain("a fox", temperature=1, seed=seed, max_new_tokens=6).to_dict()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(explain, range(6))) == list(map(explain, range(6)))
    assert model._runtime.engine.cache_bytes_in_use == 0


def test_an_explanation_pickles(tiny_model):
    explanation = tiny_model("gpt2").explain("a", max_new_tokens=2, logits_processor=lambda _, x: x)
    assert isinstance(explanation, nextok.Explanation)
    assert pickle.loads(pickle.dumps(explanation)).to_html() == explanation.to_html()


def test_a_long_run_keeps_every_token_but_not_every_candidate(ngram):
    options = {"min_new_tokens": 700, "max_new_tokens": 700, "stop": list(map(str, range(99, 199)))}
    explanation = ngram.explain("w1 " * 2000, steps=[600], **options)
    listed = [step.index for step in explanation.steps if step.candidates]
    assert listed == [*range(512), 600, *range(684, 700)]
    assert explanation.to_dict()["omitted"] == {
        "prompt": {"shown": 1024, "total": 2001},
        "candidates": {"shown": 529, "total": 700},
        "stop": {"shown": 50, "total": 100},
    }


def test_steps_beyond_the_last_get_a_notice(tiny_model, caplog):
    tiny_model("gpt2").explain("a", steps=[50], max_new_tokens=2)
    assert "beyond the last" in caplog.text


@pytest.mark.parametrize(
    ("name", "prompt", "keywords", "message"),
    [
        ("gpt2", "a", {"top": 0}, "top must be"),
        ("gpt2", "a", {"top": 101}, "top must be"),
        ("gpt2", "a", {"layers": [0, 2]}, "layers must be from 0 to 1"),
        ("gpt2", "a", {"layers": "0"}, "layers must be an integer"),
        ("gpt2", "a", {"steps": [-1]}, "steps must be an integer"),
        ("gpt2", "a", {"steps": 1.5}, "steps must be an integer"),
        ("gpt2", "a", {"steps": range(10**12)}, "at most 256"),
        ("gpt2", "a", {"num_beams": 65}, "at most 64 sequences"),
        ("gpt2", "a", {"temprature": 1}, "did you mean temperature"),
        ("gpt2", ["a", "b"], {}, "one prompt"),
        ("gpt2", None, {}, "A prompt must be"),
        ("n-gram", "w1", {"layers": 0}, "has none"),
        ("bert", "no mask", {}, r"put \[MASK\] in it"),
        ("bert", "[MASK]", {"top_k": 3}, "top_k must be left out"),
    ],
)
def test_bad_arguments_are_refused(name, prompt, keywords, message, models):
    with pytest.raises(NextokError, match=message):
        models(name).explain(prompt, **keywords)

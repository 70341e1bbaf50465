"""Every option under every search, and the refusal of bad values."""

import json
import math

import numpy as np
import pytest
from tiny import CONTEXT
from toy import END, ordinary_ids, scripted, toy

from nextok import NextokError
from nextok.decoding.params import DECLARATIONS

NEVER_NEGATIVE = ["temperature", "top_p", "min_p", "top_k", "repetition_penalty", "max_new_tokens"]
SEARCHES = {
    "greedy": {"do_sample": False},
    "sampling": {"do_sample": True},
    "beams": {"num_beams": 3, "do_sample": False},
    "sampled beams": {"num_beams": 3, "do_sample": True},
}


@pytest.fixture(params=["llama", "t5"])
def model(request, tiny_model):
    return tiny_model(request.param)


@pytest.fixture(params=SEARCHES.values(), ids=SEARCHES)
def run(request, model):
    (end,) = model._runtime.token_config.eos
    common = request.param | {"seed": 3, "max_new_tokens": 12, "logit_bias": {end: -math.inf}}
    return lambda prompt="the quick fox", **options: model.generate(prompt, **common | options)


class TestEveryOptionWithEverySearch:
    def test_length(self, run, model):
        (end,) = model._runtime.token_config.eos
        result = run(max_new_tokens=5)
        assert (len(result.token_ids), result.finish_reason) == (5, "length")
        result = run(min_new_tokens=4, logit_bias={end: 1000})
        assert (result.token_ids[4:], result.finish_reason) == ([end], "stop")
        assert run(max_new_tokens=0).token_ids == []

    def test_stop(self, run):
        forced = {"logit_bias": {run().token_ids[0]: 0, 20: 1000}}
        text = run(**forced).text
        result = run(stop=text[len(text) // 2 :], length_penalty=0.0, **forced)
        assert result.finish_reason == "stop"
        assert text[len(text) // 2 :] not in result.text

    def test_truncate_and_bos(self, run, model):
        ids = ordinary_ids(CONTEXT + 50)
        with pytest.raises(NextokError, match=f"{CONTEXT + 50}.*{CONTEXT}.*truncate"):
            run(ids, bos=False)
        kept = ids[:CONTEXT] if model._runtime.kind == "encoder-decoder" else ids[-(CONTEXT - 12) :]
        assert run(ids, truncate=True, bos=False) == run(kept, bos=False)

    @pytest.mark.parametrize(
        "options",
        [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}, {"top_k": 1, "temperature_last": True}],
        ids=str,
    )
    def test_filters(self, run, model, options):
        result = run(temperature=5.0, **options)
        ranks = []
        run(
            logits_processor=lambda tokens, logits: ranks.append((tokens, logits)) or logits,
            temperature=5.0,
            **options,
        )
        start = len(ranks[0][0])
        seen = {tuple(tokens[start:]): logits for tokens, logits in ranks}
        for index, token in enumerate(result.token_ids):  # sampled beams always keep two
            assert token in np.argsort(-seen[tuple(result.token_ids[:index])])[:2]

    def test_a_vanishing_temperature_is_no_sampling(self, run):
        assert run(temperature=1e-40).token_ids == run(temperature=0).token_ids

    def test_repetition(self, run):
        bias = {"logit_bias": {20: 50, 21: 45}, "min_new_tokens": 12}
        assert run(**bias).token_ids.count(20) > 9
        for options in (
            {"no_repeat_ngram_size": 1},
            {"presence_penalty": 1e3},
            {"frequency_penalty": 1e3},
        ):
            assert len(set(run(**bias, **options).token_ids)) == 12
        tokens = run(**bias, presence_penalty=1e3, repetition_window=1).token_ids
        assert set(tokens) == {20, 21}
        tokens = run(repetition_penalty=1e3).token_ids
        assert len(set(tokens)) > len(set(run(repetition_penalty=1e-3).token_ids))

    def test_vocabulary(self, run, model):
        token = model.tokenizer.encode("e", add_special_tokens=False)[-1]
        word = model.tokenizer.label(token).strip()
        assert run(logit_bias={token: 1000}).token_ids == [token] * 12
        assert run(logit_bias={token: 1000}, bad_words=[word]).token_ids[0] != token
        only = np.where(np.arange(model._runtime.engine.vocab_size) == 9, 0, -np.inf)
        assert run(logits_processor=lambda _, logits: logits + only).token_ids == [9] * 12

    def test_nothing_left_is_blocked(self, run):
        result = run(logits_processor=lambda _, logits: logits - np.inf)
        assert (result.token_ids, result.finish_reason) == ([], "blocked")

    def test_several_results(self, run, request):
        if "greedy" in request.node.name:
            with pytest.raises(NextokError, match="num_return_sequences"):
                run(num_return_sequences=3)
            return
        result = run(num_return_sequences=3, length_penalty=0.5, early_stopping="never")
        scores = [each.score for each in result.hypotheses]
        assert scores == sorted(scores, reverse=True)
        assert len({tuple(each.token_ids) for each in result.hypotheses}) == 3
        assert (result.text, result.score) == (result.hypotheses[0].text, scores[0])


@pytest.mark.parametrize(
    "options",
    [
        *({name: "?" if name not in ("stop", "bad_words") else 3} for name in DECLARATIONS),
        *({name: bad} for name in NEVER_NEGATIVE for bad in (-1, math.nan, math.inf, True)),
        {"top_p": 1.5}, {"num_beams": 0}, {"num_beams": 10**6}, {"repetition_penalty": 0},
        {"stop": ""}, {"bad_words": [["a"]]}, {"logit_bias": {10**6: 1}},
        {"logit_bias": {1: math.nan}},
        {"num_return_sequences": 3, "num_beams": 2}, {"min_new_tokens": 5, "max_new_tokens": 4},
        {"logits_processor": lambda *_: None}, {"logits_processor": lambda _, x: x * math.nan},
        {"split_sentences": True}, {"logit_bias": {"x": 1}}, {"stop": ["a"] * 100_001},
        {"max_tokens": 3}, {"temperature": 10**400}, {"seed": -1}, {"bad_words": "a" * 101},
    ],
    ids=lambda options: next(iter(options)),
)  # fmt: skip
def test_a_bad_option_is_refused_by_name(options, tiny_model):
    with pytest.raises(NextokError, match=(name := next(iter(options)))) as refusal:
        tiny_model("gpt2").generate("a", **options)
    assert refusal.value.options[:1] == [name] * (name in DECLARATIONS)


def test_penalties_by_hand():
    seen = []
    model = toy("abc", lambda tokens: [-9, 4, -2, 1] if len(tokens) != 3 else [-9, -9, 9, -9])
    options = {"repetition_penalty": 2, "presence_penalty": 0.25, "frequency_penalty": 0.125}
    model.generate(
        [3], max_new_tokens=4, **options, logits_processor=lambda _, x: seen.append(x) or x
    )
    assert seen[3].tolist() == [-9, 4 / 2 - 0.25 - 2 * 0.125, -2 * 2 - 0.25 - 0.125, 1 / 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 1e-300}, {"repetition_penalty": 1e300}, {"frequency_penalty": -1e308},
     {"logit_bias": {5: 1e308, 6: -1e308}}, {"temperature": 1e308}, {"top_k": 10**20},
     {"no_repeat_ngram_size": 10**20}, {"repetition_window": 10**20, "presence_penalty": 1}],
    ids=str,
)  # fmt: skip
def test_extreme_values_work(options, search, tiny_model):
    result = tiny_model("gpt2").generate(
        "abc", min_new_tokens=6, max_new_tokens=6, **search | options
    )
    assert len(result.token_ids) == 6
    assert math.isfinite(result.score)


def test_seeds(tiny_model):
    model, options = tiny_model("gpt2"), {"temperature": 2.0, "max_new_tokens": 10}
    results = model.generate(["a", "a", "b"], seed=7, **options)
    assert [result.seed for result in results] == [7, 8, 9]
    assert results[0].token_ids != results[1].token_ids
    for result in results[1], model.generate("a", **options):
        assert model.generate("a", seed=result.seed, **options) == result


def test_ids_that_the_tokenizer_lacks_are_never_chosen(tiny_model):
    model = tiny_model("qwen2")
    spare = model._runtime.engine.vocab_size - 1
    for search in SEARCHES.values():
        result = model.generate("a", logit_bias={spare: 1e3}, max_new_tokens=5, **search)
        assert max(result.token_ids) < model.tokenizer.size
    assert len(model.predict("a", top=10**6)) == model.tokenizer.size


def test_logprobs_are_the_models_own():
    result = scripted("ab").generate([END], logit_bias={2: 50}, temperature=0.1, max_new_tokens=1)
    assert (result.text, str(result)) == ("b", "b")
    assert result.logprobs == pytest.approx([-np.logaddexp.reduce([0, 10, 0])])
    assert json.dumps([result.token_ids, result.logprobs, result.score, result.seed])

"""Every call works with every family, and properties 1, 2, 3 and 8 hold, past any window."""

import numpy as np
import pytest
import tiny
import torch
from numpy.testing import assert_allclose
from toy import Guessing, ordinary_ids

import nextok
from nextok.checkpoints.families import FAMILIES
from nextok.engines.protocol import Feed

VARIANTS = "opt-350m", "phi3-longrope", "qwen3-window-yarn", "nllb"
NAMES = [name for name in (*FAMILIES, *VARIANTS) if name in tiny.LAYOUTS]
WRITERS = [name for name in NAMES if name not in tiny.ENCODERS]
HYBRIDS, WINDOWS = ["lfm2", "qwen3_5_text"], ["mistral", "gemma3_text"]
TARGETS = {"mbart": "de_DE", "m2m_100": "de", "nllb": "deu_Latn"}
# The first crosses LongRoPE's length as it is answered, and the last has left its first pages.
PROMPTS = [ordinary_ids(length, seed=length) for length in (20, 1, 33, 130)]


def options_for(name, **options):
    lengths = {"min_new_tokens": 24, "max_new_tokens": 24}
    return lengths | {"target_lang": TARGETS.get(name)} | options


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_result_is_the_same_however_it_is_reached(name, precision, tiny_folder):
    options = options_for(name, do_sample=True, speculate=False, bos=False)
    model = nextok.load(tiny_folder(name), precision=precision, threads=1)
    alone = [model.generate(each, seed=index, **options) for index, each in enumerate(PROMPTS)]
    assert model.generate(PROMPTS, seed=0, **options) == alone  # together, and reused
    streamed = "".join(piece.text for piece in model.stream(PROMPTS[0], seed=0, **options))
    assert streamed == alone[0].text

    def guess(sequence):  # three right tokens, and then wrong ones
        answer = alone[PROMPTS.index(sequence.request.source or sequence.request.prompt)].token_ids
        return [*answer[len(sequence.token_ids) :][:3], 7, 7]

    model = nextok.load(tiny_folder(name), precision=precision, threads=3)
    model._runtime.scheduler.speculator = Guessing(guess)
    assert model.generate(PROMPTS, seed=0, **options | {"speculate": True}) == alone
    assert model._runtime.scheduler.stats.accepted_tokens


@pytest.mark.parametrize("name", [name for name in WRITERS if name in tiny.DECODERS])
def test_beams_scores_and_explanations(name, tiny_model, oracle):
    model, prompt = tiny_model(name), PROMPTS[3]
    options = {"num_beams": 3, "min_new_tokens": 8, "max_new_tokens": 8}
    result = model.generate(prompt, bos=False, **options)
    missing = [[token] for token in model._runtime.token_config.missing] or None
    expected = oracle(name).generate(torch.tensor([prompt]), bad_words_ids=missing, **options)
    assert result.token_ids == expected[0, len(prompt) :].tolist()
    texts = [result.token_ids, result.token_ids[:5], [9, *result.token_ids]]
    scores = model.score(texts, context=prompt, bos=False)
    for score in scores[:2]:
        assert_allclose(
            [each.logprob for each in score.tokens], result.logprobs[: score.count], atol=1e-4
        )
    explanation = model.explain(prompt, bos=False, **options)
    assert explanation.generation == result
    assert explanation.steps[0].guesses[-1].chosen_probability == pytest.approx(
        np.exp(result.logprobs[0]), 1e-4
    )


@pytest.mark.parametrize("name", [name for name in NAMES if name not in WRITERS])
def test_a_masked_model_scores_alone_as_in_a_batch(name, tiny_model):
    model, texts = tiny_model(name), ["the cat sat", "a fox", "what is the capital"]
    together = [score.logprob for score in model.score(texts)]
    assert together == [tiny_model(name, threads=1).score(text).logprob for text in texts]
    mask = model.tokenizer.label(model.tokenizer.mask)
    assert (
        model.explain(f"the {mask} sat").steps[0].token_id
        == model.fill(f"the {mask} sat")[0][0].token_id
    )


@pytest.mark.parametrize("name", NAMES)
def test_int8_and_int4_stay_near(name, tiny_model):
    full = tiny_model(name).embed(PROMPTS[2])
    for precision, most in ("int8", 0.1), ("int4", 0.8):
        quantised = tiny_model(name, precision=precision).embed(PROMPTS[2])
        assert 0 < np.linalg.norm(quantised - full) < most * np.linalg.norm(full)


def test_longrope_reads_a_text_again_as_it_grows_long(tiny_model, oracle):
    model, prompt = tiny_model("phi3-longrope"), PROMPTS[0]
    result = model.generate(prompt, bos=False, **options_for("phi3-longrope"))
    for step, (token, logprob) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
        logits = oracle("phi3-longrope")(torch.tensor([prompt + result.token_ids[:step]])).logits
        assert logprob == pytest.approx(logits[0, -1].log_softmax(0)[token].item(), abs=1e-3)


def test_a_window_frees_the_pages_behind_it(tiny_folder):
    engine = nextok.load(tiny_folder("mistral"))._runtime.engine
    state, held = engine.open(), []
    for token in ordinary_ids(tiny.CONTEXT):
        engine.step([Feed(state, [token], ())])
        held.append(engine.cache_bytes_in_use / engine.cache_bytes_per_token)
    assert max(held) < 21 + engine.undoable + 3 * 16


@pytest.mark.parametrize("name", HYBRIDS + WINDOWS)
def test_a_state_that_cannot_be_cut_is_kept_where_prompts_part(name, tiny_folder):
    model = nextok.load(tiny_folder(name))
    stats, shared = model._runtime.scheduler.stats, ordinary_ids(100)

    def reused(prompt):
        before, result = stats.cached_tokens, model.generate(prompt, max_new_tokens=3)
        assert result == nextok.load(tiny_folder(name)).generate(prompt, max_new_tokens=3)
        return stats.cached_tokens - before

    prompts = [[*shared, first, *ordinary_ids(190, seed=first)] for first in (7, 8, 9)]
    assert [*map(reused, prompts)][2] == 100
    assert reused(prompts[2]) == len(prompts[2]) - 1
    chat = [{"role": "user", "content": "the cat sat on the mat " * 3}]
    reused(chat)
    later = [*chat, {"role": "assistant", "content": "Paris"}, *chat]
    assert reused(later) >= len(model.tokenizer.encode_chat(chat))


@pytest.mark.parametrize("name", HYBRIDS + WINDOWS)
def test_it_can_draft_for_itself(name, tiny_folder, tiny_model):
    options = options_for(name)
    drafting = nextok.load(tiny_folder(name), draft=tiny_folder(name))
    assert drafting.generate(PROMPTS[3], **options) == tiny_model(name).generate(
        PROMPTS[3], **options
    )

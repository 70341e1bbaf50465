"""The GPU's sampler, against a plain sort in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from toy import healed

from nextok.engines.cuda.kernels import pack
from nextok.engines.cuda.kernels.sampling import Stages, read_output, sample
from nextok.engines.cuda.kv_cache import PageTable
from nextok.engines.sampler import Edit, Filters, SamplingParams


def sample_rows(device, logits, batch_params):
    logits = torch.tensor(np.array(logits, np.float32), device=device)
    rows, stages = len(batch_params), Stages.of(batch_params)
    metadata = pack([PageTable()] * rows, [0] * rows, batch_params, rows, logits.shape[1]).to(
        device
    )
    results, sampled = logits.new_empty(rows, stages.result_width), metadata.new_empty(rows)
    sample(logits, metadata, stages, results, sampled)
    assert all(0 <= token < logits.shape[1] for token in sampled.tolist())  # the next step reads it
    outputs = [*map(read_output, results.tolist(), batch_params)]
    assert all(
        each.tokens[:1] in ([], [token])
        for each, token in zip(outputs, sampled.tolist(), strict=True)
    )
    return outputs


def probabilities(scores, filters):
    order = np.argsort(-scores, kind="stable")[: filters.top_k or None]
    gaps = scores[order].astype(float) - scores.max()
    weights = np.exp(gaps * filters.filter_scale)
    before = weights.cumsum() - weights
    kept = (weights >= filters.min_p) & (
        (before < filters.top_p * weights.sum()) | (filters.top_p == 1)
    )
    final = np.zeros(len(scores))
    final[order[kept]] = np.exp(gaps[kept] * filters.sample_scale)
    return final / final.sum()


def random_logits(size, seed, ties=False):
    logits = np.random.default_rng(seed).normal(-1, 3, size).astype(np.float32)
    return logits.round() + 0 if ties else logits


FILTERS = st.builds(
    Filters,
    filter_scale=st.sampled_from([1, 0.2, 1.7, 1e30]),
    top_k=st.sampled_from([0, 1, 7, 260, 10**12]),
    top_p=st.sampled_from([1, 1e-60, 0.37, 0.91]),
    min_p=st.sampled_from([0, 0.03, 1]),
    sample_scale=st.sampled_from([1, 0.5, 1e-30]),
)


@settings(max_examples=15)
@given(
    size=st.sampled_from([2, 37, 257, 700]),
    rows=st.lists(st.tuples(FILTERS, st.floats(0, 1), st.booleans()), min_size=1, max_size=2),
    seed=st.integers(0, 1000),
)
def test_a_draw_lands_where_its_number_says(device, size, rows, seed):
    logits = [random_logits(size, seed + row, ties) for row, (*_, ties) in enumerate(rows)]
    batch_params = [
        SamplingParams((), 0, filters=filters, uniform=uniform) for filters, uniform, _ in rows
    ]
    for output, scores, params in zip(
        sample_rows(device, logits, batch_params), logits, batch_params, strict=True
    ):
        (token,), expected = output.tokens, probabilities(scores, params.filters)
        assert expected[token] > 0
        assert expected[:token].sum() - 1e-5 <= params.uniform <= expected[: token + 1].sum() + 1e-5
        assert output.logprob(token) == pytest.approx(
            scores[token] - np.logaddexp.reduce(scores), abs=1e-4
        )


def test_the_last_survivor_of_a_large_vocabulary_is_kept_and_the_next_is_not(device):
    logits = np.sort(random_logits(16_500, 0))[::-1].copy()  # 33 blocks of two chunks
    filters = Filters(top_p=0.9, sample_scale=1e-30)
    (output,) = sample_rows(device, [logits], [SamplingParams((), 0, filters=filters, uniform=1)])
    assert output.tokens == [np.flatnonzero(probabilities(logits, filters))[-1]]


@pytest.mark.parametrize("size", [1, 5, 700])
def test_the_best_come_in_order_with_lower_ids_first(device, size):
    logits = [random_logits(size, 0, ties=True), random_logits(size, 1), random_logits(size, 2)]
    *bests, drawn = sample_rows(
        device, logits, [SamplingParams((), 12), SamplingParams((), 1), SamplingParams((), 0)]
    )
    for output, scores, count in zip(bests, logits, (12, 1), strict=False):
        assert output.tokens == np.argsort(-scores, kind="stable")[:count].tolist()
        assert output.scores == output.logits == scores[output.tokens].tolist()
    assert drawn.tokens == [0]


@pytest.mark.parametrize("on_logprobs", [False, True])
def test_edits_act_in_turn(device, on_logprobs):
    logits, random = random_logits(600, 0), np.random.default_rng(0)
    many, few = random.permutation(600)[:500], random.permutation(600)[:300]
    added = random.normal(0, 5, len(few))
    banned = logits.argsort()[-3:]
    edits = [Edit(few, added), Edit(banned), Edit(many, 0.0, 1.5), Edit(few[:0]), Edit(few, 2.0)]
    (output,) = sample_rows(device, [logits], [SamplingParams(edits, 20, on_logprobs)])

    zero = np.logaddexp.reduce(logits, dtype=float) * on_logprobs
    scores = logits.astype(float) - zero
    scores[few] += added
    scores[banned] = -np.inf
    scores[many] = np.where(scores[many] < 0, scores[many] * 1.5, scores[many] / 1.5)
    scores[few] += 2
    assert output.tokens == np.argsort(-scores)[:20].tolist()
    assert_allclose(output.scores, scores[output.tokens] + zero, atol=1e-4)
    assert output.logits == logits[output.tokens].tolist()
    assert output.edited_normaliser == pytest.approx(np.logaddexp.reduce(scores) + zero, abs=1e-4)


def test_an_enormous_penalty_leaves_scores_finite(device):
    edits = [Edit(np.arange(3), 0.0, 1e-38), Edit(np.arange(3), np.array([1e38, 0, -1e38]))]
    (output,) = sample_rows(device, [[5, 4, -2, 1]], [SamplingParams(edits, 4)])
    assert output.tokens == [0, 1, 3, 2]
    assert np.isfinite(output.scores).all()


@pytest.mark.parametrize("best", [0, 3])
def test_a_failed_or_blocked_row_disturbs_no_other(device, best):
    logits = np.stack([random_logits(300, 0)] * 4)
    logits[0, 290], logits[1, 3] = np.nan, np.inf
    edits = [(), (), [Edit(np.arange(300))], ()]
    batch_params = [SamplingParams(each, best, filters=Filters(top_k=1)) for each in edits]
    nan, infinite, blocked, sound = sample_rows(device, logits, batch_params)
    assert math.isnan(nan.normaliser) and math.isnan(infinite.normaliser)
    assert blocked.tokens == [] and math.isfinite(blocked.normaliser)
    assert sound.tokens[0] == logits[3].argmax()


@pytest.mark.parametrize("search", [{}, {"temperature": 1.5}, {"num_beams": 2}], ids=str)
def test_healing_over_several_steps_is_as_on_the_cpu(on_gpu, on_cpu, search):
    models, options = (on_gpu("gpt2"), on_cpu("gpt2")), {"max_new_tokens": 5, "seed": 1, **search}
    result, expected = (healed(model, b" zq", **options) for model in models)
    assert result.token_ids == expected.token_ids
    assert models[0].tokenizer.decode(result.token_ids) == " zq" + result.text

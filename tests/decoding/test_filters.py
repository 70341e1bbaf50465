import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from toy import END, toy

from nextok import NextokError, distribution
from nextok.decoding.filters import Distribution

SIX = [2.15, 1.80, 1.20, 0.60, 0.20, -0.10]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.4460, 0.2880, 0.1360, 0.0643, 0.0390, 0.0268]),
        ({"top_k": 3}, [0.5127, 0.3310, 0.1564, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0.6077, 0.3923, 0, 0, 0, 0]),
    ],
)
def test_the_worked_example(options, expected):
    assert distribution(SIX, temperature=0.8, **options) == pytest.approx(expected, abs=1e-4)


@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([1, 2, 17, 3000]),
    temperature=st.floats(0.3, 3),
    top_k=st.integers(0, 40),
    top_p=st.sampled_from([0.1, 0.55, 0.9, 0.99, 1.0]),
    min_p=st.sampled_from([0, 0.02, 0.4]),
    last=st.booleans(),
)
def test_filters_match_transformers(seed, size, temperature, top_k, top_p, min_p, last):
    logits = np.random.default_rng(seed).normal(0, 2, size)
    cuts = [
        transformers.TopKLogitsWarper(top_k or size),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    heat = [transformers.TemperatureLogitsWarper(temperature)]
    warpers = transformers.LogitsProcessorList(cuts + heat if last else heat + cuts)
    expected = warpers(None, torch.tensor(logits[None])).softmax(-1)[0].numpy()
    options = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "temperature_last": last}
    assert distribution(logits, temperature=temperature, **options) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-40}, {"temperature": 5e-324}, {"temperature": 0}, {"top_p": 1e-9},
     {"top_p": 0}, {"min_p": 1}, {"top_k": 1}],
)  # fmt: skip
def test_extremes_leave_the_best(options):
    assert distribution([0.5, 2.0, -math.inf, 1.0], **options).tolist() == [0, 1, 0, 0]


@pytest.mark.filterwarnings("error")
def test_extremes_keep_everything():
    assert distribution(SIX, top_k=10**30) == pytest.approx(distribution(SIX))
    assert distribution([1, 9, -math.inf], temperature=1e300).tolist() == [0.5, 0.5, 0]
    assert distribution([1e300, -1e300]).tolist() == [1, 0]


def test_top_p_stops_once_the_mass_is_reached():
    assert distribution([0, 0, 0, 0], top_p=0.5).tolist() == [0.5, 0.5, 0, 0]
    assert np.count_nonzero(distribution(np.log([0.5, 0.3, 0.2]), top_p=0.8)) == 2


@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([1, 33, 50_000]),
    octaves=st.sampled_from([0, 0.01, 3, 30, 150]),
    distinct=st.sampled_from([2, 50_000]),
    share=st.sampled_from([1e-9, 0.31, 0.9, 0.999]),
)
def test_the_nucleus_is_the_start_of_the_sorted_weights(seed, size, octaves, distinct, share):
    chance = np.random.default_rng(seed)
    weights = chance.choice(2 ** (-octaves * chance.random(distinct)), size)
    weights = (weights / weights.max()).astype(np.float32)
    order = np.argsort(-weights, kind="stable")
    kept, their_weights = Distribution(None, weights).nucleus(share)
    assert kept.tolist() == sorted(order[: len(kept)])
    assert np.array_equal(their_weights, weights[kept])
    shares = np.cumsum([0, *weights[order].tolist()]) / weights.sum(dtype=float)
    assert shares[len(kept) - 1] < share < shares[len(kept)] + 2e-6


@pytest.mark.parametrize("logits", [[], [[1.0]], [math.nan], [math.inf], [-math.inf], "abc", None])
def test_bad_logits_are_refused(logits):
    with pytest.raises(NextokError, match="logits must be"):
        distribution(logits)


def test_draws_follow_the_distribution():
    model, options = toy("abcde", lambda _: SIX), {"temperature": 1.5, "top_p": 0.9}
    results = model.generate([[END]] * 4000, max_new_tokens=1, seed=0, **options)
    counts = Counter(result.token_ids[0] for result in results)
    shares = [counts[token] / 4000 for token in range(6)]
    assert shares == pytest.approx(distribution(SIX, **options), abs=0.025)
    assert shares[5] == 0

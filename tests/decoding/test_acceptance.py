"""The chances of guesses come to match how often they are right."""

import math
import random

import pytest

from nextok.decoding.acceptance import Acceptance


def test_votes_for_one_token_add_up_and_rivals_share_the_chance():
    acceptance = Acceptance({"a": (math.log(2), 1), "b": (math.log(3),)}, math.log(0.5))
    votes = [(7, "a", (1, 0)), (7, "b", (1,)), (8, "a", (1, math.log(4)))]
    assert acceptance.chances(votes) == pytest.approx({7: 3 / 8, 8: 4 / 8})
    assert acceptance.chances([(7, "a", (1, 1e6))]) == pytest.approx({7: 1})


def test_what_each_feature_says_is_learnt():
    acceptance, chance = Acceptance({"a": (0, 0)}, 0), random.Random(0)
    accuracies = {-1: 0.1, 1: 0.7}
    for _ in range(3000):
        feature = chance.choice([-1, 1])
        votes = [(7, "a", (1, feature))]
        sampled = 7 if chance.random() < accuracies[feature] else 8
        acceptance.learn(votes, acceptance.chances(votes), sampled)
    learnt = {each: acceptance.chances([(7, "a", (1, each))])[7] for each in accuracies}
    assert learnt == pytest.approx(accuracies, abs=0.07)


def test_a_prior_that_is_far_off_is_soon_left_behind():
    acceptance, votes = Acceptance({"a": ()}, -2), [(7, "a", ())]
    for _ in range(40):
        acceptance.learn(votes, acceptance.chances(votes), 7)
    assert acceptance.chances(votes)[7] > 0.7

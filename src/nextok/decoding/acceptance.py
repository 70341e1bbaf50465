"""How likely a guess is to be accepted: a softmax regression that keeps learning."""

from collections.abc import Mapping, Sequence
from math import exp
from operator import mul

# A guessed token, the source of the guess, and that source's features, each of order 1.
Vote = tuple[int, str, tuple[float, ...]]
Weights = Mapping[str, Sequence[float]]  # for each source, one a feature

_LEARNING_RATE = 0.01
_MAX_SCORE = 30.0


class Acceptance:
    """The votes for a token add up to its log-odds against none of the guesses being right."""

    def __init__(self, weights: Weights, bias: float) -> None:
        self._weights, self._bias = dict(weights), bias
        self._lessons = 0

    def chances(self, votes: list[Vote]) -> dict[int, float]:
        weights, bias, scores = self._weights, self._bias, dict[int, float]()
        for token, source, features in votes:
            scores[token] = scores.get(token, bias) + sum(map(mul, weights[source], features))
        odds = {token: exp(min(score, _MAX_SCORE)) for token, score in scores.items()}
        total = 1 + sum(odds.values())
        return {token: each / total for token, each in odds.items()}

    def learn(self, votes: list[Vote], chances: dict[int, float], sampled: int) -> None:
        """One step of gradient descent."""
        weights = self._weights
        for token, source, features in votes:
            step = _LEARNING_RATE * ((token == sampled) - chances[token])
            pairs = zip(weights[source], features, strict=True)
            weights[source] = [weight + step * feature for weight, feature in pairs]
        # The bias moves fast at first, since another model or text may be far from the prior.
        self._lessons += 1
        rate = max(5 / (20 + self._lessons), _LEARNING_RATE)
        self._bias += rate * ((sampled in chances) - sum(chances.values()))

"""A whole vocabulary's scores after each stage, kept until it is known which token was chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from nextok.decoding.filters import Distribution, Ids, inverse_temperature, softmax_weights
from nextok.engines.protocol import Floats, Logits, top
from nextok.explain.steps import Contender, Stage, Step
from nextok.text.tokenizers.base import Tokenizer

# A padded vocabulary has this stage at every step, and it hardly ever matters.
ROUTINE = "not_in_tokenizer"


@dataclass
class _Snapshot:
    name: str
    scores: Floats  # after the penalties and bans so far
    scale: float = 1.0  # that the temperature has given them
    kept: Distribution | None = None  # by a filter

    @cached_property
    def allowed(self) -> NDArray[np.bool_]:
        allowed = self.scores > -np.inf
        if self.kept and self.kept.ids is not None:
            listed = np.zeros_like(allowed)
            listed[self.kept.ids] = True
            allowed &= listed
        return allowed

    @cached_property
    def probabilities(self) -> Floats:
        probabilities = np.zeros_like(self.scores)
        if self.allowed.any():
            ids, weights = self.kept or softmax_weights(self.scores, None, 1)
            probabilities[slice(None) if ids is None else ids] = weights / weights.sum()
        return probabilities

    @cached_property
    def stage(self) -> Stage:
        possible = self.probabilities[self.probabilities > 0]
        entropy = abs(float((possible * np.log(possible)).sum()))
        return Stage(self.name, int(np.count_nonzero(self.allowed)), entropy)

    def logits(self, tokens: Ids) -> list[float]:
        scaled = self.scores[tokens].astype(np.float64) * self.scale
        return list(np.where(self.allowed[tokens], scaled, -np.inf).tolist())


class Trail:
    def __init__(self, logits: Logits) -> None:
        self._logits = logits._replace(values=logits.values.copy())
        self._snapshots = [_Snapshot("model", self._logits.values)]

    def rescored(self, name: str, scores: Floats) -> None:
        if self._snapshots[-1].name == name:  # some stages come in several parts
            self._snapshots.pop()
        self._snapshots.append(_Snapshot(name, scores.copy()))

    def filtered(self, name: str, kept: Distribution, temperature: float) -> None:
        last = self._snapshots[-1]
        scale = inverse_temperature(temperature) if name == "temperature" else last.scale
        own = kept._replace(weights=kept.weights.copy())
        self._snapshots.append(_Snapshot(name, last.scores, scale, own))

    def step(
        self,
        token: int | None,
        position: int,
        before: Sequence[Step],
        count: int,
        tokenizer: Tokenizer,
    ) -> Step:
        """It lists the chosen token, and the best `count` before the stages and after them."""
        model, last = self._snapshots[0], self._snapshots[-1]
        listed = {
            *top(model.scores, count),
            *top(np.where(last.allowed, last.scores, -np.inf), count),
        }
        listed |= set() if token is None else {token}
        tokens = np.array(sorted(listed, key=lambda each: (-model.scores[each], each)), np.intp)
        snapshots, stages = self._shown(tokens)
        logits = zip(*(each.logits(tokens) for each in snapshots), strict=True)
        # The model's own need not sum to one: some ARPA files' do not.
        own = np.exp(model.scores[tokens].astype(np.float64) - self._logits.normaliser)
        probabilities = np.stack([own, *(each.probabilities[tokens] for each in snapshots[1:])], 1)
        candidates = [
            Contender(each, tokenizer.label(each), list(scores), shares, _remover(scores, stages))
            for each, scores, shares in zip(
                tokens.tolist(), logits, probabilities.tolist(), strict=True
            )
        ]
        logprob = -math.inf if token is None else self._logits.logprob(token)
        return Step(
            len(before),
            position,
            token,
            "" if token is None else tokenizer.label(token),
            logprob,
            logprob + (before[-1].total if before else 0),
            stages[0].entropy,
            stages,
            candidates,
        )

    def _shown(self, tokens: Ids) -> tuple[list[_Snapshot], list[Stage]]:
        """Every stage, but the routine one only if it removes one of these tokens."""
        shown: list[_Snapshot] = []
        stages: list[Stage] = []
        for each in self._snapshots:
            if each.name == ROUTINE and (each.allowed[tokens] == shown[-1].allowed[tokens]).all():
                # Its ids never count, or the next stage would seem to have removed them.
                remaining = int(np.count_nonzero(each.allowed))
                stages = [replace(stage, remaining=remaining) for stage in stages]
            else:
                shown.append(each)
                stages.append(each.stage)
        return shown, stages


def _remover(logits: tuple[float, ...], stages: list[Stage]) -> str | None:
    """The stage after which a token stayed out. A forced token, for one, can come back."""
    remover = None
    for logit, stage in zip(logits, stages, strict=True):
        remover = None if logit > -math.inf else remover or stage.name
    return remover

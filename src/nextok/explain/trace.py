"""Tracing a search: the scores after every stage of every step, and the tree of beams."""

import math
from collections import abc
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nextok.decoding.filters import Distribution, Ids, inverse_temperature, softmax_weights
from nextok.decoding.request import Candidate, Generation
from nextok.decoding.search import BeamCandidate, Observer
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Floats, Logits, top
from nextok.explain.explanation import (
    LAST_STEPS,
    LISTED_STEPS,
    Omissions,
    Selection,
    Stage,
    Step,
    StepCandidate,
)
from nextok.text.tokenizers.base import Tokenizer

# A padded vocabulary has this stage at every step, and it hardly ever matters.
PADDING_STAGE = "not_in_tokenizer"
MAX_LEVELS = 256  # of the tree
MAX_NODES = 16  # at a level, beside those that lead to a listed hypothesis
MAX_FINISHED = 16  # hypotheses listed

Fate = Literal["kept", "pruned", "finished", "outranked", "abandoned"]


@dataclass
class _Scores:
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

    def stage_after(self, before: "_Scores", count: int, tokenizer: Tokenizer) -> Stage:
        """With the best `count` of the tokens that it removed."""
        removed = before.allowed & ~self.allowed
        if not (total := int(np.count_nonzero(removed))):
            return self.stage
        best = [
            Candidate(token, tokenizer.label(token), float(before.probabilities[token]))
            for token in top(np.where(removed, before.scores, -np.inf), count)
        ]
        return replace(self.stage, removed=total, best_removed=best)


class StepTrace:
    """A whole vocabulary's scores after each stage, kept until the step's token is known."""

    def __init__(self, logits: Logits) -> None:
        self._logits = logits._replace(values=logits.values.copy())
        self._stages = [_Scores("model", self._logits.values)]

    def add_scores(self, name: str, scores: Floats) -> None:
        if self._stages[-1].name == name:  # some stages come in several parts
            self._stages.pop()
        self._stages.append(_Scores(name, scores.copy()))

    def add_filter(self, name: str, kept: Distribution, temperature: float) -> None:
        last = self._stages[-1]
        scale = inverse_temperature(temperature) if name == "temperature" else last.scale
        own = kept._replace(weights=kept.weights.copy())
        self._stages.append(_Scores(name, last.scores, scale, own))

    def step(
        self,
        token: int | None,
        position: int,
        before: abc.Sequence[Step],
        count: int,
        tokenizer: Tokenizer,
        rivals: abc.Iterable[int] = (),
    ) -> Step:
        """It lists the chosen token, its rivals, and the best before the stages and after them."""
        model, last = self._stages[0], self._stages[-1]
        kept = np.where(last.allowed, last.scores, -np.inf)
        listed = {*top(model.scores, count), *top(kept, count), *rivals}
        listed |= set() if token is None else {token}
        tokens = np.array(sorted(listed, key=lambda each: (-model.scores[each], each)), np.intp)
        shown, stages = self._shown(tokens, count, tokenizer)
        logits = zip(*(each.logits(tokens) for each in shown), strict=True)
        # The model's own need not sum to one: some ARPA files' do not.
        own = np.exp(model.scores[tokens].astype(np.float64) - self._logits.normaliser)
        later = (each.probabilities[tokens] for each in shown[1:])
        probabilities = np.stack([own, *later], 1).tolist()
        candidates = [
            StepCandidate(each, tokenizer.label(each), [*row], shares, _removed_by(row, stages))
            for each, row, shares in zip(tokens.tolist(), logits, probabilities, strict=True)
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

    def _shown(
        self, tokens: Ids, count: int, tokenizer: Tokenizer
    ) -> tuple[list[_Scores], list[Stage]]:
        """Every stage, but that of the padding only if it removes one of these tokens."""
        shown, stages = self._stages[:1], [self._stages[0].stage]
        for before, each in pairwise(self._stages):
            is_padding = each.name == PADDING_STAGE
            if is_padding and (each.allowed[tokens] == shown[-1].allowed[tokens]).all():
                # Its ids never count, or the next stage would seem to have removed them.
                remaining = int(np.count_nonzero(each.allowed))
                stages = [replace(stage, remaining=remaining) for stage in stages]
            else:
                shown.append(each)
                stages.append(each.stage_after(before, count, tokenizer))
        return shown, stages


def _removed_by(logits: tuple[float, ...], stages: list[Stage]) -> str | None:
    """The stage after which a token stayed out. A forced token, for one, can come back."""
    name = None
    for logit, stage in zip(logits, stages, strict=True):
        name = None if logit > -math.inf else name or stage.name
    return name


@dataclass(eq=False)
class _Node:
    parent: "_Node | None"
    token: int
    total: float
    score: float | None  # once it has ended
    fate: Fate

    def lineage(self) -> abc.Iterator["_Node"]:
        node: _Node | None = self
        while node:
            yield node
            node = node.parent


class BeamTree:
    """At each step of a beam search, the candidates and what became of them."""

    def __init__(self) -> None:
        self._levels: list[list[_Node]] = []
        self._depth = 0
        self._live: dict[Sequence, _Node] = {}
        self._finished: dict[Sequence, _Node] = {}  # best first

    def grow(
        self, candidates: list[BeamCandidate], live: list[Sequence], finished: list[Sequence]
    ) -> None:
        nodes, level = self._live | self._finished, []
        for parent, token, total, child in candidates:
            score = child.score if child and child.finish_reason else None
            fate: Fate = "pruned" if not child else "outranked" if child.finish_reason else "kept"
            level.append(_Node(nodes.get(parent), token, total, score, fate))
            if child:
                nodes[child] = level[-1]
        self._live = {sequence: nodes[sequence] for sequence in live}
        self._finished = {sequence: nodes[sequence] for sequence in finished if sequence in nodes}
        self._depth += bool(level)
        if level and len(self._levels) < MAX_LEVELS:
            self._levels.append(level)

    def describe(self, tokenizer: Tokenizer, omissions: Omissions) -> dict[str, Any]:
        """`beams` has the nodes of each step, best first. `parent` indexes the list before."""
        for node in self._live.values():
            node.fate = "abandoned"
        for sequence, node in self._finished.items():
            node.fate, node.score = "finished", sequence.score
        finished = dict(islice(self._finished.items(), MAX_FINISHED))
        lines = [set(node.lineage()) for node in finished.values()]
        best, listed = next(iter(lines), set()), set().union(*lines)
        levels = []
        places: dict[_Node | None, int | None] = {None: None}
        for level in self._levels:
            shown = [
                node
                for rank, node in enumerate(level)
                if node.parent in places and (rank < MAX_NODES or node in listed)
            ]
            levels.append(
                [
                    {
                        "parent": places[node.parent],
                        "token_id": node.token,
                        "text": tokenizer.label(node.token),
                        "total": node.total,
                        "score": node.score,
                        "fate": node.fate,
                        "best": node in best,
                    }
                    for node in shown
                ]
            )
            places = {node: index for index, node in enumerate(shown)}
        omissions.note("beam_steps", len(levels), self._depth)
        omissions.note("beam_offers", sum(map(len, levels)), sum(map(len, self._levels)))
        omissions.note("finished", len(finished), len(self._finished))
        return {
            "beams": levels,
            "beam_offers": [len(level) for level in self._levels],
            "finished": [
                {"text": "".join(each.characters[: each.certain_length]), "score": each.score}
                for each in finished
            ],
        }


class Tracer(Observer):
    """Turns a search into steps. They are a sequence's notes, so those of a pruned beam go too.

    There is one for each token, and one more if the sequence was blocked.
    """

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.on_start()

    def on_start(self) -> None:
        self.tree = BeamTree()
        self._traces: dict[Sequence, StepTrace] = {}  # of the step in progress
        self._finished: list[Sequence] = []

    def on_logits(self, sequence: Sequence, logits: Logits) -> None:
        self._traces[sequence] = self._trace = StepTrace(logits)
        self._temperature = sequence.request.options.temperature

    def on_scores(self, stage: str, scores: Floats) -> None:
        self._trace.add_scores(stage, scores)

    def on_filter(self, stage: str, kept: Distribution) -> None:
        self._trace.add_filter(stage, kept, self._temperature)

    def on_token(self, sequence: Sequence) -> None:
        self._record(sequence, self._traces.pop(sequence))
        if sequence.finish_reason:
            self._finished.append(sequence)

    def on_beam_step(
        self, candidates: list[BeamCandidate], live: list[Sequence], finished: list[Sequence]
    ) -> None:
        self.tree.grow(candidates, live, finished)
        parents = {each.child: each.parent for each in candidates}
        for sequence in (*live, *finished):
            # A blocked beam has no child.
            if trace := self._traces.get(parent := parents.get(sequence, sequence)):
                rivals = [each.token for each in candidates[:MAX_NODES] if each.parent is parent]
                self._record(sequence, trace, rivals)
        self._traces, self._finished = {}, list(finished)

    def winner(self, generation: Generation) -> Sequence | None:
        """The sequence that became the result, or None if there was no room for a token."""
        matches = (each for each in self._finished if each.token_ids[:] == generation.token_ids)
        return next(matches, None)

    def _record(self, sequence: Sequence, trace: StepTrace, rivals: abc.Iterable[int] = ()) -> None:
        request, steps = sequence.request, sequence.notes
        token = sequence.token_ids[-1] if len(sequence.token_ids) > len(steps) else None
        position, count = len(request.prompt) - 1 + len(steps), self.selection.top
        steps.append(trace.step(token, position, steps, count, request.tokenizer, rivals))
        passed = len(steps) - 1 - LAST_STEPS
        if passed >= LISTED_STEPS and passed not in (self.selection.steps or ()):
            steps[passed] = replace(steps[passed], stages=[], candidates=[])

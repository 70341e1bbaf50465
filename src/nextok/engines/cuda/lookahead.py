"""A decoding step, and the next one queued behind it so that the GPU never waits for Python.

The next step takes its tokens from the GPU's memory. It is a guess: that every sequence goes on,
and that none joins. A wrong one is dropped, which is safe because it only appended to pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch

from nextok.engines.cuda.cache import History
from nextok.engines.cuda.network import Network
from nextok.engines.cuda.stepper import Launch, Stepper, fetch
from nextok.engines.protocol import Feed
from nextok.engines.sampler import Prediction, SamplerOutput, SamplingParams


class _Guess(NamedTuple):
    token: int
    rule: SamplingParams | None
    history: History
    launch: Launch
    row: int


@dataclass(slots=True)
class CudaState:
    history: History
    guess: _Guess | None = None

    def fork(self, length: int | None = None) -> "CudaState":
        return CudaState(self.history if length is None else self.history.cut(length))

    def close(self) -> None:
        self.history, self.guess = History(), None


def advance(batch: Sequence[Feed], histories: Sequence[History]) -> None:
    for state, history in zip(_states(batch), histories, strict=True):
        state.history, state.guess = history, None


def decode(
    network: Network,
    stepper: Stepper,
    batch: Sequence[Feed],
    rules: Sequence[SamplingParams | None],
    alone: bool,
) -> list[Prediction]:
    """Each feed has one token. Only a batch that runs `alone` is likely to be the next one too."""
    states, ones = _states(batch), [1] * len(batch)
    tokens = [feed.tokens[0] for feed in batch]
    guesses = [
        guess
        for state, token, rule in zip(states, tokens, rules, strict=True)
        if (guess := state.guess) and guess[:2] == (token, rule) and guess.launch is stepper.latest
    ]
    if len(guesses) == len(batch):
        launch, rows = guesses[0].launch, [guess.row for guess in guesses]
        histories = [guess.history for guess in guesses]
    else:
        histories = network.extend([state.history for state in states], ones)
        launch, rows = stepper.launch(histories, tokens, rules), list(range(len(batch)))

    following = [rule and rule.next_step for rule in rules]
    ahead = None
    if alone and all(following):
        extended = network.extend(histories, ones)
        ahead = stepper.launch(extended, [-1 - row for row in rows], following)
    predictions = _predictions(launch, rows, rules)
    advance(batch, histories)
    for row, choice in enumerate(predictions):
        if ahead and isinstance(choice, SamplerOutput) and choice.tokens:
            states[row].guess = _Guess(choice.tokens[0], following[row], extended[row], ahead, row)
    return predictions


def _predictions(
    launch: Launch, rows: list[int], rules: Sequence[SamplingParams | None]
) -> list[Prediction]:
    pairs = list(zip(rows, rules, strict=True))
    unruled = [launch.logits[row] for row, rule in pairs if not rule]
    logits = iter(fetch(torch.stack(unruled)) if unruled else ())
    return [launch.choice(row, rule) if rule else next(logits) for row, rule in pairs]


def _states(batch: Sequence[Feed]) -> list[CudaState]:
    return cast(list[CudaState], [feed.state for feed in batch])

"""The engine protocol on a GPU: which feeds take which pass, and the step that runs ahead."""

import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextok import spec
from nextok.checkpoints import tensors
from nextok.engines.calls import wanted_rows
from nextok.engines.choosing import Choice, Prediction, Rule
from nextok.engines.cuda.cache import History
from nextok.engines.cuda.card import Card
from nextok.engines.cuda.layers import Loader
from nextok.engines.cuda.network import Network
from nextok.engines.cuda.recurrent import Recurrent
from nextok.engines.cuda.stepper import Launch, Stepper
from nextok.engines.cuda.transformer import Transformer
from nextok.engines.observing import Observation
from nextok.engines.protocol import Feed, Floats, Logits, State, Tokens
from nextok.engines.pytorch import gpu
from nextok.errors import NextokError

_LOGITS_AT_ONCE = 1 << 26


class _Guess(NamedTuple):
    """A step that was queued on the assumption that a sequence goes on with its chosen token."""

    token: int
    rule: Rule | None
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


class CudaEngine:
    step_tokens = 2048  # a pass costs its launches until it has about this many

    def __init__(self, model: spec.Spec, weights: Mapping[str, tensors.Tensor], card: Card) -> None:
        self.spec, self.vocab_size, self._card = model, model.vocab_size, card
        self._short_of_memory = False
        loader = Loader(weights, card.device, card.dtype)
        with self._turn("The model does not fit in the GPU's free memory; use a smaller one"):
            network: Network = (
                Recurrent(model, loader)
                if isinstance(model, spec.Recurrent)
                else Transformer(model, loader)
            )
            self._network, self._stepper = network, Stepper(network, card, self.vocab_size)
        self.context_length = network.context_length
        self.cache_bytes_per_token = network.cache_bytes_per_token

    @property
    def cache_bytes_in_use(self) -> int:
        return self._network.cache.bytes_in_use if self.cache_bytes_per_token else 0

    def open(self, source: Tokens = ()) -> CudaState:
        self._check(source, 0)
        return CudaState(self._network.start(source))

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        return cast(list[Logits], self.choose(batch, [None] * len(batch)))

    def choose(self, batch: Sequence[Feed], rules: Sequence[Rule | None]) -> list[Prediction]:
        steps = [
            self._network.causal and len(feed.tokens) == len(feed.wanted) == 1 for feed in batch
        ]
        with self._turn():
            if all(steps):
                return self._decode(batch, rules, alone=True) if batch else []
            prompts = [feed for feed, step in zip(batch, steps, strict=True) if not step]
            histories = self._extended(prompts)
            read = iter(
                [row for logits in self._read(prompts, histories) for row in _fetch(logits)]
            )
            own = [pair for *pair, step in zip(batch, rules, steps, strict=True) if step]
            decoded = iter(self._decode(*zip(*own, strict=True), alone=False) if own else ())
            _advance(prompts, histories)
        pairs = zip(batch, steps, strict=True)
        return [next(decoded if step else read) for feed, step in pairs for _ in feed.wanted]

    def score(self, batch: Sequence[Feed], targets: Tokens) -> NDArray[np.float64]:
        self._check(targets, -len(targets))
        logprobs = np.empty(len(targets))
        with self._turn():
            histories, start = self._extended(batch), 0
            for logits in self._read(batch, histories):
                part = slice(start, start := start + len(logits))
                ids = torch.tensor(targets[part], device=logits.device)
                own = logits.gather(1, ids[:, None])[:, 0].double() - _normalisers(logits)
                logprobs[part] = own.cpu().numpy()
            _advance(batch, histories)
        return logprobs

    def embed(self, tokens: Tokens) -> Floats:
        self._check(tokens, 0)
        with self._turn():
            return self._network.embed(tokens, self.step_tokens).cpu().numpy()

    def observe(
        self,
        state: State,
        tokens: Tokens,
        rows: Sequence[int] | None = None,
        source_rows: Sequence[int] = (),
    ) -> list[Observation]:
        own, rows = cast(CudaState, state), range(len(tokens)) if rows is None else rows
        self._check(tokens, own.history.length)
        with self._turn():
            history, seen = self._network.observe(own.history, tokens, rows, source_rows)
        _advance([Feed(state, tokens, ())], [history])
        return seen

    def read_out(self, vectors: Floats) -> list[Logits]:
        with self._turn():
            hidden = torch.tensor(vectors, device=self._card.device)
            return [row for logits in self._logits(hidden) for row in _fetch(logits)]

    def _decode(
        self, batch: Sequence[Feed], rules: Sequence[Rule | None], alone: bool
    ) -> list[Prediction]:
        """One token each. If they run `alone`, the next step is queued before this one is read."""
        if guesses := self._right_guesses(batch, rules):
            launch, rows = guesses[0].launch, [guess.row for guess in guesses]
            histories = [guess.history for guess in guesses]
        else:
            histories, rows = self._extended(batch), list(range(len(batch)))
            launch = self._stepper.launch(histories, [feed.tokens[0] for feed in batch], rules)
        following = [rule and rule.following for rule in rules]
        if runs_ahead := alone and all(following):
            extended = self._network.extend(histories, [1] * len(batch))
            ahead = self._stepper.launch(extended, [-1 - row for row in rows], following)

        pairs = list(zip(rows, rules, strict=True))
        unruled = [launch.logits[row] for row, rule in pairs if not rule]
        logits = iter(_fetch(torch.stack(unruled)) if unruled else ())
        predictions = [launch.choice(row, rule) if rule else next(logits) for row, rule in pairs]
        _advance(batch, histories)
        for row, choice in enumerate(cast(list[Choice], predictions) if runs_ahead else ()):
            for token in choice.tokens:
                guess = _Guess(token, following[row], extended[row], ahead, row)
                cast(CudaState, batch[row].state).guess = guess
        return predictions

    def _right_guesses(
        self, batch: Sequence[Feed], rules: Sequence[Rule | None]
    ) -> list[_Guess] | None:
        guesses = []
        for feed, rule in zip(batch, rules, strict=True):
            guess = cast(CudaState, feed.state).guess
            if not guess or guess[:2] != (feed.tokens[0], rule):
                return None
            if guess.launch is not self._stepper.latest:  # its tokens are no longer on the GPU
                return None
            guesses.append(guess)
        return guesses

    def _extended(self, batch: Sequence[Feed]) -> list[History]:
        histories = [cast(CudaState, feed.state).history for feed in batch]
        for feed, history in zip(batch, histories, strict=True):
            self._check(feed.tokens, history.length)
        return self._network.extend(histories, [len(feed.tokens) for feed in batch])

    def _read(self, batch: Sequence[Feed], histories: Sequence[History]) -> Iterator[Tensor]:
        if not batch:
            return iter(())
        hidden = self._network.read(histories, [feed.tokens for feed in batch])
        wanted = torch.tensor(wanted_rows(batch), dtype=torch.int64, device=hidden.device)
        return self._logits(hidden[wanted])

    def _logits(self, hidden: Tensor) -> Iterator[Tensor]:
        rows = max(_LOGITS_AT_ONCE // self.vocab_size, 1)
        for start in range(0, len(hidden), rows):
            x = hidden[start : start + rows]
            for linear in self._network.head:
                x = linear(x)
            yield x

    def _check(self, tokens: Tokens, position: int) -> None:
        """A kernel that reads out of bounds would end the whole process's use of the GPU."""
        if len(tokens) and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise ValueError("a token is outside the vocabulary")
        if position + len(tokens) > self.context_length:
            raise ValueError("a sequence is longer than the context")

    @contextmanager
    def _turn(
        self,
        shortage: str = "The GPU has too little free memory for this request; use fewer beams, "
        "prompts or tokens",
    ) -> Iterator[None]:
        with self._card.turn():
            try:
                if self._short_of_memory:  # only now has the request that failed let go
                    self._short_of_memory = False
                    self._stepper.release()
                    with suppress(torch.OutOfMemoryError):
                        self._network.cache.shrink()
                yield
            except (RuntimeError, MemoryError) as error:
                if not gpu.is_out_of_memory(error):
                    raise
                self._short_of_memory = True
                # Whoever keeps the error, as a notebook does, must not keep the pass's tensors.
                traceback.clear_frames(error.__traceback__)
                raise NextokError(f"{shortage}, or the device cpu.") from None


def _advance(batch: Sequence[Feed], histories: Sequence[History]) -> None:
    for feed, history in zip(batch, histories, strict=True):
        state = cast(CudaState, feed.state)
        state.history, state.guess = history, None


def _normalisers(logits: Tensor) -> Tensor:
    normalisers = logits.logsumexp(1)
    return normalisers.where(normalisers.isfinite(), math.nan)


def _fetch(logits: Tensor) -> list[Logits]:
    normalisers = _normalisers(logits)
    return [*map(Logits, logits.cpu().numpy(), normalisers.tolist())]

"""What decoding, scoring and `explain` ask of a model of any kind."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nextok.engines._native import highest_indices
from nextok.errors import NextokError, Option
from nextok.spec import Recurrent, Transformer

Tokens = Sequence[int]
Floats = NDArray[np.float32]
# positions x 4, NaN where not asked for: a target's log-probability, that of the boundary tokens
# together, the entropy in nats, and the target's rank from 1.
Statistics = NDArray[np.float64]
LOGPROB, BOUNDARY, ENTROPY, RANK = range(4)
NO_BOUNDARY = np.empty(0, np.float32)

# Tokens to give a CPU in one call: enough to keep the arithmetic units busy, and few enough that
# Ctrl-C and other requests do not wait long.
STEP_TOKENS = 256
LONGEST_CONTEXT = 1 << 24  # of a Transformer: float32 cannot tell later positions apart
UNBOUNDED = 2**31 - 1  # the context length of a model that takes texts of any length
NOT_FINITE = (
    "The model's output is not finite: its weights hold NaN or infinity, or they overflow; "
    "use another copy of the checkpoint."
)


def unsupported(engine: str, feature: str, *remedy: str | Option) -> NextokError:
    """The refusal of an engine that is given a body or a feature which it does not implement."""
    advice = remedy or ("choose another model",)
    return NextokError(
        f"nextok's {engine} engine cannot run a model with {feature}; ", *advice, "."
    )


class State(Protocol):
    """One sequence's KV cache, recurrent vectors or last few words. The caller owns it."""

    def fork(self, length: int | None = None) -> "State":
        """An independent copy, or one that holds only the first `length` tokens.

        `length` is within the engine's `undoable` tokens of the end, or is from `nearest_cut`.
        """

    def close(self) -> None: ...


class PartlyUndoableState(State, Protocol):
    """That of an engine with a KV cache, which cannot undo just any number of tokens."""

    def nearest_cut(self, length: int, /) -> int:
        """The most tokens, up to `length`, that a fork can hold."""


class Feed(NamedTuple):
    state: State
    tokens: Tokens  # that continue the state: a piece of a prefill, or one token to decode
    wanted: Sequence[int]  # ascending indices into `tokens`, after which a prediction is wanted
    # How many more tokens the text has, unless it is being generated. Only `LongRope` cares.
    following: int | None = None


def wanted_rows(batch: Sequence[Feed]) -> list[int]:
    """The rows whose predictions are wanted, counted through the whole batch."""
    wanted: list[int] = []
    first_row = 0
    for feed in batch:
        wanted += [first_row + index for index in feed.wanted]
        first_row += len(feed.tokens)
    return wanted


class Logits(NamedTuple):
    """A model's prediction at one position. The caller may overwrite the values."""

    values: Floats
    normaliser: float  # the log-sum-exp of the values; NaN if the model has failed
    leaders: Tokens = ()  # the best few tokens in order, if the engine has found them

    def best(self, count: int) -> list[int]:
        """`top` of the values, of which some may have been set to -inf since."""
        allowed = [token for token in self.leaders if self.values[token] > -math.inf]
        return allowed[:count] if len(allowed) >= count else top(self.values, count)

    def logprob(self, token: int) -> float:
        return float(self.values[token]) - self.normaliser


def top(scores: Floats, count: int) -> list[int]:
    """The ids of the highest scores, best first, lower ids first among equals, and none at -inf."""
    return highest_indices(scores, min(count, len(scores)))


def chunks(length: int, causal: bool, size: int = STEP_TOKENS) -> list[slice]:
    """The chunks of a prefill. Attention in both directions needs it whole."""
    size = size if causal else max(length, 1)
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


class Engine(Protocol):
    """Batches are flat: nothing is padded, and results come in the order of the wanted rows."""

    vocab_size: int
    context_length: int
    cache_bytes_per_token: int  # 0 for a state of fixed size
    state_bytes: int  # that a sequence takes beside its KV cache, if it has one
    undoable: int  # how many of its last tokens any state can give up
    step_tokens: int  # how many it is best given in one call

    def open(self, source: Tokens = ()) -> State: ...

    def step(self, batch: Sequence[Feed]) -> list[Logits]: ...

    def score(
        self,
        batch: Sequence[Feed],
        targets: Tokens,
        boundary: Floats = NO_BOUNDARY,
        entropy: bool = False,
    ) -> Statistics:
        """The statistics of one target token at each wanted row.

        `boundary` is 1 for each token that begins a word, and otherwise 0.
        """

    def embed(self, batch: Sequence[Tokens]) -> Floats:
        """The final hidden vector of each text's tokens in turn: the encoder's, if there is one."""


class Observation(NamedTuple):
    name: str  # "decoder.embedding", a sublayer's, or "decoder.final_norm"
    parts: dict[str, Floats]  # rows x width each, in the order computed
    weights: Floats | None = None  # heads x rows x keys, for attention

    @property
    def output(self) -> Floats:
        return next(reversed(self.parts.values()))


class ObservedTransformer(Engine, Protocol):
    spec: Transformer

    def observe(
        self,
        state: State,
        tokens: Tokens,
        rows: Sequence[int] | None = None,
        source_rows: Sequence[int] = (),
    ) -> list[Observation]:
        """Run tokens as `step` would, and hand out what was computed for some rows, or for all.

        The encoder's observations of `source_rows` come first, if this call makes it run.
        """

    def logit_lens(self, vectors: Floats) -> list[Logits]:
        """What the model would predict if these were the outputs of its last sublayer."""


class ObservedRecurrent(Engine, Protocol):
    spec: Recurrent

    def observe(self, state: State, tokens: Tokens) -> list[Observation]:
        """Run tokens as `step` would, and hand out each layer's vectors after each of them."""

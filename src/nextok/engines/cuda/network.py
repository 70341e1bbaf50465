"""What the engine asks of a Transformer or a recurrent model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from nextok.engines.cuda.cache import Cache, History
from nextok.engines.cuda.layers import Linear
from nextok.engines.cuda.step import Step
from nextok.engines.protocol import Observation, Tokens


class Network(Protocol):
    """Histories never change. A pass takes extended ones, so one that fails leaves no mark."""

    cache: Cache
    cache_bytes_per_token: int
    context_length: int
    head: list[Linear]  # from the outputs of `read` and `step` to logits
    heads: int  # of attention in `step`
    causal: bool

    def start(self, source: Tokens) -> History: ...

    def extend(self, histories: Sequence[History], counts: Sequence[int]) -> list[History]:
        """With room for so many more tokens each, and ready for a pass."""

    def read(self, histories: Sequence[History], tokens: Sequence[Tokens]) -> Tensor:
        """A row for each token."""

    def step(self, step: Step) -> Tensor:
        """A row for each header of the table. A graph can capture this."""

    def embed(self, tokens: Tokens, chunk: int) -> Tensor: ...

    def observe(
        self, history: History, tokens: Tokens, rows: Sequence[int], source_rows: Sequence[int]
    ) -> tuple[History, list[Observation]]: ...

"""What `explain` asks of a neural engine, beyond the protocol."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from nextok.engines.protocol import Engine, Floats, Logits, State, Tokens
from nextok.spec import Recurrent, Transformer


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
        """Read tokens as `step` would, and hand out what was computed for some rows, or for all.

        The encoder's observations of `source_rows` come first, if this call makes it run.
        """

    def read_out(self, vectors: Floats) -> list[Logits]:
        """What the model would predict if these were the outputs of its last sublayer."""


class ObservedRecurrent(Engine, Protocol):
    spec: Recurrent

    def observe(self, state: State, tokens: Tokens) -> list[Observation]:
        """Read tokens as `step` would, and hand out each layer's vectors after each of them."""

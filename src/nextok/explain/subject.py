"""The model under study, and the look inside it that suits its kind."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from nextok.engines.protocol import Engine, ObservedRecurrent, ObservedTransformer
from nextok.explain.explanation import Lookup, Step
from nextok.explain.recurrent import look_into_recurrent
from nextok.explain.replay import Replay
from nextok.explain.transformer import look_into_transformer
from nextok.ngram.engine import NgramEngine
from nextok.spec import Recurrent, Spec, Transformer
from nextok.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Subject:
    name: str
    kind: str
    engine: Engine
    tokenizer: Tokenizer

    @property
    def _spec(self) -> Spec | None:
        return getattr(self.engine, "spec", None)

    @property
    def depth(self) -> int:
        """The layers of its deepest stack."""
        if isinstance(spec := self._spec, Transformer):
            return max(stack.layers for stack in spec.stacks.values())
        return spec.layers if spec else 0

    def describe(self) -> dict[str, Any]:
        path = Path(self.name)  # a page is for sharing, and its author's folders are not
        name = path.name if path.is_absolute() else self.name
        return {"name": name, "kind": self.kind, "vocab_size": self.engine.vocab_size}

    def look_inside(self, replay: Replay) -> tuple[list[Step], dict[str, Any] | None]:
        """The steps, with whatever the engine adds to them, and a description of the network."""
        engine = self.engine
        if isinstance(engine, NgramEngine):
            steps = [self._with_lookups(step, engine, replay.tokens) for step in replay.steps]
            return steps, {"architecture": "n-gram", "order": engine.order, "stacks": []}
        if replay.focus.layers != []:
            if isinstance(self._spec, Transformer):
                return look_into_transformer(cast(ObservedTransformer, engine), replay)
            if isinstance(self._spec, Recurrent):
                return replay.steps, look_into_recurrent(cast(ObservedRecurrent, engine), replay)
        return replay.steps, None

    def _with_lookups(self, step: Step, engine: NgramEngine, tokens: list[int]) -> Step:
        if step.token_id is None or not step.candidates:
            return step
        history = tokens[max(0, step.position - engine.order) : step.position + 1]
        lookups = [
            Lookup([self.tokenizer.label(token) for token in context], logprob, backoff)
            for context, logprob, backoff in engine.observe(history, step.token_id)
        ]
        return replace(step, lookups=lookups)

"""A Transformer on the GPU."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from nextok import spec
from nextok.engines.cuda.cache import Cache, History, Source
from nextok.engines.cuda.layers import Linear, Loader
from nextok.engines.cuda.reading import Reading
from nextok.engines.cuda.stack import Stack
from nextok.engines.cuda.step import Step
from nextok.engines.cuda.trace import UNOBSERVED, Trace
from nextok.engines.protocol import LONGEST_CONTEXT, Observation, Tokens, chunks


class Transformer:
    def __init__(self, model: spec.Transformer, loader: Loader) -> None:
        tokens = loader.matrix("tokens")
        stacks = [Stack(model, name, tokens, loader) for name in model.stacks]
        self._first, self._last = stacks[0], stacks[-1]  # with one stack, the same
        self.head = self._load_head(model.head, tokens, loader) if model.head else []
        self.causal = model.decoder is not None
        self.context_length = min(model.context_length, LONGEST_CONTEXT)
        attention, layers = self._last.attention, self._last.layers * self.causal
        slot = 2, attention.kv_heads, attention.head_width
        self.cache = Cache(layers, slot, loader.dtype, loader.device)
        self.cache_bytes_per_token, self.heads = self.cache.slot_bytes, attention.heads

    def _load_head(self, head: spec.Head, tokens: Tensor, loader: Loader) -> list[Linear]:
        layers, norm = [], self._last.final_norm
        if transform := head.transform:
            layers.append(Linear(*loader.affine("head", "transform"), norm, transform.activation))
            norm = loader.norm("head.norm", transform.norm)
        weight = tokens if head.tied else loader.matrix("head.weight")
        return [*layers, Linear(weight, loader.vector("head.bias"), norm, scale=head.scale)]

    def start(self, source: Tokens) -> History:
        if bool(source) == (self._first is self._last):
            raise ValueError("a source goes with an encoder-decoder model")
        return History(source=Source(source) if source else None)

    def extend(self, histories: Sequence[History], counts: Sequence[int]) -> list[History]:
        if self._first is not self._last:
            self._encode([history.source for history in histories], UNOBSERVED)
        return [*map(self.cache.extend, histories, counts)]

    def read(
        self, histories: Sequence[History], tokens: Sequence[Tokens], trace: Trace = UNOBSERVED
    ) -> Tensor:
        cached = histories if self.causal else None
        return Reading(self._last, tokens, cached, self.cache.values, trace).run()

    def step(self, step: Step) -> Tensor:
        return step.through(self._last, self.cache.values)

    def embed(self, tokens: Tokens, chunk: int) -> Tensor:
        if self._first.name == "encoder":
            return self._encoded([tokens], UNOBSERVED)
        history, parts = History(), []
        for part in chunks(len(tokens), causal=True, size=chunk):
            history = self.cache.extend(history, part.stop - part.start)
            parts.append(self.read([history], [tokens[part]]))
        norm = self._last.final_norm
        return norm(torch.cat(parts)) if norm else torch.cat(parts)

    def observe(
        self, history: History, tokens: Tokens, rows: Sequence[int], source_rows: Sequence[int]
    ) -> tuple[History, list[Observation]]:
        of_source, of_tokens = (
            Trace(each, self.cache.values.device) for each in (source_rows, rows)
        )
        self._encode([history.source], of_source)
        history = self.cache.extend(history, len(tokens))
        self.read([history], [tokens], of_tokens)
        return history, of_source.observations + of_tokens.observations

    def _encoded(self, tokens: Sequence[Tokens], trace: Trace) -> Tensor:
        x = Reading(self._first, tokens, None, self.cache.values, trace).run()
        return self._first.final_norm(x) if self._first.final_norm else x

    def _encode(self, sources: Iterable[Source | None], trace: Trace) -> None:
        """Read those that are new, and cache each decoder layer's keys and values for them."""
        new = [source for source in dict.fromkeys(sources) if source and not source.history]
        if not new:
            return
        encoded = self._encoded([source.tokens for source in new], trace)
        histories = [self.cache.extend(History(), len(source.tokens)) for source in new]
        slots = np.concatenate([history.slots() for history in histories])
        written, cache = torch.as_tensor(slots, device=encoded.device), self.cache.values
        for sublayer in self._last.sublayers:
            if (attention := sublayer.attention) and attention.across:
                both = attention.across(encoded).unflatten(1, cache.shape[2:])
                if attention.key_norm:
                    both[:, 0] = attention.key_norm(both[:, 0])
                cache[attention.layer].index_copy_(0, written, both.to(cache.dtype))
        for source, history in zip(new, histories, strict=True):
            source.history = history

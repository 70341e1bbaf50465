"""Many tokens of each sequence through a stack, with cuBLAS and PyTorch's attention."""

from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from nextok.engines.cuda.cache import History
from nextok.engines.cuda.padding import Indices, Rectangles
from nextok.engines.cuda.stack import Attention, Stack
from nextok.engines.cuda.trace import Trace
from nextok.engines.protocol import Tokens
from nextok.engines.pytorch.sublayers import rotate


class Reading:
    """A decoder's histories end with the tokens, whose slots it fills. An encoder has none."""

    def __init__(
        self,
        stack: Stack,
        tokens: Sequence[Tokens],
        histories: Sequence[History] | None,
        cache: Tensor,
        trace: Trace,
    ) -> None:
        self._stack, self._cache, self._trace = stack, cache, trace
        counts = [len(each) for each in tokens]
        if histories is None:
            ends = accumulate(counts)
            slots = [np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)]
        else:
            slots = [history.slots() for history in histories]
        positions = [
            np.arange(len(own) - count, len(own)) for own, count in zip(slots, counts, strict=True)
        ]
        self._ids = self._upload([np.fromiter(chain.from_iterable(tokens), np.int64)])
        self._positions = self._upload(positions)
        self._written = None
        if histories is not None:
            self._written = self._upload([*map(np.take, slots, positions)])

        self._own = Rectangles(counts, slots, cache, histories is not None, stack.bias)
        sources = [each.source.history for each in histories or () if each.source]
        self._across = (
            Rectangles(counts, [each.slots() for each in sources if each], cache)
            if sources
            else None
        )
        self._rotation = None
        if (frequencies := stack.embedding.frequencies) is not None:
            angles = self._positions[:, None, None] * frequencies
            sines = angles.sin()
            self._rotation = angles.cos().repeat(1, 1, 2), torch.cat([-sines, sines], -1)

    def run(self) -> Tensor:
        """The outputs of the last sublayer."""
        stack, trace = self._stack, self._trace
        x = self._embed()
        for sublayer in stack.sublayers:
            inward = sublayer.inward
            inner = inward.after_norm(trace.note("norm", inward.norm(x)) if inward.norm else x)
            if sublayer.attention:
                inner = trace.note("mixed", self._attend(sublayer.attention, inner))
            else:
                trace.note("hidden", inner)
            x = trace.note("sum", x + sublayer.outward(inner))
            if sublayer.norm_after:
                x = trace.note("post_norm" if inward.norm else "norm", sublayer.norm_after(x))
            trace.report(sublayer.name)
        if trace and stack.final_norm:
            trace.note("norm", stack.final_norm(x))
            trace.report(f"{stack.name}.final_norm")
        return x

    def _embed(self) -> Tensor:
        stack, embedding, trace = self._stack, self._stack.embedding, self._trace
        x = trace.note("token", embedding.tokens[self._ids].float() * embedding.scale)
        if embedding.added is not None:
            x = trace.note("sum", x + trace.note("position", embedding.added[self._positions]))
        if stack.embedding_norm:
            x = trace.note("norm", stack.embedding_norm(x))
        trace.report(f"{stack.name}.embedding")
        return x

    def _attend(self, attention: Attention, projected: Tensor) -> Tensor:
        shape, trace = attention.shape, self._trace
        by_head = projected.unflatten(1, (-1, shape.head_width))
        queries, keys = by_head[:, : shape.heads], by_head[:, shape.heads :][:, : shape.kv_heads]
        if attention.query_norm:
            queries.copy_(attention.query_norm(queries))
        if attention.across and self._across:
            trace.note("query", queries)
            rectangles, slots = self._across, self._cache[attention.layer]
        else:
            if attention.key_norm:
                keys.copy_(attention.key_norm(keys))
            if self._rotation:
                turning = by_head[:, : shape.heads + shape.kv_heads]
                turning.copy_(rotate(turning, self._rotation))
            new = by_head[:, shape.heads :].unflatten(1, (2, -1))
            for part, values in ("query", queries), ("key", keys), ("value", new[:, 1]):
                trace.note(part, values)
            rectangles, slots = self._own, new.to(self._cache.dtype)
            if self._written is not None:
                slots = self._cache[attention.layer].index_copy_(0, self._written, slots)
        if trace:
            trace.weights = rectangles.weights(queries, slots, shape.scale, trace.rows)
        return rectangles.attend(queries, slots, shape.scale)

    def _upload(self, parts: Sequence[Indices]) -> Tensor:
        return torch.as_tensor(np.concatenate(parts), device=self._cache.device)

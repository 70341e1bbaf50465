"""Prefill: many tokens of each sequence through a stack, with cuBLAS and PyTorch's attention."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from nextok.engines.cuda.kv_cache import PageTable
from nextok.engines.cuda.weights import Attention, Stack
from nextok.engines.protocol import Floats, Observation, Tokens
from nextok.engines.pytorch.gpu import ATTENTION_BACKENDS
from nextok.engines.pytorch.layers import make_rotation, rotate

Indices = NDArray[np.int64]

_MAX_KEYS = 1 << 15  # gathered at once, unless one sequence has more
_ALIGNMENT = 16  # of a mask's rows, which PyTorch would otherwise copy in every layer


class Trace:
    """Copies what a prefill computes for some rows. With no rows, it is false and does nothing."""

    def __init__(self, rows: Sequence[int] = (), device: torch.device | None = None) -> None:
        self.rows = torch.tensor(list(rows), dtype=torch.int64, device=device)
        self.observations: list[Observation] = []
        self.weights: Tensor | None = None
        self._parts: dict[str, Floats] = {}

    def __bool__(self) -> bool:
        return len(self.rows) > 0

    def record(self, part: str, values: Tensor) -> Tensor:
        if self:
            self._parts[part] = values[self.rows].flatten(1).float().cpu().numpy()
        return values

    def finish(self, name: str) -> None:
        if self:
            weights = None if self.weights is None else self.weights.cpu().numpy()
            self.observations.append(Observation(name, self._parts, weights))
            self._parts, self.weights = {}, None


UNOBSERVED = Trace()


class Prefill:
    """A decoder's page tables end with the tokens, whose slots it fills. An encoder has none."""

    def __init__(
        self,
        stack: Stack,
        tokens: Sequence[Tokens],
        page_tables: Sequence[PageTable] | None,
        cache: Tensor,
        trace: Trace,
    ) -> None:
        self._stack, self._cache, self._trace = stack, cache, trace
        counts = [len(each) for each in tokens]
        if page_tables is None:
            ends = accumulate(counts)
            slots = [np.arange(end - count, end) for end, count in zip(ends, counts, strict=True)]
        else:
            slots = [page_table.slots() for page_table in page_tables]
        positions = [
            np.arange(len(own) - count, len(own)) for own, count in zip(slots, counts, strict=True)
        ]
        self._ids = self._upload([np.fromiter(chain.from_iterable(tokens), np.int64)])
        self._positions = self._upload(positions)
        self._written = None
        if page_tables is not None:
            self._written = self._upload([*map(np.take, slots, positions)])

        causal = page_tables is not None
        self._own = {
            body: PaddedAttention(counts, slots, cache, causal, each.bias, each.window)
            for body, each in stack.attentions.items()
        }
        sources = [each.source.page_table for each in page_tables or () if each.source]
        self._cross = (
            PaddedAttention(counts, [each.slots() for each in sources if each], cache)
            if sources
            else None
        )
        frequencies = stack.embedding.frequencies
        self._rotations = {
            body: make_rotation(
                self._positions, frequencies[each.pairs.start : each.pairs.stop], each.amplitude
            )
            for body, each in stack.attentions.items()
            if each.pairs and frequencies is not None
        }

    def run(self) -> Tensor:
        """The outputs of the last sublayer."""
        stack, trace = self._stack, self._trace
        x = given = self._embed()
        for sublayer in stack.sublayers:
            in_proj, read, given = sublayer.in_proj, given if sublayer.parallel else x, x
            read = trace.record("norm", in_proj.norm(read)) if in_proj.norm else read
            inner = in_proj.after_norm(read)
            if sublayer.attention:
                inner = trace.record("mixed", self._attend(sublayer.attention, inner))
            else:
                trace.record("hidden", inner)
            update = sublayer.out_proj(inner)
            if sublayer.output_norm:
                update = sublayer.output_norm(update)
            x = trace.record("sum", x.add(update, alpha=sublayer.residual_scale))
            if sublayer.post_norm:
                x = trace.record("post_norm" if in_proj.norm else "norm", sublayer.post_norm(x))
            trace.finish(sublayer.name)
        if trace and stack.final_norm:
            trace.record("norm", stack.final_norm(x))
            trace.finish(f"{stack.name}.final_norm")
        return x

    def _embed(self) -> Tensor:
        stack, embedding, trace = self._stack, self._stack.embedding, self._trace
        x = trace.record("token", embedding.tokens[self._ids].float() * embedding.scale)
        if embedding.added is not None:
            x = trace.record("sum", x + trace.record("position", embedding.added[self._positions]))
        if stack.embedding_norm:
            x = trace.record("norm", stack.embedding_norm(x))
        trace.finish(f"{stack.name}.embedding")
        return x

    def _attend(self, attention: Attention, projected: Tensor) -> Tensor:
        shape, trace = attention.shape, self._trace
        by_head = attention.apply_whole_norms(projected).unflatten(1, (-1, shape.head_width))
        queries, keys = by_head[:, : shape.heads], by_head[:, shape.heads :][:, : shape.kv_heads]
        if attention.query_norm:
            queries.copy_(attention.query_norm(queries))
        if attention.cross_kv and self._cross:
            trace.record("query", queries)
            padded, slots = self._cross, self._cache[attention.layer]
        else:
            if attention.key_norm:
                keys.copy_(attention.key_norm(keys))
            if rotation := self._rotations.get(shape):
                turning = by_head[:, : shape.heads + shape.kv_heads]
                turning.copy_(rotate(turning, rotation))
            new = by_head[:, shape.heads :].unflatten(1, (2, -1))
            for part, values in ("query", queries), ("key", keys), ("value", new[:, 1]):
                trace.record(part, values)
            padded, slots = self._own[shape], new.to(self._cache.dtype)
            if self._written is not None:
                slots = self._cache[attention.layer].index_copy_(0, self._written, slots)
        if trace:
            trace.weights = padded.weights(queries, slots, shape.scale, trace.rows)
        return padded.attend(queries, slots, shape.scale)

    def _upload(self, parts: Sequence[Indices]) -> Tensor:
        return torch.as_tensor(np.concatenate(parts), device=self._cache.device)


class _PaddedBatch(NamedTuple):
    """Padding repeats a sequence's last query or key."""

    rows: Tensor  # sequences x queries
    slots: Tensor  # sequences x keys
    mask: Tensor  # sequences x heads x queries x keys, or 1 where all are alike


class PaddedAttention:
    """Attention for a flat batch, through PyTorch's kernels, which take padded batches.

    Sequences of like length share one. Nothing else in a prefill is padded.
    """

    def __init__(
        self,
        counts: Sequence[int],
        slots: Sequence[Indices],
        like: Tensor,
        causal: bool = False,
        bias: Tensor | None = None,
        window: int | None = None,
    ) -> None:
        """Each sequence has `counts` queries, and keys in `slots` of a tensor `like` this.

        In self-attention the queries belong to the last keys.
        """
        self._like, self._causal, self._bias, self._window = like, causal, bias, window
        self._most_keys = max(map(len, slots))
        alike: dict[tuple[int, int], list[tuple[Indices, Indices]]] = defaultdict(list)
        for end, count, own in zip(accumulate(counts), counts, slots, strict=True):
            sizes = max(count - 1, 31).bit_length(), max(len(own) - 1, 31).bit_length()
            alike[sizes].append((np.arange(end - count, end), own))
        self._batches = []
        for (_, key_bits), group in alike.items():
            size = max(_MAX_KEYS >> key_bits, 1)
            for start in range(0, len(group), size):
                self._batches.append(self._pad(*zip(*group[start : start + size], strict=True)))

    def attend(self, queries: Tensor, slots: Tensor, scale: float) -> Tensor:
        """rows x heads x head width, over slots x (keys, values) x heads x head width."""
        queries = queries.to(slots.dtype)
        mixed = queries.new_empty(queries.shape)
        with sdpa_kernel(ATTENTION_BACKENDS):
            for each in self._batches:
                keys, values = _gathered(slots, each, heads=queries.shape[1])
                own = queries[each.rows].transpose(1, 2)
                own = functional.scaled_dot_product_attention(
                    own, keys, values, each.mask, scale=scale
                )
                mixed[each.rows] = own.transpose(1, 2)
        return mixed.flatten(1)

    def weights(self, queries: Tensor, slots: Tensor, scale: float, rows: Tensor) -> Tensor:
        """heads x rows x keys, for a batch of one sequence."""
        (each,) = self._batches
        keys, _ = _gathered(slots, each, heads=queries.shape[1])
        mask = each.mask[0].expand(-1, len(queries), -1)[:, rows]
        scores = queries[rows].transpose(0, 1) @ keys[0].float().mT * scale + mask
        return scores.softmax(-1)[..., : self._most_keys]

    def _pad(self, rows: Sequence[Indices], slots: Sequence[Indices]) -> _PaddedBatch:
        def padded(lists: Sequence[Indices], multiple: int = 1) -> Tensor:
            longest = max(map(len, lists))
            places = np.arange(longest + -longest % multiple)
            indices = np.stack([each.take(places, mode="clip") for each in lists])
            return torch.as_tensor(indices, device=self._like.device)

        queries, keys = padded(rows), padded(slots, _ALIGNMENT)
        last_keys = padded([np.array([len(each) - 1]) for each in slots])[:, None, :, None]
        positions = last_keys + (queries - queries[:, -1:])[:, None, :, None]
        places = torch.arange(keys.shape[1], device=keys.device)
        hidden = places > (positions if self._causal else last_keys)
        if self._window:
            hidden |= places <= positions - self._window
        if self._bias is None:
            mask = self._like.new_zeros(hidden.shape)
        else:
            reach = self._bias.shape[1] // 2
            offsets = (places - positions[:, 0]).clamp(-reach, reach) + reach
            mask = self._bias.to(self._like.dtype)[:, offsets].transpose(0, 1).contiguous()
        return _PaddedBatch(queries, keys, mask.masked_fill_(hidden, -torch.inf))


def _gathered(slots: Tensor, batch: _PaddedBatch, heads: int) -> tuple[Tensor, Tensor]:
    """sequences x heads x keys x head width. With a mask, only the slowest kernel shares heads."""
    gathered = slots[batch.slots]
    if (repeats := heads // slots.shape[2]) > 1:
        gathered = gathered.repeat_interleave(repeats, 3)
    keys, values = gathered.permute(2, 0, 3, 1, 4)
    return keys, values

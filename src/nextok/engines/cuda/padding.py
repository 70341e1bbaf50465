"""Attention for a flat batch, through PyTorch's kernels, which take rectangles.

Sequences of like length are padded to one rectangle. Nothing else in a pass is padded.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import sdpa_kernel

from nextok.engines.pytorch.gpu import ATTENTION_BACKENDS

Indices = NDArray[np.int64]

_MOST_KEYS = 1 << 15  # gathered at once, unless one sequence has more
_ALIGNMENT = 16  # of a mask's rows, which PyTorch would otherwise copy in every layer


class _Rectangle(NamedTuple):
    """Padding repeats a sequence's last query or key."""

    rows: Tensor  # sequences x queries
    slots: Tensor  # sequences x keys
    mask: Tensor  # sequences x heads x queries x keys, or 1 where all are alike


class Rectangles:
    def __init__(
        self,
        counts: Sequence[int],
        slots: Sequence[Indices],
        like: Tensor,
        causal: bool = False,
        bias: Tensor | None = None,
    ) -> None:
        """Each sequence has `counts` queries, and keys in `slots` of a tensor `like` this.

        In self-attention the queries belong to the last keys.
        """
        self._like, self._causal, self._bias = like, causal, bias
        self._most_keys = max(map(len, slots))
        alike: dict[tuple[int, int], list[tuple[Indices, Indices]]] = defaultdict(list)
        for end, count, own in zip(accumulate(counts), counts, slots, strict=True):
            sizes = max(count - 1, 31).bit_length(), max(len(own) - 1, 31).bit_length()
            alike[sizes].append((np.arange(end - count, end), own))
        self._rectangles = []
        for (_, key_bits), group in alike.items():
            size = max(_MOST_KEYS >> key_bits, 1)
            for start in range(0, len(group), size):
                self._rectangles.append(
                    self._rectangle(*zip(*group[start : start + size], strict=True))
                )

    def attend(self, queries: Tensor, slots: Tensor, scale: float) -> Tensor:
        """rows x heads x head width, over slots x (keys, values) x heads x head width."""
        queries = queries.to(slots.dtype)
        mixed = queries.new_empty(queries.shape)
        with sdpa_kernel(ATTENTION_BACKENDS):
            for each in self._rectangles:
                keys, values = _gathered(slots, each, heads=queries.shape[1])
                own = queries[each.rows].transpose(1, 2)
                own = functional.scaled_dot_product_attention(
                    own, keys, values, each.mask, scale=scale
                )
                mixed[each.rows] = own.transpose(1, 2)
        return mixed.flatten(1)

    def weights(self, queries: Tensor, slots: Tensor, scale: float, rows: Tensor) -> Tensor:
        """heads x rows x keys, for a batch of one sequence."""
        (each,) = self._rectangles
        keys, _ = _gathered(slots, each, heads=queries.shape[1])
        mask = each.mask[0].expand(-1, len(queries), -1)[:, rows]
        scores = queries[rows].transpose(0, 1) @ keys[0].float().mT * scale + mask
        return scores.softmax(-1)[..., : self._most_keys]

    def _rectangle(self, rows: Sequence[Indices], slots: Sequence[Indices]) -> _Rectangle:
        def padded(lists: Sequence[Indices], multiple: int = 1) -> Tensor:
            longest = max(map(len, lists))
            places = np.arange(longest + -longest % multiple)
            table = np.stack([each.take(places, mode="clip") for each in lists])
            return torch.as_tensor(table, device=self._like.device)

        queries, keys = padded(rows), padded(slots, _ALIGNMENT)
        last_keys = padded([np.array([len(each) - 1]) for each in slots])[:, None, :, None]
        positions = last_keys + (queries - queries[:, -1:])[:, None, :, None]
        places = torch.arange(keys.shape[1], device=keys.device)
        hidden = places > (positions if self._causal else last_keys)
        if self._bias is None:
            mask = self._like.new_zeros(hidden.shape)
        else:
            reach = self._bias.shape[1] // 2
            offsets = (places - positions[:, 0]).clamp(-reach, reach) + reach
            mask = self._bias.to(self._like.dtype)[:, offsets].transpose(0, 1).contiguous()
        return _Rectangle(queries, keys, mask.masked_fill_(hidden, -torch.inf))


def _gathered(slots: Tensor, rectangle: _Rectangle, heads: int) -> tuple[Tensor, Tensor]:
    """sequences x heads x keys x head width. With a mask, only the slowest kernel shares heads."""
    gathered = slots[rectangle.slots]
    if (repeats := heads // slots.shape[2]) > 1:
        gathered = gathered.repeat_interleave(repeats, 3)
    keys, values = gathered.permute(2, 0, 3, 1, 4)
    return keys, values

"""Sampled softmax: a step's loss over a part of the vocabulary.

In a small model with thousands of tokens, the head takes most of the time. A step can do with the
batch's targets, the commonest tokens and a random few of the others, each of which stands in for
those left out. The softmax's denominator is then right on average (Jean et al., 2015).
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Shortlist(NamedTuple):
    ids: Tensor
    offsets: Tensor  # added to their logits: the log of how many tokens each stands for
    places: Tensor  # of each token of the vocabulary that is among `ids`

    def narrow(
        self, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        offsets = self.offsets if bias is None else self.offsets + bias[self.ids]
        return weight.index_select(0, self.ids), offsets, self.places[targets]


def draw_shortlist(vocab_size: int, certain: int, targets: Tensor) -> Shortlist:
    """A learned vocabulary lists common tokens first, so the chances fall as in Zipf's law."""
    chances = (certain / torch.arange(1, vocab_size + 1, device=targets.device)).clamp_(max=1)
    chances[targets] = 1
    chosen = torch.rand_like(chances) < chances
    return Shortlist(chosen.nonzero()[:, 0], -chances[chosen].log(), chosen.cumsum(0) - 1)

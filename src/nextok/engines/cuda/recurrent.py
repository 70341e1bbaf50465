"""An RNN or an LSTM on the GPU. Its cells are always float32, since their errors add up.

A page holds one state. A history has two: the state before its last pass, and the one after.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from nextok import spec
from nextok.engines.cuda.cache import Cache, History, numbers_of
from nextok.engines.cuda.layers import Linear, Loader
from nextok.engines.cuda.stack import Embedding
from nextok.engines.cuda.step import Step
from nextok.engines.cuda.table import FIELDS, PAGES
from nextok.engines.protocol import UNBOUNDED, Observation, Tokens, chunks


class Recurrent:
    cache_bytes_per_token = heads = 0
    context_length = UNBOUNDED
    causal = True

    def __init__(self, model: spec.Recurrent, loader: Loader) -> None:
        self._lstm, self._tokens = model.cell == "lstm", loader.matrix("tokens")
        weight = self._tokens if model.tied else loader.matrix("head.weight")
        self.head = [Linear(weight, loader.vector("head.bias"))]
        exact = replace(loader, dtype=torch.float32)
        self._cells = [self._load_cell(model.width, layer, exact) for layer in range(model.layers)]
        slot = 2 if self._lstm else 1, model.width
        self.cache = Cache(model.layers, slot, torch.float32, loader.device, page_slots=1)
        self._blank = self.cache.claim()
        self.cache.values[:, self._blank.number] = 0

    def _load_cell(self, width: int, layer: int, loader: Loader) -> nn.RNNBase:
        kind = nn.LSTM if self._lstm else nn.RNN
        cell = kind(width, width, device="meta", dtype=torch.float32).to_empty(device=loader.device)
        of_input, of_state, bias, spare_bias = cell.requires_grad_(False).eval().parameters()
        of_input.copy_(loader.matrix(f"cells.{layer}.input.weight"))
        of_state.copy_(loader.matrix(f"cells.{layer}.state.weight"))
        bias.copy_(loader.floats(loader.tensors[f"cells.{layer}.input.bias"].values()))
        spare_bias.zero_()
        return cell

    def start(self, source: Tokens) -> History:
        return History((self._blank,))

    def extend(self, histories: Sequence[History], counts: Sequence[int]) -> list[History]:
        pairs = [(history.pages[-1], self.cache.claim()) for history in histories]
        return [History(pair, numbers_of(*pair)) for pair in pairs]

    def read(self, histories: Sequence[History], tokens: Sequence[Tokens]) -> Tensor:
        device, counts = self._tokens.device, [len(each) for each in tokens]
        pages = [[page.number for page in history.pages] for history in histories]
        before, after = torch.tensor(pages, device=device).T
        x = self._tokens[torch.tensor(list(chain.from_iterable(tokens)), device=device)].float()
        packed = pack_padded_sequence(
            pad_sequence(list(x.split(counts))), counts, enforce_sorted=False
        )
        for cell, states in zip(self._cells, self.cache.values, strict=True):
            vectors = states[before].transpose(0, 1).contiguous()
            with _true_float32():
                packed, vectors = cell(packed, vectors.split(1) if self._lstm else vectors)
            states[after] = (torch.cat(vectors) if self._lstm else vectors).transpose(0, 1)
        padded, _ = pad_packed_sequence(packed, batch_first=True)
        return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)])

    def step(self, step: Step) -> Tensor:
        x, _ = step.embed(Embedding(self._tokens))
        lists = step.table[PAGES.value :: FIELDS.value][: step.rows]
        before, after = (step.table.index_select(0, at).long() for at in (lists, lists + 1))
        for cell, states in zip(self._cells, self.cache.values, strict=True):
            of_input, of_state, bias, _ = cell.parameters()
            vectors = states.index_select(0, before)
            sums = step.multiply(Linear(of_input, bias), x, torch.float32)
            step.add(Linear(of_state), vectors[:, 0].contiguous(), sums)
            if self._lstm:
                enter, keep, _, show = sums.sigmoid().chunk(4, 1)
                memory = keep * vectors[:, 1] + enter * sums.chunk(4, 1)[2].tanh()
                x = show * memory.tanh()
                states.index_copy_(0, after, torch.stack([x, memory], 1))
            else:
                x = sums.tanh()
                states.index_copy_(0, after, x[:, None])
        return x

    def embed(self, tokens: Tokens, chunk: int) -> Tensor:
        histories, parts = [self.start(())], []
        for part in chunks(len(tokens), causal=True, size=chunk):
            histories = self.extend(histories, [part.stop - part.start])
            parts.append(self.read(histories, [tokens[part]]))
        return torch.cat(parts)

    def observe(
        self, history: History, tokens: Tokens, rows: Sequence[int], source_rows: Sequence[int]
    ) -> tuple[History, list[Observation]]:
        states = []
        for token in tokens:
            (history,) = self.extend([history], [1])
            self.read([history], [[token]])
            states.append(self.cache.values[:, history.pages[-1].number].clone())
        embedded = self._tokens[list(tokens)].float().cpu().numpy()
        seen = [Observation("embedding", {"token": embedded})]
        for layer, (hidden, *cell) in enumerate(torch.stack(states, 2).cpu().numpy()):
            parts = {"cell": cell[0], "hidden": hidden} if cell else {"hidden": hidden}
            seen.append(Observation(f"cells.{layer}", parts))
        return history, seen


@contextmanager
def _true_float32() -> Iterator[None]:
    """By default, cuDNN keeps 10 bits of each factor."""
    settings: Any = torch.backends.cudnn.rnn
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before

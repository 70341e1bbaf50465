"""Queues decoding steps, each as one transfer and one graph."""

from collections.abc import Sequence
from functools import cached_property

import torch
import triton
from torch import Tensor

from nextok.engines.cuda.cache import History
from nextok.engines.cuda.device import Device
from nextok.engines.cuda.kernels.attention import choose_splits
from nextok.engines.cuda.kernels.products import MOST_ROWS
from nextok.engines.cuda.kernels.selection import Stages, read_choice, select
from nextok.engines.cuda.network import Network
from nextok.engines.cuda.step import Step
from nextok.engines.cuda.table import pack
from nextok.engines.protocol import Logits
from nextok.engines.pytorch import gpu
from nextok.engines.sampler import MAX_BEST, SamplerOutput, SamplingParams

_LEAST_TABLE_WORDS = 1 << 16


class Launch:
    """A step in the GPU's queue."""

    def __init__(self, logits: Tensor, results: Tensor | None) -> None:
        self.logits = logits  # the next step overwrites them
        self._download = None if results is None else gpu.Download(results)

    def choice(self, row: int, rule: SamplingParams) -> SamplerOutput:
        """This waits for the step, but not for any that was queued after it."""
        return read_choice(self._results[row], rule)

    @cached_property
    def _results(self) -> list[list[float]]:
        assert self._download
        return self._download.wait().tolist()


class Stepper:
    def __init__(self, network: Network, device: Device, vocab_size: int) -> None:
        self._network, self._card, self._vocab_size = network, device, vocab_size
        self._graphs, self._cache_moves = gpu.Graphs(), network.cache.moves
        self.release()

    def release(self) -> None:
        """Give back the memory of the graphs and their buffers."""
        self.latest: Launch | None = None
        self._graphs.clear()
        self._table = torch.empty(0, dtype=torch.int32, device=self._card.device)
        self._chosen = self._table.new_empty(0)
        self._logits = self._results = self._table.new_empty(0, dtype=torch.float32)

    def launch(
        self,
        histories: Sequence[History],
        tokens: Sequence[int],
        rules: Sequence[SamplingParams | None],
    ) -> Launch:
        """Each history has room for its token, which may be -1 - row of the last launch."""
        network, multiprocessors = self._network, self._card.multiprocessors
        rows = triton.next_power_of_2(len(histories))
        table = pack(histories, tokens, rules, rows, self._vocab_size)
        self._make_room(rows, len(table))

        longest = max(history.length for history in histories)
        splits = choose_splits(rows * network.heads, longest, multiprocessors)
        stages = Stages.of(filter(None, rules)) if any(rules) else None
        logits, results = self._logits[:rows], None
        if stages:
            results = self._results[: rows * stages.result_width].view(rows, -1)

        def work() -> None:
            step = Step(self._table, self._chosen, rows, splits, multiprocessors)
            x = network.step(step)
            for linear in network.head:
                x = step.multiply(linear, x, logits if linear is network.head[-1] else x.dtype)
            if stages and results is not None:
                select(logits, self._table, stages, results, self._chosen)

        self.latest = None  # should this one fail halfway
        gpu.upload(self._table[: len(table)], table)
        self._graphs.run((rows, splits, stages), work)
        self.latest = Launch(logits, results)
        return self.latest

    def _make_room(self, rows: int, table_words: int) -> None:
        """Graphs hold addresses, so they go when a buffer or the cache moves."""
        if self._cache_moves != (moves := self._network.cache.moves):
            self._graphs.clear()
            self._cache_moves = moves
        if table_words > len(self._table):
            self._graphs.clear()
            self._table = self._table.new_empty(max(2 * table_words, _LEAST_TABLE_WORDS))
        if rows > len(self._chosen):
            self._graphs.clear()
            rows = max(rows, MOST_ROWS)
            self._logits = self._logits.new_empty(rows, self._vocab_size)
            self._results = self._logits.new_empty(rows * Stages(best=MAX_BEST).result_width)
            self._chosen = self._table.new_empty(rows)


def normalisers(logits: Tensor) -> Tensor:
    """As in `Logits`."""
    sums = logits.logsumexp(1)
    return sums.where(sums.isfinite(), torch.nan)


def fetch(logits: Tensor) -> list[Logits]:
    sums = normalisers(logits)  # queued before the wait
    return [*map(Logits, logits.cpu().numpy(), sums.tolist())]

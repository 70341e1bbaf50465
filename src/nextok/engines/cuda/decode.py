"""Decode: one token of each sequence, with the next step queued behind it.

That lookahead keeps the GPU from waiting for Python. It takes its tokens from the GPU's memory, and
assumes that every sequence goes on and none joins. If that proves wrong it is dropped, which is
safe because it only appended to pages.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import torch
import triton
from torch import Tensor

from nextok.engines.cuda.kernels import pack
from nextok.engines.cuda.kernels.attention import choose_splits
from nextok.engines.cuda.kernels.matmul import MAX_ROWS
from nextok.engines.cuda.kernels.sampling import Stages, read_output, sample
from nextok.engines.cuda.kv_cache import PageTable
from nextok.engines.cuda.models import DecodeStep, Network
from nextok.engines.protocol import Feed, Logits
from nextok.engines.pytorch import gpu
from nextok.engines.sampler import MAX_BEST, Prediction, SamplerOutput, SamplingParams

_MIN_METADATA_WORDS = 1 << 16


class Launch:
    """A step in the GPU's queue."""

    def __init__(self, logits: Tensor, results: Tensor | None) -> None:
        self._logits = logits  # the next step overwrites them
        self._download = None if results is None else gpu.Download(results)

    def predictions(
        self, rows: Sequence[int], batch_params: Sequence[SamplingParams | None]
    ) -> list[Prediction]:
        pairs = list(zip(rows, batch_params, strict=True))
        unsampled = [self._logits[row] for row, params in pairs if not params]
        logits = iter(fetch(torch.stack(unsampled)) if unsampled else ())
        return [self.output(row, params) if params else next(logits) for row, params in pairs]

    def output(self, row: int, params: SamplingParams) -> SamplerOutput:
        """This waits for the step, but not for any that was queued after it."""
        return read_output(self._results[row], params)

    @cached_property
    def _results(self) -> list[list[float]]:
        assert self._download
        return self._download.wait().tolist()


class _Lookahead(NamedTuple):
    """A sequence's next step, already queued, which is good if it is asked for as foreseen."""

    token: int
    params: SamplingParams | None
    page_table: PageTable
    launch: Launch
    row: int


@dataclass(slots=True)
class CudaState:
    page_table: PageTable
    lookahead: _Lookahead | None = None

    def fork(self, length: int | None = None) -> "CudaState":
        return CudaState(self.page_table if length is None else self.page_table.cut(length))

    def close(self) -> None:
        self.page_table, self.lookahead = PageTable(), None


def advance(batch: Sequence[Feed], page_tables: Sequence[PageTable]) -> None:
    for state, page_table in zip(_states(batch), page_tables, strict=True):
        state.page_table, state.lookahead = page_table, None


class DecodeRunner:
    """Queues decode steps, each as one transfer and one graph."""

    def __init__(self, network: Network, device: gpu.Device, vocab_size: int) -> None:
        self._network, self._device, self._vocab_size = network, device, vocab_size
        self._graphs, self._cache_moves = gpu.Graphs(), network.cache.moves
        self.release()

    def release(self) -> None:
        """Give back the memory of the graphs and their buffers."""
        self._latest: Launch | None = None
        self._graphs.clear()
        self._metadata = torch.empty(0, dtype=torch.int32, device=self._device.device)
        self._sampled = self._metadata.new_empty(0)
        self._logits = self._results = self._metadata.new_empty(0, dtype=torch.float32)

    def decode(
        self, batch: Sequence[Feed], params: Sequence[SamplingParams | None], alone: bool
    ) -> list[Prediction]:
        """Each feed has one token. Only a batch that runs `alone` is likely to be the next too."""
        states, ones = _states(batch), [1] * len(batch)
        tokens = [feed.tokens[0] for feed in batch]
        queued = [
            each
            for state, asked in zip(states, zip(tokens, params, strict=True), strict=True)
            if (each := state.lookahead) and each[:2] == asked and each.launch is self._latest
        ]
        if len(queued) == len(batch):
            launch, rows = queued[0].launch, [each.row for each in queued]
            page_tables = [each.page_table for each in queued]
        else:
            page_tables = self._network.extend([state.page_table for state in states], ones)
            launch, rows = self.launch(page_tables, tokens, params), list(range(len(batch)))

        next_params = [each and each.next_step for each in params]
        ahead = None
        if alone and all(next_params):
            extended = self._network.extend(page_tables, ones)
            ahead = self.launch(extended, [-1 - row for row in rows], next_params)
        predictions = launch.predictions(rows, params)
        advance(batch, page_tables)
        for row, output in enumerate(predictions):
            if ahead and isinstance(output, SamplerOutput) and output.tokens:
                foreseen = output.tokens[0], next_params[row]
                states[row].lookahead = _Lookahead(*foreseen, extended[row], ahead, row)
        return predictions

    def launch(
        self,
        page_tables: Sequence[PageTable],
        tokens: Sequence[int],
        batch_params: Sequence[SamplingParams | None],
    ) -> Launch:
        """Each page table has room for its token, which may be -1 - row of the last launch."""
        network, multiprocessors = self._network, self._device.multiprocessors
        rows = triton.next_power_of_2(len(page_tables))
        metadata = pack(page_tables, tokens, batch_params, rows, self._vocab_size)
        self._make_room(rows, len(metadata))

        longest = max(page_table.length for page_table in page_tables)
        splits = choose_splits(rows * network.heads, longest, multiprocessors)
        stages = Stages.of(filter(None, batch_params)) if any(batch_params) else None
        logits, results = self._logits[:rows], None
        if stages:
            results = self._results[: rows * stages.result_width].view(rows, -1)

        def work() -> None:
            step = DecodeStep(self._metadata, self._sampled, rows, splits, multiprocessors)
            x = network.decode(step)
            for linear in network.head:
                x = step.matmul(linear, x, logits if linear is network.head[-1] else x.dtype)
            if stages and results is not None:
                sample(logits, self._metadata, stages, results, self._sampled)

        self._latest = None  # should this one fail halfway
        gpu.upload(self._metadata[: len(metadata)], metadata)
        self._graphs.run((rows, splits, stages), work)
        self._latest = Launch(logits, results)
        return self._latest

    def _make_room(self, rows: int, words: int) -> None:
        """Graphs hold addresses, so they go when a buffer or the cache moves."""
        if self._cache_moves != (moves := self._network.cache.moves):
            self._graphs.clear()
            self._cache_moves = moves
        if words > len(self._metadata):
            self._graphs.clear()
            self._metadata = self._metadata.new_empty(max(2 * words, _MIN_METADATA_WORDS))
        if rows > len(self._sampled):
            self._graphs.clear()
            rows = max(rows, MAX_ROWS)
            self._logits = self._logits.new_empty(rows, self._vocab_size)
            self._results = self._logits.new_empty(rows * Stages(best=MAX_BEST).result_width)
            self._sampled = self._metadata.new_empty(rows)


def normalisers(logits: Tensor) -> Tensor:
    """As in `Logits`."""
    sums = logits.logsumexp(1)
    return sums.where(sums.isfinite(), torch.nan)


def fetch(logits: Tensor) -> list[Logits]:
    sums = normalisers(logits)  # queued before the wait
    return [*map(Logits, logits.cpu().numpy(), sums.tolist())]


def _states(batch: Sequence[Feed]) -> list[CudaState]:
    return cast(list[CudaState], [feed.state for feed in batch])

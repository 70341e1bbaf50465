"""The engine protocol on a GPU: which feeds are prefilled or decoded, and running out of memory."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from itertools import compress
from typing import Concatenate, ParamSpec, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from nextok import spec
from nextok.checkpoints import tensors
from nextok.engines.cuda.decode import CudaState, DecodeRunner, advance, fetch, normalisers
from nextok.engines.cuda.kv_cache import PageTable
from nextok.engines.cuda.models import Network, Recurrent, Transformer
from nextok.engines.cuda.weights import Loader
from nextok.engines.protocol import (
    BOUNDARY,
    ENTROPY,
    LOGPROB,
    NO_BOUNDARY,
    RANK,
    UNBOUNDED,
    Feed,
    Floats,
    Logits,
    Observation,
    State,
    Statistics,
    Tokens,
    chunks,
    wanted_rows,
)
from nextok.engines.pytorch import gpu
from nextok.engines.sampler import Prediction, SamplingParams
from nextok.errors import ModelFault

P = ParamSpec("P")
T = TypeVar("T")
_LOGITS_AT_ONCE = 1 << 26


def _on_device(
    method: Callable[Concatenate["CudaEngine", P], T],
) -> Callable[Concatenate["CudaEngine", P], T]:
    @wraps(method)
    def guarded(self: "CudaEngine", /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._device.turn():
            try:
                self._recover()
                return method(self, *args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                if not gpu.is_out_of_memory(error):
                    raise
                # Whoever keeps the error, as a notebook does, must not keep the pass's tensors.
                traceback.clear_frames(error.__traceback__)
                self._short_of_memory = True
                if not self._loaded:
                    raise gpu.unusable("The model does not fit in the GPU's free memory;") from None
                raise ModelFault(
                    "The GPU has too little free memory for this request; use fewer beams or "
                    "tokens."
                ) from None

    return guarded


class CudaEngine:
    state_bytes = 0
    step_tokens = 2048  # with fewer, a small model's pass takes as long as its launches do

    def __init__(
        self, model: spec.Spec, weights: Mapping[str, tensors.Tensor], device: gpu.Device
    ) -> None:
        self.spec, self.vocab_size, self._device = model, model.vocab_size, device
        self._loaded = self._short_of_memory = False
        self._load(Loader(weights, device.device, device.dtype))
        self._loaded = True
        self.context_length = self._network.context_length
        self.cache_bytes_per_token = self._network.cache_bytes_per_token
        self.undoable = UNBOUNDED if self.cache_bytes_per_token else 0

    @_on_device
    def _load(self, loader: Loader) -> None:
        self._network: Network = (
            Recurrent(self.spec, loader)
            if isinstance(self.spec, spec.Recurrent)
            else Transformer(self.spec, loader)
        )
        self._runner = DecodeRunner(self._network, self._device, self.vocab_size)
        torch.cuda.empty_cache()
        # While it grows, the cache takes up to three times what is in use. Passes need the rest.
        self.max_cache_bytes = torch.cuda.mem_get_info(self._device.device)[0] // 4

    @property
    def cache_bytes_in_use(self) -> int:
        return self._network.cache.bytes_in_use if self.cache_bytes_per_token else 0

    def open(self, source: Tokens = ()) -> CudaState:
        self._check(source, position=0)
        return CudaState(self._network.start(source))

    def step(self, batch: Sequence[Feed]) -> list[Logits]:
        return cast(list[Logits], self.sample(batch, [None] * len(batch)))

    @_on_device
    def sample(
        self, batch: Sequence[Feed], params: Sequence[SamplingParams | None]
    ) -> list[Prediction]:
        self._check_feeds(batch)
        causal = self._network.causal
        single = [causal and len(feed.tokens) == len(feed.wanted) == 1 for feed in batch]
        if batch and all(single):
            return self._runner.decode(batch, params, alone=True)
        prompts = [feed for feed, one in zip(batch, single, strict=True) if not one]
        page_tables, logits = self._prefill(prompts)
        of_prompts = iter([row for some in logits for row in fetch(some)])
        of_steps: Iterator[Prediction] = iter(())
        if any(single):
            feeds, params = list(compress(batch, single)), list(compress(params, single))
            of_steps = iter(self._runner.decode(feeds, params, alone=False))
        advance(prompts, page_tables)
        pairs = zip(batch, single, strict=True)
        return [next(of_steps if one else of_prompts) for feed, one in pairs for _ in feed.wanted]

    @_on_device
    def score(
        self,
        batch: Sequence[Feed],
        targets: Tokens,
        boundary: Floats = NO_BOUNDARY,
        entropy: bool = False,
    ) -> Statistics:
        self._check_feeds(batch)
        self._check(targets)
        page_tables, logits = self._prefill(batch)
        results, end = np.full((len(targets), 4), np.nan), 0
        for some in logits:
            start, end = end, end + len(some)
            ids = torch.tensor(targets[start:end], device=some.device)
            own, sums = some.gather(1, ids[:, None]), normalisers(some)
            columns = {LOGPROB: own[:, 0].double() - sums}
            if len(boundary):
                inside = torch.tensor(boundary == 0, device=some.device)
                columns[BOUNDARY] = some.masked_fill(inside, -torch.inf).logsumexp(1) - sums
            if entropy:
                columns[ENTROPY] = torch.special.entr(some.softmax(1)).sum(1)
                columns[RANK] = 1 + (some > own).sum(1)
            for column, values in columns.items():
                results[start:end, column] = values.cpu().numpy()
        advance(batch, page_tables)
        return results

    @_on_device
    def embed(self, batch: Sequence[Tokens]) -> Floats:
        for tokens in batch:
            self._check(tokens, position=0)
        network = self._network
        if isinstance(self.spec, spec.Transformer) and self.spec.encoder:
            return cast(Transformer, network).encode(batch).cpu().numpy()
        page_tables, passes, parts = [network.start(())] * len(batch), [batch], []
        if len(batch) == 1:
            passes = [[batch[0][part]] for part in chunks(len(batch[0]), True, self.step_tokens)]
        for texts in passes:
            page_tables = network.extend(page_tables, [*map(len, texts)])
            parts.append(network.prefill(page_tables, texts))
        x = torch.cat(parts)
        return (network.final_norm(x) if network.final_norm else x).cpu().numpy()

    @_on_device
    def observe(
        self,
        state: State,
        tokens: Tokens,
        rows: Sequence[int] | None = None,
        source_rows: Sequence[int] = (),
    ) -> list[Observation]:
        self._check_feeds(batch := [Feed(state, tokens, ())])
        rows = range(len(tokens)) if rows is None else rows
        page_table = cast(CudaState, state).page_table
        page_table, seen = self._network.observe(page_table, tokens, rows, source_rows)
        advance(batch, [page_table])
        return seen

    @_on_device
    def logit_lens(self, vectors: Floats) -> list[Logits]:
        hidden = torch.tensor(vectors, device=self._device.device)
        return [row for some in self._logits(hidden) for row in fetch(some)]

    def _prefill(self, batch: Sequence[Feed]) -> tuple[list[PageTable], Iterator[Tensor]]:
        """The extended page tables, and the logits of the wanted rows, some at a time."""
        if not batch:
            return [], iter(())
        tokens = [feed.tokens for feed in batch]
        before = [cast(CudaState, feed.state).page_table for feed in batch]
        page_tables = self._network.extend(before, [len(each) for each in tokens])
        wanted = torch.tensor(wanted_rows(batch), dtype=torch.int64, device=self._device.device)
        return page_tables, self._logits(self._network.prefill(page_tables, tokens)[wanted])

    def _logits(self, hidden: Tensor) -> Iterator[Tensor]:
        rows = max(_LOGITS_AT_ONCE // self.vocab_size, 1)
        for start in range(0, len(hidden), rows):
            x = hidden[start : start + rows]
            for linear in self._network.head:
                x = linear(x)
            yield x

    def _check_feeds(self, batch: Sequence[Feed]) -> None:
        for feed in batch:
            self._check(feed.tokens, cast(CudaState, feed.state).page_table.length)

    def _check(self, tokens: Tokens, position: int | None = None) -> None:
        """A kernel that reads out of bounds would end the whole process's use of the GPU."""
        if len(tokens) and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise ValueError("a token is outside the vocabulary")
        if position is not None and position + len(tokens) > self.context_length:
            raise ValueError("a sequence is longer than the context")

    def _recover(self) -> None:
        """Give back what a request that ran out of memory took, now that it has let go."""
        if self._short_of_memory:
            self._short_of_memory = False
            self._runner.release()
            with suppress(torch.OutOfMemoryError):
                self._network.cache.shrink()

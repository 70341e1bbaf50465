"""The processes that `torchrun` started, or this one alone, and the device that each one uses."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from nextok.engines.pytorch import gpu
from nextok.errors import NextokError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    on_gpu: bool = False
    dtype: torch.dtype = torch.float32  # of matmuls
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the processes of this machine
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gpu_lock(self) -> AbstractContextManager[object]:
        """Other threads may be using the GPU, to generate or to train."""
        return gpu.lock.turn() if self.on_gpu else nullcontext()

    def all_reduce(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values := values.to(self.device, copy=True))
        return values

    def all_gather(self, own: T) -> list[T]:
        values = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, own)
        return values

    def on_main(self, work: Callable[[], T], each_machine: bool = False) -> T:
        """Rank 0 does the work, or each machine's first. All get its result, or its error."""
        if self.size == 1:
            return work()
        worker = self.rank - self.local_rank if each_machine else 0
        own: T | NextokError | None
        try:
            own = work() if self.rank == worker else None
        except NextokError as error:
            own = error
        results: list[Any] = self.all_gather(own)
        for result in results:
            if isinstance(result, NextokError):
                raise result
        return results[worker]  # type: ignore[no-any-return]


@contextmanager
def join_world(device: str) -> Iterator[World]:
    launched = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if launched else 0
    if device == "cuda":
        found = gpu.find_gpu(local_rank)
        alone = World(found, True, torch.bfloat16 if gpu.has_bfloat16(found) else torch.float32)
    else:
        alone = World(torch.device(device))
    with (
        torch.accelerator.device_index(alone.device.index),
        _process_group(alone, local_rank) if launched else nullcontext(alone) as world,
    ):
        yield world


@contextmanager
def _process_group(alone: World, local_rank: int) -> Iterator[World]:
    if ours := not distributed.is_initialized():
        # The others wait while one process tokenizes, however large the corpus is.
        backend = "nccl" if alone.on_gpu else "gloo"
        try:
            distributed.init_process_group(backend, timeout=timedelta(days=1))
        except (ValueError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise NextokError(
                f"Cannot join the other processes ({cause}); start them with torchrun, or unset "
                "RANK to train alone."
            ) from error
    try:
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        rank, size = distributed.get_rank(), distributed.get_world_size()
        yield replace(alone, rank=rank, size=size, local_rank=local_rank, local_size=local_size)
    finally:
        if ours:
            distributed.destroy_process_group()

"""The processes that `torchrun` started, or this one alone."""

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
class Team:
    device: torch.device
    on_gpu: bool = False
    dtype: torch.dtype = torch.float32  # of the products
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the processes of this machine
    local_size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def turn(self) -> AbstractContextManager[object]:
        """Other threads may be using the GPU, to generate or to train."""
        return gpu.lock.turn() if self.on_gpu else nullcontext()

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values := values.to(self.device, copy=True))
        return values

    def gather(self, own: T) -> list[T]:
        values = [own] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, own)
        return values

    def from_leader(self, work: Callable[[], T], each_machine: bool = False) -> T:
        """One process does the work, or one on each machine. All get its result, or its error."""
        if self.size == 1:
            return work()
        doer = self.rank - self.local_rank if each_machine else 0
        try:
            own = work() if self.rank == doer else None
        except NextokError as error:
            own = error  # type: ignore[assignment]
        results: list[Any] = self.gather(own)
        for result in results:
            if isinstance(result, NextokError):
                raise result
        return results[doer]  # type: ignore[no-any-return]


@contextmanager
def joining(device: str) -> Iterator[Team]:
    launched = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if launched else 0
    alone = _on_gpu(local_rank) if device == "cuda" else Team(torch.device(device))
    with (
        torch.accelerator.device_index(alone.device.index),
        _with_the_others(alone, local_rank) if launched else nullcontext(alone) as team,
    ):
        yield team


def _on_gpu(index: int) -> Team:
    device = gpu.find_gpu(index)
    return Team(device, True, torch.bfloat16 if gpu.has_bfloat16(device) else torch.float32)


@contextmanager
def _with_the_others(alone: Team, local_rank: int) -> Iterator[Team]:
    if ours := not distributed.is_initialized():
        # The others wait while one process tokenises, however large the corpus is.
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

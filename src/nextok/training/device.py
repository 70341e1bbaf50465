"""Where a run works: the processes that `torchrun` started, or this one alone, and each one's CPU
threads or GPU, with its CUDA graphs."""

import math
import os
import pickle
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from time import perf_counter
from traceback import clear_frames
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.nn.attention import sdpa_kernel

from nextok.checkpoints.adapter_writer import adapted_shapes
from nextok.engines.pytorch import gpu
from nextok.errors import NextokError, Option
from nextok.spec import Recurrent, Spec
from nextok.threads import default_threads
from nextok.training.memory import (
    activation_bytes,
    available_bytes,
    count_parameters,
    require_memory,
    reusing_memory,
)
from nextok.training.plan import Hardware, Plan

T = TypeVar("T")

_USE_LESS = (
    "use a smaller model, a shorter ",
    Option("context_length"),
    ", or a larger ",
    Option("accumulate"),
)
_BYTES_A_PARAMETER = 24  # itself, its gradient, two moments, and the best and the saved copies
_LORA_ACTIVATION_BYTES = 1 << 30  # beyond it they are recomputed, to leave a laptop usable
_MEASURING_SECONDS = 0.1
_MOST_GRAPHS = 64  # work of any further shape runs eagerly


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

    def matmul_dtype(self, precision: str | None) -> torch.dtype:
        """Without instructions for it, a CPU is far slower in bfloat16 than in float32."""
        if precision == "bf16" and self.device.type == "cpu":
            capabilities: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
            if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"):
                return torch.bfloat16
        return torch.float32 if precision == "full" else self.dtype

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
        own: bytes | NextokError | None
        try:  # a dataset opens its files as it is unpickled, and another machine's are not here
            own = pickle.dumps(work()) if self.rank == worker else None
        except NextokError as error:
            own = error
        results: list[Any] = self.all_gather(own)
        for result in results:
            if isinstance(result, NextokError):
                raise result
        return pickle.loads(results[worker])  # type: ignore[no-any-return]


@contextmanager
def join_world(name: str, threads: int | None) -> Iterator[World]:
    launched = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if launched else 0
    on_gpu = name == "cuda"
    device = gpu.find_gpu(local_rank) if on_gpu else torch.device(name)
    dtype = torch.bfloat16 if on_gpu and gpu.has_bfloat16(device) else torch.float32
    world = World(device, on_gpu, dtype)
    with torch.cuda.device(-1 if device.index is None else device.index), ExitStack() as stack:
        if launched:
            if not distributed.is_initialized():
                _init_process_group("nccl" if on_gpu else "gloo")
                stack.callback(distributed.destroy_process_group)
            ranks = distributed.get_rank(), distributed.get_world_size(), local_rank
            world = World(device, on_gpu, dtype, *ranks, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        with _using_torch(world, threads):
            yield world


def _init_process_group(backend: str) -> None:
    try:  # the others wait while one process tokenizes, however large the corpus is
        distributed.init_process_group(backend, timeout=timedelta(days=1))
    except (ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise NextokError(
            f"Cannot join the other processes ({cause}); start them with "
            "torchrun, or unset RANK to train alone."
        ) from error


@contextmanager
def _using_torch(world: World, threads: int | None) -> Iterator[None]:
    """Sets PyTorch up for training, and afterwards restores its threads, generators and modes."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or max(1, default_threads() // world.local_size))
    try:
        with (
            torch.random.fork_rng([] if world.device.index is None else [world.device]),
            torch.inference_mode(False),
            torch.enable_grad(),
            reusing_memory(),
            sdpa_kernel(gpu.ATTENTION_BACKENDS) if world.on_gpu else nullcontext(),
        ):
            yield
    except (MemoryError, RuntimeError) as error:
        if not gpu.is_out_of_memory(error):
            raise
        clear_frames(error.__traceback__)  # which hold the run's tensors
        memory = "the GPU's memory" if re.search("CUDA|CUBLAS|CUDNN", str(error)) else "memory"
        raise NextokError(f"Training ran out of {memory}; ", *_USE_LESS, ".") from None
    finally:
        torch.set_num_threads(before)
        if world.on_gpu:
            with world.gpu_lock():
                torch.cuda.empty_cache()


def measure_hardware(world: World, timed: bool, precision: str | None = None) -> Hardware:
    """Speed matters only to a run that is timed."""
    memory = torch.cuda.mem_get_info(world.device)[0] if world.on_gpu else 0
    if not timed:
        return Hardware(0, world.size, memory)
    size = 512 if world.device.type == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=world.matmul_dtype(precision), device=world.device)
    (matrix @ matrix)[0, 0].item()  # the first starts the threads
    started, matmuls = perf_counter(), 0
    while (seconds := perf_counter() - started) < _MEASURING_SECONDS:
        (matrix @ matrix)[0, 0].item()
        matmuls += 1
    flops = world.size * matmuls * 2 * size**3 / seconds
    return Hardware(flops, world.size, memory, matrix.dtype == torch.bfloat16)


def require_fit(
    spec: Spec, plan: Plan, world: World, longest_record: int, frozen_bytes: int = 0
) -> float:
    """The share of sublayers that must be recomputed, if a frozen model is to fit."""
    micro_batches = world.size * plan.accumulate
    if plan.batch_size < micro_batches:
        raise NextokError(
            f"A batch of {plan.batch_size} cannot be split {micro_batches} ways (processes times ",
            Option("accumulate"),
            "); use a larger ",
            Option("batch_size"),
            ".",
        )
    parameters, length = (
        count_parameters(spec),
        min(longest_record or math.inf, plan.context_length),
    )
    activations = plan.batch_size / micro_batches * length * activation_bytes(spec)
    remedy: tuple[str | Option, ...] = _USE_LESS
    fixed, recomputed = float(_BYTES_A_PARAMETER * parameters), 0.0
    if frozen_bytes:
        fixed = frozen_bytes + 8 * spec.vocab_size * spec.width  # the head, widened, and logits
        adapted = sum(map(sum, adapted_shapes(spec).values()))
        fixed += _BYTES_A_PARAMETER * (plan.lora_rank or 0) * adapted
        if world.on_gpu:
            room = (torch.cuda.mem_get_info(world.device)[0] - fixed) / 4
        else:
            room = min(_LORA_ACTIVATION_BYTES, (available_bytes() / world.local_size - fixed) / 2)
        recomputed = min(max(1 - room / activations, 0), 1)
        activations *= max(1 - recomputed, 0.1)
    elif plan.fine_tuning and not isinstance(spec, Recurrent):
        remedy = "train an adapter with ", Option("lora_rank", 8), ", or ", *remedy
    needed = fixed + activations * (not world.on_gpu)
    require_memory(world.local_size * needed, f"Training {parameters:,} parameters", *remedy)
    return recomputed


class GraphRunner:
    """Runs the parts of a step on the device: as CUDA graphs if `capture`, or else eagerly."""

    def __init__(self, device: torch.device, capture: bool) -> None:
        self._device = device
        self._graphs = gpu.Graphs() if capture else None
        self._inputs: dict[Hashable, list[Tensor | None]] = {}  # each graph's static inputs
        self._largest = 0

    def run(self, name: str, work: Callable[..., None], *given: Tensor | None) -> None:
        """Calls `work` with copies of the host's tensors. It may leave results only in place.

        Work of one name must do the same whenever its tensors have the same shapes.
        """
        key = name, *(each if each is None else each.shape for each in given)
        if self._graphs is None or not self._admit(self._graphs, key, given):
            work(*to_device(given, self._device))
            return
        inputs = self._inputs[key]
        for static, values in zip(inputs, given, strict=True):
            if static is not None and values is not None:
                gpu.upload(static, values.contiguous())
        self._graphs.run(key, lambda: work(*inputs))

    def _admit(self, graphs: gpu.Graphs, key: Hashable, given: tuple[Tensor | None, ...]) -> bool:
        size = sum(each.numel() for each in given if each is not None)
        if size > self._largest:
            # Small work fits in the blocks of memory that large work has left, but not the reverse.
            # So the graphs start again, and together hold about what the largest needs.
            graphs.clear()
            self._inputs, self._largest = {}, size
        if key not in self._inputs and len(self._inputs) < _MOST_GRAPHS:
            self._inputs[key] = [
                each if each is None else each.new_empty(each.shape, device=self._device)
                for each in given
            ]
        return key in self._inputs


def to_device(tensors: tuple[Tensor | None, ...], device: torch.device) -> list[Tensor | None]:
    return [each if each is None else each.to(device, non_blocking=True) for each in tensors]

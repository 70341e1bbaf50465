"""A run's use of the CPU or GPU: threads, memory, speed and CUDA graphs."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from traceback import clear_frames

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from nextok.engines.pytorch import gpu
from nextok.errors import NextokError, Option
from nextok.spec import Spec
from nextok.threads import default_threads
from nextok.training.distributed import World
from nextok.training.memory import require_memory
from nextok.training.plan import Hardware, Plan, activation_bytes, count_parameters

_USE_LESS = (
    "use a smaller model, a shorter ",
    Option("context_length"),
    ", or a larger ",
    Option("accumulate"),
)
_BYTES_A_PARAMETER = 24  # itself, its gradient, two moments, and the best and the saved copies
_MEASURING_SECONDS = 0.1
_MOST_GRAPHS = 64  # work of any further shape runs eagerly


@contextmanager
def using_torch(world: World, threads: int | None) -> Iterator[None]:
    """Sets PyTorch up for training, and afterwards restores its threads, generators and modes."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or max(1, default_threads() // world.local_size))
    try:
        with (
            torch.random.fork_rng([] if world.device.index is None else [world.device]),
            torch.inference_mode(False),
            torch.enable_grad(),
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


def measure_hardware(world: World, timed: bool) -> Hardware:
    """Speed matters only to a run that is timed."""
    memory = torch.cuda.mem_get_info(world.device)[0] if world.on_gpu else 0
    return Hardware(world.size * _flops(world) if timed else 0, world.size, memory)


def _flops(world: World) -> float:
    size = 512 if world.device.type == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=world.dtype, device=world.device)
    (matrix @ matrix)[0, 0].item()  # the first starts the threads
    started, matmuls = perf_counter(), 0
    while (seconds := perf_counter() - started) < _MEASURING_SECONDS:
        (matrix @ matrix)[0, 0].item()
        matmuls += 1
    return matmuls * 2 * size**3 / seconds


def require_fit(spec: Spec, plan: Plan, world: World, longest_record: int) -> None:
    micro_batches = world.size * plan.accumulate
    if plan.batch_size < micro_batches:
        raise NextokError(
            f"A batch of {plan.batch_size} cannot be split {micro_batches} ways (processes times ",
            Option("accumulate"),
            "); use a larger ",
            Option("batch_size"),
            ".",
        )
    parameters = count_parameters(spec)
    needed: float = _BYTES_A_PARAMETER * parameters
    if not world.on_gpu:
        length = min(longest_record or plan.context_length, plan.context_length)
        needed += plan.batch_size / micro_batches * length * activation_bytes(spec)
    require_memory(world.local_size * needed, f"Training {parameters:,} parameters", *_USE_LESS)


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

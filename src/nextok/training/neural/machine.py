"""What a run asks of this machine: threads, memory, and an idea of its speed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from traceback import clear_frames

import torch
from torch.nn.attention import sdpa_kernel

from nextok.engines.pytorch import gpu
from nextok.errors import NextokError
from nextok.spec import Spec
from nextok.threads import default_threads
from nextok.training.memory import require_memory
from nextok.training.neural.costs import Means, activation_bytes, count_parameters
from nextok.training.neural.plan import Plan
from nextok.training.neural.team import Team

_REMEDY = "use a smaller model, a shorter --context-length, or a larger --accumulate"
_BYTES_A_PARAMETER = 24  # itself, its gradient, two moments, and the best and the saved copies
_MEASURING_SECONDS = 0.1


@contextmanager
def borrowing_torch(team: Team, threads: int | None) -> Iterator[None]:
    """Leaves PyTorch's threads, random numbers and modes as the caller had them."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads or max(1, default_threads() // team.local_size))
    devices = [] if team.device.index is None else [team.device]
    try:
        with (
            torch.random.fork_rng(devices),
            torch.inference_mode(False),
            torch.enable_grad(),
            sdpa_kernel(gpu.ATTENTION_BACKENDS) if team.on_gpu else nullcontext(),
        ):
            yield
    except (MemoryError, RuntimeError) as error:
        if not gpu.is_out_of_memory(error):
            raise
        clear_frames(error.__traceback__)  # which hold the run's tensors
        memory = "the GPU's memory" if re.search("CUDA|CUBLAS|CUDNN", str(error)) else "memory"
        raise NextokError(f"Training ran out of {memory}; {_REMEDY}.") from None
    finally:
        torch.set_num_threads(before)
        if team.on_gpu:
            with team.turn():
                torch.cuda.empty_cache()


def measure(team: Team, timed: bool) -> Means:
    """Speed matters only to a run that is timed."""
    memory = torch.cuda.mem_get_info(team.device)[0] if team.on_gpu else 0
    return Means(team.size * _flops(team) if timed else 0, team.size, memory)


def _flops(team: Team) -> float:
    size = 512 if team.device.type == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=team.dtype, device=team.device)
    (matrix @ matrix)[0, 0].item()  # the first starts the threads
    started, products = perf_counter(), 0
    while (seconds := perf_counter() - started) < _MEASURING_SECONDS:
        (matrix @ matrix)[0, 0].item()
        products += 1
    return products * 2 * size**3 / seconds


def require_room(spec: Spec, plan: Plan, team: Team, longest: int) -> None:
    pieces = team.size * plan.accumulate
    if plan.batch_size < pieces:
        raise NextokError(
            f"A batch of {plan.batch_size} cannot be split {pieces} ways (processes times "
            "--accumulate); use a larger --batch-size."
        )
    parameters = count_parameters(spec)
    needed: float = _BYTES_A_PARAMETER * parameters
    if not team.on_gpu:
        tokens = plan.batch_size / pieces * min(longest or plan.context_length, plan.context_length)
        needed += tokens * activation_bytes(spec)
    require_memory(team.local_size * needed, f"Training {parameters:,} parameters", _REMEDY)

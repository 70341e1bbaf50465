"""What a run asks of this machine: threads, memory, and an idea of its speed."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch

from nextok.cores import default_threads
from nextok.errors import NextokError
from nextok.spec import Spec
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
    devices = [team.device] if team.device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
            yield
    except (MemoryError, RuntimeError) as error:
        # The CPU's allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
            error
        ):
            raise NextokError(f"Training ran out of memory; {_REMEDY}.") from None
        raise
    finally:
        torch.set_num_threads(before)


def measure(team: Team) -> Means:
    gpu = team.device.type == "cuda"
    size, dtype = (4096, torch.bfloat16) if gpu else (512, torch.float32)
    matrix = torch.ones(size, size, dtype=dtype, device=team.device)
    (matrix @ matrix)[0, 0].item()  # the first starts the threads
    started, products = perf_counter(), 0
    while (seconds := perf_counter() - started) < _MEASURING_SECONDS:
        (matrix @ matrix)[0, 0].item()
        products += 1
    return Means(team.size * products * 2 * size**3 / seconds, team.size, gpu)


def require_room(spec: Spec, plan: Plan, team: Team, longest: int) -> None:
    pieces = team.size * plan.accumulate
    if plan.batch_size < pieces:
        raise NextokError(
            f"A batch of {plan.batch_size} cannot be split {pieces} ways (processes times "
            "--accumulate); use a larger --batch-size."
        )
    if team.device.type == "cpu":
        parameters = count_parameters(spec)
        tokens = plan.batch_size / pieces * min(longest or plan.context_length, plan.context_length)
        needed = _BYTES_A_PARAMETER * parameters + tokens * activation_bytes(spec)
        require_memory(team.local_size * needed, f"Training {parameters:,} parameters", _REMEDY)

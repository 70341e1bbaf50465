"""A progress bar on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from nextok.cli.messages import counted, is_terminal

Advance = Callable[[int, int], None]  # takes the bytes and the items done so far

_SECONDS_BETWEEN_UPDATES = 0.1


@contextmanager
def progress(total_bytes: int | None, noun: str, wanted: bool) -> Iterator[Advance]:
    """Results that appear on the terminal are their own progress, so then a bar is not `wanted`."""
    typed = total_bytes is None and is_terminal(sys.stdin)
    if not wanted or typed or not is_terminal(sys.stderr):
        yield lambda position, count: None
        return

    from rich import progress as rich
    from rich.console import Console

    bar = rich.Progress(
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TextColumn("{task.description}"),
        rich.TimeElapsedColumn(),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=300,
    )
    task = bar.add_task(counted(0, noun), total=total_bytes)
    due = 0.0

    def advance(position: int, count: int) -> None:
        nonlocal due
        if (now := monotonic()) >= due:
            due = now + _SECONDS_BETWEEN_UPDATES
            bar.update(task, completed=position, description=counted(count, noun))

    with bar:
        yield advance

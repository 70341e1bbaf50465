"""What a run shows on standard error: lines that stay, and on a terminal a bar."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from nextok.errors import notices


class Display:
    def __init__(self, bar: Progress, speaks: bool) -> None:
        self._bar, self._speaks = bar, speaks
        self._task = bar.add_task("", total=None)

    def stage(self, name: str) -> None:
        self._bar.update(self._task, description=name)

    def advance(self, progress: float, loss: float, speed: float, seconds_left: float) -> None:
        figures = f"loss {loss:.3f}, {speed:,.0f} tokens/s, {clock_time(seconds_left)} left"
        self._bar.update(self._task, total=1, completed=progress, description=figures)

    def say(self, line: str) -> None:
        if self._speaks:
            notices.warning("%s", line)


@contextmanager
def displaying(speaks: bool) -> Iterator[Display]:
    console = Console(stderr=True)
    bar = Progress(
        BarColumn(24),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    watched = console.is_jupyter or (sys.stderr is not None and sys.stderr.isatty())
    with bar if speaks and watched else nullcontext():
        yield Display(bar, speaks)


def clock_time(seconds: float) -> str:
    minutes, seconds = divmod(round(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"

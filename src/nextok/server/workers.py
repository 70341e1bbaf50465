"""Threads for whatever would hold up the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from nextok.engines.locks import abandoned

T = TypeVar("T")


class Workers(ThreadPoolExecutor):
    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """If the caller is cancelled, the function never starts or gets no more of the model."""
        has_left = threading.Event()

        def work() -> T:
            abandoned.set(has_left)
            return function(*arguments)

        try:
            return await asyncio.wrap_future(self.submit(work))
        finally:
            has_left.set()

"""The paged KV cache, and the page tables of the sequences that share it.

A page is only ever appended to. So sequences can share even its first few slots, and a fork costs
nothing until two of them want to write the next slot.
"""

import heapq
import math
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nextok.engines.protocol import Tokens

PAGE_SLOTS = 16
FIRST_BYTES = 64 << 20


@dataclass(eq=False, slots=True, weakref_slot=True)
class Page:
    """It is free again once nothing refers to it."""

    number: int
    filled: int = 0


class _Claim(weakref.ref[Page]):
    number: int


@dataclass(eq=False, slots=True)
class Source:
    """An encoder's input. All forks of a sequence share its keys and values."""

    tokens: Tokens
    page_table: "PageTable | None" = None  # None until it has been encoded


class PageTable(NamedTuple):
    """A sequence's pages. A pass takes an extended copy, so one that fails leaves no mark."""

    pages: tuple[Page, ...] = ()
    numbers: bytes = b""  # of the pages, as the int32 that kernels read
    length: int = 0
    source: Source | None = None

    def cut(self, length: int) -> "PageTable":
        count = -(-length // PAGE_SLOTS)
        return PageTable(self.pages[:count], self.numbers[: 4 * count], length, self.source)

    def slots(self) -> NDArray[np.int64]:
        firsts = np.frombuffer(self.numbers, np.int32).astype(np.int64) * PAGE_SLOTS
        return (firsts[:, None] + np.arange(PAGE_SLOTS)).ravel()[: self.length]


class KVCache:
    """`values` is layers x slots x the shape of a slot. It doubles when it is full."""

    def __init__(
        self,
        layers: int,
        slot: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        page_slots: int = PAGE_SLOTS,
    ) -> None:
        self.values = torch.empty(layers, 0, *slot, dtype=dtype, device=device)
        self.slot_bytes = layers * math.prod(slot) * dtype.itemsize
        self.moves = 0  # how often `values` has been replaced
        self._page_slots = page_slots
        self._least = min(max(FIRST_BYTES // max(self.slot_bytes * page_slots, 1), 1), 1024)
        self._claims: dict[int, _Claim] = {}
        self._free: list[int] = []  # a heap, so that the pages in use stay low
        # Appending runs no Python, so a page can go in any thread and Ctrl-C cannot lose it.
        self._dropped: list[_Claim] = []

    @property
    def bytes_in_use(self) -> int:
        return (len(self._claims) - len(self._dropped)) * self._page_slots * self.slot_bytes

    def claim(self) -> Page:
        self._collect()
        if not self._free:
            self._grow()
        page = Page(heapq.heappop(self._free))
        claim = _Claim(page, self._dropped.append)
        claim.number = page.number
        self._claims[page.number] = claim
        return page

    def extend(self, page_table: PageTable, count: int) -> PageTable:
        """The page table with room for so many more tokens, which the caller must write."""
        kept, numbers, length, source = page_table
        used = length % PAGE_SLOTS
        new = []
        if used and kept[-1].filled != used:
            new.append(self._copy(kept[-1], used))
            kept, numbers = kept[:-1], numbers[:-4]
        elif used:
            kept[-1].filled = min(used + count, PAGE_SLOTS)
            if used + count <= PAGE_SLOTS:
                return PageTable(kept, numbers, length + count, source)
        length += count
        while (len(kept) + len(new)) * PAGE_SLOTS < length:
            new.append(self.claim())
        for index, page in enumerate(new, len(kept)):
            page.filled = min(length - index * PAGE_SLOTS, PAGE_SLOTS)
        return PageTable((*kept, *new), numbers + numbers_of(*new), length, source)

    def shrink(self) -> None:
        """Give back the memory beyond the last page in use."""
        self._collect()
        if not self._claims:
            self._resize(0)
        elif (needed := max(self._claims) + 1) < self._pages // 2:
            self._resize(needed)

    @property
    def _pages(self) -> int:
        return self.values.shape[1] // self._page_slots

    def _collect(self) -> None:
        while self._dropped:
            del self._claims[number := self._dropped.pop().number]
            heapq.heappush(self._free, number)

    def _grow(self) -> None:
        try:
            self._resize(max(2 * self._pages, self._least))
        except torch.OutOfMemoryError:
            self._resize(self._pages + self._pages // 8 + 1)

    def _resize(self, pages: int) -> None:
        layers, slots, *slot = self.values.shape
        values = self.values.new_empty(layers, pages * self._page_slots, *slot)
        kept = min(slots, values.shape[1])
        values[:, :kept] = self.values[:, :kept]
        free = [number for number in range(pages) if number not in self._claims]
        self.moves, self.values, self._free = self.moves + 1, values, free

    def _copy(self, page: Page, count: int) -> Page:
        copy = self.claim()
        original = self.values.narrow(1, page.number * PAGE_SLOTS, count)
        self.values.narrow(1, copy.number * PAGE_SLOTS, count).copy_(original)
        return copy


def numbers_of(*pages: Page) -> bytes:
    return b"".join([page.number.to_bytes(4, "little") for page in pages])

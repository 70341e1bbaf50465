"""A list and a map that a beam can fork at every step, however much they hold."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Generic, TypeVar, overload

T = TypeVar("T")

_CHUNK = 128
_BRANCH_BITS, _LEVELS = 5, 3


class SharedList(Sequence[T]):
    """Copies share the items in whole chunks, and each owns only the few after those."""

    __slots__ = ("_chunks", "_tail")

    def __init__(self) -> None:
        self._chunks: tuple[list[T], ...] = ()  # never changed
        self._tail: list[T] = []

    def copy(self) -> "SharedList[T]":
        twin: SharedList[T] = SharedList()
        twin._chunks, twin._tail = self._chunks, self._tail.copy()
        return twin

    def append(self, item: T) -> None:
        if len(self._tail) == _CHUNK:
            self._chunks, self._tail = (*self._chunks, self._tail), []
        self._tail.append(item)

    def extend(self, items: Iterable[T]) -> None:
        self._tail += items
        while len(self._tail) > _CHUNK:
            self._chunks, self._tail = (*self._chunks, self._tail[:_CHUNK]), self._tail[_CHUNK:]

    def __len__(self) -> int:
        return len(self._chunks) * _CHUNK + len(self._tail)

    def __iter__(self) -> Iterator[T]:
        return chain(*self._chunks, self._tail)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if not self._chunks:
            return self._tail[index]
        if not isinstance(index, slice):
            chunk, offset = divmod(range(len(self))[index], _CHUNK)
            return self._chunk(chunk)[offset]
        start, stop, step = index.indices(len(self))
        assert step == 1
        items: list[T] = []
        for chunk in range(start // _CHUNK, -(-stop // _CHUNK)):
            items += self._chunk(chunk)[max(0, start - chunk * _CHUNK) : stop - chunk * _CHUNK]
        return items

    def __setitem__(self, index: int, item: T) -> None:
        chunk, offset = divmod(range(len(self))[index], _CHUNK)
        chunks = [*self._chunks, self._tail]
        chunks[chunk] = [*chunks[chunk][:offset], item, *chunks[chunk][offset + 1 :]]
        self._chunks, self._tail = tuple(chunks[:-1]), chunks[-1]

    def _chunk(self, number: int) -> list[T]:
        return self._chunks[number] if number < len(self._chunks) else self._tail


class SharedMap(Generic[T]):
    """An immutable hash trie, for keys that are hashes. An update copies only one path."""

    __slots__ = ("_root",)

    def __init__(self, root: dict[int, Any] | None = None) -> None:
        self._root = root or {}

    def get(self, key: int) -> T | None:
        node: Any = self._root
        for branch in _path(key):
            if (node := node.get(branch)) is None:
                break
        found: T | None = node
        return found

    def updated(self, key: int, value: T) -> "SharedMap[T]":
        root = node = self._root.copy()
        for branch in _path(key)[:-1]:
            child = node[branch] = node.get(branch, {}).copy()
            node = child
        node[key] = value
        return SharedMap(root)


def _path(key: int) -> list[int]:
    mask = (1 << _BRANCH_BITS) - 1
    return [key >> level * _BRANCH_BITS & mask for level in range(_LEVELS)] + [key]

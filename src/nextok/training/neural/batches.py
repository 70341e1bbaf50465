"""What each objective shows a model, and what it asks for.

A batch follows from the seed and the step alone, so a resumed run, or any of several processes,
finds the same one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextok.training.data.examples import Records

UNSCORED = -1  # as a target. The loss is masked by position: a pad id may also be a real token's.
Integers = NDArray[np.integer[Any]]

_STEPS_A_MEMORY = 32  # then a lane forgets, so that the model also learns to start from nothing
_BATCHES_SORTED = 32
_FIRST_MASKED_LENGTH = 8


class Batch(NamedTuple):
    """Each is rows x positions."""

    inputs: Tensor
    targets: Tensor
    source: Tensor | None = None
    visible: Tensor | None = None  # false at the padding of what an encoder reads
    remembers: Tensor | None = None  # by row: whether it continues the same row of the last batch

    def part(self, rows: slice) -> "Batch":
        return Batch._make(each if each is None else each[rows] for each in self)

    @property
    def scored(self) -> int:
        return int((self.targets != UNSCORED).sum())


@dataclass(frozen=True, eq=False)
class Batches(ABC):
    rows: int
    length: int
    seed: int

    @abstractmethod
    def at(self, step: int) -> Batch: ...

    @abstractmethod
    def survey(self, tokens: int) -> Iterator[Batch]:
        """About so many tokens from all over the data, or all of it once: the same at each call."""

    def regular(self, batch: Batch) -> Batch:
        """A step's batch with the same loss, padded so that a run has only a few shapes."""
        return batch

    def _random(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *keys])


@dataclass(frozen=True, eq=False)
class Windows(Batches):
    """The next token, with teacher forcing. Each epoch cuts the text anew and shuffles the cuts."""

    tokens: Integers

    def __post_init__(self) -> None:
        object.__setattr__(self, "_starts", lru_cache(1)(self._starts))

    def at(self, step: int) -> Batch:
        places = (divmod(step * self.rows + row, self._count) for row in range(self.rows))
        return self._batch([self._starts(epoch)[place] for epoch, place in places], step)

    def survey(self, tokens: int) -> Iterator[Batch]:
        starts = _evenly(self._count, tokens // self._stride) * self._stride
        for index, group in enumerate(_groups(starts, self.rows)):
            yield self._batch(group, index)

    @property
    def _stride(self) -> int:
        return min(self.length, len(self.tokens) - 1)

    @property
    def _count(self) -> int:
        return (len(self.tokens) - 1) // self._stride

    def _starts(self, epoch: int) -> Integers:
        random, last = self._random(0, epoch), len(self.tokens) - 1 - self._stride
        starts = random.permutation(self._count) * self._stride + random.integers(self._stride)
        return starts % (last + 1)

    def _batch(self, starts: Iterable[int], step: int) -> Batch:
        rows = _padded([self.tokens[start : start + self._stride + 1] for start in starts])
        return Batch(rows[:, :-1], rows[:, 1:])


@dataclass(frozen=True, eq=False)
class MaskedWindows(Windows):
    """BERT's objective. Of the tokens to predict, 80% are masked, 10% replaced and 10% left."""

    rate: float
    mask: int
    frame: tuple[Sequence[int], Sequence[int]]  # what the tokenizer puts before and after a text
    # Among many positions, a new model takes thousands of steps to discover that neighbours matter.
    # So its windows begin short, and double in length every so many steps.
    doubling: int = 0

    def regular(self, batch: Batch) -> Batch:
        rows, length = batch.inputs.shape
        full = self._stride + sum(map(len, self.frame))
        if length == full:
            return batch
        shape = self.rows * _rounded_up(rows // self.rows), min(_rounded_up(length), full)
        visible = (torch.arange(shape[1]) < length).expand(shape)  # a blank row sees something too
        inputs, targets = _grown(batch.inputs, *shape), _grown(batch.targets, *shape, UNSCORED)
        return Batch(inputs, targets, visible=visible)

    def _batch(self, starts: Iterable[int], step: int) -> Batch:
        random = self._random(1, step)
        rows = np.stack([self.tokens[start : start + self._stride] for start in starts])
        length = self._stride
        if self.doubling:
            length = min(length, int(_FIRST_MASKED_LENGTH * 2 ** min(step / self.doubling, 20)))
        if step % 4 == 3:  # users' texts are of any length
            length = int(random.integers(min(4, length), length + 1))
        rows = rows[:, : self._stride - self._stride % length].reshape(-1, length)
        rows = rows.astype(np.int64)
        chosen = random.random(rows.shape).argsort(1) < max(1, round(self.rate * rows.shape[1]))
        fate = random.random(rows.shape)
        shown = np.where(chosen & (fate < 0.8), self.mask, rows)
        shown = np.where(chosen & (fate > 0.9), random.choice(rows.ravel(), rows.shape), shown)
        before, after = self.frame
        inputs = _padded([np.r_[before, row, after] for row in shown])
        edges = len(before), len(after)
        targets = torch.from_numpy(np.where(chosen, rows, UNSCORED))
        return Batch(inputs, torch.nn.functional.pad(targets, edges, value=UNSCORED))


@dataclass(frozen=True, eq=False)
class Lanes(Batches):
    """The next token, for a recurrent model: each row reads on from where it stopped."""

    tokens: Integers

    def at(self, step: int) -> Batch:
        lanes = np.arange(self.rows)
        starts = lanes * len(self.tokens) // self.rows + step * self.length
        return self._batch(starts, self.length, (lanes + step) % _STEPS_A_MEMORY > 0)

    def survey(self, tokens: int) -> Iterator[Batch]:
        tokens = min(tokens, len(self.tokens) - 1)
        lanes = int(np.clip(tokens // (_STEPS_A_MEMORY * self.length), 1, self.rows))
        starts, each = np.arange(lanes) * ((len(self.tokens) - 1) // lanes), tokens // lanes
        for read in range(0, each, self.length):
            yield self._batch(starts + read, min(self.length, each - read), np.ones(lanes, bool))

    def _batch(self, starts: Integers, length: int, remembers: NDArray[np.bool_]) -> Batch:
        places = (starts[:, None] + np.arange(length + 1)) % len(self.tokens)
        rows = torch.from_numpy(self.tokens[places].astype(np.int64))
        return Batch(rows[:, :-1], rows[:, 1:], remembers=torch.from_numpy(remembers))


@dataclass(frozen=True, eq=False)
class Examples(Batches):
    """Pairs or conversations, batched with others of like length to save padding."""

    records: Records
    usable: Integers  # indices of the records that fit
    start: int | None  # the token that an encoder-decoder's decoder reads first

    def __post_init__(self) -> None:
        object.__setattr__(self, "_epoch", lru_cache(1)(self._epoch))

    def at(self, step: int) -> Batch:
        epoch, place = divmod(step, -(-len(self.usable) // self.rows))
        return self._batch(self._epoch(epoch)[place])

    def survey(self, tokens: int) -> Iterator[Batch]:
        mean = self.records.lengths[self.usable, 1].mean()
        chosen = self.usable[_evenly(len(self.usable), int(tokens / mean))]
        return map(self._batch, _groups(self._by_length(chosen), self.rows))

    def regular(self, batch: Batch) -> Batch:
        def longer(table: Tensor, fill: int = 0) -> Tensor:
            return _grown(table, len(table), min(_rounded_up(table.shape[1]), self.length), fill)

        read = (longer(each) for each in (batch.source, batch.visible) if each is not None)
        return Batch(longer(batch.inputs), longer(batch.targets, UNSCORED), *read)

    def _epoch(self, epoch: int) -> Integers:
        """batches x rows"""
        random, batches = self._random(0, epoch), -(-len(self.usable) // self.rows)
        order = np.resize(random.permutation(self.usable), batches * self.rows)
        pools = map(self._by_length, _groups(order, _BATCHES_SORTED * self.rows))
        return random.permutation(np.concatenate(list(pools)).reshape(batches, self.rows))

    def _by_length(self, indices: Integers) -> Integers:
        order: Integers = self.records.lengths[indices].max(1).argsort(kind="stable")
        return indices[order]

    def _batch(self, indices: Integers) -> Batch:
        sources, tokens, trained = zip(*(self.records[index] for index in indices), strict=True)
        ids = _padded(tokens)
        targets = ids.masked_fill(_padded(trained) == 0, UNSCORED)
        if self.start is None:
            return Batch(ids[:, :-1], targets[:, 1:])
        inputs = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=self.start)
        source = _padded(sources)
        lengths = torch.tensor([len(each) for each in sources])
        return Batch(inputs, targets, source, torch.arange(source.shape[1]) < lengths[:, None])


def _padded(rows: Sequence[NDArray[Any]]) -> Tensor:
    table = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return torch.from_numpy(table)


def _grown(table: Tensor, rows: int, length: int, fill: int = 0) -> Tensor:
    edges = 0, length - table.shape[1], 0, rows - len(table)
    return torch.nn.functional.pad(table, edges, value=fill)


def _rounded_up(size: int) -> int:
    """To one of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return -(-size // unit) * unit


def _evenly(count: int, wanted: int) -> Integers:
    wanted = int(np.clip(wanted, 1, count))
    return np.arange(wanted) * count // wanted


def _groups(values: Integers, size: int) -> list[Integers]:
    return [values[start : start + size] for start in range(0, len(values), size)]

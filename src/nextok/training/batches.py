"""The inputs and targets of each step, for each objective.

A batch follows from the seed and the step alone, so a resumed run, or any of several processes,
finds the same one.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextok.checkpoints.checkpoint import Checkpoint
from nextok.checks import refuse
from nextok.errors import NextokError, Option, notices
from nextok.spec import Recurrent, Spec
from nextok.training.dataset import Dataset, Records
from nextok.training.plan import Plan

IGNORE_INDEX = -1  # as a target. The loss is masked by position: a pad id may be a real token's.
Integers = NDArray[np.integer[Any]]

_STEPS_A_RESET = 32  # of a row's recurrent state, so that the model also learns to start from none
_BATCHES_SORTED = 32
_FIRST_MASKED_LENGTH = 8
_HELD_OUT_MASK_RATE = 0.15


class Batch(NamedTuple):
    """Each is rows x positions."""

    inputs: Tensor
    targets: Tensor
    source: Tensor | None = None
    attention_mask: Tensor | None = None  # false at the padding of an encoder's input
    continues: Tensor | None = None  # by row: whether it continues the same row of the last batch

    def select(self, rows: slice) -> "Batch":
        return Batch._make(each if each is None else each[rows] for each in self)

    @property
    def target_count(self) -> int:
        return int((self.targets != IGNORE_INDEX).sum())


@dataclass
class Batches(ABC):
    rows: int
    length: int
    seed: int

    @abstractmethod
    def at(self, step: int) -> Batch: ...

    @abstractmethod
    def for_evaluation(self, tokens: int) -> Iterator[Batch]:
        """About so many tokens from all over the data, or all of it once: the same at each call."""

    def bucketed(self, batch: Batch) -> Batch:
        """A step's batch with the same loss, padded so that a run has only a few shapes."""
        return batch

    def _random(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *keys])


@dataclass
class TextBatches(Batches):
    """The next token, with teacher forcing. Each epoch cuts the text anew and shuffles the cuts."""

    tokens: Integers

    def __post_init__(self) -> None:
        self._stride = min(self.length, len(self.tokens) - 1)
        self._count = (len(self.tokens) - 1) // self._stride
        self._starts = lru_cache(1)(self._shuffled)

    def at(self, step: int) -> Batch:
        places = (divmod(step * self.rows + row, self._count) for row in range(self.rows))
        return self._batch([self._starts(epoch)[place] for epoch, place in places], step)

    def for_evaluation(self, tokens: int) -> Iterator[Batch]:
        starts = _evenly(self._count, tokens // self._stride) * self._stride
        for index, group in enumerate(_groups(starts, self.rows)):
            yield self._batch(group, index)

    def _shuffled(self, epoch: int) -> Integers:
        random, last = self._random(0, epoch), len(self.tokens) - 1 - self._stride
        starts = random.permutation(self._count) * self._stride + random.integers(self._stride)
        return starts % (last + 1)

    def _batch(self, starts: Iterable[int], step: int) -> Batch:
        rows = _padded([self.tokens[start : start + self._stride + 1] for start in starts])
        return Batch(rows[:, :-1], rows[:, 1:])


@dataclass
class MaskedBatches(TextBatches):
    """BERT's objective. Of the tokens to predict, 80% are masked, 10% replaced and 10% left."""

    rate: float
    mask: int
    frame: tuple[Sequence[int], Sequence[int]]  # what the tokenizer puts before and after a text
    # Among many positions, a new model takes thousands of steps to discover that neighbours matter.
    # So its windows begin short, and double in length every so many steps.
    doubling: int = 0

    def bucketed(self, batch: Batch) -> Batch:
        rows, length = batch.inputs.shape
        full = self._stride + sum(map(len, self.frame))
        if length == full:
            return batch
        shape = self.rows * _rounded_up(rows // self.rows), min(_rounded_up(length), full)
        visible = (torch.arange(shape[1]) < length).expand(shape)  # a blank row sees something too
        inputs, targets = _grown(batch.inputs, *shape), _grown(batch.targets, *shape, IGNORE_INDEX)
        return Batch(inputs, targets, attention_mask=visible)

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
        targets = torch.from_numpy(np.where(chosen, rows, IGNORE_INDEX))
        return Batch(inputs, torch.nn.functional.pad(targets, edges, value=IGNORE_INDEX))


@dataclass
class RecurrentBatches(Batches):
    """The next token, by truncated backpropagation: each row goes on from where it stopped."""

    tokens: Integers

    def at(self, step: int) -> Batch:
        rows = np.arange(self.rows)
        starts = rows * len(self.tokens) // self.rows + step * self.length
        return self._batch(starts, self.length, (rows + step) % _STEPS_A_RESET > 0)

    def for_evaluation(self, tokens: int) -> Iterator[Batch]:
        tokens = min(tokens, len(self.tokens) - 1)
        rows = int(np.clip(tokens // (_STEPS_A_RESET * self.length), 1, self.rows))
        starts, each = np.arange(rows) * ((len(self.tokens) - 1) // rows), tokens // rows
        for done in range(0, each, self.length):
            yield self._batch(starts + done, min(self.length, each - done), np.ones(rows, bool))

    def _batch(self, starts: Integers, length: int, continues: NDArray[np.bool_]) -> Batch:
        places = (starts[:, None] + np.arange(length + 1)) % len(self.tokens)
        rows = torch.from_numpy(self.tokens[places].astype(np.int64))
        return Batch(rows[:, :-1], rows[:, 1:], continues=torch.from_numpy(continues))


@dataclass
class RecordBatches(Batches):
    """Pairs or conversations, batched with others of like length to save padding."""

    records: Records
    usable: Integers  # indices of the records that fit
    start: int | None  # the token that an encoder-decoder's decoder starts from

    def __post_init__(self) -> None:
        self._count = -(-len(self.usable) // self.rows)  # of batches in an epoch
        self._epoch = lru_cache(1)(self._shuffled)

    def at(self, step: int) -> Batch:
        epoch, place = divmod(step, self._count)
        return self._batch(self._epoch(epoch)[place])

    def for_evaluation(self, tokens: int) -> Iterator[Batch]:
        mean = self.records.lengths[self.usable, 1].mean()
        chosen = self.usable[_evenly(len(self.usable), int(tokens / mean))]
        return map(self._batch, _groups(self._by_length(chosen), self.rows))

    def bucketed(self, batch: Batch) -> Batch:
        def longer(table: Tensor, fill: int = 0) -> Tensor:
            return _grown(table, len(table), min(_rounded_up(table.shape[1]), self.length), fill)

        source = (longer(each) for each in (batch.source, batch.attention_mask) if each is not None)
        return Batch(longer(batch.inputs), longer(batch.targets, IGNORE_INDEX), *source)

    def _shuffled(self, epoch: int) -> Integers:
        """batches x rows"""
        random, batches = self._random(0, epoch), self._count
        order = np.resize(random.permutation(self.usable), batches * self.rows)
        pools = map(self._by_length, _groups(order, _BATCHES_SORTED * self.rows))
        return random.permutation(np.concatenate(list(pools)).reshape(batches, self.rows))

    def _by_length(self, indices: Integers) -> Integers:
        order: Integers = self.records.lengths[indices].max(1).argsort(kind="stable")
        return indices[order]

    def _batch(self, indices: Integers) -> Batch:
        sources, tokens, loss_mask = zip(*(self.records[index] for index in indices), strict=True)
        ids = _padded(tokens)
        targets = ids.masked_fill(_padded(loss_mask) == 0, IGNORE_INDEX)
        if self.start is None:
            return Batch(ids[:, :-1], targets[:, 1:])
        inputs = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=self.start)
        source = _padded(sources)
        lengths = torch.tensor([len(each) for each in sources])
        return Batch(inputs, targets, source, torch.arange(source.shape[1]) < lengths[:, None])


def make_batches(
    dataset: Dataset, spec: Spec, plan: Plan, base: Checkpoint | None, *, held_out: bool
) -> Batches:
    split, tokenizer = dataset.valid if held_out else dataset.train, dataset.tokenizer
    if tokenizer.size > spec.vocab_size:
        raise NextokError(
            f"The model's tokenizer has {tokenizer.size:,} tokens, and its embeddings only "
            f"{spec.vocab_size:,}; choose a checkpoint in which the two agree."
        )
    rows, length, seed = plan.batch_size, plan.context_length, 0 if held_out else plan.seed
    if isinstance(split, Records):
        start, most = None, math.inf
        if plan.fine_tuning and not isinstance(spec, Recurrent):
            most = spec.context_length
        if not isinstance(spec, Recurrent) and spec.encoder:
            settings = (base.generation if base else {}) | dataset.generation
            start = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
        return RecordBatches(
            rows, length, seed, split, _fitting(split, length, most, held_out), start
        )
    if isinstance(spec, Recurrent):
        return RecurrentBatches(rows, length, seed, split.tokens)
    if spec.decoder:
        return TextBatches(rows, length, seed, split.tokens)
    if tokenizer.mask is None:
        raise NextokError("The model's tokenizer has no mask token; choose another model.")
    frame = tokenizer.leading, tokenizer.trailing
    if length <= (added := sum(map(len, frame))):
        refuse("context_length", length, f"above {added} for BERT")
    rate = _HELD_OUT_MASK_RATE if held_out else plan.mask_rate
    doubling = 0 if held_out or plan.fine_tuning else min(200, (plan.steps or 10_000) // 8)
    return MaskedBatches(
        rows, length - added, seed, split.tokens, rate, tokenizer.mask, frame, doubling
    )


def _fitting(records: Records, length: int, most: float, held_out: bool) -> Integers:
    """Cutting a record short would teach the model to stop early, or not at all."""
    lengths = records.lengths.max(1)
    usable, longest = np.flatnonzero(lengths <= length), int(lengths.max())
    if len(usable) < len(records):
        problem = (
            f"{len(records) - len(usable):,} of the {len(records):,} "
            f"{'held-out' if held_out else 'training'} records are longer than {length:,} tokens"
        )
        longer = (", or start anew with ", Option("context_length", longest))
        remedy = NextokError("; shorten them", *(longer if longest <= most else ()), ".")
        if not len(usable):
            raise remedy.prefixed(problem)
        notices.warning("%s, and are left out%s", problem, remedy)
    return usable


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

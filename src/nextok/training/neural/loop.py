"""The training loop: steps, a review after each tenth of the run, and checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import NamedTuple

import torch

from nextok.training.neural.batches import Batches
from nextok.training.neural.clock import Clock
from nextok.training.neural.display import Display
from nextok.training.neural.interrupts import Interrupts
from nextok.training.neural.keeper import Keeper
from nextok.training.neural.learner import Learner
from nextok.training.neural.record import Record
from nextok.training.neural.team import Team

_REVIEWS, _LOGGED_LOSSES = 10, 200  # in a run
_SAVING_SHARE = 1 / 40  # of the time, at most: a review that comes sooner is not saved
_LONGEST_UNSAVED = 600  # seconds
_TRANSLATING_SHARE = 0.03  # of the time, kept for BLEU and chrF


class _Status(NamedTuple):
    """What all processes must agree on, though each has its own clock and its own signals."""

    progress: float
    stopping: bool
    unsaved_seconds: float
    saving_seconds: float  # that the last save took


class _Step(NamedTuple):
    """One that has started, and is not yet in the record."""

    loss: Callable[[], float]
    scored: int
    progress: tuple[float, float]  # before and after


@dataclass
class Loop:
    """The host starts a step before it reads the last one's loss, so that a GPU never waits."""

    learner: Learner
    batches: Batches
    keeper: Keeper
    record: Record
    clock: Clock
    team: Team
    display: Display
    saving_seconds: float  # that the last save took, or a guess
    _interrupts: Interrupts = field(default_factory=Interrupts)
    _losses: list[float] = field(default_factory=list)  # since the last that was logged
    _running: _Step | None = None

    def run(self) -> None:
        record, keeper = self.record, self.keeper
        self._saved_at, self._first_tokens = monotonic(), record.tokens
        translating = self.clock.budget * _TRANSLATING_SHARE * keeper.translates
        self.clock.reserve(translating)
        status = self._status(record.step)
        with self._interrupts:
            while not (record.finished or status.stopping):
                before, started = status.progress, monotonic()
                status = self._start_step(before)
                record.finished = status.progress >= 1

                reviewing = _passes(before, status.progress, _REVIEWS)
                affordable = status.saving_seconds <= _SAVING_SHARE * status.unsaved_seconds
                overdue = status.unsaved_seconds > _LONGEST_UNSAVED
                saving = (reviewing and affordable) or overdue or status.stopping or record.finished
                if reviewing or saving or not self.team.on_gpu:
                    self._finish_step()
                if reviewing:
                    self.team.from_leader(partial(keeper.review, self._speed))
                working_seconds = monotonic() - started
                if saving:
                    self._save(sampling=not status.stopping)
                if reviewing:  # the run will end with a step, a review and a save
                    ending = working_seconds + self.saving_seconds
                    self.clock.reserve(2 * ending + translating)

            if record.finished:
                self.team.from_leader(partial(keeper.conclude, translating, self._interrupts))
            else:
                self.display.say(f"Stopped and saved at step {record.step:,}; go on with --resume.")
            if status.stopping or self._interrupts.pending:
                self._interrupts.deliver()

    def _start_step(self, progress: float) -> _Status:
        step = self.record.step + (self._running is not None)
        batch = self.batches.at(step)
        if self.learner.captures:
            batch = self.batches.regular(batch)
        with self.team.turn():
            loss = self.learner.learn(batch, step, self.clock.midway(progress))
        self._finish_step()
        status = self._status(step + 1)
        self._running = _Step(loss, batch.scored, (progress, status.progress))
        return status

    def _finish_step(self) -> None:
        """Waits for the running step, if any. Nothing is reviewed or saved until it is checked."""
        record, step, self._running = self.record, self._running, None
        if step:
            self._losses.append(self.keeper.finite(step.loss()))
            record.step += 1
            record.tokens += step.scored
            record.seconds = round(self.clock.spent, 2)
            self._report(*step.progress)

    def _status(self, steps: int) -> _Status:
        own = _Status(0, self._interrupts.pending, 0, 0)
        if self.team.leads:
            progress, unsaved = self.clock.progress(steps), monotonic() - self._saved_at
            own = _Status(progress, own.stopping, unsaved, self.saving_seconds)
        return _Status(*self.team.sum(torch.tensor(own, dtype=torch.float64)).tolist())

    @property
    def _speed(self) -> float:
        return (self.record.tokens - self._first_tokens) / self.clock.training_seconds

    def _report(self, before: float, progress: float) -> None:
        loss = sum(self._losses) / len(self._losses)
        self.display.advance(progress, loss, self._speed, self.clock.left(progress))
        if _passes(before, progress, _LOGGED_LOSSES) or not self.record.metrics:
            self.record.log(loss=round(loss, 4))
            self._losses.clear()

    def _save(self, sampling: bool) -> None:
        started = monotonic()
        self.team.from_leader(partial(self.keeper.save, self.learner.state(), sampling))
        self._saved_at = monotonic()
        self.saving_seconds = self._saved_at - started
        self.keeper.saved_step = self.record.step


def _passes(before: float, after: float, marks: int) -> bool:
    """Whether one of so many evenly spaced marks, the last at 1, lies between the two."""
    return after >= 1 or int(after * marks) > int(before * marks)

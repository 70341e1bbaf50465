"""The training loop: steps, a review after each tenth of the run, and checkpoints."""

import math
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic

import torch

from nextok.engines.protocol import Floats
from nextok.errors import NextokError
from nextok.loading import load
from nextok.training.neural import trials
from nextok.training.neural.batches import Batches
from nextok.training.neural.clock import Clock
from nextok.training.neural.display import Display, clock_time
from nextok.training.neural.folder import ModelWriter, write_progress
from nextok.training.neural.interrupts import Interrupts
from nextok.training.neural.learner import Learner
from nextok.training.neural.record import Record
from nextok.training.neural.team import Team
from nextok.training.saving import Destination

_REVIEWS, _LOGGED_LOSSES = 10, 200  # in a run
_SAVING_SHARE = 1 / 40  # of the time, at most: a review that comes sooner is not saved
_LONGEST_UNSAVED = 600  # seconds
_TRANSLATING_SHARE = 0.03  # of the time, kept for BLEU and chrF


@dataclass
class Loop:
    learner: Learner
    batches: Batches
    held_out: Batches
    record: Record
    clock: Clock
    writer: ModelWriter
    destination: Destination
    team: Team
    display: Display
    best: dict[str, Floats] | None  # the weights of the best review; only the leader has them
    _interrupts: Interrupts = field(default_factory=Interrupts)
    _losses: list[float] = field(default_factory=list)  # since the last that was logged
    _saved_at: float = field(default_factory=monotonic)
    _saving_seconds: float = 0

    def run(self) -> None:
        record = self.record
        self._saved_step = record.step
        self._translating = (
            self.clock.budget * _TRANSLATING_SHARE if self.writer.data.references else 0
        )
        self.clock.reserve(self._translating)
        progress, first_tokens = self._agreed_progress()[0], record.tokens
        with self._interrupts:
            while not record.finished:
                batch = self.batches.at(record.step)
                loss = self.learner.learn(batch, record.step, self.clock.midway(progress))
                self._require_finite(loss)
                self._losses.append(loss)
                record.step += 1
                record.tokens += batch.scored

                before, (progress, stopping, overdue) = progress, self._agreed_progress()
                record.finished = progress >= 1
                record.seconds = round(self.clock.spent, 2)
                if _passes(before, progress, _LOGGED_LOSSES) or not record.metrics:
                    self._log_loss()
                speed = (record.tokens - first_tokens) / self.clock.training_seconds
                shown = record.metrics[-1].get("loss", loss)
                self.display.advance(progress, shown, speed, self.clock.left(progress))

                started, reviewing = monotonic(), _passes(before, progress, _REVIEWS)
                affordable = reviewing and self.team.from_leader(partial(self._review, speed))
                reviewed = monotonic() - started
                if affordable or overdue or stopping or record.finished:
                    self._save(sampling=not stopping)
                if reviewing:
                    self.clock.reserve(1.5 * (reviewed + self._saving_seconds) + self._translating)
                if stopping and not record.finished:
                    self.display.say(
                        f"Stopped and saved at step {record.step:,}; go on with --resume."
                    )
                    self._interrupts.deliver()

    def _agreed_progress(self) -> tuple[float, bool, bool]:
        """How far the run is by the leader's clock, whether to stop, and whether to save."""
        overdue = monotonic() - self._saved_at > _LONGEST_UNSAVED
        progress = self.clock.progress(self.record.step) if self.team.leads else 0
        own = [progress, self._interrupts.pending, overdue]
        progress, stopping, overdue = self.team.sum(torch.tensor(own, dtype=torch.float64)).tolist()
        return progress, bool(stopping), bool(overdue)

    def _log_loss(self) -> None:
        self._log(loss=round(sum(self._losses) / len(self._losses), 4))
        self._losses.clear()

    def _log(self, **figures: object) -> None:
        record = self.record
        if not record.metrics or record.metrics[-1].get("step") != record.step:
            record.metrics.append(
                {"step": record.step, "seconds": record.seconds, "tokens": record.tokens}
            )
        record.metrics[-1] |= figures

    def _review(self, speed: float) -> bool:
        """Evaluate, and keep the weights if they are the best. Says if there is time to save."""
        record = self.record
        loss, count = self.learner.evaluate(self.held_out.survey(record.plan.survey_tokens))
        self._require_finite(loss)
        self._log(valid_loss=round(loss, 4), valid_tokens=count)
        if record.best_loss is None or loss < record.best_loss:
            self.best, record.best_step, record.best_loss = (
                self.learner.weights(),
                record.step,
                loss,
            )
        self.display.say(
            f"{clock_time(record.seconds)}, step {record.step:,}: loss "
            f"{record.metrics[-1]['loss']:.3f}, held out {loss:.3f}, {speed:,.0f} tokens/s."
        )
        return self._saving_seconds <= _SAVING_SHARE * (monotonic() - self._saved_at)

    def _save(self, sampling: bool) -> None:
        started, state = monotonic(), self.learner.state()

        def write(folder: Path) -> None:
            self.writer.write(folder, self.best or self.learner.weights())
            if sampling:
                self._try_out(folder)
            write_progress(folder, self.record, state)

        self.team.from_leader(partial(self.destination.save, write))
        self._saved_step, self._saved_at = self.record.step, monotonic()
        self._saving_seconds = self._saved_at - started

    def _try_out(self, folder: Path) -> None:
        model, data = load(folder, threads=torch.get_num_threads()), self.writer.data
        if sample := trials.sample(model, data):
            self._log(sample=sample)
            self.display.say(f"Sample: {sample!r}")
        if self.record.finished and data.references:
            self.display.stage("Translating the held-out pairs")
            deadline = monotonic() + (self._translating or math.inf)
            hurry = lambda: self._interrupts.pending or monotonic() > deadline  # noqa: E731
            self._log(**trials.translation_scores(model, data, hurry))

    def _require_finite(self, loss: float) -> None:
        if math.isfinite(loss):
            return
        kept = (
            f"the checkpoint of step {self._saved_step:,} is kept in {self.destination.name}"
            if self._saved_step
            else "nothing was saved"
        )
        raise NextokError(
            f"The loss is not finite after {self.record.step:,} steps, and {kept}; train again "
            f"with a lower --learning-rate than {self.record.plan.learning_rate:g}."
        )


def _passes(before: float, after: float, marks: int) -> bool:
    """Whether one of so many evenly spaced marks, the last at 1, lies between the two."""
    return after >= 1 or int(after * marks) > int(before * marks)

"""The leading process's duties: judge the weights, keep the best, save them and try them out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import torch

from nextok.engines.protocol import Floats
from nextok.errors import NextokError
from nextok.loading import load_runtime
from nextok.runtime import Runtime
from nextok.training.neural import trials
from nextok.training.neural.batches import Batches
from nextok.training.neural.clock import Clock
from nextok.training.neural.display import Display, clock_time
from nextok.training.neural.folder import ModelWriter, write_progress
from nextok.training.neural.interrupts import Interrupts
from nextok.training.neural.learner import Learner
from nextok.training.neural.record import Record
from nextok.training.saving import Destination


@dataclass
class Keeper:
    learner: Learner
    held_out: Batches
    record: Record
    clock: Clock
    writer: ModelWriter
    destination: Destination
    display: Display
    best: dict[str, Floats] | None
    saved_step: int

    @property
    def translates(self) -> bool:
        return bool(self.writer.data.references)

    def review(self, speed: float) -> None:
        record = self.record
        loss, count = self.learner.evaluate(self.held_out.survey(record.plan.survey_tokens))
        record.log(valid_loss=round(self.finite(loss), 4), valid_tokens=count)
        if record.best_loss is None or loss < record.best_loss:
            self.best = self.learner.weights()
            record.best_step, record.best_loss = record.step, loss
        self.display.say(
            f"{clock_time(record.seconds)}, step {record.step:,}: loss "
            f"{record.metrics[-1]['loss']:.3f}, held out {loss:.3f}, {speed:,.0f} tokens/s."
        )

    def save(self, state: Mapping[str, torch.Tensor], sampling: bool) -> None:
        def write(folder: Path) -> None:
            self.writer.write(folder, self.best or self.learner.weights())
            write_progress(folder, self.record, state)

        self.destination.save(write)
        if sampling and (sample := trials.sample(self._saved_model(), self.writer.data)):
            self.record.log(sample=sample)
            self.display.say(f"Sample: {sample!r}")

    def conclude(self, translating_seconds: float, interrupts: Interrupts) -> None:
        """Adds the last figures to a folder in which the model is already safe."""
        if self.translates and not interrupts.pending:
            self.display.stage("Translating the held-out pairs")
            deadline = monotonic() + (translating_seconds or math.inf)
            scores = trials.translation_scores(
                self._saved_model(),
                self.writer.data,
                hurry=lambda: interrupts.pending or monotonic() > deadline,
            )
            if not interrupts.pending:
                self.record.log(**scores)
        self.record.seconds = round(self.clock.spent, 2)
        with self.destination.reporting():
            self.record.write(self.destination.path)

    def finite(self, loss: float) -> float:
        if math.isfinite(loss):
            return loss
        kept = (
            f"the checkpoint of step {self.saved_step:,} is kept in {self.destination.name}"
            if self.saved_step
            else "nothing was saved"
        )
        raise NextokError(
            f"The loss is not finite after {self.record.step:,} steps, and {kept}; train again "
            f"with a lower --learning-rate than {self.record.plan.learning_rate:g}."
        )

    def _saved_model(self) -> Runtime:
        return load_runtime(self.destination.path, threads=torch.get_num_threads())

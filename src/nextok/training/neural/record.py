"""Where a run stands, as stored in training/run.json."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from nextok.errors import NextokError
from nextok.training.neural.plan import Plan
from nextok.training.neural.settings import DECLARATIONS
from nextok.training.saving import RUN_RECORD, replace_file

FORMAT_VERSION = 1
METRICS = "metrics.jsonl"


@dataclass
class Record:
    plan: Plan
    choices: dict[str, Any]  # what the user set that is not in the plan
    fingerprint: str  # of the tokenised corpus
    started: str  # in ISO 8601
    step: int = 0
    seconds: float = 0
    tokens: int = 0  # predicted so far
    finished: bool = False
    best_step: int | None = None
    best_loss: float | None = None
    files: list[str] = field(default_factory=list)  # the folder's own entries, unlike a user's
    metrics: list[dict[str, Any]] = field(default_factory=list)  # stored in a file of their own

    def log(self, **figures: object) -> None:
        """Adds to this step's line of the metrics."""
        if not self.metrics or self.metrics[-1].get("step") != self.step:
            self.metrics.append({"step": self.step, "seconds": self.seconds, "tokens": self.tokens})
        self.metrics[-1] |= figures

    def write(self, folder: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, **asdict(self)}
        lines = (json.dumps(each, ensure_ascii=False) + "\n" for each in stored.pop("metrics"))
        replace_file(folder / METRICS, "".join(lines))
        replace_file(folder / RUN_RECORD, json.dumps(stored, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Record":
        with reading_checkpoint(folder / RUN_RECORD) as path:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format_version")) != FORMAT_VERSION:
                raise NextokError(
                    f"{path} has format version {version!a:.20}, and this nextok reads version "
                    f"{FORMAT_VERSION}; upgrade nextok."
                )
            record = cls(**stored | {"plan": Plan(**stored["plan"])})
            datetime.fromisoformat(record.started)
            for name, value in vars(record.plan).items():
                if name in DECLARATIONS and (value is not None or name not in ("minutes", "steps")):
                    DECLARATIONS[name].metadata["check"](f"In {path}, {name}", value)
        if (folder / METRICS).exists():
            with reading_checkpoint(folder / METRICS) as path:
                record.metrics = [json.loads(line) for line in path.read_bytes().splitlines()]
        return record


@contextmanager
def reading_checkpoint(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise NextokError(
            f"{path} is missing or damaged, so the run cannot be resumed; go on from the model "
            "alone with --from, into another folder."
        ) from error

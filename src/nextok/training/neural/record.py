"""Where a run stands, as stored in training/run.json."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from nextok.errors import NextokError, notices
from nextok.files.saving import replace_file
from nextok.training.neural.plan import Plan
from nextok.training.neural.settings import DECLARATIONS
from nextok.training.saving import METRICS, RUN_RECORD

FORMAT_VERSION = 2


@dataclass
class Record:
    plan: Plan
    choices: dict[str, Any]  # what the user set that is not in the plan
    fingerprint: str  # of the tokenised corpus
    started: str  # in ISO 8601
    base: str | None = None  # the fingerprint of the model that is fine-tuned; not in version 1
    step: int = 0
    seconds: float = 0
    tokens: int = 0  # predicted so far
    finished: bool = False
    best_step: int | None = None
    best_loss: float | None = None
    files: list[str] = field(default_factory=list)  # the folder's own files, unlike a user's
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
        stored["crc32"] = _checksum(stored)
        replace_file(folder / RUN_RECORD, json.dumps(stored, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Record":
        with reading_checkpoint(folder / RUN_RECORD) as path:
            stored = json.loads(path.read_bytes())
            if (version := stored["format_version"]) not in (1, FORMAT_VERSION):
                raise NextokError(
                    f"{path} has format version {version!a:.20}, and this nextok reads up to "
                    f"{FORMAT_VERSION}; upgrade nextok."
                )
            if version > 1 and stored.pop("crc32") != _checksum(stored):
                raise ValueError("it does not match its checksum")
            del stored["format_version"]
            record = cls(**stored | {"plan": Plan(**stored["plan"])})
            datetime.fromisoformat(record.started)
            for name, value in vars(record.plan).items():
                if name in DECLARATIONS and (value is not None or name not in ("minutes", "steps")):
                    DECLARATIONS[name].metadata["check"](f"In {path}, {name}", value)
        if (folder / METRICS).exists():
            with reading_checkpoint(folder / METRICS) as path:
                record.metrics = _read_metrics(path)
        return record


def _checksum(stored: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(stored, sort_keys=True).encode()):08x}"


def _read_metrics(path: Path) -> list[dict[str, Any]]:
    """No step depends on this log, so a line that is broken is only left out."""
    lines = [line for line in path.read_bytes().splitlines() if line.strip()]
    metrics = []
    for line in lines:
        with suppress(ValueError, TypeError, KeyError):
            figures = json.loads(line)
            plotted = figures["step"], figures.get("loss", 0), figures.get("valid_loss", 0)
            if all(isinstance(each, int | float) for each in plotted):
                metrics.append(figures)
    if broken := len(lines) - len(metrics):
        notices.warning("Left out %d broken line%s of %s.", broken, "s" * (broken > 1), path)
    return metrics


@contextmanager
def reading_checkpoint(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise NextokError(
            f"{path} is missing or damaged, so the run cannot be resumed; go on from the model "
            "alone with --from, into another folder."
        ) from error

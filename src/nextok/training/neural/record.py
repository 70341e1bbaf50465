"""Where a run stands, as stored in training/run.json."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nextok.errors import NextokError
from nextok.training.neural.plan import Plan
from nextok.training.neural.settings import DECLARATIONS
from nextok.training.saving import RUN_RECORD

FORMAT_VERSION = 1
METRICS = "metrics.jsonl"


@dataclass
class Record:
    plan: Plan
    choices: dict[str, Any]  # what the user set that is not in the plan
    fingerprint: str  # of the tokenised corpus
    step: int = 0
    seconds: float = 0
    tokens: int = 0  # predicted so far
    finished: bool = False
    best_step: int | None = None
    best_loss: float | None = None
    metrics: list[dict[str, Any]] = field(default_factory=list)  # stored in a file of their own

    def write(self, folder: Path) -> None:
        """This comes last, because it lists the folder's files: those that may be replaced."""
        stored = asdict(self)
        lines = (json.dumps(each, ensure_ascii=False) + "\n" for each in stored.pop("metrics"))
        (folder / METRICS).write_text("".join(lines), encoding="utf-8")
        files = sorted(entry.name for entry in folder.iterdir())
        content = {"format_version": FORMAT_VERSION, **stored, "files": files}
        (folder / RUN_RECORD).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Record":
        with reading_checkpoint(folder / RUN_RECORD) as path:
            stored = json.loads(path.read_bytes())
            if (version := stored.pop("format_version")) != FORMAT_VERSION:
                raise NextokError(
                    f"{path} has format version {version!a:.20}, and this nextok reads version "
                    f"{FORMAT_VERSION}; upgrade nextok."
                )
            del stored["files"]
            record = cls(**stored | {"plan": Plan(**stored["plan"])})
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

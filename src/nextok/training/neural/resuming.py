"""What a resumed run may change."""

from dataclasses import replace
from typing import Any

from nextok.checkpoints.hub import fingerprint, is_folder, locate
from nextok.errors import NextokError
from nextok.training.neural.job import Job
from nextok.training.neural.record import Record


def resumed(job: Job, record: Record) -> Record:
    """The length, the rate and the split of a batch may change. All else must be as it was."""
    plan, given = record.plan, job.settings.given()
    changes: dict[str, Any] = {
        name: given.pop(name) for name in ("accumulate", "learning_rate") if name in given
    }
    minutes, steps = given.pop("minutes", None), given.pop("steps", None)
    if steps:
        changes |= {"minutes": None, "steps": steps}
    elif minutes and plan.minutes and plan.steps:  # the limit on epochs grows with the time
        changes |= {"minutes": minutes, "steps": round(plan.steps * max(minutes / plan.minutes, 1))}
    elif minutes:
        changes |= {"minutes": minutes, "steps": None}

    if job.from_model and not _started_from(job.from_model, record, job.out):
        began = record.choices.get("from", "random weights")
        now = "which has changed since" if began == job.from_model else f"not {job.from_model}"
        raise NextokError(
            f"The run in {job.out} started from {began}, {now}; leave --from out to go on with "
            f"the run, or fine-tune {job.from_model} into another folder."
        )
    had = record.choices | vars(plan)
    for name, value in (job.choices() | given).items():
        if had.get(name) != value and name != "from":
            was = f"had {name} {had[name]}" if name in had else f"chose its own {name}"
            raise NextokError(
                f"The run in {job.out} {was}, and cannot go on with {value}; leave {name} out."
            )

    finished = record.finished
    if steps:
        finished = record.step >= steps
    elif minutes and minutes != plan.minutes:
        shorter = minutes < (plan.minutes or 0)
        finished = record.seconds >= 60 * minutes or (finished and shorter)
    return replace(record, plan=replace(plan, **changes), finished=finished)


def _started_from(name: str, record: Record, out: str) -> bool:
    """The same model may have another path now, or be gone. The run's own folder names the run."""
    began = record.choices.get("from")
    if not is_folder(name):
        return name == began
    if (folder := locate(name)).samefile(locate(out)):
        return True
    if record.base:
        return fingerprint(name) == record.base
    return bool(began and is_folder(began) and folder.samefile(locate(began)))

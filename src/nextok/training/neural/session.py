"""Sets a run up, new, fine-tuning or resumed, and runs it."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from nextok.checkpoints.checkpoint import Checkpoint, open_checkpoint
from nextok.errors import NextokError
from nextok.spec import Spec
from nextok.training.data.examples import Prepared
from nextok.training.data.prepare import prepare
from nextok.training.neural import machine
from nextok.training.neural.clock import Clock
from nextok.training.neural.costs import count_parameters
from nextok.training.neural.display import Display, displaying
from nextok.training.neural.folder import ModelWriter, restore
from nextok.training.neural.job import KINDS, Job, architecture, open_base
from nextok.training.neural.learner import Learner
from nextok.training.neural.loop import Loop
from nextok.training.neural.objectives import describe, make_batches
from nextok.training.neural.plan import Planner
from nextok.training.neural.record import Record
from nextok.training.neural.team import Team, joining
from nextok.training.saving import Destination


@dataclass(frozen=True)
class Outcome:
    leads: bool  # of several processes, only the leader's record is whole
    arch: str
    parameters: int
    record: Record


def run_job(job: Job, called_at: float) -> Outcome:
    with ExitStack() as held:
        team = held.enter_context(joining(job.device))
        held.enter_context(machine.borrowing_torch(team, job.threads))
        display = held.enter_context(displaying(team.leads))
        destination = team.from_leader(job.destination)
        record = Record.read(destination.path) if destination.resumed else None
        record = record and _resumed(job, record)
        base = open_checkpoint(destination.path) if record else open_base(job)
        arch = architecture(job, base)

        def tokenise() -> Prepared:
            return prepare(
                held.enter_context(destination.scratch(team.rank)),
                **job.files,
                kind=KINDS[arch],
                tokenizer=base.folder if base else job.tokenizer,
                vocab_size=None if base else job.vocab_size,
                announce=display.stage,
            )

        data = team.from_leader(tokenise, each_machine=True)
        fingerprint = team.from_leader(lambda: data.fingerprint)
        if data.fingerprint != (record.fingerprint if record else fingerprint):
            raise NextokError(
                f"The run in {job.out} is on other text than this; give the same files, or learn "
                "from new ones with --from, into another folder."
            )
        if record and base:
            spec = base.spec
        else:
            plan, spec = team.from_leader(
                lambda: Planner(
                    arch,
                    job.settings,
                    describe(data),
                    machine.measure(team),
                    base.spec if base else None,
                ).choose()
            )
            record = Record(plan, job.choices() | {"arch": arch}, fingerprint)
        if record.finished:
            display.say(
                f"The run in {job.out} has finished; a larger --minutes or --steps goes on."
            )
        else:
            display.say(_description(arch, spec, record, data))
            _train(spec, record, data, base, destination, team, display, called_at)
        return Outcome(team.leads, arch, count_parameters(spec), record)


def _train(
    spec: Spec,
    record: Record,
    data: Prepared,
    base: Checkpoint | None,
    destination: Destination,
    team: Team,
    display: Display,
    called_at: float,
) -> None:
    plan = record.plan
    if data.tokenizer.size > spec.vocab_size:
        raise NextokError(
            f"The model's tokenizer has {data.tokenizer.size:,} tokens, and its embeddings only "
            f"{spec.vocab_size:,}; choose a checkpoint in which the two agree."
        )
    machine.require_room(spec, plan, team, describe(data).longest)
    batches, held_out = (
        make_batches(data, spec, plan, base, held_out=each) for each in (False, True)
    )
    learner = Learner(spec, plan, team, base)
    best = learner.weights() if team.leads and record.best_step else None
    if record.step:
        restore(learner, destination.path)
    writer = ModelWriter(spec, data, base.folder if base else None)
    clock = Clock(plan, called_at, record.seconds)
    Loop(learner, batches, held_out, record, clock, writer, destination, team, display, best).run()


def _resumed(job: Job, record: Record) -> Record:
    """The length, the rate and the split of a batch may change. All else must be as it was."""
    plan, given = record.plan, job.settings.given()
    changes: dict[str, Any] = {
        name: given.pop(name) for name in ("accumulate", "learning_rate") if name in given
    }
    minutes, steps = given.pop("minutes", None), given.pop("steps", None)
    if (minutes and minutes != plan.minutes) or (steps and (plan.minutes or steps != plan.steps)):
        changes |= {"minutes": minutes, "steps": steps}
        record.finished = record.step >= steps if steps else record.seconds >= 60 * minutes
    had = record.choices | vars(plan)
    for name, value in (job.choices() | given).items():
        if had.get(name) != value and name != "from":  # the same model may have another path now
            was = f"had {name} {had[name]}" if name in had else f"chose its own {name}"
            raise NextokError(
                f"The run in {job.out} {was}, and cannot go on with {value}; leave {name} out."
            )
    return replace(record, plan=replace(plan, **changes))


def _description(arch: str, spec: Spec, record: Record, data: Prepared) -> str:
    plan, material = record.plan, describe(data)
    verb = "Resuming" if record.step else "Fine-tuning" if plan.fine_tuning else "Training"
    length = f"up to {plan.minutes:g} min" if plan.minutes else f"{plan.steps:,} steps"
    return (
        f"{verb} {arch} ({count_parameters(spec):,} parameters, width {spec.width}, vocabulary "
        f"{spec.vocab_size:,}) on {material.tokens:,} tokens for {length}."
    )

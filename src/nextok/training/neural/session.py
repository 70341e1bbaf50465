"""Sets a run up, new, fine-tuning or resumed, and runs it."""

from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime

from nextok.checkpoints.checkpoint import Checkpoint, open_checkpoint
from nextok.checkpoints.hub import fingerprint
from nextok.errors import NextokError
from nextok.spec import Spec
from nextok.text.chat import frozen_time
from nextok.training.data.examples import Prepared
from nextok.training.data.prepare import prepare
from nextok.training.neural import machine
from nextok.training.neural.clock import Clock
from nextok.training.neural.costs import count_parameters, saving_seconds
from nextok.training.neural.display import Display, displaying
from nextok.training.neural.folder import ModelWriter, restore
from nextok.training.neural.job import KINDS, Job, architecture, open_base
from nextok.training.neural.keeper import Keeper
from nextok.training.neural.learner import Learner
from nextok.training.neural.loop import Loop
from nextok.training.neural.objectives import describe, make_batches
from nextok.training.neural.plan import Material, Planner
from nextok.training.neural.record import Record
from nextok.training.neural.resuming import resumed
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
        record = record and resumed(job, record)
        base = open_checkpoint(destination.path) if record else open_base(job)
        arch = architecture(job, base)

        started = record.started if record else team.from_leader(_now)

        @frozen_time(datetime.fromisoformat(started))
        def tokenise() -> Prepared:
            return prepare(
                held.enter_context(destination.scratch(team.rank)),
                **job.files,
                kind=KINDS[arch],
                tokenizer=base.folder if base else job.tokenizer,
                vocab_size=None if base else job.vocab_size,
                resuming=destination.resumed,
                announce=display.stage,
            )

        data = team.from_leader(tokenise, each_machine=True)
        if len(set(team.gather(data.fingerprint))) > 1:
            raise NextokError("The machines have different text; give each the same files.")
        destination.unlink_corpus()  # which every process has mapped by now
        if record and data.fingerprint != record.fingerprint:
            earlier = record.plan.fine_tuning and not record.base
            cause = ", or on the tokens that an earlier nextok made of it" * earlier
            raise NextokError(
                f"The run in {job.out} is on other text than this{cause}; give the same files, or "
                f"go on from its weights with --from {job.out}, into another folder."
            )
        material = describe(data)
        if record and base:
            spec = base.spec
        else:
            plan, spec = team.from_leader(
                lambda: Planner(
                    arch,
                    job.settings,
                    material,
                    machine.measure(team, timed=not job.settings.steps),
                    base.spec if base else None,
                ).choose()
            )
            origin = fingerprint(str(base.folder)) if base and team.leads else None
            choices = job.choices() | {"arch": arch}
            record = Record(plan, choices, data.fingerprint, started, origin)
        if record.finished:
            display.say(
                f"The run in {job.out} has finished; a larger --minutes or --steps goes on."
            )
        else:
            display.say(_description(arch, spec, record, material))
            machine.require_room(spec, record.plan, team, material.longest)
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
    batches, held_out = (
        make_batches(data, spec, plan, base, held_out=each) for each in (False, True)
    )
    learner = Learner(spec, plan, team, base)
    best = learner.weights() if team.leads and record.best_step else None
    if record.step:
        restore(learner, destination.path)
    writer = ModelWriter(spec, data, base.folder if base else None)
    clock = Clock(plan, called_at, record.seconds)
    keeper = Keeper(
        learner, held_out, record, clock, writer, destination, display, best, record.step
    )
    # A run on a GPU may last only as long as a few saves, so even its first must be affordable.
    saving = saving_seconds(spec) if team.on_gpu else 0
    Loop(learner, batches, keeper, record, clock, team, display, saving).run()


def _now() -> str:
    return datetime.now().isoformat(timespec="seconds")


def _description(arch: str, spec: Spec, record: Record, material: Material) -> str:
    plan = record.plan
    verb = "Resuming" if record.step else "Fine-tuning" if plan.fine_tuning else "Training"
    length = f"up to {plan.minutes:g} min" if plan.minutes else f"{plan.steps:,} steps"
    return (
        f"{verb} {arch} ({count_parameters(spec):,} parameters, width {spec.width}, vocabulary "
        f"{spec.vocab_size:,}) on {material.tokens:,} tokens for {length}."
    )

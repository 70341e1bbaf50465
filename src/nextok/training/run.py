"""Sets a run up: its processes, data, model and plan, whether new, fine-tuned or resumed."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import numpy as np

from nextok.checkpoints.checkpoint import Checkpoint
from nextok.checkpoints.hub import fingerprint
from nextok.errors import NextokError, Option
from nextok.spec import Spec
from nextok.text.chat import frozen_time
from nextok.training import checkpointing
from nextok.training.checkpointing import TrainerState
from nextok.training.dataset import Dataset, Text, prepare
from nextok.training.device import (
    World,
    join_world,
    measure_hardware,
    require_fit,
)
from nextok.training.memory import count_parameters
from nextok.training.plan import DataSize, Plan, Planner
from nextok.training.progress import Display
from nextok.training.settings import KINDS, Job
from nextok.training.trainer import Trainer


@dataclass(frozen=True)
class Result:
    is_main: bool  # of several processes, only the first one's state is whole
    arch: str
    parameters: int
    state: TrainerState


def run(job: Job, called_at: float) -> Result:
    """Starts a new run or a fine-tuning, or resumes either."""
    with join_world(job.device, job.threads) as world, ExitStack() as stack:
        display = Display(world.is_main)
        stack.enter_context(display.showing())
        destination = world.on_main(job.destination)
        state = checkpointing.resume_state(job, destination.path) if destination.resumed else None
        base = (
            checkpointing.resumed_base(job, state, destination.path) if state else job.open_base()
        )
        arch = job.architecture(base)

        now = datetime.now().isoformat(timespec="seconds")
        started = state.started if state else world.all_gather(now)[0]

        @frozen_time(datetime.fromisoformat(started))  # a chat template may print the date
        def tokenize() -> Dataset:
            return prepare(
                stack.enter_context(destination.scratch(world.rank)),
                job.corpus,
                job.valid,
                KINDS[arch],
                tokenizer=base.tokenizer_folder if base else job.tokenizer,
                vocab_size=None if base else job.vocab_size,
                resuming=destination.resumed,
                announce=display.stage,
                languages=job.languages,
                base_generation=base.generation if base else {},
                base_folder=base.folder if base else None,
            )

        dataset = world.on_main(tokenize, each_machine=True)
        stack.callback(dataset.close)
        if len(set(world.all_gather(dataset.fingerprint))) > 1:
            raise NextokError("The machines have different text; give each the same files.")
        destination.unlink_corpus()  # which every process has mapped by now

        size = _data_size(dataset)
        if state and base:
            spec = base.spec
            state = world.on_main(partial(checkpointing.match_data, job, state, dataset))
        else:
            plan, spec = _choose_plan(job, arch, size, base, world)
            origin = None
            if base and world.is_main:
                origin = fingerprint(str(base.adapter or base.folder))
            choices = job.choices() | {"arch": arch}
            state = TrainerState(plan, choices, dataset.fingerprint, started, origin)

        parameter_count, plan = count_parameters(spec), state.plan
        if state.finished:
            longer = "a larger ", Option("minutes"), " or ", Option("steps")
            display.say(f"The run in {job.out} has finished; ", *longer, " goes on.")
        else:
            verb = "Resuming" if state.step else "Fine-tuning" if plan.fine_tuning else "Training"
            steps = "1 step" if plan.steps == 1 else f"{plan.steps or 0:,} steps"
            length = f"up to {plan.minutes:g} min" if plan.minutes else steps
            length += f", with an adapter of rank {plan.lora_rank}" * bool(plan.lora_rank)
            display.say(
                f"{verb} {arch} ({parameter_count:,} parameters, width {spec.width}, vocabulary "
                f"{spec.vocab_size:,}) on {size.tokens:,} tokens for {length}."
            )
            frozen = base.tensors.values() if base and plan.lora_rank else ()
            frozen_bytes = sum(math.prod(each.shape) * each.itemsize for each in frozen)
            recomputed = require_fit(spec, plan, world, size.longest, frozen_bytes)
            Trainer(
                spec, state, dataset, base, destination, world, display, called_at, recomputed
            ).train()
        return Result(world.is_main, arch, parameter_count, state)


def _choose_plan(
    job: Job, arch: str, size: DataSize, base: Checkpoint | None, world: World
) -> tuple[Plan, Spec]:
    """By default a run of so many steps gives the same on any CPU, but for rounding. An adapter's
    frozen weights are multiplied as they are stored."""
    settings, timed = job.settings, not job.settings.steps
    is_narrow = base and any(each.dtype == "bfloat16" for each in base.tensors.values())
    wants_bf16 = is_narrow if settings.lora_rank else timed
    precision = settings.precision or ("bf16" if wants_bf16 else None)
    hardware = world.on_main(partial(measure_hardware, world, timed, precision))
    return Planner(arch, settings, size, hardware, base.spec if base else None, precision).choose()


def _data_size(dataset: Dataset) -> DataSize:
    if isinstance(dataset.train, Text):
        return DataSize(dataset.tokenizer.size, len(dataset.train.tokens))
    lengths = dataset.train.lengths
    longest = int(np.percentile(lengths.max(1), 99))
    return DataSize(dataset.tokenizer.size, int(lengths[:, 1].sum()), len(lengths), longest)

"""A network with its optimiser: one step of training, and one evaluation."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nextok.checkpoints.checkpoint import Checkpoint
from nextok.engines.protocol import Floats
from nextok.engines.pytorch import gpu
from nextok.engines.pytorch.network import build, load_weights, parameters
from nextok.engines.pytorch.recurrent import Recurrent
from nextok.spec import Spec
from nextok.training.neural.batches import UNSCORED, Batch
from nextok.training.neural.launcher import Launcher, on_device
from nextok.training.neural.loss import Objective
from nextok.training.neural.optimiser import Optimiser
from nextok.training.neural.plan import Plan
from nextok.training.neural.scales import initialise, paced_scales
from nextok.training.neural.shortlist import Shortlist, draw_shortlist
from nextok.training.neural.team import Team


class Learner:
    """A step is `_add_gradients` for each part of its batch, and then `_update`.

    On a GPU these two are captured as graphs, which skip their Python. So they take whatever varies
    from tensors, replace none, and never look at a value.
    """

    def __init__(self, spec: Spec, plan: Plan, team: Team, base: Checkpoint | None) -> None:
        self._plan, self._team = plan, team
        # A shortlist's size is new at each step, and processes exchange gradients from Python.
        self.captures = team.on_gpu and team.size == 1 and not plan.shortlist
        self._launcher = Launcher(team.device, self.captures)
        torch.default_generator.manual_seed(plan.seed)
        self._network = network = build(spec, plan.dropout)
        if base:
            load_weights(network, base.tensors)
        else:
            initialise(network, spec)
        self._objective = Objective(network.to(team.device), plan.label_smoothing, self.captures)
        self._shared = DistributedDataParallel(self._objective) if team.size > 1 else None
        self._tensors = parameters(network)
        if self.captures:
            for tensor in self._tensors.values():
                tensor.grad = torch.zeros_like(tensor)
        self._optimiser = Optimiser(self._tensors, paced_scales(spec, plan), plan, team.dtype)
        self._rate, self._target_weight, self._loss = (
            torch.zeros((), device=team.device) for _ in range(3)
        )
        # What a recurrent network carries from batch to batch. A process keeps up its own rows.
        self._carried = self._blank_state(plan.batch_size)

    def learn(self, batch: Batch, step: int, progress: float) -> Callable[[], float]:
        """Starts a step. The result waits for it, and gives the mean loss before it.

        If that is not finite, the weights are spoilt and must not be saved.
        """
        plan, team, scored = self._plan, self._team, batch.scored
        self._rate.fill_(self._optimiser.rate_at(progress))
        self._target_weight.fill_(team.size / scored)  # processes' gradients are averaged
        self._loss.zero_()
        shortlist = None
        if plan.shortlist:
            self._seed(step)
            targets = batch.targets[batch.targets != UNSCORED].to(team.device)
            shortlist = draw_shortlist(len(self._network.tokens), plan.shortlist, targets)
        add_gradients = partial(self._add_gradients, shortlist)
        parts = self._own_parts(len(batch.inputs))
        for rows in parts:
            lanes = None if self._carried is None else torch.arange(rows.start, rows.stop)
            self._seed(step, rows.stop)
            with self._shared.no_sync() if self._shared and rows != parts[-1] else nullcontext():
                self._launcher.run("gradients", add_gradients, lanes, *batch.part(rows))
        self._launcher.run("update", self._update)
        total = team.sum(self._loss)
        if team.on_gpu:
            download = gpu.Download(total)
            return lambda: download.wait().item() / scored
        loss = total.item() / scored
        return lambda: loss

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> tuple[float, int]:
        """The mean loss without dropout or smoothing, and how many targets it is over."""
        self._objective.eval()
        total, scored, state = self._loss.new_zeros((), dtype=torch.float64), 0, None
        pieces = self._team.size * self._plan.accumulate
        for batch in batches:
            scored += batch.scored
            lanes = batch.remembers is not None  # which go on from batch to batch, so stay whole
            size = len(batch.inputs) if lanes else -(-len(batch.inputs) // pieces)
            for start in range(0, len(batch.inputs), size):
                rows = slice(start, start + size)
                part = Batch._make(on_device(batch.part(rows), self._team.device))
                if state is None or not lanes:
                    state = self._blank_state(len(part.inputs))
                with self._mixed_precision():
                    _, plain, state = self._objective(part, state)
                total += plain
        self._objective.train()
        return total.item() / scored, scored

    def weights(self) -> dict[str, Floats]:
        return {
            name: tensor.detach().to("cpu", copy=True).numpy()
            for name, tensor in self._tensors.items()
        }

    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on. Every process must call this."""
        state = {**self._tensors, **self._optimiser.state}
        if self._carried is not None:
            own = torch.zeros_like(self._carried)
            for rows in self._own_parts(len(own)):
                own[rows] = self._carried[rows]
            state["carried"] = self._team.sum(own)
        return state

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        carried = {} if self._carried is None else {"carried": self._carried}
        for name, tensor in {**self._tensors, **self._optimiser.state, **carried}.items():
            tensor.copy_(state[name].view_as(tensor))

    def _add_gradients(self, shortlist: Shortlist | None, lanes: Tensor, *tensors: Any) -> None:
        part, state = Batch(*tensors), None
        if self._carried is not None:
            remembers = 0 if part.remembers is None else part.remembers[:, None, None, None]
            state = self._carried[lanes] * remembers
        with self._mixed_precision():
            smoothed, plain, state = (self._shared or self._objective)(part, state, shortlist)
        (smoothed * self._target_weight).backward()
        self._loss += plain
        if self._carried is not None:
            self._carried.index_copy_(0, lanes, state)

    def _update(self) -> None:
        norm = torch.nn.utils.clip_grad_norm_(
            self._tensors.values(), self._plan.clip or math.inf, foreach=True
        )
        self._loss += 0 * norm  # NaN, unless the gradient is finite
        self._optimiser.step(self._rate)
        self._optimiser.forget_gradients(in_place=self.captures)

    def _own_parts(self, rows: int) -> list[slice]:
        team = self._team
        bounds = np.linspace(0, rows, team.size * self._plan.accumulate + 1).astype(int).tolist()
        return [slice(*pair) for pair in pairwise(bounds)][team.rank :: team.size]

    def _blank_state(self, rows: int) -> Tensor | None:
        return self._network.blank_state(rows) if isinstance(self._network, Recurrent) else None

    def _seed(self, step: int, row: int = 0) -> None:
        """A graph reads the generator's seed each time that it is launched."""
        seed = int(np.random.SeedSequence([self._plan.seed, step, row]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self._team.on_gpu:
            torch.cuda.manual_seed(seed)

    def _mixed_precision(self) -> torch.autocast:
        device, mixed = self._team.device.type, self._team.dtype != torch.float32
        # A cached cast would not be part of a graph.
        return torch.autocast(device, torch.bfloat16, mixed, cache_enabled=False)

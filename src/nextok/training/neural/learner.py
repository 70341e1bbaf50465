"""A network with its optimiser: one step of training, and one evaluation."""

import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nextok.checkpoints.checkpoint import Checkpoint
from nextok.engines.protocol import Floats
from nextok.engines.pytorch.network import build, load_weights, parameters
from nextok.engines.pytorch.recurrent import Recurrent
from nextok.spec import Spec
from nextok.training.neural.batches import UNSCORED, Batch
from nextok.training.neural.loss import Objective
from nextok.training.neural.optimiser import Optimiser
from nextok.training.neural.plan import Plan
from nextok.training.neural.scales import initialise, paced_scales
from nextok.training.neural.shortlist import draw_shortlist
from nextok.training.neural.team import Team


class Learner:
    def __init__(self, spec: Spec, plan: Plan, team: Team, base: Checkpoint | None) -> None:
        self._plan, self._team = plan, team
        torch.default_generator.manual_seed(plan.seed)
        self._network = network = build(spec, plan.dropout)
        if base:
            load_weights(network, base.tensors)
        else:
            initialise(network, spec)
        self._objective = Objective(network.to(team.device), plan.label_smoothing)
        self._shared = DistributedDataParallel(self._objective) if team.size > 1 else None
        self._tensors = parameters(network)
        self._optimiser = Optimiser(self._tensors, paced_scales(spec, plan), plan)
        # What a recurrent network carries from batch to batch. Other processes' rows are zero.
        self._carried = self._blank_state(plan.batch_size)

    def learn(self, batch: Batch, step: int, progress: float) -> float:
        """The mean loss before the step. If that or its gradient is not finite, NaN and no step."""
        plan, team = self._plan, self._team
        self._objective.train()
        total, scored = torch.zeros((), device=team.device), batch.scored
        carried = self._blank_state(plan.batch_size)
        bounds = np.linspace(0, len(batch.inputs), team.size * plan.accumulate + 1).astype(int)
        parts = [slice(*pair) for pair in pairwise(bounds)][team.rank :: team.size]
        shortlist = None
        if plan.shortlist:
            self._seed(step)
            targets = batch.targets[batch.targets != UNSCORED].to(team.device)
            shortlist = draw_shortlist(len(self._network.tokens), plan.shortlist, targets)
        for rows in parts:
            part, state = batch.part(rows, team.device), None
            if self._carried is not None:
                remembers = 0 if part.remembers is None else part.remembers[:, None, None, None]
                state = self._carried[rows] * remembers
            self._seed(step, rows.stop)
            with self._shared.no_sync() if self._shared and rows != parts[-1] else nullcontext():
                with self._mixed_precision():
                    smoothed, plain, state = (self._shared or self._objective)(
                        part, state, shortlist
                    )
                # Every target of the batch weighs the same. Processes' gradients are averaged.
                (smoothed * (team.size / scored)).backward()
            total += plain
            if carried is not None:
                carried[rows] = state
        self._carried = carried
        norm = torch.nn.utils.clip_grad_norm_(
            self._tensors.values(), plan.clip or math.inf, foreach=True
        )
        loss = team.sum(total).item() / scored
        if not math.isfinite(loss + norm.item()):
            return math.nan
        self._optimiser.step(progress)
        return loss

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> tuple[float, int]:
        """The mean loss without dropout or smoothing, and how many targets it is over."""
        self._objective.eval()
        total, scored, state = 0.0, 0, None
        pieces = self._team.size * self._plan.accumulate
        for batch in batches:
            scored += batch.scored
            lanes = batch.remembers is not None  # which go on from batch to batch, so stay whole
            size = len(batch.inputs) if lanes else -(-len(batch.inputs) // pieces)
            for start in range(0, len(batch.inputs), size):
                part = batch.part(slice(start, start + size), self._team.device)
                if state is None or not lanes:
                    state = self._blank_state(len(part.inputs))
                with self._mixed_precision():
                    _, plain, state = self._objective(part, state)
                total += plain.item()
        return total / scored, scored

    def weights(self) -> dict[str, Floats]:
        return {
            name: tensor.detach().to("cpu", copy=True).numpy()
            for name, tensor in self._tensors.items()
        }

    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on. Every process must call this."""
        state = {**self._tensors, **self._optimiser.state}
        if self._carried is not None:
            state["carried"] = self._team.sum(self._carried)
        return state

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        carried = {} if self._carried is None else {"carried": self._carried}
        for name, tensor in {**self._tensors, **self._optimiser.state, **carried}.items():
            tensor.copy_(state[name].view_as(tensor))

    def _blank_state(self, rows: int) -> Tensor | None:
        return self._network.blank_state(rows) if isinstance(self._network, Recurrent) else None

    def _seed(self, step: int, row: int = 0) -> None:
        seed = int(np.random.SeedSequence([self._plan.seed, step, row]).generate_state(1)[0])
        on_gpu = self._team.device.type == "cuda"
        (torch.cuda.manual_seed if on_gpu else torch.default_generator.manual_seed)(seed)

    def _mixed_precision(self) -> torch.autocast:
        device = self._team.device.type
        enabled = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        # Under autocast, cuDNN's recurrent cells may use float16, in which gradients underflow.
        return torch.autocast(device, torch.bfloat16, enabled and self._carried is None)

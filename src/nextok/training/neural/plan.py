"""Every size and rate of a run: the user's where given, and else what suits the data and time.

The constants were chosen on validation text, with short runs on two CPU cores. Those for a GPU are
estimates.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from nextok.errors import NextokError
from nextok.spec import Recurrent, Spec
from nextok.training.neural.costs import (
    Means,
    activation_bytes,
    activation_room,
    hidden_parameters,
    tokens_a_second,
)
from nextok.training.neural.shapes import Sizes, make_spec
from nextok.training.settings import DEFAULT_MINUTES, Settings

# (layers, width), from small to large
_TRANSFORMERS = [
    (2, 64), (2, 96), (2, 128), (3, 128), (3, 192), (4, 192), (4, 256), (6, 256), (6, 384),
    (8, 512), (12, 768),
]  # fmt: skip
_RECURRENT = [(1, 64), (1, 128), (1, 192), (1, 256), (1, 384), (2, 384), (2, 512), (2, 1024)]
_CLASSIC_LAYERS = 6
_MASK_RATE = 0.25
_LEAST_TOKENS_A_PARAMETER = 5  # tokens predicted in the run, and parameters of hidden matrices
_MOST_PARAMETERS_A_TOKEN = 4  # of the corpus
_FEWEST_GPU_STEPS = 2000  # that a small corpus should give, before its batches grow to fill a GPU


@dataclass(frozen=True)
class Plan:
    """Stored in training checkpoints, under these names. The shape is in the model's config."""

    fine_tuning: bool
    minutes: float | None
    steps: int | None  # with `minutes` too, whichever comes first
    context_length: int
    batch_size: int
    accumulate: int
    optimizer: str
    learning_rate: float
    warmup: float
    weight_decay: float
    clip: float
    dropout: float
    label_smoothing: float
    mask_rate: float
    shortlist: int
    seed: int
    survey_tokens: int  # of the held-out data, in each evaluation


class Material(NamedTuple):
    """What there is to learn from."""

    vocab_size: int
    tokens: int  # the decoder's, in one epoch
    records: int = 0  # none in running text
    longest: int = 0  # of all but a few records


class _Extent(NamedTuple):
    """How much a model will read."""

    context_length: int
    batch_size: int
    most_steps: int
    steps: float  # expected
    tokens: float
    epochs: float


@dataclass(frozen=True)
class Planner:
    """With `steps` in the settings, nothing depends on the machine's speed."""

    arch: str
    settings: Settings
    material: Material
    means: Means
    base: Spec | None = None  # to fine-tune

    def choose(self) -> tuple[Plan, Spec]:
        spec = self.base or self._largest_useful_model()
        extent, settings = self._extent(spec), self.settings
        activations = activation_bytes(spec) * (self.material.longest or extent.context_length)
        rows = extent.batch_size // self.means.processes
        passes = rows * activations / activation_room(spec, self.means)
        optimizer = settings.optimizer or ("adamw" if self.base else "muon")
        chosen: dict[str, Any] = {
            "fine_tuning": bool(self.base),
            "minutes": self._minutes,
            "steps": extent.most_steps,
            "context_length": extent.context_length,
            "batch_size": extent.batch_size,
            "accumulate": max(1, min(math.ceil(passes), rows)),
            "optimizer": optimizer,
            "clip": 1.0,
            "shortlist": self._shortlist,
            "seed": 0,
            "survey_tokens": max(2048 if self.base else 8192, round(extent.tokens / 100)),
            **(self._fine_tuning_rates if self.base else self._rates)(spec, extent, optimizer),
        }
        given = settings.given()
        return Plan(**{name: given.get(name, value) for name, value in chosen.items()}), spec

    @property
    def _minutes(self) -> float | None:
        return None if self.settings.steps else self.settings.minutes or DEFAULT_MINUTES

    @property
    def _shortlist(self) -> int:
        if self.settings.shortlist is not None:
            return self.settings.shortlist
        return 0 if self.base or self.means.gpu or self.material.vocab_size < 2500 else 400

    def _largest_useful_model(self) -> Spec:
        ladder = _RECURRENT if self.arch in ("rnn", "lstm") else _TRANSFORMERS
        classic = self.settings.preset == "classic"
        chosen, *larger = (make_spec(self.arch, classic, self._sizes(*rung)) for rung in ladder)
        for spec in larger:
            tokens = self._extent(spec).tokens * (_MASK_RATE if self.arch == "bert" else 1)
            if hidden_parameters(spec) > min(
                tokens / _LEAST_TOKENS_A_PARAMETER, self.material.tokens * _MOST_PARAMETERS_A_TOKEN
            ):
                break
            chosen = spec
        return chosen

    def _sizes(self, layers: int, width: int) -> Sizes:
        settings, classic = self.settings, self.settings.preset == "classic"
        width = settings.width or width + -width % (2 * (settings.heads or 1))
        if self.material.records:
            length = 512
        else:
            length = 128 if width < 256 else 256 if width < 512 else 512
        # Tying regularises a large vocabulary's rare tokens, but in Qwen3 it only slows learning.
        many_tokens = self.arch != "gpt" and self.material.vocab_size > 1000
        tied = classic or self.arch in ("seq2seq", "bert") or many_tokens
        return Sizes(
            self.material.vocab_size,
            settings.layers or (_CLASSIC_LAYERS if classic else layers),
            width,
            settings.heads or _heads(width),
            settings.ff or width * (4 if classic else 2),
            settings.context_length or (length // 2 if self.arch == "bert" else length),
            tied if settings.tied is None else settings.tied,
        )

    def _context_length(self, spec: Spec) -> int:
        given, records = self.settings.context_length, self.material.records
        if isinstance(spec, Recurrent):
            return given or (512 if records else 32)
        if given and given > spec.context_length:
            raise NextokError(
                f"context_length must be at most the model's own, {spec.context_length:,}, not "
                f"{given:,}."
            )
        most = (1024 if records else 256) if self.base else spec.context_length
        return given or min(most, spec.context_length)

    def _extent(self, spec: Spec) -> _Extent:
        settings, material, means = self.settings, self.material, self.means
        length = self._context_length(spec)
        row = (
            material.tokens / material.records if material.records else min(length, material.tokens)
        )
        in_time = 60 * (self._minutes or 0) * tokens_a_second(spec, self._shortlist, means)

        # A small corpus has soon taught all that it can.
        epochs, fewest = (5, 30) if self.base else (120 if self.arch == "bert" else 40, 300)
        wanted = self._batch_tokens(spec, in_time, epochs * material.tokens)
        least = means.processes * (settings.accumulate or 1)
        batch_size = settings.batch_size or max(round(wanted / row), least)

        batch = batch_size * row
        most_steps = settings.steps or max(round(epochs * material.tokens / batch), fewest)
        steps = min(most_steps, in_time / batch) if self._minutes else most_steps
        tokens = steps * batch
        return _Extent(length, batch_size, most_steps, steps, tokens, tokens / material.tokens)

    def _batch_tokens(self, spec: Spec, in_time: float, in_all_epochs: float) -> float:
        # Muon's work on a matrix equals that of about four tokens for each unit of its width, so a
        # batch must hold more than that. A long run gains more from large batches than from steps.
        least, most = (512, 512) if self.base else (max(1024, 8 * spec.width), 32 * spec.width)
        if self.means.gpu:  # where a step of fewer tokens takes almost as long
            most = min(4 * most, max(least, round(in_all_epochs / _FEWEST_GPU_STEPS)))
            least *= 4
        return min(max(least, in_time / 3000), most, self.material.tokens / 4)

    def _rates(self, spec: Spec, extent: _Extent, optimizer: str) -> dict[str, float]:
        """The more often the text is repeated, and the less of it there is for each parameter, the
        more dropout and weight decay must keep the model from learning it by heart."""
        normed_first = self.arch in ("gpt", "seq2seq") and self.settings.preset != "classic"
        muon_rate = (0.03 if normed_first else 0.02) * min(1, 128 / spec.width) ** 0.5
        usual_rate = muon_rate if optimizer == "muon" else min(0.25 / spec.width, 0.006)
        rate = self.settings.learning_rate or usual_rate
        epochs = extent.epochs / (6 if self.arch == "bert" else 1)  # each has other masks
        parameters = hidden_parameters(spec) + spec.vocab_size * spec.width
        repetition = epochs * parameters / self.material.tokens
        dropout = math.log2(max(repetition / 2, 1)) * (0.035 if self.arch == "seq2seq" else 0.065)
        memory = max(extent.steps / extent.epochs, extent.steps / 10, 200)  # of a weight, in steps
        return {
            "learning_rate": round(rate, 6),
            "warmup": round(min(max(0.02, 20 / extent.steps), 0.1), 3),
            "weight_decay": round(min(epochs / 4, 1) / (rate * memory), 4),
            "dropout": round(min(dropout, 0.3), 2) if dropout > 0.03 else 0.0,
            "label_smoothing": 0.1 if self.arch == "seq2seq" else 0.0,
            "mask_rate": _MASK_RATE,
        }

    def _fine_tuning_rates(self, spec: Spec, extent: _Extent, optimizer: str) -> dict[str, float]:
        return {
            "learning_rate": round((0.5 if optimizer == "muon" else 0.1) / spec.width, 7),
            "warmup": 0.05,
            "weight_decay": 0.0,
            "dropout": 0.0,
            "label_smoothing": 0.0,
            "mask_rate": 0.15,
        }


def _heads(width: int) -> int:
    """Each of an even width, near 32 in a small model and 64 in a large one."""
    wanted = max(width / (32 if width < 256 else 64), 1)
    possible = [heads for heads in range(1, width // 2 + 1) if width % (2 * heads) == 0]
    return min(possible, key=lambda heads: abs(math.log(heads / wanted)), default=1)

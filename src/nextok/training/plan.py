"""Every size and rate of a run: the user's where given, and else what suits the data and time.

The constants were chosen on validation text, with short runs on two CPU cores. Those for a GPU are
estimates.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from nextok.checks import refuse
from nextok.spec import Recurrent, Spec, tensor_shapes
from nextok.training.architectures import make_transformer
from nextok.training.memory import activation_bytes, count_parameters
from nextok.training.settings import DEFAULT_MINUTES, Settings

# (layers, width), from small to large
_TRANSFORMERS = [
    (2, 64), (2, 96), (2, 128), (3, 128), (3, 192), (4, 192), (4, 256), (6, 256), (6, 384),
    (8, 512), (12, 768),
]  # fmt: skip
_RECURRENT = [(1, 64), (1, 128), (1, 192), (1, 256), (1, 384), (2, 384), (2, 512), (2, 1024)]
_CLASSIC_LAYERS = 6
_LORA_RATE = 15  # times that of a full fine-tuning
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
    survey_tokens: int  # of the held-out data that each evaluation scores
    lora_rank: int | None = None
    lora_alpha: float | None = None
    precision: str | None = None  # None is bfloat16 on a GPU, and float32 on a CPU


class DataSize(NamedTuple):
    """What there is to learn from."""

    vocab_size: int
    tokens: int  # the decoder's, in one epoch
    records: int = 0  # none in running text
    longest: int = 0  # of all but a few records


class Hardware(NamedTuple):
    flops: float  # a second, in large matmuls, over all processes
    processes: int = 1
    gpu_bytes: int = 0  # free on each process's GPU
    bf16: bool = False  # of those matmuls

    @property
    def gpu(self) -> bool:
        return self.gpu_bytes > 0


class _Budget(NamedTuple):
    """How much a model will be trained on."""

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
    data: DataSize
    hardware: Hardware
    base: Spec | None = None  # to fine-tune
    cpu_precision: str | None = None

    def choose(self) -> tuple[Plan, Spec]:
        spec = self.base or self._largest_useful_model()
        budget, settings = self._budget(spec), self.settings
        activations = activation_bytes(spec) * (self.data.longest or budget.context_length)
        rows = budget.batch_size // self.hardware.processes
        passes = rows * activations / _activation_room(spec, self.hardware)
        optimizer = settings.optimizer or ("adamw" if self.base else "muon")
        chosen: dict[str, Any] = {
            "fine_tuning": bool(self.base),
            "minutes": self._minutes,
            "steps": budget.most_steps,
            "context_length": budget.context_length,
            "batch_size": budget.batch_size,
            "accumulate": max(1, min(math.ceil(passes), rows)),
            "optimizer": optimizer,
            "clip": 1.0,
            "shortlist": self._shortlist,
            "precision": None if self.hardware.gpu else self.cpu_precision,
            "seed": 0,
            "survey_tokens": max(2048 if self.base else 8192, round(budget.tokens / 100)),
            **self._rates(spec, budget, optimizer),
        }
        if settings.lora_rank:
            chosen |= {"lora_rank": settings.lora_rank, "lora_alpha": 2 * settings.lora_rank}
        given = settings.given()
        return Plan(**{name: given.get(name, value) for name, value in chosen.items()}), spec

    @property
    def _minutes(self) -> float | None:
        return None if self.settings.steps else self.settings.minutes or DEFAULT_MINUTES

    @property
    def _shortlist(self) -> int:
        if self.settings.shortlist is not None:
            return self.settings.shortlist
        return 0 if self.base or self.hardware.gpu or self.data.vocab_size < 2500 else 400

    def _largest_useful_model(self) -> Spec:
        ladder = _RECURRENT if self.arch in ("rnn", "lstm") else _TRANSFORMERS
        chosen, *larger = (self._spec(layers, width) for layers, width in ladder)
        for spec in larger:
            tokens = self._budget(spec).tokens * (_MASK_RATE if self.arch == "bert" else 1)
            if _hidden_parameters(spec) > min(
                tokens / _LEAST_TOKENS_A_PARAMETER, self.data.tokens * _MOST_PARAMETERS_A_TOKEN
            ):
                break
            chosen = spec
        return chosen

    def _spec(self, layers: int, width: int) -> Spec:
        settings, classic = self.settings, self.settings.preset == "classic"
        width = settings.width or width + -width % (2 * (settings.heads or 1))
        length = 512 if self.data.records or width >= 512 else 256 if width >= 256 else 128
        # Tying regularizes a large vocabulary's rare tokens, but in Qwen3 it only slows learning.
        many_tokens = self.arch != "gpt" and self.data.vocab_size > 1000
        tied = classic or self.arch in ("seq2seq", "bert") or many_tokens
        tied = tied if settings.tied is None else settings.tied
        layers = settings.layers or (_CLASSIC_LAYERS if classic else layers)
        if self.arch in ("rnn", "lstm"):
            cell: Any = self.arch
            return Recurrent(self.data.vocab_size, width, layers, cell, tied)
        return make_transformer(
            self.arch,
            classic,
            vocab_size=self.data.vocab_size,
            layers=layers,
            width=width,
            heads=settings.heads or _heads(width),
            ff=settings.ff or width * (4 if classic else 2),
            context_length=settings.context_length or length // (2 if self.arch == "bert" else 1),
            tied=tied,
        )

    def _context_length(self, spec: Spec) -> int:
        given, records = self.settings.context_length, self.data.records
        if isinstance(spec, Recurrent):
            return given or (512 if records else 32)
        if given and given > spec.context_length:
            refuse("context_length", given, f"at most the model's own, {spec.context_length:,}")
        most = (1024 if records else 256) if self.base else spec.context_length
        return given or min(most, spec.context_length)

    def _budget(self, spec: Spec) -> _Budget:
        settings, data, hardware = self.settings, self.data, self.hardware
        length = self._context_length(spec)
        row = data.tokens / data.records if data.records else min(length, data.tokens)
        in_time = 60 * (self._minutes or 0) * _tokens_per_second(spec, self._shortlist, hardware)
        in_time *= 1.5 if settings.lora_rank else 1  # a frozen weight needs no gradient

        # A small corpus has soon taught all that it can.
        epochs, fewest = (5, 30) if self.base else (120 if self.arch == "bert" else 40, 300)
        wanted = self._batch_tokens(spec, in_time, epochs * data.tokens)
        least = hardware.processes * (settings.accumulate or 1)
        batch_size = settings.batch_size or max(round(wanted / row), least)

        batch = batch_size * row
        most_steps = settings.steps or max(round(epochs * data.tokens / batch), fewest)
        steps = min(most_steps, in_time / batch) if self._minutes else most_steps
        tokens = steps * batch
        return _Budget(length, batch_size, most_steps, steps, tokens, tokens / data.tokens)

    def _batch_tokens(self, spec: Spec, in_time: float, in_all_epochs: float) -> float:
        # Muon's work on a matrix equals that of about four tokens for each unit of its width, so a
        # batch must hold more than that. A long run gains more from large batches than from steps.
        least, most = (512, 512) if self.base else (max(1024, 8 * spec.width), 32 * spec.width)
        if self.hardware.gpu:  # where a step of fewer tokens takes almost as long
            most = min(4 * most, max(least, round(in_all_epochs / _FEWEST_GPU_STEPS)))
            least *= 4
        return min(max(least, in_time / 3000), most, self.data.tokens / 4)

    def _rates(self, spec: Spec, budget: _Budget, optimizer: str) -> dict[str, float]:
        """The more often the text is repeated, and the less of it there is for each parameter, the
        more dropout and weight decay must keep the model from learning it by heart."""
        if self.base:
            rate = round((0.5 if optimizer == "muon" else 0.1) / spec.width, 7)
            if rank := self.settings.lora_rank:  # an update is then as large at any alpha
                rate = round(
                    _LORA_RATE * 2 * rank / (self.settings.lora_alpha or 2 * rank) * rate, 7
                )
            off = dict.fromkeys(("weight_decay", "dropout", "label_smoothing"), 0.0)
            return {"learning_rate": rate, "warmup": 0.05, "mask_rate": 0.15, **off}
        normed_first = self.arch in ("gpt", "seq2seq") and self.settings.preset != "classic"
        muon_rate = 0.045 if isinstance(spec, Recurrent) else 0.03 if normed_first else 0.02
        muon_rate *= min(1, 128 / spec.width) ** 0.5
        usual_rate = muon_rate if optimizer == "muon" else min(0.25 / spec.width, 0.006)
        rate = self.settings.learning_rate or usual_rate
        epochs = budget.epochs / (6 if self.arch == "bert" else 1)  # each has other masks
        parameters = _hidden_parameters(spec) + spec.vocab_size * spec.width
        repetition = epochs * parameters / self.data.tokens
        per_doubling = 0.035 if self.arch in ("seq2seq", "rnn") else 0.065
        dropout = math.log2(max(repetition / 2, 1)) * per_doubling
        memory = max(budget.steps / budget.epochs, budget.steps / 10, 200)  # of a weight, in steps
        return {
            "learning_rate": round(rate, 6),
            "warmup": round(min(max(0.02, 20 / budget.steps), 0.1), 3),
            "weight_decay": round(min(epochs / 4, 1) / (rate * memory), 4),
            "dropout": round(min(dropout, 0.3), 2) if dropout > 0.03 else 0.0,
            "label_smoothing": 0.1 if self.arch == "seq2seq" else 0.0,
            "mask_rate": _MASK_RATE,
        }


def _heads(width: int) -> int:
    """Each of an even width, near 32 in a small model and 64 in a large one."""
    wanted = max(width / (32 if width < 256 else 64), 1)
    possible = [heads for heads in range(1, width // 2 + 1) if width % (2 * heads) == 0]
    return min(possible, key=lambda heads: abs(math.log(heads / wanted)), default=1)


# Estimates of the time and memory that training takes.


def _hidden_parameters(spec: Spec) -> int:
    return sum(
        math.prod(shape)
        for name, shape in tensor_shapes(spec)
        if name.endswith(".weight") and name != "head.weight"
    )


def _tokens_per_second(spec: Spec, shortlist: int, hardware: Hardware) -> float:
    """A weight costs a token two operations forwards and four backwards."""
    logits: float = spec.vocab_size
    if 0 < shortlist < logits:
        logits = shortlist * (1 + math.log(logits / shortlist))
    # All that is not a matmul costs about as much as so much more width would.
    efficiency = spec.width / (
        spec.width + (2048 if hardware.gpu else 320 if hardware.bf16 else 160)
    )
    return hardware.flops * efficiency / (6 * (_hidden_parameters(spec) + logits * spec.width))


def saving_seconds(parameters: int) -> float:
    """A guess: the picture and the sample, then three or four copies of the weights to a disk."""
    return 0.3 + 14 * parameters / 1e9


def _activation_room(spec: Spec, hardware: Hardware) -> float:
    """The bytes of activations that one process may hold at once."""
    if not hardware.gpu:
        return 2 << 30
    # A weight has a gradient, two moments and a narrow copy. Of the rest, the graphs hold a padded
    # batch's activations while the first batch of another shape needs its own.
    return max(hardware.gpu_bytes - 18 * count_parameters(spec), hardware.gpu_bytes / 16) / 4

"""What a user may set, declared once for Python, the command line and TOML files, and the checked
request to train a model. Nothing here imports PyTorch."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nextok.checkpoints.checkpoint import Checkpoint, open_checkpoint
from nextok.checkpoints.hub import ARPA_ENDINGS, locate, names_gguf, ngram_path
from nextok.checks import Check, flag, integer, number, optional, refuse, suggestion
from nextok.decoding.params import checked
from nextok.errors import NextokError, Option, notices
from nextok.files.reading import read_text
from nextok.spec import Recurrent
from nextok.text.languages import OPTIONS as LANGUAGE_OPTIONS
from nextok.text.tokenizers.trained import TokenizerKind, checked_choices
from nextok.threads import MOST_THREADS
from nextok.training.corpus import Files
from nextok.training.dataset import Kind
from nextok.training.saving import Destination

DEFAULT_MINUTES = 5.0

_POSITIVE = number("a positive number", lambda value: 0 < value < 1e9)
_NOT_NEGATIVE = number("zero or a positive number", lambda value: 0 <= value < 1e9)
_SHARE = number("at least 0 and below 1", lambda value: 0 <= value < 1)
_SIZE = integer(1, 1 << 20)


def one_of(names: Sequence[str]) -> Check[str]:
    def check(name: str, value: object) -> str:
        if not isinstance(value, str) or value not in names:
            refuse(name, value, f"{', '.join(names[:-1])} or {names[-1]}")
        return value

    return check


def _setting(group: str, check: Check[Any], help: str) -> Any:
    return field(default=None, metadata={"group": group, "check": check, "help": help})


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to `plan`."""

    minutes: float | None = _setting("length", _POSITIVE, "finish in this time (default: 5)")
    steps: int | None = _setting("length", integer(1), "take this many steps: a repeatable run")

    preset: str | None = _setting(
        "shape", one_of(("modern", "classic")), "modern, or classic: the textbook Transformer"
    )
    layers: int | None = _setting("shape", integer(1, 1000), "of each stack")
    width: int | None = _setting("shape", _SIZE, "of the embeddings and hidden vectors")
    heads: int | None = _setting("shape", _SIZE, "of attention")
    ff: int | None = _setting("shape", _SIZE, "the feed-forward width")
    context_length: int | None = _setting("shape", _SIZE, "tokens in a training sequence")
    tied: bool | None = _setting("shape", flag, "use the embeddings as the head's weight")

    lora_rank: int | None = _setting(
        "adapter", integer(1, 1024), "freeze the model, and train a LoRA adapter of this rank"
    )
    lora_alpha: float | None = _setting(
        "adapter", _POSITIVE, "the adapter counts alpha / rank times (default: twice the rank)"
    )

    batch_size: int | None = _setting("rates", _SIZE, "sequences a step, over all processes")
    accumulate: int | None = _setting("rates", _SIZE, "split each batch so many ways, for memory")
    optimizer: str | None = _setting("rates", one_of(("muon", "adamw")), "muon or adamw")
    learning_rate: float | None = _setting("rates", _POSITIVE, "the peak rate of the matrices")
    warmup: float | None = _setting("rates", _SHARE, "the share of the run in which the rate rises")
    weight_decay: float | None = _setting("rates", _NOT_NEGATIVE, "times the rate, each step")
    clip: float | None = _setting("rates", _NOT_NEGATIVE, "the largest gradient norm; 0 for none")
    dropout: float | None = _setting("rates", _SHARE, "the share of units dropped")
    label_smoothing: float | None = _setting("rates", _SHARE, "the share spread over all tokens")
    mask_rate: float | None = _setting(
        "rates",
        number("above 0 and below 1", lambda value: 0 < value < 1),
        "the share of tokens that BERT predicts",
    )
    shortlist: int | None = _setting(
        "rates",
        integer(0, 1 << 20),
        "sampled softmax always has the commonest N tokens; 0 is exact",
    )
    precision: str | None = _setting(
        "rates", one_of(("bf16", "full")), "of matmuls: bf16, where the processor has it, or full"
    )
    seed: int | None = _setting("rates", integer(0, 2**63 - 1), "of everything random (default: 0)")

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


DECLARATIONS = {each.name: each for each in fields(Settings)}
CHECKS = {each.name: each.metadata["check"] for each in fields(Settings)}

KINDS: dict[str, Kind] = {
    "gpt": "decoder",
    "rnn": "decoder",
    "lstm": "decoder",
    "seq2seq": "encoder-decoder",
    "bert": "masked",
}
_NGRAM = Option("arch", "ngram")
_SHARED = "tokenizer", "vocab_size", "valid", "column", "encoding", "threads", "overwrite"
_NGRAM_OPTIONS = *_SHARED, "order", "smoothing", "add_k", "prune"
_NEURAL_OPTIONS = (
    *_SHARED, *DECLARATIONS, "target", "valid_target", "target_column", "from_model", "resume",
    "device", *LANGUAGE_OPTIONS,
)  # fmt: skip


def gather_settings(
    out: object, arch: object, config: object, settings: Mapping[str, Any]
) -> tuple[str, str | None, dict[str, Any]]:
    """The path, the architecture and the settings, of which none is None or of another kind's."""
    if not isinstance(out, str | os.PathLike) or not (path := os.fsdecode(out)) or path == "-":
        refuse("out", out, "the path of a new folder or ARPA file")
    given = {name: value for name, value in {**settings, "arch": arch}.items() if value is not None}
    stored = _read_config(config)
    if given.keys() & (lengths := {"minutes", "steps"}):
        stored = {name: value for name, value in stored.items() if name not in lengths}
    given = stored | given
    chosen = optional(one_of(("ngram", *KINDS)), "arch", given.pop("arch", None))
    own = _NGRAM_OPTIONS if chosen == "ngram" else _NEURAL_OPTIONS
    for name in given:
        if name in own:
            continue
        if name in _NEURAL_OPTIONS:
            raise NextokError("An n-gram model has no setting ", Option(name), "; leave it out.")
        if name in _NGRAM_OPTIONS:
            choice = "; pass ", _NGRAM, ", or leave it out."
            raise NextokError("Only an n-gram model has the setting ", Option(name), *choice)
        remedy = suggestion(name, own) or "leave it out."
        raise NextokError(f"Training has no setting {name}; {remedy}")
    return path, chosen, given


def _read_config(path: object) -> dict[str, Any]:
    if path is None:
        return {}
    if not isinstance(path, str | os.PathLike):
        refuse("config", path, "the path of a TOML file")
    text = read_text(path, encoding=False)
    try:
        stored = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise NextokError(
            f"{path} is not TOML ({error}); write lines like `width = 128`."
        ) from None
    keys: dict[str, str] = {}
    for key in stored:
        name = "from_model" if key == "from" else key.replace("-", "_")
        if keys.setdefault(name, key) != key:
            raise NextokError(f"{path} sets both {keys[name]} and {key}; leave one of them out.")
    return {name: stored[key] for name, key in keys.items()}


@dataclass(frozen=True)
class Job:
    out: str
    arch: str | None
    corpus: Files
    valid: Files | None
    tokenizer: TokenizerKind | None
    vocab_size: int | None
    from_model: str | None
    resume: bool
    overwrite: bool
    device: str
    threads: int | None
    settings: Settings
    languages: Mapping[str, str]  # those of `source_lang` and `target_lang` that were given

    @property
    def is_arpa(self) -> bool:
        return self.out.lower().endswith(ARPA_ENDINGS)

    @property
    def inputs(self) -> list[str]:
        return self.corpus.all_paths + (self.valid.all_paths if self.valid else [])

    def choices(self) -> dict[str, Any]:
        """What the user has said about the model."""
        shape = {
            name: value
            for name, value in self.settings.given().items()
            if DECLARATIONS[name].metadata["group"] == "shape"
        }
        named = {"arch": self.arch, "from": self.from_model, "tokenizer": self.tokenizer}
        every = named | {"vocab_size": self.vocab_size} | shape
        return {name: value for name, value in every.items() if value is not None}

    def destination(self) -> Destination:
        if self.from_model and not self.resume:  # or else it names the run
            self._spare(Path(os.path.expanduser(self.from_model)))  # noqa: PTH111
        destination = Destination(self.out, not self.is_arpa, self.overwrite, self.resume)
        destination.refuse_inputs(self.inputs)
        if self.resume and not destination.resumed:
            notices.warning("There is no run to resume in %s, so a new one starts.", self.out)
        return destination

    def _spare(self, model: Path) -> None:
        with suppress(OSError, ValueError):  # one of the two is not there
            if model.samefile(os.path.expanduser(self.out)):  # noqa: PTH111
                raise NextokError(
                    f"{self.out} is the model to start from; save into another folder."
                )

    def open_base(self) -> Checkpoint | None:
        """For a new run. One that resumes has its own settings."""
        given = self.settings.given() | {"from_model": self.from_model}
        for name, needed in ("lora_alpha", "lora_rank"), ("lora_rank", "from_model"):
            if given.get(name) and not given.get(needed):
                remedy = "; give both, or neither."
                raise NextokError(Option(name), " needs ", Option(needed), remedy)
        if self.from_model is None:
            return None
        if ngram_path(self.from_model):
            raise NextokError("An n-gram model cannot be fine-tuned; train one on all the text.")
        if names_gguf(self.from_model):
            raise NextokError("A GGUF file cannot be fine-tuned; name the model it was made from.")
        base = open_checkpoint(locate(self.from_model, None))
        self._spare(base.folder)  # which may lie beneath an adapter
        if self.settings.lora_rank and isinstance(base.spec, Recurrent):
            raise _needless("lora_rank", "An adapter is for a Transformer")
        if self.settings.lora_rank and base.adapter:
            raise NextokError(
                f"{self.from_model} is an adapter, and another cannot go on top; merge it with "
                "`nextok export` first, or go on with its run with ",
                Option("resume", True),
                ".",
            )
        return base

    def architecture(self, base: Checkpoint | None) -> str:
        """The one to train, once the settings are known to suit it."""
        default = "seq2seq" if self.corpus.targets or self.corpus.target_column else "gpt"
        arch = _architecture_of(base) if base else self.arch or default
        if self.arch not in (None, arch):
            raise _needless("arch", f"The model to go on from is {arch}, not {self.arch}")
        if arch in ("rnn", "lstm") and (self.settings.heads or self.settings.ff):
            name = "heads" if self.settings.heads else "ff"
            raise _needless(name, f"An {arch.upper()} has no attention or feed-forward")
        if arch != "bert" and self.settings.mask_rate:
            raise _needless("mask_rate", "Only BERT learns from masks")
        if self.settings.preset == "classic" and arch not in ("gpt", "seq2seq"):
            raise _needless("preset", f"The classic preset is for gpt and seq2seq, not {arch}")
        return arch


def checked_job(corpus: object, out: str, arch: str | None, given: Mapping[str, object]) -> Job:
    base = given.get("from_model")
    if not isinstance(base, str | os.PathLike | None):
        refuse("from_model", base, "a name on the Hub, or the path of a folder")
    job = Job(
        out,
        arch,
        *checked_files(corpus, given),
        *checked_choices(given.get("tokenizer"), given.get("vocab_size")),
        None if base is None else os.fsdecode(base),
        flag("resume", given.get("resume", False)),
        flag("overwrite", given.get("overwrite", False)),
        one_of(("cpu", "cuda"))("device", given.get("device", "cpu")),
        optional(integer(1, MOST_THREADS), "threads", given.get("threads")),
        Settings(**{name: optional(CHECKS[name], name, given.get(name)) for name in CHECKS}),
        checked({name: given.get(name) for name in LANGUAGE_OPTIONS}),
    )
    for one, other in ("minutes", "steps"), ("resume", "overwrite"):
        if given.get(one) and given.get(other):
            raise NextokError(Option(one), " cannot go with ", Option(other), "; choose one.")
    if fixed := job.from_model and job.choices().keys() - {"arch", "from", "context_length"}:
        raise _needless(min(fixed), "A fine-tuned model keeps its shape and tokenizer")
    if job.inputs.count("-") > 1:
        raise NextokError("Standard input can be read only once; put the other text in a file.")
    if Path(job.out).suffix.lower() == ".gguf" and not (job.resume and Path(job.out).is_dir()):
        raise NextokError(
            f"Training saves a folder, not a GGUF file such as {out}; name a folder, and convert "
            "it afterwards with `nextok export`."
        )
    if arch == "ngram":
        return job
    if job.is_arpa:
        raise NextokError(f"Only an n-gram model can be saved as {out}; pass ", _NGRAM, ".")
    for package in "torch", "sacrebleu", "matplotlib":
        if not find_spec(package):
            raise NextokError(
                f"Training a neural model needs {package}; install nextok's train extra, with "
                '`pip install ".[train]"` in its folder (nextok[train]), or use ',
                _NGRAM,
                ".",
            )
    return job


def checked_files(corpus: object, given: Mapping[str, object]) -> tuple[Files, Files | None]:
    """The files to train on, and those that are held out."""
    paths = _paths("The corpus", corpus)
    target, valid, valid_target = (
        optional(_paths, name, given.get(name)) for name in ("target", "valid", "valid_target")
    )
    column, target_column, encoding = (
        optional(_name, name, given.get(name)) for name in ("column", "target_column", "encoding")
    )
    files, option = Files(paths, target, column, target_column, encoding), Option("valid_target")
    if valid:
        return files, files._replace(paths=valid, targets=valid_target, target_option=option)
    if valid_target:
        raise NextokError(option, " has no sources; name their file with ", Option("valid"), ".")
    return files, None


def _architecture_of(base: Checkpoint) -> str:
    spec = base.spec
    if isinstance(spec, Recurrent):
        return spec.cell
    if not spec.head:
        raise NextokError(
            f"{base.folder} has no head that predicts tokens; choose a model with one."
        )
    return "bert" if not spec.decoder else "seq2seq" if spec.encoder else "gpt"


def _needless(option: str, reason: str) -> NextokError:
    return NextokError(f"{reason}; leave ", Option(option), " out.")


def _name(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, value, "a name")
    return value


def _paths(name: str, value: object) -> list[str]:
    paths: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        refuse(name, value, "the path of a text file, or a list of such paths")
    return [os.path.expanduser(path) for path in paths]  # noqa: PTH111 (Path's may raise)

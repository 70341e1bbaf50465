"""A checked request to train a neural model. Nothing here needs PyTorch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nextok.checkpoints.checkpoint import Checkpoint, open_checkpoint
from nextok.checkpoints.hub import ARPA_ENDINGS, locate, ngram_path
from nextok.checks import flag, integer, optional, refuse
from nextok.errors import NextokError, notices
from nextok.spec import Recurrent
from nextok.text.tokenizers.trained import TokenizerKind, checked_choices
from nextok.threads import MOST_THREADS
from nextok.training.corpus import checked_paths
from nextok.training.dataset import Kind
from nextok.training.saving import Destination
from nextok.training.settings import DECLARATIONS, Settings, checked_settings, one_of

KINDS: dict[str, Kind] = {
    "gpt": "decoder",
    "rnn": "decoder",
    "lstm": "decoder",
    "seq2seq": "encoder-decoder",
    "bert": "masked",
}
_FILES, _NAMES = ("target", "valid", "valid_target"), ("column", "target_column", "encoding")
OPTIONS = (
    *DECLARATIONS, *_FILES, *_NAMES, "tokenizer", "vocab_size", "from_model", "resume",
    "overwrite", "device", "threads",
)  # fmt: skip


@dataclass(frozen=True)
class Job:
    out: str
    arch: str | None
    files: dict[str, Any]  # for `prepare`
    tokenizer: TokenizerKind | None
    vocab_size: int | None
    from_model: str | None
    resume: bool
    overwrite: bool
    device: str
    threads: int | None
    settings: Settings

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
        destination = Destination(self.out, True, self.overwrite, self.resume)
        if self.resume and not destination.resumed:
            notices.warning("There is no run to resume in %s, so a new one starts.", self.out)
        base = Path(os.path.expanduser(self.from_model or "")).resolve()  # noqa: PTH111
        if self.from_model and base == destination.path and not destination.resumed:
            raise NextokError(f"{self.out} is the model to start from; save into another folder.")
        return destination


def checked_job(corpus: object, out: str, arch: str | None, given: Mapping[str, object]) -> Job:
    if out.lower().endswith(ARPA_ENDINGS):
        raise NextokError(f"Only an n-gram model can be saved as {out}; pass --arch ngram.")
    files: dict[str, Any] = {"corpus": checked_paths("The corpus", corpus)}
    files |= {name: optional(checked_paths, name, given.get(name)) for name in _FILES}
    files |= {name: optional(_name, name, given.get(name)) for name in _NAMES}
    base = given.get("from_model")
    if not isinstance(base, str | os.PathLike | None):
        refuse("from_model", base, "a name on the Hub, or the path of a folder")
    job = Job(
        out,
        arch,
        files,
        *checked_choices(given.get("tokenizer"), given.get("vocab_size")),
        None if base is None else os.fsdecode(base),
        flag("resume", given.get("resume", False)),
        flag("overwrite", given.get("overwrite", False)),
        one_of(("cpu", "cuda"))("device", given.get("device", "cpu")),
        optional(integer(1, MOST_THREADS), "threads", given.get("threads")),
        checked_settings({name: given.get(name) for name in DECLARATIONS}),
    )
    if job.resume and job.overwrite:
        raise NextokError("A run is either resumed or overwritten; choose one.")
    if fixed := job.from_model and job.choices().keys() - {"arch", "from", "context_length"}:
        raise NextokError(
            f"A fine-tuned model keeps its shape and tokenizer; leave {min(fixed)} out."
        )
    for package in "torch", "sacrebleu", "matplotlib":
        if not find_spec(package):
            raise NextokError(
                f"Training a neural model needs {package}; install nextok's train extra, with "
                "`pip install '.[train]'` in its folder (nextok[train]), or use --arch ngram."
            )
    return job


def open_base(job: Job) -> Checkpoint | None:
    if job.from_model is None:
        return None
    if ngram_path(job.from_model):
        raise NextokError("An n-gram model cannot be fine-tuned; train a new one on all the text.")
    return open_checkpoint(locate(job.from_model, None))


def architecture(job: Job, base: Checkpoint | None) -> str:
    """The one to train, once the settings are known to suit it."""
    has_targets = job.files["target"] or job.files["target_column"]
    arch = _architecture_of(base) if base else job.arch or ("seq2seq" if has_targets else "gpt")
    if job.arch not in (None, arch):
        raise NextokError(f"The model to go on from is {arch}, not {job.arch}; leave arch out.")
    if arch in ("rnn", "lstm"):
        job.settings.refuse(("heads", "ff"), f"An {arch.upper()} has no attention or feed-forward")
    if arch != "bert":
        job.settings.refuse(("mask_rate",), "Only BERT learns from masks")
    if job.settings.preset == "classic" and arch not in ("gpt", "seq2seq"):
        raise NextokError(f"The classic preset is for gpt and seq2seq, not {arch}; leave it out.")
    return arch


def _architecture_of(base: Checkpoint) -> str:
    spec = base.spec
    if isinstance(spec, Recurrent):
        return spec.cell
    if not spec.head:
        raise NextokError(
            f"{base.folder} has no head that predicts tokens; choose a model with one."
        )
    return "bert" if not spec.decoder else "seq2seq" if spec.encoder else "gpt"


def _name(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, value, "a name")
    return value

"""`nextok.train`: gathers the settings, and hands them to the trainer for the architecture."""

import os
import tomllib
from collections.abc import Collection, Mapping, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from nextok.checks import optional, refuse, suggestion
from nextok.errors import NextokError, Option, notices
from nextok.files.reading import StrPath, read_text
from nextok.loading import load
from nextok.model import Model
from nextok.training import ngram
from nextok.training.settings import KINDS, OPTIONS, checked_job, one_of

if TYPE_CHECKING:
    from nextok.training.trainer import Result

ARCHITECTURES = ("ngram", *KINDS)


def train(
    corpus: StrPath | Sequence[StrPath],
    *,
    out: StrPath,
    arch: str | None = None,
    config: StrPath | None = None,
    **settings: Any,
) -> Model:
    """Train a model on files, save it at `out`, and return it on the device that trained it.

    `arch` is "gpt" (the default), "rnn", "lstm", "seq2seq", "bert" or "ngram". The settings are the
    flags of `nextok train`, such as `minutes=2`, `valid="held-out.txt"` or `from_model="gpt2"`,
    and prevail over those in `config`, a TOML file. See docs/training.md and docs/ngram.md.
    """
    path, arch, settings = gather_settings(out, arch, config, settings)
    if arch == "ngram":
        estimated = ngram.train_ngram(corpus, path, settings)
        if estimated.valid:
            notices.warning("%s", ngram.held_out_summary(estimated.valid))
        return Model(estimated.runtime)
    result = train_neural(corpus, path, arch, settings)
    folder = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    if settings.get("device") == "cuda" and result.is_main:  # the others would crowd its GPU
        try:
            return load(folder, device="cuda")
        except NextokError as error:  # training needs no Triton, for one
            notices.warning("The trained model is loaded on the CPU. %s", error)
    return load(folder, threads=settings.get("threads"))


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
    chosen = optional(one_of(ARCHITECTURES), "arch", given.pop("arch", None))
    own, others = (ngram.OPTIONS, OPTIONS) if chosen == "ngram" else (OPTIONS, ngram.OPTIONS)
    for name in given:
        if name not in own:
            raise _misplaced(name, chosen, own, others)
    return path, chosen, given


def train_neural(
    corpus: object, out: str, arch: str | None, settings: Mapping[str, Any]
) -> "Result":
    called_at = monotonic()
    checked = checked_job(corpus, out, arch, settings)
    from nextok.training.trainer import run  # PyTorch takes seconds to import

    return run(checked, called_at)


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


def _misplaced(
    name: str, arch: str | None, own: Collection[str], others: Collection[str]
) -> NextokError:
    if name not in others:
        remedy = suggestion(name, own) or "leave it out."
        return NextokError(f"Training has no setting {name}; {remedy}")
    if arch == "ngram":
        return NextokError("An n-gram model has no setting ", Option(name), "; leave it out.")
    choice = "; pass ", Option("arch", "ngram"), ", or leave it out."
    return NextokError("Only an n-gram model has the setting ", Option(name), *choice)

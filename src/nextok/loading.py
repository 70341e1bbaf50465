"""From a name to a model."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from nextok.checkpoints.checkpoint import Checkpoint, open_checkpoint
from nextok.checkpoints.hub import locate
from nextok.checkpoints.ngram_paths import ngram_path
from nextok.checks import integer, optional, refuse
from nextok.cores import MOST_THREADS, default_threads
from nextok.engines.cpu.engine import CpuEngine
from nextok.errors import NextokError, notices
from nextok.spec import Recurrent, Spec

if TYPE_CHECKING:
    from nextok.checkpoints.ngrams import Ngrams
    from nextok.engines.recurrent.engine import RecurrentEngine
    from nextok.model import Kind, Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(
    name: str | os.PathLike[str] | None = None,
    *,
    precision: str = "full",
    threads: int | None = None,
    device: str = "cpu",
    revision: str | None = None,
    tokenizer: str | None = None,
) -> "Model":
    """Load a neural model, by its name on the Hub or from a folder, or an n-gram model.

    `precision="full"` keeps the stored weights and computes in float32; `"int8"` quantises them
    while loading. `threads` defaults to the cores that this process may use. `tokenizer` is for
    an ARPA file from another tool: `"word"`, the default, or `"char"`.
    """
    if not isinstance(name, str | os.PathLike | None):
        refuse("The model", name, "a name on the Hub, or the path of a folder or an ARPA file")
    if not isinstance(revision, str | None):
        refuse("revision", revision, "the name of a branch, tag or commit")
    if device != "cpu":
        refuse("device", device, '"cpu"')
    if precision not in ("full", "int8"):
        refuse("precision", precision, '"full" or "int8" on the CPU')
    threads = optional(integer(1, MOST_THREADS), "threads", threads)
    name = DEFAULT_MODEL if name is None else os.fspath(name)
    if not isinstance(tokenizer, str | None) or tokenizer not in (None, "word", "char", "bpe"):
        refuse("tokenizer", tokenizer, '"word" or "char"')
    if path := ngram_path(name):
        if precision != "full":
            notices.warning("%s is an n-gram model, which has only full precision.", name)
        return ngram_model(path, read_ngrams(path, revision, tokenizer))
    if tokenizer is not None:
        raise NextokError(f"Only an ARPA file takes a tokenizer, and {name} is none; leave it out.")
    return _load_checkpoint(name, precision, threads, revision)


def read_ngrams(path: Path, revision: str | None, tokenizer: str | None) -> "Ngrams":
    if revision is not None:
        raise NextokError(f"{path} is on disk, and has no revisions; leave revision out.")
    from nextok.checkpoints.arpa.reader import read_arpa
    from nextok.checkpoints.ngrams import read_folder

    try:
        ngrams = read_folder(path) if path.is_dir() else read_arpa(path, tokenizer)
    except MemoryError:
        raise NextokError(f"{path} does not fit in memory; use a pruned model.") from None
    if tokenizer not in (None, kind := ngrams.tokenizer.kind):
        raise NextokError(f"{path} has its own tokenizer, {kind}; leave {tokenizer} out.")
    return ngrams


def ngram_model(path: Path, ngrams: "Ngrams") -> "Model":
    from nextok.engines.ngram.engine import NgramEngine
    from nextok.model import Model

    name = str(path.resolve())
    reload = partial(load, name, tokenizer=ngrams.tokenizer.kind)
    engine = NgramEngine(name, ngrams.levels)
    return Model(name, reload, "n-gram", engine, ngrams.tokenizer, {"eos_token_id": []})


def _load_checkpoint(
    name: str, precision: str, threads: int | None, revision: str | None
) -> "Model":
    folder = locate(name, revision)
    checkpoint = open_checkpoint(folder)
    # A snapshot in the Hub's cache is named after its commit, which pins a pickled model.
    on_disk = Path(name).expanduser().is_dir()
    name, revision = (str(folder.resolve()), None) if on_disk else (name, folder.name)
    try:
        engine = _engine(checkpoint, precision == "int8", threads or default_threads())
        with engine.loading():  # these imports too take time that the weights can use
            from nextok.model import Model
            from nextok.text.tokenizers.loading import load_tokenizer

            tokenizer = load_tokenizer(folder)
    except MemoryError:
        raise NextokError(
            f'{name} does not fit in memory; use precision="int8" or a smaller model.'
        ) from None
    reload = partial(load, name, precision=precision, threads=threads, revision=revision)
    kind = kind_of(checkpoint.spec)
    return Model(name, reload, kind, engine, tokenizer, checkpoint.generation)


def _engine(checkpoint: Checkpoint, int8: bool, threads: int) -> "CpuEngine | RecurrentEngine":
    if isinstance(checkpoint.spec, Recurrent):
        from nextok.engines.recurrent.engine import RecurrentEngine

        return RecurrentEngine(checkpoint.spec, checkpoint.tensors, int8, threads)
    return CpuEngine(checkpoint, int8, threads)


def kind_of(spec: Spec) -> "Kind":
    if isinstance(spec, Recurrent):
        return "decoder"
    if spec.decoder:
        return "encoder-decoder" if spec.encoder else "decoder"
    return "masked" if spec.head else "encoder"

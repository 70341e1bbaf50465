"""`nextok.train`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Never

from nextok.checkpoints import ngrams
from nextok.checkpoints.arpa.writer import write_arpa
from nextok.checkpoints.ngram_paths import ARPA_ENDINGS
from nextok.checks import flag, refuse
from nextok.errors import NextokError, notices
from nextok.loading import load, ngram_model
from nextok.model import Model
from nextok.scoring.results import Score, joined
from nextok.text.reading import StrPath
from nextok.training.corpus import checked_paths, read_corpus
from nextok.training.ngram.recipe import checked_recipe
from nextok.training.saving import Destination


@dataclass(frozen=True)
class Outcome:
    model: Model
    tokens: int  # of the corpus, with each sentence's end
    valid: Score | None


def train(
    corpus: StrPath | Sequence[StrPath],
    *,
    out: StrPath,
    arch: str | None = None,
    order: int | None = None,
    tokenizer: str | None = None,
    vocab_size: int | None = None,
    smoothing: str | None = None,
    add_k: float | None = None,
    prune: int | Sequence[int] | None = None,
    valid: StrPath | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    **unknown: Never,
) -> Model:
    """Train a model on text files, save it at `out`, and return it. See docs/ngram.md.

    `arch` must be "ngram". Each line is a sentence. An `out` that ends in .arpa or .arpa.gz is an
    ARPA file, and any other a folder. The perplexity of `valid` is logged as a notice.
    """
    if unknown:
        _check_arch(arch)
        raise NextokError(f"An n-gram model has no setting {next(iter(unknown))}; leave it out.")
    outcome = run_training(
        corpus,
        out=out,
        arch=arch,
        order=order,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        smoothing=smoothing,
        add_k=add_k,
        prune=prune,
        valid=valid,
        encoding=encoding,
        overwrite=overwrite,
    )
    if outcome.valid:
        notices.warning("%s", held_out_summary(outcome.valid))
    return outcome.model


def run_training(
    corpus: object,
    *,
    out: object,
    arch: object,
    valid: object,
    encoding: object,
    overwrite: object,
    announce: Callable[[str], None] = lambda stage: None,
    **settings: object,
) -> Outcome:
    _check_arch(arch)
    recipe, paths = checked_recipe(**settings), checked_paths("The corpus", corpus)
    if not isinstance(out, str | os.PathLike) or not (out := os.fsdecode(out)) or out == "-":
        refuse("out", out, "the path of a new folder or ARPA file")
    if not isinstance(encoding, str | None):
        refuse("encoding", encoding, "a name such as utf-8 or gb18030")
    is_arpa = out.lower().endswith(ARPA_ENDINGS)
    destination = Destination(out, None if is_arpa else ngrams.FILES, flag("overwrite", overwrite))
    valid_paths = [] if valid is None else checked_paths("valid", valid)
    if "-" in paths and "-" in valid_paths:
        raise NextokError("Standard input can be read only once; put the held-out text in a file.")
    destination.spare(paths + valid_paths)
    try:
        announce("Reading")
        held_out = read_corpus(valid_paths, encoding) if valid_paths else None
        estimated, tokens = recipe.follow(read_corpus(paths, encoding), announce)
        announce("Saving")
        destination.save(partial(write_arpa if is_arpa else ngrams.write_folder, estimated))
    except MemoryError:
        raise NextokError("Training ran out of memory; use less text or a lower order.") from None
    # Parsing an ARPA file would give these very arrays again. A folder's are mapped, and so freed.
    model = ngram_model(destination.path, estimated) if is_arpa else load(destination.path)
    if held_out is None:
        return Outcome(model, tokens, None)
    parts = model._score_call().parts(iter(held_out.blocks))
    return Outcome(model, tokens, joined(parts, detail=False))


def _check_arch(arch: object) -> None:
    if not isinstance(arch, str) or arch != "ngram":
        raise NextokError(
            f"{'No architecture is named' if arch is None else f'nextok cannot train {arch!a:.40}'}"
            '; pass --arch ngram (arch="ngram" in Python), the only one that it has.'
        )


def held_out_summary(score: Score) -> str:
    return (
        f"Held-out perplexity {score.perplexity:,.2f} over {score.count:,} tokens "
        f"({score.unknown:,} unknown), {score.bits_per_char:.3f} bits a character."
    )

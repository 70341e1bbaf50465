"""From files to a saved n-gram model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from nextok.checkpoints import ngrams
from nextok.checkpoints.arpa.writer import write_arpa
from nextok.checkpoints.ngram_paths import ARPA_ENDINGS
from nextok.checks import flag, integer, optional, refuse
from nextok.cores import MOST_THREADS
from nextok.errors import NextokError
from nextok.loading import ngram_model
from nextok.model import Model
from nextok.parallel import at_most
from nextok.scoring.results import Score, joined
from nextok.training.corpus import checked_paths, read_corpus
from nextok.training.ngram.recipe import checked_recipe
from nextok.training.saving import Destination

_RECIPE = "order", "tokenizer", "vocab_size", "smoothing", "add_k", "prune"
OPTIONS = (*_RECIPE, "valid", "encoding", "column", "threads", "overwrite")


@dataclass(frozen=True)
class Outcome:
    model: Model
    tokens: int  # of the corpus, with each sentence's end
    valid: Score | None


def run_training(
    corpus: object,
    out: str,
    given: Mapping[str, object],
    announce: Callable[[str], None] = lambda stage: None,
) -> Outcome:
    """An `out` that ends in .arpa or .arpa.gz is an ARPA file, and any other a folder."""
    recipe = checked_recipe(**{name: given.get(name) for name in _RECIPE})
    paths, valid = checked_paths("The corpus", corpus), given.get("valid")
    encoding, column = given.get("encoding"), given.get("column")
    if not isinstance(encoding, str | None):
        refuse("encoding", encoding, "a name such as utf-8 or gb18030")
    if not isinstance(column, str | None):
        refuse("column", column, "the name of a column or key")
    threads = optional(integer(1, MOST_THREADS), "threads", given.get("threads"))
    is_arpa = out.lower().endswith(ARPA_ENDINGS)
    destination = Destination(out, not is_arpa, flag("overwrite", given.get("overwrite", False)))
    valid_paths = [] if valid is None else checked_paths("valid", valid)
    if [*paths, *valid_paths].count("-") > 1:
        raise NextokError("Standard input can be read only once; put the held-out text in a file.")
    destination.spare(paths + valid_paths)
    try:
        announce("Reading")
        held_out = read_corpus(valid_paths, encoding, column) if valid_paths else None
        with at_most(threads):
            estimated, tokens = recipe.follow(read_corpus(paths, encoding, column), announce)
            announce("Saving")
            destination.save(partial(write_arpa if is_arpa else ngrams.write_folder, estimated))
    except MemoryError:
        raise NextokError("Training ran out of memory; use less text or a lower order.") from None
    model = ngram_model(destination.path, estimated)  # loading would give these arrays again
    if held_out is None:
        return Outcome(model, tokens, None)
    parts = model._score_call().parts(iter(held_out.blocks))
    return Outcome(model, tokens, joined(parts, detail=False))


def held_out_summary(score: Score) -> str:
    return (
        f"Held-out perplexity {score.perplexity:,.2f} over {score.count:,} tokens "
        f"({score.unknown:,} unknown), {score.bits_per_char:.3f} bits a character."
    )

"""Trains an n-gram model, from the options and files to the saved model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from nextok.checkpoints.hub import ARPA_ENDINGS
from nextok.checks import flag, integer, number, optional, refuse
from nextok.errors import NextokError, notices
from nextok.loading import ngram_runtime
from nextok.ngram.arpa import write_arpa
from nextok.ngram.counting import count_ngrams
from nextok.ngram.smoothing import METHODS, Smoothing, estimate
from nextok.ngram.storage import MOST_NGRAMS, Ids, Ngrams, write_folder
from nextok.ngram.tokenizer import END, START, NgramTokenizer
from nextok.runtime import Runtime
from nextok.scoring.results import Score, joined
from nextok.text.tokenizers.trained import (
    NGRAM,
    TokenizerKind,
    checked_choices,
    choose_kind,
    learn_vocab,
)
from nextok.threads import MOST_THREADS, at_most
from nextok.training.corpus import Corpus, checked_paths, read_corpus
from nextok.training.memory import available_bytes, require_memory
from nextok.training.saving import Destination

DEFAULT_ORDER, MOST_ORDER = 3, 10

# What training takes at its peak, with a little to spare.
BYTES_PER_TOKEN, BYTES_PER_NGRAM, BYTES_PER_WORD = 45, 27, 300

_TELLING_CHARACTERS = 1 << 16  # enough to tell how a text is spaced
_TRIAL_CHARACTERS = 1 << 21


@dataclass(frozen=True)
class Recipe:
    tokenizer: TokenizerKind | None
    vocab_size: int | None
    smoothing: Smoothing

    @property
    def order(self) -> int:
        return len(self.smoothing.thresholds)

    def follow(self, corpus: Corpus, announce: Callable[[str], None]) -> tuple[Ngrams, int]:
        """The model, and how many tokens it learned to predict. Empties the corpus."""
        kind = choose_kind(corpus.sample(_TELLING_CHARACTERS), self.tokenizer)
        self._require_room(corpus, kind)
        announce("Learning the vocabulary")
        tokenizer = NgramTokenizer(learn_vocab(kind, NGRAM, corpus.lines(), self.vocab_size))
        if "<UNK>" in tokenizer.tokens:
            notices.warning(
                "<UNK> in the corpus is trained as an ordinary word, though KenLM reads it as the "
                "unknown one; if that is what it stands for, write <unk>."
            )
        announce("Counting n-grams")
        text, strays = _sentences(corpus, tokenizer)
        if len(text) > MOST_NGRAMS:
            raise _too_long(len(text))
        if strays:
            notices.warning(
                "Left out %d <s> and </s> that stand inside a line; each line is one sentence.",
                strays,
            )
        counted = count_ngrams(text, tokenizer.size, self.order)
        tokens = int(counted[0].occurrences.sum())
        del text
        if (longest := sum(len(level.tokens) > 0 for level in counted)) < self.order:
            notices.warning(
                "The longest sentence has %d tokens with its start and end, so there are no "
                "%d-grams.",
                longest,
                self.order,
            )
        announce("Estimating probabilities")
        return Ngrams(estimate(counted, self.smoothing), tokenizer), tokens

    def _require_room(self, corpus: Corpus, kind: TokenizerKind) -> None:
        """Where there is any doubt, count a sample. The whole will repeat itself more."""
        most_tokens = corpus.characters * (4 if kind == "bpe" else 2)
        most_bytes = most_tokens * (BYTES_PER_TOKEN + BYTES_PER_NGRAM * self.order)
        if most_bytes < available_bytes() and most_tokens < MOST_NGRAMS:
            return
        sample = corpus.sample(min(_TRIAL_CHARACTERS, corpus.characters // 8)) + "\n"
        trial, scale = Corpus([sample], len(sample)), corpus.characters / len(sample)
        tokenizer = NgramTokenizer(learn_vocab(kind, NGRAM, trial.lines(), self.vocab_size))
        text, _ = _sentences(trial, tokenizer)
        ngrams = sum(len(level.tokens) for level in count_ngrams(text, tokenizer.size, self.order))
        if (tokens := round(len(text) * scale)) > MOST_NGRAMS:
            raise _too_long(tokens)
        require_memory(
            tokens * BYTES_PER_TOKEN
            + ngrams * scale * BYTES_PER_NGRAM
            + tokenizer.size * (scale if kind == "word" else 1) * BYTES_PER_WORD,
            f"Counting the {self.order}-grams of about {tokens:,} tokens",
            "use less text or a lower order",
        )


def _too_long(tokens: int) -> NextokError:
    return NextokError(
        f"The corpus has about {tokens:,} tokens, and the limit is {MOST_NGRAMS:,}; use less text."
    )


def checked_recipe(
    order: object,
    tokenizer: object,
    vocab_size: object,
    smoothing: object,
    add_k: object,
    prune: object,
) -> Recipe:
    order = integer(1, MOST_ORDER)("order", DEFAULT_ORDER if order is None else order)
    if smoothing is None:
        smoothing = "kneser-ney" if add_k is None else "add-k"
    if not isinstance(smoothing, str) or smoothing not in METHODS:
        refuse("smoothing", smoothing, '"kneser-ney", "mle" or "add-k"')
    k = 0.0
    if smoothing == "add-k":
        check = number("a number from 1e-12 to 1e12", lambda value: 1e-12 <= value <= 1e12)
        k = check("add_k", 1 if add_k is None else add_k)
    elif add_k is not None:
        raise NextokError(f"add_k belongs to add-k smoothing, not {smoothing}; leave one out.")
    return Recipe(
        *checked_choices(tokenizer, vocab_size), Smoothing(smoothing, k, _thresholds(prune, order))
    )


def _thresholds(prune: object, order: int) -> list[int]:
    check = integer(0, MOST_NGRAMS)
    if isinstance(prune, str) or not isinstance(prune, Sequence):
        return [0] + [check("prune", 0 if prune is None else prune)] * (order - 1)
    counts = [check("Each count in prune", count) for count in prune]
    # A pruned n-gram must not be the context or the suffix of one that is kept.
    if not 0 < len(counts) <= order or any(low > high for low, high in pairwise(counts)):
        refuse("prune", prune, f"a count, or from 1 to {order} counts that never fall")
    if counts[0]:
        raise NextokError(
            "The first count in prune is for unigrams, and must be 0; use vocab_size to drop "
            "rare words."
        )
    return counts + counts[-1:] * (order - len(counts))


def _sentences(corpus: Corpus, tokenizer: NgramTokenizer) -> tuple[Ids, int]:
    """Every line between START and END, and how many others were dropped. Empties the corpus."""
    parts, strays = [], 0
    corpus.blocks.reverse()
    while corpus.blocks:
        ids, ends = tokenizer.encode_lines(corpus.blocks.pop())
        # Some corpora spell out the markers, which are about to be added.
        markers = np.flatnonzero((ids == START) | (ids == END))
        opens = (ids[markers] == START) & np.isin(markers, np.append(0, ends))
        closes = (ids[markers] == END) & np.isin(markers + 1, ends)
        strays += int(np.count_nonzero(~opens & ~closes))
        ids, ends = np.delete(ids, markers), ends - markers.searchsorted(ends)
        framed = np.insert(ids, ends.repeat(2), np.tile([END, START], len(ends)))
        parts.append(np.roll(framed, 1))  # the last START opens the first line
    return np.concatenate(parts), strays


_RECIPE = "order", "tokenizer", "vocab_size", "smoothing", "add_k", "prune"
OPTIONS = (*_RECIPE, "valid", "encoding", "column", "threads", "overwrite")


@dataclass(frozen=True)
class Outcome:
    runtime: Runtime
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
            destination.save(partial(write_arpa if is_arpa else write_folder, estimated))
    except MemoryError:
        raise NextokError("Training ran out of memory; use less text or a lower order.") from None
    runtime = ngram_runtime(destination.path, estimated)  # loading would give these arrays again
    if held_out is None:
        return Outcome(runtime, tokens, None)
    parts = runtime.scorer().parts(iter(held_out.blocks))
    return Outcome(runtime, tokens, joined(parts, detail=False))


def held_out_summary(score: Score) -> str:
    return (
        f"Held-out perplexity {score.perplexity:,.2f} over {score.count:,} tokens "
        f"({score.unknown:,} unknown), {score.bits_per_char:.3f} bits a character."
    )

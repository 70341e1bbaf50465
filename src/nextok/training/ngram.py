"""Trains an n-gram model in memory, from the options and files to the saved model."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from nextok.checks import integer, number, refuse
from nextok.errors import NextokError, Option, notices
from nextok.files.records import named_format
from nextok.loading import ngram_runtime
from nextok.ngram.arpa import write_arpa
from nextok.ngram.estimation import METHODS, Smoothing, count_ngrams, estimate
from nextok.ngram.model import (
    END,
    MOST_NGRAMS,
    START,
    UNKNOWN,
    Ids,
    Ngrams,
    NgramTokenizer,
    split_lines,
    write_folder,
)
from nextok.runtime import Runtime
from nextok.scoring.results import Score, joined
from nextok.text.tokenizers.trained import NGRAM, TokenizerKind, choose_kind, learn_vocab
from nextok.threads import at_most
from nextok.training.corpus import Files, read_batches, refuse_mostly_unknown, report_unknown
from nextok.training.memory import available_bytes, require_memory
from nextok.training.settings import Job, checked_job

DEFAULT_ORDER, MOST_ORDER = 3, 10

# What training takes at its peak, with a little to spare.
_BYTES_PER_TOKEN, _BYTES_PER_NGRAM, _BYTES_PER_WORD = 45, 27, 300
_LEAST_GROWTH = 4  # any training needs at least this many times its text's size
_SPACING_SAMPLE, _MEMORY_SAMPLE, _SAMPLE_PARTS = 1 << 16, 1 << 21, 64  # characters


@dataclass(frozen=True)
class Result:
    runtime: Runtime
    model: Ngrams
    tokens: int  # of the corpus, with each sentence's end
    valid: Score | None


@dataclass
class _Text:
    name: str
    blocks: list[str]  # runs of whole lines, each ending in a line feed

    @property
    def characters(self) -> int:
        return sum(map(len, self.blocks))

    def sample(self, characters: int) -> str:
        """About so much text from all over, or the whole of a shorter one."""
        length = characters // _SAMPLE_PARTS + 1
        step = max(self.characters // _SAMPLE_PARTS + 1, length)
        parts, start = [], 0
        for block in self.blocks:
            while start < len(block):
                parts.append(block[start : start + length])
                start += step
            start -= len(block)
        return "".join(parts)


def train_ngram(
    corpus: object,
    out: str,
    given: Mapping[str, object],
    announce: Callable[[str], None] = lambda stage: None,
) -> Result:
    """An `out` that ends in .arpa or .arpa.gz is an ARPA file, and any other a folder."""
    smoothing = _checked_smoothing(given)
    job = checked_job(corpus, out, "ngram", given)
    destination = job.destination()
    try:
        announce("Reading")
        held_out = _read(job.valid) if job.valid else None
        with at_most(job.threads):
            model, tokens = _estimate(job, _read(job.corpus), held_out, smoothing, announce)
            announce("Saving")
            with destination.scratch(0):  # which clears away what a killed save has left
                destination.save(partial(write_arpa if job.is_arpa else write_folder, model))
    except MemoryError:
        raise NextokError("Training ran out of memory; use less text or a lower order.") from None
    runtime = ngram_runtime(destination.path, model)  # loading would give these arrays again
    if held_out is None:
        return Result(runtime, model, tokens, None)
    parts = runtime.scorer().parts(iter(held_out.blocks))
    return Result(runtime, model, tokens, joined(parts, detail=False))


def held_out_summary(score: Score) -> str:
    return (
        f"Held-out perplexity {score.perplexity:,.2f} over {score.count:,} tokens "
        f"({score.unknown:,} unknown), {score.bits_per_char:.3f} bits a character."
    )


def _checked_smoothing(given: Mapping[str, object]) -> Smoothing:
    order = integer(1, MOST_ORDER)("order", given.get("order", DEFAULT_ORDER))
    method = given.get("smoothing", "add-k" if "add_k" in given else "kneser-ney")
    if not isinstance(method, str) or method not in METHODS:
        refuse("smoothing", method, '"kneser-ney", "mle" or "add-k"')
    k = 0.0
    if method == "add-k":
        check = number("a number from 1e-12 to 1e12", lambda value: 1e-12 <= value <= 1e12)
        k = check("add_k", given.get("add_k", 1))
    elif "add_k" in given:
        conflict = f" belongs to add-k smoothing, not {method}; leave one out."
        raise NextokError(Option("add_k"), conflict)
    return Smoothing(method, k, _thresholds(given.get("prune", 0), order))


def _thresholds(prune: object, order: int) -> list[int]:
    check = partial(integer(0, MOST_NGRAMS), "prune")
    if isinstance(prune, str) or not isinstance(prune, Sequence):
        return [0] + [check(prune)] * (order - 1)
    counts = [check(count) for count in prune]
    # A pruned n-gram must not be the context or the suffix of one that is kept.
    if not 0 < len(counts) <= order or any(low > high for low, high in pairwise(counts)):
        refuse("prune", prune, f"a count, or from 1 to {order} counts that never fall")
    if counts[0]:
        cause = "The first count in ", Option("prune"), " is for unigrams, and must be 0"
        raise NextokError(*cause, "; use ", Option("vocab_size"), " to drop rare words.")
    return counts + counts[-1:] * (order - len(counts))


def _read(files: Files) -> _Text:
    def require_room(size: int) -> None:
        purpose = f"Merely preparing {size:,} bytes of text"
        require_memory(_LEAST_GROWTH * size, purpose, "train on a part of it")

    with suppress(OSError, ValueError):  # the reader reports these
        plain = (path for path in files.paths if not (files.column or named_format(path)))
        require_room(sum(Path(path).stat().st_size for path in plain if path != "-"))
    blocks, held, room = [], 0, available_bytes() / _LEAST_GROWTH
    for batch in read_batches(files, ("text",)):
        if block := "".join(example.value for example in batch):
            blocks.append(block)
        if (held := held + sys.getsizeof(block)) > room:  # its size was unknown
            require_room(held)
    if all(block.isspace() for block in blocks):
        lines = sum(block.count("\n") for block in blocks)
        raise NextokError(
            f"There is no text in {files} (0 words on {lines:,} line{'s' * (lines != 1)}); name a "
            "file that has some."
        )
    return _Text(str(files), blocks)


def _estimate(
    job: Job,
    text: _Text,
    held_out: _Text | None,
    smoothing: Smoothing,
    announce: Callable[[str], None],
) -> tuple[Ngrams, int]:
    """The model, and how many tokens it learned to predict. Empties `text`."""
    order, kind = (
        len(smoothing.thresholds),
        choose_kind(text.sample(_SPACING_SAMPLE), job.tokenizer),
    )
    _require_room_to_count(text, kind, job.vocab_size, order)
    announce("Learning the vocabulary")
    tokenizer = _learn_tokenizer(text.blocks, kind, job.vocab_size)
    if "<UNK>" in tokenizer.tokens:
        notices.warning(
            "<UNK> in the corpus is trained as an ordinary word, though KenLM reads it as the "
            "unknown one; if that is what it stands for, write <unk>."
        )
    announce("Counting n-grams")
    ids, strays = _sentences(text.blocks, tokenizer)
    _require_countable(len(ids))
    if strays:
        notices.warning(
            "Left out %d <s> and </s> that stand inside a line; each line is one sentence.", strays
        )
    unknown = _count_unknown(ids, tokenizer)
    if job.vocab_size:  # or else the corpus itself spells them <unk>
        refuse_mostly_unknown(*unknown, f"the text of {text.name}")
    if held_out:
        held_out_ids, _ = _sentences(held_out.blocks.copy(), tokenizer)
        place = f"the text of {held_out.name}"
        refuse_mostly_unknown(*_count_unknown(held_out_ids, tokenizer), place)
    report_unknown(*unknown, f"the text of {text.name}")
    counts = count_ngrams(ids, tokenizer.size, order)
    tokens = int(counts[0].occurrences.sum())
    del ids
    if (longest := sum(len(level.tokens) > 0 for level in counts)) < order:
        notices.warning(
            "The longest sentence has %d tokens with its start and end, so there are no %d-grams.",
            longest,
            order,
        )
    announce("Estimating probabilities")
    return Ngrams(estimate(counts, smoothing), tokenizer), tokens


def _learn_tokenizer(blocks: list[str], kind: TokenizerKind, size: int | None) -> NgramTokenizer:
    lines = chain.from_iterable(map(split_lines, blocks))
    return NgramTokenizer(learn_vocab(kind, NGRAM, lines, size))


def _sentences(blocks: list[str], tokenizer: NgramTokenizer) -> tuple[Ids, int]:
    """Every line between START and END, and how many others were dropped. Empties `blocks`."""
    parts, strays = [], 0
    blocks.reverse()
    while blocks:
        ids, ends = tokenizer.encode_lines(blocks.pop())
        # Some corpora spell out the markers, which are about to be added.
        markers = np.flatnonzero((ids == START) | (ids == END))
        opens = (ids[markers] == START) & np.isin(markers, np.append(0, ends))
        closes = (ids[markers] == END) & np.isin(markers + 1, ends)
        strays += int(np.count_nonzero(~opens & ~closes))
        ids, ends = np.delete(ids, markers), ends - markers.searchsorted(ends)
        framed = np.insert(ids, ends.repeat(2), np.tile([END, START], len(ends)))
        parts.append(np.roll(framed, 1))  # the last START opens the first line
    return np.concatenate(parts), strays


def _count_unknown(ids: Ids, tokenizer: NgramTokenizer) -> tuple[int, int]:
    """The unknown tokens, and all but markers and spaces, which are known in any language."""
    blanks = {START, END, *tokenizer.encode(" ", add_special_tokens=False)} - {UNKNOWN}
    unknown, *left_out = (int(np.count_nonzero(ids == token)) for token in (UNKNOWN, *blanks))
    return unknown, len(ids) - sum(left_out)


def _require_room_to_count(text: _Text, kind: TokenizerKind, size: int | None, order: int) -> None:
    """Where there is any doubt, counts a sample. The whole will repeat itself more."""
    most_tokens = text.characters * (4 if kind == "bpe" else 2)
    most_bytes = most_tokens * (_BYTES_PER_TOKEN + _BYTES_PER_NGRAM * order)
    if most_bytes < available_bytes() and most_tokens < MOST_NGRAMS:
        return
    sample = text.sample(min(_MEMORY_SAMPLE, text.characters // 8)) + "\n"
    tokenizer, scale = _learn_tokenizer([sample], kind, size), text.characters / len(sample)
    ids, _ = _sentences([sample], tokenizer)
    ngrams = sum(len(level.tokens) for level in count_ngrams(ids, tokenizer.size, order))
    _require_countable(tokens := round(len(ids) * scale))
    require_memory(
        tokens * _BYTES_PER_TOKEN
        + ngrams * scale * _BYTES_PER_NGRAM
        + tokenizer.size * (scale if kind == "word" else 1) * _BYTES_PER_WORD,
        f"Counting the {order}-grams of about {tokens:,} tokens",
        "use less text or a lower order",
    )


def _require_countable(tokens: int) -> None:
    if tokens > MOST_NGRAMS:
        raise NextokError(
            f"The corpus has about {tokens:,} tokens, and the limit is {MOST_NGRAMS:,}; use less "
            "text."
        )

"""The jobs of psycholinguistics, against minicons: minimal pairs, and a surprisal for each word."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import nextok
from benchmarks.inputs import GPT2, Run, checkpoint, tokenizer
from benchmarks.pairing import THREADS, Turn, Worker, alternate, timed
from benchmarks.report import Row, speed_row, verdict
from benchmarks.runners import TUNED_ALLOCATOR

BERT = "google-bert/bert-base-uncased"
Figures = list[list[float]]  # for each text: its own log-probability, its words' or its tokens'


class Job(NamedTuple):
    work: str
    model: str
    method: str  # of both runners
    texts: list[str]
    batch: int  # minicons' fastest


def surprisal(run: Run) -> Iterator[Row]:
    """Sentence scores, word surprisals and pseudo-log-likelihood, against minicons."""
    for job in _jobs(run):
        # Each turn takes another slice of the texts, in whole pairs.
        size = 2 * max(1, len(job.texts) // (2 * run.pairs))
        rounds = [job.texts[:2], *((2 * job.texts)[n * size :][:size] for n in range(run.pairs))]
        with Worker(_Nextok, job) as ours, Worker(_Minicons, job) as theirs:
            turns = alternate(
                run.pairs,
                lambda number: ours.time(rounds[number]),  # noqa: B023
                lambda number: theirs.time(rounds[number]),  # noqa: B023
            )
        yield speed_row(f"{job.work}, full", "words", turns[0], "minicons", turns[1], 1.5)


def surprisal_errors(run: Run) -> Iterator[Row]:
    """How far those figures lie from minicons', and GPT-2's accuracy on BLiMP."""
    for job in _jobs(run):
        with Worker(_Nextok, job) as nextok, Worker(_Minicons, job) as minicons:
            ours, theirs = (side.figures(job.texts) for side in (nextok, minicons))
        encodings = tokenizer(job.model).encode_batch(job.texts)
        worst = max(
            abs(a - b) / (len(encoding) if job.method == "sentences" else 1)
            for encoding, own, other in zip(encodings, ours, theirs, strict=True)
            for a, b in zip(own, other, strict=True)
        )
        work = f"{job.work}, {len(job.texts):,} texts: largest difference in log-probability"
        yield Row(work, f"{worst:.1e}", "minicons", "", verdict("1e-3 a token", worst <= 1e-3))
        if job.method == "sentences":
            shares = (
                sum(good > bad for good, bad in zip(side[::2], side[1::2], strict=True))
                / (len(side) / 2)
                for side in (ours, theirs)
            )
            right, peer = (f"{share:.1%}" for share in shares)
            yield Row("GPT-2, BLiMP pairs judged rightly", right, f"minicons: {peer}")


def _jobs(run: Run) -> list[Job]:
    pairs = [json.loads(line) for line in run.lines("blimp/pairs.jsonl")][: run.size(10**6, 4)]
    blimp = [pair[f"sentence_{which}"] for pair in pairs for which in ("good", "bad")]
    lines = run.lines("natural-stories/words.tsv")
    rows = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
    stories = [[row["word"] for row in story] for _, story in groupby(rows, lambda r: r["item"])]
    # minicons has no sliding window, and a whole story is longer than GPT-2's context.
    halves = [
        " ".join(half[: run.size(1000, 20)])
        for story in stories
        for half in (story[: len(story) // 2], story[len(story) // 2 :])
    ]
    # A masked model takes a pass for each token, so it gets a sample.
    sample = [each for pair in zip(blimp[::60], blimp[1::60], strict=True) for each in pair]
    sample += [each for half in halves for each in re.split(r"(?<=[.?!]) ", half)[1:3]]
    return [
        Job("GPT-2, BLiMP sentences", GPT2, "sentences", blimp, 32),
        Job("GPT-2, Natural Stories, corrected words", GPT2, "words", halves, 1),
        Job("BERT, both sets, within-word pseudo-log-likelihood", BERT, "tokens", sample, 4),
    ]


class _Runner:
    def figures(self, texts: list[str]) -> Figures:
        raise NotImplementedError

    def time(self, texts: list[str]) -> Turn:
        return timed(lambda: self.figures(texts) and sum(len(text.split()) for text in texts))()


class _Nextok(_Runner):
    def __init__(self, job: Job) -> None:
        self._model, self._method = nextok.load(job.model, threads=THREADS), job.method

    def figures(self, texts: list[str]) -> Figures:
        scores = self._model.score(texts)
        if self._method == "sentences":
            return [[score.logprob] for score in scores]
        return [[each.logprob for each in getattr(score, self._method)] for score in scores]


class _Minicons(_Runner):
    ENVIRONMENT = TUNED_ALLOCATOR

    def __init__(self, job: Job) -> None:
        import torch
        import transformers
        from minicons import scorer

        torch.set_num_threads(THREADS)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        kind = scorer.MaskedLMScorer if job.model == BERT else scorer.IncrementalLMScorer
        self._scorer, self._job = kind(str(checkpoint(job.model)), "cpu"), job
        self._scorer.tokenizer.batch_encode_plus = self._scorer.tokenizer  # gone in transformers 5

    def figures(self, texts: list[str]) -> Figures:
        ordered, size, found = sorted(set(texts), key=len), self._job.batch, {}
        for batch in (ordered[first : first + size] for first in range(0, len(ordered), size)):
            found.update(zip(batch, self._batch(batch), strict=True))
        return [found[text] for text in texts]

    def _batch(self, texts: list[str]) -> Figures:
        if self._job.method == "sentences":
            totals = self._scorer.sequence_score(texts, lambda x: x.sum().item(), bos_token=True)
            return [[total] for total in totals]
        if self._job.method == "words":
            settings = {"bos_token": True, "bow_correction": True}
            scores = self._scorer.word_score_tokenized(texts, str.split, **settings)
        else:
            scores = self._scorer.token_score(texts, PLL_metric="within_word_l2r")
        return [[value for _, value in each] for each in scores]

"""Passages through an engine: sliding windows, flat batches and shared contexts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextok.engines.protocol import NOT_FINITE, STEP_TOKENS, Engine, Feed, chunks
from nextok.errors import NextokError
from nextok.scoring.passages import Passage
from nextok.scoring.results import Detail, Score, surprisals
from nextok.text.prompts import shared_length
from nextok.text.tokenizers.base import Tokenizer

# Passages are taken in groups of about this many tokens. A group computes a shared context once.
GROUP_TOKENS = 4096
# Contexts that differ in their last few tokens, which the text can merge with, are still shared.
_KEY_TOKENS = 8

Logprobs = NDArray[np.float64]


class _Window(NamedTuple):
    source: list[int]
    tokens: list[int]
    first: int  # the tokens from here on are scored
    logprobs: Logprobs  # a view of the passage's


class _Batch:
    """Collects feeds until they are worth a call."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._feeds: list[Feed] = []
        self._targets: list[int] = []
        self._results: list[Logprobs] = []
        self._tokens = 0

    def add(
        self, feed: Feed, targets: list[int], results: Logprobs, source_length: int = 0
    ) -> None:
        self._feeds.append(feed)
        self._targets += targets
        self._results.append(results)
        self._tokens += len(feed.tokens) + source_length
        if self._tokens >= STEP_TOKENS:  # so a full chunk always runs before the next one
            self.run()

    def run(self) -> None:
        logprobs = self._engine.score(self._feeds, self._targets)
        for results in self._results:
            results[:], logprobs = logprobs[: len(results)], logprobs[len(results) :]
        self._feeds, self._targets, self._results, self._tokens = [], [], [], 0


@dataclass(frozen=True)
class Scorer:
    engine: Engine
    tokenizer: Tokenizer
    window: int  # in tokens
    stride: int
    masked: bool

    def score(
        self, passages: Iterable[Passage | NextokError]
    ) -> Iterator[tuple[Score | NextokError, bool]]:
        """Each passage's score or error, in order, and whether it ends its text."""
        for group in _groups(passages):
            good = [passage for passage in group if isinstance(passage, Passage)]
            logprobs = [np.zeros(len(passage.ids)) for passage in good]
            batch = _Batch(self.engine)
            (self._mask_each if self.masked else self._predict_each)(good, logprobs, batch)
            batch.run()
            results = iter(logprobs)
            for passage in group:
                if isinstance(passage, NextokError):
                    yield passage, True
                else:
                    yield self._result(passage, next(results)), passage.last

    def _windows(self, passage: Passage, size: int, logprobs: Logprobs) -> Iterator[_Window]:
        """Windows start every `stride` tokens, and each scores what none before it reached."""
        tokens, before = passage.before + passage.ids, len(passage.before)
        needed = 0 if self.masked else 1  # tokens before the first that a window scores
        stride, target = min(self.stride, size - needed), max(before, needed)
        while target < len(tokens):
            earliest = max(0, passage.skipped + target + 1 - size)
            start = earliest + -earliest % stride - passage.skipped
            end = min(start + size, len(tokens))
            results = logprobs[target - before : end - before]
            yield _Window(passage.source, tokens[start:end], target - start, results)
            target = end

    def _predict_each(
        self, passages: list[Passage], results: list[Logprobs], batch: _Batch
    ) -> None:
        families: dict[tuple[int, ...], list[_Window]] = defaultdict(list)
        for passage, logprobs in zip(passages, results, strict=True):
            for window in self._windows(passage, self.window, logprobs):
                key = (*window.source, *window.tokens[: min(window.first - 1, _KEY_TOKENS)])
                families[key].append(window)
        for family in families.values():
            source, tokens = family[0].source, family[0].tokens
            root = self.engine.open(source)
            shared = shared_length([window.tokens[: window.first - 1] for window in family])
            shared = shared if len(family) > 1 else 0
            for part in chunks(shared, causal=True):
                self.engine.score([Feed(root, tokens[part], ())], ())
            for _, tokens, first, logprobs in family:
                state = root.fork()
                for part in chunks(len(tokens) - 1 - shared, causal=True):
                    start, end = shared + part.start, shared + part.stop
                    scored = min(max(start + 1, first), end + 1)  # from here to `end`, inclusive
                    feed = Feed(state, tokens[start:end], range(scored - 1 - start, end - start))
                    into = logprobs[max(0, scored - first) : max(0, end + 1 - first)]
                    batch.add(feed, tokens[scored : end + 1], into, len(source))
                    source = []

    def _mask_each(self, passages: list[Passage], results: list[Logprobs], batch: _Batch) -> None:
        leading, trailing, mask = (
            self.tokenizer.leading,
            self.tokenizer.trailing,
            self.tokenizer.mask,
        )
        assert mask is not None
        size = self.window - len(leading) - len(trailing)
        for passage, logprobs in zip(passages, results, strict=True):
            for _, tokens, first, into in self._windows(passage, size, logprobs):
                for index in range(first, len(tokens)):
                    hidden = [*leading, *tokens[:index], mask, *tokens[index + 1 :], *trailing]
                    feed = Feed(self.engine.open(), hidden, [len(leading) + index])
                    batch.add(feed, [tokens[index]], into[index - first :][:1])

    def _result(self, passage: Passage, logprobs: Logprobs) -> Score | NextokError:
        if np.isnan(logprobs).any():
            return NextokError(NOT_FINITE)
        unscored = int(bool(passage.ids) and not passage.before and not self.masked)
        covered = passage.text
        if unscored:
            covered = covered[passage.spans[1][0] :] if len(passage.ids) > 1 else ""
        return Score(
            float(logprobs.sum()),
            len(passage.ids) - unscored,
            passage.ids[unscored:].count(self.tokenizer.unknown),  # type: ignore[arg-type]
            self.masked,
            len(covered),
            len(covered.encode()),
            partial(_describe, self.tokenizer, logprobs, unscored),
            passage,
        )


def _describe(tokenizer: Tokenizer, logprobs: Logprobs, unscored: int, passage: Passage) -> Detail:
    values = [None] * unscored + logprobs[unscored:].tolist()
    return passage.text, surprisals(tokenizer, passage.text, passage.ids, passage.spans, values)


def _groups(passages: Iterable[Passage | NextokError]) -> Iterator[list[Passage | NextokError]]:
    group: list[Passage | NextokError] = []
    tokens = 0
    try:
        for passage in passages:
            group.append(passage)
            tokens += 1 + len(passage.ids) if isinstance(passage, Passage) else 1
            if tokens >= GROUP_TOKENS:
                yield group
                group, tokens = [], 0
    except Exception:  # of the input: what was read before it still gets its score
        yield group
        raise
    yield group

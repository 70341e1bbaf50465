"""Passages through an engine: windows or a carried state, flat batches and shared contexts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextok.engines.protocol import NOT_FINITE, UNBOUNDED, Engine, Feed, State, chunks
from nextok.errors import ModelFault, NextokError
from nextok.scoring.passages import Passage
from nextok.scoring.results import Detail, Score, surprisals
from nextok.text.prompts import shared_length
from nextok.text.tokenizers.base import Tokenizer

# Passages are taken in groups of about this many tokens. A group computes a shared context once.
GROUP_TOKENS = 4096
# A call of its own for a shared context costs about as much as this many tokens in a batch.
_CALL_TOKENS = 8

Logprobs = NDArray[np.float64]


class _Window(NamedTuple):
    source: list[int]
    context: list[int]  # tokens after which no prediction is wanted
    rest: list[int]  # all but the first of these are scored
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
        if self._tokens >= self._engine.step_tokens:  # so a full chunk runs before the next one
            self.run()

    def read(
        self, state: State, tokens: list[int], results: Logprobs, source_length: int = 0
    ) -> None:
        """Feed all but the last token, and score as many of the last ones as there are results."""
        first = len(tokens) - 1 - len(results)  # the position that predicts the first target
        for part in chunks(len(tokens) - 1, causal=True, size=self._engine.step_tokens):
            wanted = range(max(part.start, first) - part.start, part.stop - part.start)
            scored = slice(max(0, part.start - first), max(0, part.stop - first))
            targets = tokens[first + 1 + scored.start : first + 1 + scored.stop]
            self.add(Feed(state, tokens[part], wanted), targets, results[scored], source_length)
            source_length = 0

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
        carried: State | None = None  # has read all but the last token of a text's earlier parts
        for group in _groups(passages):
            good = [passage for passage in group if isinstance(passage, Passage)]
            logprobs = [np.zeros(len(passage.ids)) for passage in good]
            separate = []
            for passage, values in zip(good, logprobs, strict=True):
                if self.window == UNBOUNDED and not (passage.first and passage.last):
                    carried = self.engine.open() if passage.first or not carried else carried
                    self._carry(carried, passage, values)
                else:
                    separate.append((passage, values))
            batch = _Batch(self.engine)
            (self._mask_each if self.masked else self._predict_each)(separate, batch)
            batch.run()
            results = iter(logprobs)
            for each in group:
                if isinstance(each, NextokError):
                    yield each, True
                else:
                    yield self._result(each, next(results)), each.last

    def _windows(self, passage: Passage, logprobs: Logprobs) -> Iterator[_Window]:
        """Windows start every `stride` tokens, and each scores what none before it reached."""
        tokens, before, size = passage.before + passage.ids, len(passage.before), self.window
        stride, target = min(self.stride, size - 1), max(before, 1)  # a token needs one before it
        while target < len(tokens):
            earliest = max(0, passage.skipped + target + 1 - size)
            start = earliest + -earliest % stride - passage.skipped
            end = min(start + size, len(tokens))
            results = logprobs[target - before : end - before]
            context = tokens[start : target - 1]
            yield _Window(passage.source, context, tokens[target - 1 : end], results)
            target = end

    def _carry(self, state: State, passage: Passage, logprobs: Logprobs) -> None:
        tokens, batch = passage.before + passage.ids, _Batch(self.engine)
        batch.read(state, tokens, logprobs[0 if passage.before else 1 :])
        batch.run()

    def _predict_each(self, passages: list[tuple[Passage, Logprobs]], batch: _Batch) -> None:
        # In sorted order, windows that begin alike are neighbours.
        windows = chain.from_iterable(starmap(self._windows, passages))
        ordered = sorted(windows, key=lambda window: (window.source, window.context))
        for source, group in groupby(ordered, key=lambda window: window.source):
            family = list(group)
            root, read, unread_source = self.engine.open(source), list[int](), len(source)
            for index, (_, context, rest, logprobs) in enumerate(family):
                known = shared_length([read, context])
                if known < len(read) and self.engine.cache_bytes_per_token:
                    root = root.fork(known)
                elif known < len(read):  # a state of fixed size cannot go back
                    root, known = self.engine.open(source), 0
                read = context[: _worth_sharing(family, index, known)]
                for part in chunks(len(read) - known, causal=True, size=self.engine.step_tokens):
                    self.engine.score([Feed(root, read[known:][part], ())], ())
                batch.read(root.fork(), context[len(read) :] + rest, logprobs, unread_source)
                unread_source = 0

    def _mask_each(self, passages: list[tuple[Passage, Logprobs]], batch: _Batch) -> None:
        leading, trailing = self.tokenizer.leading, self.tokenizer.trailing
        mask, size = self.tokenizer.mask, self.window - len(leading) - len(trailing)
        assert mask is not None
        for passage, logprobs in passages:
            tokens = passage.before + passage.ids
            for index, token in enumerate(passage.ids):
                # Each token takes a pass of its own, in the window that it is most central in.
                at = len(passage.before) + index
                start = round((at - (size - 1) / 2) / self.stride) * self.stride
                start = max(0, at + 1 - size, min(start, at, len(tokens) - size))
                before, after = tokens[start:at], tokens[at + 1 : start + size]
                hidden = [*leading, *before, mask, *after, *trailing]
                feed = Feed(self.engine.open(), hidden, [len(leading) + len(before)])
                batch.add(feed, [token], logprobs[index : index + 1])

    def _result(self, passage: Passage, logprobs: Logprobs) -> Score | NextokError:
        if np.isnan(logprobs).any():
            return ModelFault(NOT_FINITE)
        unscored = int(bool(passage.ids) and not passage.before and not self.masked)
        spans = passage.spans[unscored:]
        covered = passage.text[spans[0][0] : spans[-1][1] if self.masked else None] if spans else ""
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


def _worth_sharing(windows: list[_Window], index: int, known: int) -> int:
    """How much of a window's context to read on behalf of those after it, `known` at least."""
    context = windows[index].context
    for others, later in enumerate(windows[index + 1 : index + 1 + _CALL_TOKENS], 1):
        shared = shared_length([context, later.context])
        if (shared - known) * others >= _CALL_TOKENS:
            return shared
    return known


def _describe(tokenizer: Tokenizer, logprobs: Logprobs, unscored: int, passage: Passage) -> Detail:
    values = [None] * unscored + logprobs[unscored:].tolist()
    return passage.text, surprisals(tokenizer, passage.text, passage.ids, passage.spans, values)


def _groups(passages: Iterable[Passage | NextokError]) -> Iterator[list[Passage | NextokError]]:
    group: list[Passage | NextokError] = []
    tokens = 0
    try:
        for passage in passages:
            group.append(passage)
            tokens += 1
            if isinstance(passage, Passage):  # a context may cost no time, but it takes memory
                tokens += len(passage.ids) + (len(passage.before) + len(passage.source)) // 128
            if tokens >= GROUP_TOKENS:
                yield group
                group, tokens = [], 0
    except Exception:  # of the input: what was read before it still gets its score
        yield group
        raise
    yield group

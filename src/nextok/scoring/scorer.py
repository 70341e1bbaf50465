"""Passages through an engine: windows or a carried state, flat batches and shared contexts."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, starmap

import numpy as np

from nextok.engines.protocol import (
    LOGPROB,
    NOT_FINITE,
    UNBOUNDED,
    Engine,
    Feed,
    Floats,
    State,
    Statistics,
    chunks,
)
from nextok.errors import ModelFault, NextokError
from nextok.scoring.passages import Passage
from nextok.scoring.results import Score
from nextok.scoring.words import masked_word_ends
from nextok.text.prompts import shared_length
from nextok.text.tokenizers.base import Tokenizer

# Passages are taken in groups of about this many tokens. A group computes a shared context once.
GROUP_TOKENS = 4096
# A call of its own for a shared context costs about as much as this many tokens in a batch.
_CALL_TOKENS = 8


@dataclass(slots=True)
class _Window:
    source: list[int]
    context: list[int]  # tokens after which no prediction is wanted
    rest: list[int]  # all but the first of these are scored
    rows: Statistics  # a view of the passage's
    # Windows that begin as this one does, like the two of a minimal pair, go on from its state.
    branches: list["_Window"] = field(default_factory=list)
    shared: int = 1  # tokens of `rest` in common with the window that this is a branch of


class _Batch:
    """Collects feeds until they are worth a call."""

    def __init__(self, engine: Engine, boundary: Floats, entropy: bool) -> None:
        self._engine, self._asked = engine, (boundary, entropy)
        self._feeds: list[Feed] = []
        self._targets: list[int] = []
        self._results: list[Statistics] = []
        self._tokens = 0
        self._trunks: deque[tuple[_Window, State]] = deque()  # whose branches are still to read
        self._finished = 0  # how many of those have run

    def add(
        self, feed: Feed, targets: list[int], results: Statistics, source_length: int = 0
    ) -> None:
        self._feeds.append(feed)
        self._targets += targets
        self._results.append(results)
        self._tokens += len(feed.tokens) + source_length
        if self._tokens >= self._engine.step_tokens:  # so a full chunk runs before the next one
            self._run()

    def read(
        self, state: State, tokens: list[int], results: Statistics, source_length: int = 0
    ) -> None:
        """Feed all but the last token, and score as many of the last ones as there are results."""
        first = len(tokens) - 1 - len(results)  # the position that predicts the first target
        for part in chunks(len(tokens) - 1, causal=True, size=self._engine.step_tokens):
            wanted = range(max(part.start, first) - part.start, part.stop - part.start)
            scored = slice(max(0, part.start - first), max(0, part.stop - first))
            targets = tokens[first + 1 + scored.start : first + 1 + scored.stop]
            self.add(Feed(state, tokens[part], wanted), targets, results[scored], source_length)
            source_length = 0

    def branch(self, trunk: _Window, state: State) -> None:
        """Read a window's branches, once it has run on this state."""
        if trunk.branches:
            self._trunks.append((trunk, state))
        self._read_branches()

    def finish(self) -> None:
        while self._feeds or self._trunks:
            self._run()
            self._read_branches()

    def _read_branches(self) -> None:
        while self._finished:
            trunk, trunk_state = self._trunks.popleft()
            self._finished -= 1
            for window in trunk.branches:
                known = window.shared - 1
                window.rows[:known] = trunk.rows[:known]
                state = trunk_state.fork(len(window.context) + known)
                self.read(state, window.rest[known:], window.rows[known:])
                if window.branches:
                    self._trunks.append((window, state))

    def _run(self) -> None:
        rows = self._engine.score(self._feeds, self._targets, *self._asked)
        for results in self._results:
            results[:], rows = rows[: len(results)], rows[len(results) :]
        self._feeds, self._targets, self._results, self._tokens = [], [], [], 0
        self._finished = len(self._trunks)


@dataclass(frozen=True)
class Scorer:
    engine: Engine
    tokenizer: Tokenizer
    window: int  # in tokens
    stride: int
    masked: bool
    masks_words: bool  # a masked model hides the rest of a token's word too
    boundary: Floats  # as for `Engine.score`; empty without word correction
    entropy: bool

    def score(
        self, passages: Iterable[Passage | NextokError]
    ) -> Iterator[tuple[Score | NextokError, bool]]:
        """Each passage's score or error, in order, and whether it ends its text."""
        carried: State | None = None  # has read all but the last token of a text's earlier parts
        for group in _groups(passages):
            good = [passage for passage in group if isinstance(passage, Passage)]
            statistics = [np.full((len(passage.ids) + 1, 4), np.nan) for passage in good]
            separate = []
            for passage, rows in zip(good, statistics, strict=True):
                if self.window == UNBOUNDED and not (passage.first and passage.last):
                    carried = self.engine.open() if passage.first or not carried else carried
                    self._carry(carried, passage, rows)
                else:
                    separate.append((passage, rows))
            batch = _Batch(self.engine, self.boundary, self.entropy)
            (self._mask_each if self.masked else self._predict_each)(separate, batch)
            batch.finish()
            results = iter(statistics)
            for each in group:
                if isinstance(each, NextokError):
                    yield each, True
                else:
                    yield self._result(each, next(results)), each.last

    def _after(self, passage: Passage) -> list[int]:
        """One more target, if the last word needs the probability of the boundary after it."""
        wanted = len(self.boundary) and any(passage.word_ends(self.tokenizer, len(passage.ids)))
        return [passage.following or 0] if wanted else []

    def _windows(self, passage: Passage, rows: Statistics) -> Iterator[_Window]:
        """Windows start every `stride` tokens, and each scores what none before it reached."""
        tokens = passage.before + passage.ids + self._after(passage)
        before, size = len(passage.before), self.window
        stride, target = min(self.stride, size - 1), max(before, 1)  # a token needs one before it
        while target < len(tokens):
            earliest = max(0, passage.skipped + target + 1 - size)
            start = earliest + -earliest % stride - passage.skipped
            end = min(start + size, len(tokens))
            results = rows[target - before : end - before]
            context = tokens[start : target - 1]
            yield _Window(passage.source, context, tokens[target - 1 : end], results)
            target = end

    def _carry(self, state: State, passage: Passage, rows: Statistics) -> None:
        batch = _Batch(self.engine, self.boundary, self.entropy)
        batch.read(state, passage.before + passage.ids, rows[0 if passage.before else 1 : -1])
        batch.finish()
        if after := self._after(passage):
            batch.read(state.fork(), passage.ids[-1:] + after, rows[-1:])
            batch.finish()

    def _predict_each(self, passages: list[tuple[Passage, Statistics]], batch: _Batch) -> None:
        # In sorted order, windows that begin alike are neighbours.
        windows = chain.from_iterable(starmap(self._windows, passages))
        ordered = sorted(windows, key=lambda window: (window.source, window.context, window.rest))
        if self.engine.cache_bytes_per_token:  # a state of fixed size cannot go back
            # A branch waits for a later call, which is free only if there is one anyway.
            several_calls = sum(len(each.rest) for each in ordered) > 2 * self.engine.step_tokens
            ordered = _trunks(ordered, least=2 if several_calls else _CALL_TOKENS)
        for source, group in groupby(ordered, key=lambda window: window.source):
            family = list(group)
            root, read, unread_source = self.engine.open(source), list[int](), len(source)
            for index, window in enumerate(family):
                context = window.context
                known = shared_length([read, context])
                if known < len(read) and self.engine.cache_bytes_per_token:
                    root = root.fork(known)
                elif known < len(read):
                    root, known = self.engine.open(source), 0
                read = context[: _worth_sharing(family, index, known)]
                for part in chunks(len(read) - known, causal=True, size=self.engine.step_tokens):
                    self.engine.score([Feed(root, read[known:][part], ())], ())
                state = root.fork()
                batch.read(state, context[len(read) :] + window.rest, window.rows, unread_source)
                batch.branch(window, state)
                unread_source = 0

    def _mask_each(self, passages: list[tuple[Passage, Statistics]], batch: _Batch) -> None:
        leading, trailing = self.tokenizer.leading, self.tokenizer.trailing
        mask, size = self.tokenizer.mask, self.window - len(leading) - len(trailing)
        assert mask is not None
        for passage, rows in passages:
            tokens = passage.before + passage.ids
            word_ends = masked_word_ends(passage.text, passage.spans)
            for index, token in enumerate(passage.ids):
                # Each token takes a pass of its own, in the window that it is most central in.
                at = len(passage.before) + index
                start = round((at - (size - 1) / 2) / self.stride) * self.stride
                start = max(0, at + 1 - size, min(start, at, len(tokens) - size))
                before, after = tokens[start:at], tokens[at + 1 : start + size]
                rest = min(word_ends[index] - index - 1, len(after)) if self.masks_words else 0
                hidden = [*leading, *before, *[mask] * (1 + rest), *after[rest:], *trailing]
                feed = Feed(self.engine.open(), hidden, [len(leading) + len(before)])
                batch.add(feed, [token], rows[index : index + 1])

    def _result(self, passage: Passage, rows: Statistics) -> Score | NextokError:
        unscored = int(bool(passage.ids) and not passage.before and not self.masked)
        logprobs = rows[unscored:-1, LOGPROB]
        if np.isnan(logprobs).any():
            return ModelFault(NOT_FINITE)
        spans = passage.spans[unscored:]
        covered = passage.text[spans[0][0] : spans[-1][1] if self.masked else None] if spans else ""
        return Score(
            float(logprobs.sum()) if len(logprobs) else None,
            len(logprobs),
            passage.ids[unscored:].count(self.tokenizer.unknown),  # type: ignore[arg-type]
            self.masked,
            len(covered),
            len(covered.encode()),
            partial(passage.describe, self.tokenizer),
            passage.unknown_bytes(self.tokenizer, unscored),
            rows,
        )


def _trunks(ordered: list[_Window], least: int) -> list[_Window]:
    """The windows that share fewer than `least` tokens. The others become their branches."""
    trunks: list[_Window] = []
    path: list[_Window] = []  # from a trunk to the last window
    for window in ordered:
        alike = path and (path[-1].source, path[-1].context) == (window.source, window.context)
        shared = shared_length([path[-1].rest, window.rest]) if alike else 0
        if shared < least:
            trunks.append(window)
            path = []
        else:
            while path[-1].shared >= shared:
                path.pop()
            window.shared = shared
            path[-1].branches.append(window)
        path.append(window)
    return trunks


def _worth_sharing(windows: list[_Window], index: int, known: int) -> int:
    """How much of a window's context to read on behalf of those after it, `known` at least."""
    context = windows[index].context
    for others, later in enumerate(windows[index + 1 : index + 1 + _CALL_TOKENS], 1):
        shared = shared_length([context, later.context])
        if (shared - known) * others >= _CALL_TOKENS:
            return shared
    return known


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

"""Windows of tokens through an engine, in flat batches, computing a shared prefix only once."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from nextok.engines.protocol import UNBOUNDED, Engine, Feed, Floats, State, Statistics, chunks
from nextok.text.prompts import shared_length

# A forward pass of its own for a shared prefix costs about as much as this many tokens in a batch.
_PASS_TOKENS = 8


@dataclass(slots=True)
class Window:
    source: list[int]  # for an encoder
    context: list[int]  # tokens after which no prediction is wanted
    tokens: list[int]  # all but the first of these are scored
    rows: Statistics  # receives the results
    # Windows that begin as this one does, like the two of a minimal pair, fork from its state.
    branches: list["Window"] = field(default_factory=list)
    shared: int = 1  # how many `tokens` it has in common with the window that it branches from


class Batch:
    """Collects feeds until they fill a forward pass. All results are in place after `finish`."""

    def __init__(self, engine: Engine, boundary: Floats, entropy: bool) -> None:
        self._engine, self._boundary, self._entropy = engine, boundary, entropy
        self._feeds: list[Feed] = []
        self._targets: list[int] = []
        self._results: list[Statistics] = []
        self._tokens = 0
        self._trunks: deque[tuple[Window, State]] = deque()  # whose branches are still to add
        self._computed = 0  # how many of those have been through the engine

    def add(self, feed: Feed, targets: list[int], rows: Statistics, source_length: int = 0) -> None:
        self._feeds.append(feed)
        self._targets += targets
        self._results.append(rows)
        self._tokens += len(feed.tokens) + source_length
        if self._tokens >= self._engine.step_tokens:  # so a full chunk runs before the next one
            self._forward()

    def add_tokens(
        self, state: State, tokens: list[int], rows: Statistics, source_length: int = 0
    ) -> None:
        """Feed all but the last token, and score as many of the last ones as there are rows."""
        first = len(tokens) - 1 - len(rows)  # the position that predicts the first target
        for part in chunks(len(tokens) - 1, causal=True, size=self._engine.step_tokens):
            wanted = range(max(part.start, first) - part.start, part.stop - part.start)
            scored = slice(max(0, part.start - first), max(0, part.stop - first))
            targets = tokens[first + 1 + scored.start : first + 1 + scored.stop]
            feed = Feed(state, tokens[part], wanted, len(tokens) - part.stop)
            self.add(feed, targets, rows[scored], source_length)
            source_length = 0

    def add_windows(self, windows: Iterable[Window]) -> None:
        # In sorted order, windows that begin alike are neighbours.
        ordered = sorted(windows, key=lambda each: (each.source, each.context, each.tokens))
        if self._engine.undoable == UNBOUNDED:  # a recurrent state or a window cannot be cut back
            # A branch waits for a later pass, which is free only if there is one anyway.
            several = sum(len(each.tokens) for each in ordered) > 2 * self._engine.step_tokens
            ordered = _trunks(ordered, least=2 if several else _PASS_TOKENS)
        for source, same_source in groupby(ordered, key=lambda each: each.source):
            self._add_with_source(source, list(same_source))

    def finish(self) -> None:
        while self._feeds or self._trunks:
            self._forward()
            self._add_branches()

    def _add_with_source(self, source: list[int], windows: list[Window]) -> None:
        engine = self._engine
        root, prefix = engine.open(source), list[int]()  # `root` is the state after `prefix`
        for index, window in enumerate(windows):
            cached = shared_length([prefix, window.context])
            if cached < len(prefix) and engine.undoable == UNBOUNDED:
                root = root.fork(cached)
            elif cached < len(prefix):
                root, cached = engine.open(source), 0
            prefix = window.context[: _worth_sharing(windows, index, cached)]
            for part in chunks(len(prefix) - cached, causal=True, size=engine.step_tokens):
                engine.score([Feed(root, prefix[cached:][part], ())], ())
            state, tokens = root.fork(), window.context[len(prefix) :] + window.tokens
            self.add_tokens(state, tokens, window.rows, 0 if index else len(source))
            if window.branches:
                self._trunks.append((window, state))
            self._add_branches()

    def _add_branches(self) -> None:
        while self._computed:
            trunk, trunk_state = self._trunks.popleft()
            self._computed -= 1
            for window in trunk.branches:
                known = window.shared - 1
                window.rows[:known] = trunk.rows[:known]
                state = trunk_state.fork(len(window.context) + known)
                self.add_tokens(state, window.tokens[known:], window.rows[known:])
                if window.branches:
                    self._trunks.append((window, state))

    def _forward(self) -> None:
        found = self._engine.score(self._feeds, self._targets, self._boundary, self._entropy)
        for rows in self._results:
            rows[:], found = found[: len(rows)], found[len(rows) :]
        self._feeds, self._targets, self._results, self._tokens = [], [], [], 0
        self._computed = len(self._trunks)


def _trunks(ordered: list[Window], least: int) -> list[Window]:
    """The windows that share fewer than `least` tokens. The others become their branches."""
    trunks: list[Window] = []
    path: list[Window] = []  # from a trunk to the last window
    for window in ordered:
        alike = path and (path[-1].source, path[-1].context) == (window.source, window.context)
        shared = shared_length([path[-1].tokens, window.tokens]) if alike else 0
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


def _worth_sharing(windows: list[Window], index: int, cached: int) -> int:
    """How much of a window's context to prefill for those after it too; `cached` at least."""
    context = windows[index].context
    for others, later in enumerate(windows[index + 1 : index + 1 + _PASS_TOKENS], 1):
        shared = shared_length([context, later.context])
        if (shared - cached) * others >= _PASS_TOKENS:
            return shared
    return cached

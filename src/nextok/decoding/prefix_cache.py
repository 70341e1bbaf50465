"""The KV caches of recent sequences, so that a prompt that begins alike skips that much prefill."""

from typing import NamedTuple

from nextok.engines.protocol import Engine, State
from nextok.text.prompts import shared_length

MAX_ENTRIES = 16
MAX_BYTES = 48 << 20  # the newest entry stays, whatever its size, until the next prompt
PAGE_TOKENS = 16  # the KV cache is paged, so a sequence may hold this many more than it has


class _Entry(NamedTuple):
    tokens: list[int]
    state: State


class PrefixCache:
    def __init__(
        self, engine: Engine, max_entries: int = MAX_ENTRIES, max_bytes: int = MAX_BYTES
    ) -> None:
        self._engine, self._max_entries = engine, max_entries
        self._max_tokens = max_bytes / (engine.cache_bytes_per_token or 1)
        self._entries: list[_Entry] = []  # oldest first

    def open(self, prompt: list[int]) -> tuple[State, int]:
        """A new state with the longest cached prefix of a prompt, and the length of that.

        It never has the last token, whose prefill gives the first logits.
        """
        tokens = prompt[:-1]
        hits = [(shared_length([entry.tokens, tokens]), entry.state) for entry in self._entries]
        length, state = max(hits, key=lambda hit: hit[0], default=(0, None))
        state = state.fork(length) if state and length else self._engine.open()
        self.evict(self._max_tokens)
        return state, length

    def insert(self, tokens: list[int], state: State) -> None:
        """Cache a state that holds exactly these tokens. The caller still owns it."""
        if self._engine.cache_bytes_per_token:  # a state of fixed size cannot be cut to a prefix
            self.discard(tokens)
            self._entries.append(_Entry(tokens, state.fork()))
            self.evict(self._max_tokens, spared=1)

    def discard(self, tokens: list[int]) -> None:
        """Drop the entries that are prefixes of these tokens."""
        kept: list[_Entry] = []
        dropped: list[_Entry] = []
        for entry in self._entries:
            (dropped if tokens[: len(entry.tokens)] == entry.tokens else kept).append(entry)
        self._entries = kept  # first, so that Ctrl-C leaves no closed state in the cache
        for entry in dropped:
            entry.state.close()

    def evict(self, max_tokens: float, spared: int = 0) -> None:
        """Drop the oldest entries, until the rest fit or only `spared` are left."""
        entries = self._entries
        while len(entries) > spared and (
            len(entries) > self._max_entries
            or sum(len(entry.tokens) + PAGE_TOKENS for entry in entries) > max_tokens
        ):
            entries.pop(0).state.close()

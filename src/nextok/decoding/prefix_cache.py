"""States of recent sequences, kept so that a prompt that begins the same way is not read again."""

from typing import NamedTuple

from nextok.engines.protocol import Engine, State
from nextok.text.prompts import shared_length

MOST_ENTRIES = 16
MOST_BYTES = 48 << 20  # the newest entry stays, whatever its size, until the next prompt
PAGE_TOKENS = 16  # a cache is taken in pages, so a sequence may hold this many more than it has


class _Entry(NamedTuple):
    tokens: list[int]
    state: State


class PrefixCache:
    def __init__(
        self, engine: Engine, most_entries: int = MOST_ENTRIES, most_bytes: int = MOST_BYTES
    ) -> None:
        self._engine, self._most_entries = engine, most_entries
        self._most_tokens = most_bytes / (engine.cache_bytes_per_token or 1)
        self._entries: list[_Entry] = []  # oldest first

    def open(self, prompt: list[int]) -> tuple[State, int]:
        """A state that has read the start of a prompt, but never all of it, and how many tokens."""
        tokens = prompt[:-1]
        shares = [(shared_length([entry.tokens, tokens]), entry.state) for entry in self._entries]
        length, state = max(shares, key=lambda share: share[0], default=(0, None))
        state = state.fork(length) if state and length else self._engine.open()
        self.trim(self._most_tokens)
        return state, length

    def keep(self, read: list[int], state: State) -> None:
        """Remember a state that has read exactly these tokens. The caller still owns it."""
        if self._engine.cache_bytes_per_token:
            self.forget(read)
            self._entries.append(_Entry(read, state.fork()))
            self.trim(self._most_tokens, spared=1)

    def forget(self, read: list[int]) -> None:
        """Drop the entries that these tokens begin with."""
        self._entries = [
            entry for entry in self._entries if read[: len(entry.tokens)] != entry.tokens
        ]

    def trim(self, most_tokens: float, spared: int = 0) -> None:
        """Drop the oldest entries, until the rest fit or only `spared` are left."""
        entries = self._entries
        while len(entries) > spared and (
            len(entries) > self._most_entries
            or sum(len(entry.tokens) + PAGE_TOKENS for entry in entries) > most_tokens
        ):
            entries.pop(0).state.close()

"""States of recent sequences, kept so that a prompt that begins the same way is not read again."""

from typing import NamedTuple

from nextok.engines.protocol import Engine, State
from nextok.text.prompts import shared_length

MOST_ENTRIES = 16
MOST_BYTES = 48 << 20  # the newest entry stays, whatever its size, until the next prompt


class _Entry(NamedTuple):
    tokens: list[int]
    state: State


class PrefixCache:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._entries: list[_Entry] = []  # oldest first

    def open(self, prompt: list[int]) -> tuple[State, int]:
        """A state that has read the start of a prompt, but never all of it, and how many tokens."""
        tokens = prompt[:-1]
        shares = [(shared_length([entry.tokens, tokens]), entry.state) for entry in self._entries]
        length, state = max(shares, key=lambda share: share[0], default=(0, None))
        state = state.fork(length) if state and length else self._engine.open()
        self._trim(spared=0)
        return state, length

    def keep(self, read: list[int], state: State) -> None:
        """Remember a state that has read exactly these tokens. The caller still owns it."""
        if self._engine.cache_bytes_per_token:
            self.forget(read)
            self._entries.append(_Entry(read, state.fork()))
            self._trim(spared=1)

    def forget(self, read: list[int]) -> None:
        """Drop the entries that these tokens begin with."""
        self._entries = [
            entry for entry in self._entries if read[: len(entry.tokens)] != entry.tokens
        ]

    def _trim(self, spared: int) -> None:
        entries, most_tokens = self._entries, MOST_BYTES / (self._engine.cache_bytes_per_token or 1)
        while len(entries) > spared and (
            len(entries) > MOST_ENTRIES or sum(len(entry.tokens) for entry in entries) > most_tokens
        ):
            entries.pop(0).state.close()

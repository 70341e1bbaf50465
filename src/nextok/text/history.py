"""A conversation's tokens, kept from turn to turn so that a turn costs no more as it grows."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

from nextok.text.prompts import shared_length

Message = dict[str, str]

# A template may do anything, such as number the turns. So a short conversation is also encoded
# whole, as is a long one each time it doubles, and one difference ends the shortcut.
_SHORT = 16  # exchanges
# Forgetting moves every token, so all are prefilled again. To keep that rare, a long
# conversation forgets at least this share of its exchanges.
_SHARE = 1 / 4


class Turn(NamedTuple):
    question: Message
    ids: list[int]  # of the whole prompt
    forgotten: int  # exchanges, to make room


class History:
    def __init__(self, encode: Callable[[list[Message]], list[int]], most_tokens: int) -> None:
        self._encode, self._most_tokens = encode, most_tokens
        self._messages: list[Message] = []  # the user's and the assistant's, in turn
        self._ids: list[int] = []  # of the prompt for the last answer
        self._extends = True
        self._checked = 0  # the most exchanges that have been encoded whole

    def asking(self, content: str) -> Turn:
        """The next prompt. The history changes only when it is answered."""
        question, exchanges = {"role": "user", "content": content}, len(self._messages) // 2
        ids = self._extended(question)
        if ids is None or exchanges <= _SHORT or exchanges >= 2 * self._checked:
            whole = self._whole(question, 0)
            self._extends, ids = self._extends and ids in (None, whole), whole
            self._checked = max(self._checked, exchanges)
        if len(ids) <= self._most_tokens or not exchanges:
            return Turn(question, ids, 0)
        forgotten = int(exchanges * _SHARE) if exchanges > _SHORT else 1
        if len(ids := self._whole(question, forgotten)) > self._most_tokens:

            def fits(count: int) -> bool:
                return len(self._whole(question, count)) <= self._most_tokens

            forgotten = bisect_left(range(exchanges), True, lo=forgotten, key=fits)
            ids = self._whole(question, forgotten)
        return Turn(question, ids, forgotten)

    def add(self, turn: Turn, answer: str) -> None:
        del self._messages[: 2 * turn.forgotten]
        self._messages += turn.question, {"role": "assistant", "content": answer}
        self._ids = turn.ids

    def _whole(self, question: Message, forgotten: int) -> list[int]:
        return self._encode([*self._messages[2 * forgotten :], question])

    def _extended(self, question: Message) -> list[int] | None:
        """The last prompt, changed as a conversation of only its last exchanges would change."""
        if not self._extends or len(self._messages) <= 4:
            return None
        recent = self._messages[-4:]
        old, new = self._encode(recent[:-1]), self._encode([*recent, question])
        shared = shared_length([old, new])
        kept = len(self._ids) - (len(old) - shared)
        return self._ids[:kept] + new[shared:] if self._ids[kept:] == old[shared:] else None

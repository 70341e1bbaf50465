"""The part of a result that can be sent while its search goes on."""

from collections.abc import Sequence
from dataclasses import dataclass

from nextok.decoding.draft import Draft
from nextok.decoding.results import Hypothesis, Piece


@dataclass
class Cursor:
    """How much of a result has been streamed. Every later contender begins with that much."""

    tokens: int = 0
    characters: int = 0

    def agreed(self, drafts: list[Draft]) -> Piece | None:
        """Whatever else every draft agrees on."""
        ids = [draft.token_ids for draft in drafts]
        tokens = _agreed(ids, self.tokens, min(map(len, ids), default=0))
        if tokens.stop <= tokens.start:
            return None
        certain = min(draft.certain_length for draft in drafts)
        text = _agreed([draft.characters for draft in drafts], self.characters, certain)
        self.tokens, self.characters = tokens.stop, text.stop
        first = drafts[0]
        return Piece("".join(first.characters[text]), ids[0][tokens], first.logprobs[tokens])

    def rest(self, result: Hypothesis) -> Piece:
        tokens = result.token_ids[self.tokens :], result.logprobs[self.tokens :]
        return Piece(result.text[self.characters :], *tokens, result.finish_reason)


def _agreed(lists: Sequence[Sequence[object]], start: int, limit: int) -> slice:
    """How far, from `start` and within `limit`, the lists are alike."""
    end = max(start, limit) if len(lists) == 1 else start
    while end < limit and len({each[end] for each in lists}) == 1:
        end += 1
    return slice(start, end)

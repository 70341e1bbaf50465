"""A beam search as a tree: at each step, what was offered and what became of it."""

from dataclasses import dataclass
from typing import Any, Literal

from nextok.decoding.search import BeamCandidate
from nextok.decoding.sequence import Sequence
from nextok.explain.focus import Omissions
from nextok.text.tokenizers.base import Tokenizer

MOST_LEVELS = 256
MOST_OFFERS = 16  # at a level, beside those that lead to the result

Fate = Literal["kept", "pruned", "finished", "outranked", "abandoned"]


@dataclass(eq=False)
class _Node:
    parent: "_Node | None"
    token: int
    total: float
    score: float | None  # once it has ended
    fate: Fate


class Tree:
    def __init__(self) -> None:
        self._levels: list[list[_Node]] = []
        self._depth = 0
        self._live: dict[Sequence, _Node] = {}
        self._finished: dict[Sequence, _Node] = {}  # best first

    def grow(
        self, offers: list[BeamCandidate], live: list[Sequence], finished: list[Sequence]
    ) -> None:
        nodes, level = self._live | self._finished, []
        for parent, token, total, child in offers:
            score = child.score if child and child.finish_reason else None
            fate: Fate = "pruned" if not child else "outranked" if child.finish_reason else "kept"
            level.append(_Node(nodes.get(parent), token, total, score, fate))
            if child:
                nodes[child] = level[-1]
        self._live = {sequence: nodes[sequence] for sequence in live}
        self._finished = {sequence: nodes[sequence] for sequence in finished if sequence in nodes}
        self._depth += bool(level)
        if level and len(self._levels) < MOST_LEVELS:
            self._levels.append(level)

    def describe(self, tokenizer: Tokenizer, omissions: Omissions) -> list[list[dict[str, Any]]]:
        """A list of nodes for each step, best first. `parent` indexes the list before."""
        for node in self._live.values():
            node.fate = "abandoned"
        for sequence, node in self._finished.items():
            node.fate, node.score = "finished", sequence.score
        best, ancestor = set(), next(iter(self._finished.values()), None)
        while ancestor:
            best.add(ancestor)
            ancestor = ancestor.parent
        levels = []
        places: dict[_Node | None, int | None] = {None: None}
        for level in self._levels:
            shown = [
                node
                for rank, node in enumerate(level)
                if node.parent in places and (rank < MOST_OFFERS or node in best)
            ]
            levels.append(
                [
                    {
                        "parent": places[node.parent],
                        "token_id": node.token,
                        "text": tokenizer.label(node.token),
                        "total": node.total,
                        "score": node.score,
                        "fate": node.fate,
                        "best": node in best,
                    }
                    for node in shown
                ]
            )
            places = {node: index for index, node in enumerate(shown)}
        omissions.note("beam_steps", len(levels), self._depth)
        omissions.note("beam_offers", sum(map(len, levels)), sum(map(len, self._levels)))
        return levels

"""Two uses of scores on a corpus: filtering by perplexity, and a table with a word a row."""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from nextok.errors import NextokError
from nextok.files.records import Record, Text
from nextok.scoring.passages import with_separators
from nextok.scoring.results import Score, Surprisal, detail_of, word_of
from nextok.scoring.scorer import Pair, Scorer
from nextok.text.tokenizers.base import Tokenizer

Group = list[Record]  # the rows of one text

# White space, controls, the blank braille cell, and Unicode's default ignorable code points.
_PADDING = re.compile(
    r"[\s\x00-\x1f\x7f-\x9f\u2800\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f"
    r"\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb"
    r"\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]+"
)


def without_padding(text: Text) -> Text:
    """What the filter scores. Runs of blank or invisible characters are likely, and hide junk."""
    if not isinstance(text, str):
        return text

    def shortened(run: re.Match[str]) -> str:
        if run.start() == 0 or run.end() == len(text):
            return ""
        return "\n" if "\n" in run[0] else next(filter(str.isspace, run[0]), run[0][0])

    return _PADDING.sub(shortened, text)


class RowScores(NamedTuple):
    """Of one column of a group."""

    whole: Score
    rows: list[Surprisal]
    shared_tokens: int  # that lie in several rows


def grouped(records: Iterable[Record]) -> list[Group]:
    """In the order of their first rows. A row whose key is unknown is a group of its own."""
    groups: dict[object, Group] = {}
    for record in records:
        groups.setdefault(record.group or record.index, []).append(record)
    return list(groups.values())


def score_groups(
    scorer: Scorer,
    tokenizer: Tokenizer,
    groups: Sequence[Group],
    context_of: Callable[[Record], object],
    separator: str | None,
) -> Generator[list[RowScores | NextokError], None, None]:
    """For each group, a result or an error for each column. Its first row gives the context."""
    row_ends: deque[list[int]] = deque()  # of the texts that the scorer has taken

    def pairs(group: Group) -> Iterator[Pair | NextokError]:
        context = _bad_row(group) or context_of(group[0])
        for cells in zip(*(record.texts for record in group), strict=True):
            pieces = with_separators(tokenizer, list(map(str, cells)), separator)
            row_ends.append(list(accumulate(map(len, pieces))))
            yield context if isinstance(context, NextokError) else ("".join(pieces), context)

    def by_row(group: Group, score: Score | NextokError) -> RowScores | NextokError:
        ends = row_ends.popleft()
        if isinstance(score, NextokError):
            return _bad_row(group) or score.prefixed(f"The group at {group[0].place}: ")
        cuts = set(ends)
        shared = sum(not cuts.isdisjoint(range(each.start + 1, each.end)) for each in score.tokens)
        return RowScores(score, regions(score, ends), shared)

    with closing(scorer.each(pair for group in groups for pair in pairs(group))) as scores:
        for group in groups:
            yield [by_row(group, score) for score in islice(scores, len(group[0].texts))]


def _bad_row(group: Group) -> NextokError | None:
    for record in group:
        if record.error:
            return record.error
        if not all(isinstance(text, str) for text in record.texts):
            return NextokError(f"{record.place} has a list; a group needs a string in each row.")
    return None


def regions(score: Score, ends: Sequence[int]) -> list[Surprisal]:
    """Like `Score.words`, for a text that the caller has cut at the ascending offsets `ends`.

    A token that lies in several regions is shared out by its characters. An end token is in none.
    """
    text, tokens, boundaries = detail_of(score)
    starts = [0, *ends]
    shares: list[list[Surprisal]] = [[] for _ in ends]
    for token, (before, after) in zip(tokens, pairwise(boundaries), strict=True):
        if token.start == token.end and not token.text.isspace():
            continue
        first = min(bisect_right(ends, token.start), len(ends) - 1)
        for index in range(first, max(first, bisect_right(ends, token.end - 1)) + 1):
            overlap = min(token.end, ends[index]) - max(token.start, starts[index])
            share = overlap / (token.end - token.start) if token.end > token.start else 1
            logprob = None if token.logprob is None else share * (token.logprob + after - before)
            if share:
                shares[index].append(replace(token, logprob=logprob))
    found = []
    for own, start, end in zip(shares, starts, ends, strict=False):
        word = word_of(text, own, 0) if own else Surprisal(None, "", 0, 0, None)
        found.append(replace(word, text=text[start:end], start=start, end=end))
    return found

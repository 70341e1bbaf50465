"""One call of `score` on an n-gram model, to which each line is a sentence.

Plain strings go to the engine many at a time, and only their totals come back. A context, token
ids, and reading a score's `tokens` take the slower way, a line at a time. The sums are the same.
"""

import re
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Mapping
from itertools import chain, islice, repeat
from typing import Any

from nextok.checks import integer, optional, refuse
from nextok.engines.ngram.engine import NgramEngine
from nextok.engines.protocol import Engine
from nextok.errors import NextokError, notices
from nextok.scoring.calls import Pair, checked_ends
from nextok.scoring.passages import spell
from nextok.scoring.results import Detail, Score, joined, surprisals
from nextok.text.prompts import LINE_END, PromptEncoder, is_ids
from nextok.text.tokenizers.base import Span, checked_text
from nextok.text.tokenizers.trained import END, START, UNKNOWN, TrainedTokenizer

GROUP_CHARACTERS = 1 << 15  # to score at once: few enough for the work to stay in cache

_LINE = re.compile(rf"([^\r\n]*)(?:{LINE_END.pattern}|\Z)")


class SentenceCall:
    def __init__(
        self, engine: Engine, prompts: PromptEncoder, settings: Mapping[str, object]
    ) -> None:
        assert isinstance(engine, NgramEngine) and isinstance(prompts.tokenizer, TrainedTokenizer)
        self._engine, self._prompts, self._tokenizer = engine, prompts, prompts.tokenizer
        self._bos, self._eos = (end is not False for end in checked_ends(settings))
        # These change nothing, but let one set of settings serve a comparison of several models.
        optional(integer(engine.order), "window", settings.get("window"))
        optional(integer(1), "stride", settings.get("stride"))
        self._warned = False

    def each(
        self, pairs: Iterable[Pair | NextokError]
    ) -> Generator[Score | NextokError, None, None]:
        unread = iter(pairs)
        while True:
            plain: list[str] = []
            other, size = None, 0
            try:
                for pair in unread:
                    if not (isinstance(pair, tuple) and type(pair[0]) is str and pair[1] is None):
                        other = pair
                        break
                    plain.append(pair[0])
                    if (size := size + len(pair[0]) + 1) >= GROUP_CHARACTERS:
                        break
            except Exception:  # of the input: what was read before it still gets its score
                yield from self._plain(plain)
                raise
            if other is None and not plain:
                return
            yield from self._plain(plain)
            if other is not None:
                yield other if isinstance(other, NextokError) else self._attempt(*other)

    def at_once(self, texts: list[Any]) -> list[Score] | None:
        if set(map(type, texts)) != {str}:
            return None
        size = 1 + GROUP_CHARACTERS * len(texts) // (sum(map(len, texts)) + len(texts))
        groups = (texts[start : start + size] for start in range(0, len(texts), size))
        try:
            return list(chain.from_iterable(map(self._totals, groups)))
        except (UnicodeEncodeError, NextokError):  # `each` will say which text it was
            return None

    def parts(self, pieces: Iterator[str], context: object = None) -> Iterator[Score]:
        blocks = _whole_lines(pieces)
        if context is not None:
            first = next(blocks)
            line = next(_LINE.finditer(first))[0]
            yield self._score(line, context)
            blocks = chain(filter(None, [first[len(line) :]]), blocks)
        for block in blocks:
            yield from self._totals([checked_text(block)])

    def _plain(self, texts: list[str]) -> Iterable[Score | NextokError]:
        try:
            return self._totals(texts) if texts else ()
        except (UnicodeEncodeError, NextokError):  # find out which text it was
            return map(self._attempt, texts, repeat(None))

    def _totals(self, texts: list[str]) -> Iterator[Score]:
        block, lines = "\n".join(texts) + "\n", None
        if "\r" in block or block.count("\n") > len(texts):
            whole = [LINE_END.sub("\n", text).removesuffix("\n") + "\n" for text in texts]
            block, lines = "".join(whole), [text.count("\n") for text in whole]
        figures: tuple[list[Any], ...] = self._engine.score_sentences(
            self._tokenizer.encode_lines(block), self._bos, self._eos
        )
        if lines:
            figures = tuple([sum(islice(each, n)) for n in lines] for each in map(iter, figures))
        sizes = map(len, texts), map(len, texts if block.isascii() else map(str.encode, texts))
        return map(Score, *figures, repeat(False), *sizes, repeat(self._detail), texts)

    def _detail(self, text: str) -> Detail:
        return self._score(text, None)._detail

    def _attempt(self, text: object, context: object) -> Score | NextokError:
        try:
            return self._score(text, context)
        except NextokError as error:
            return error

    def _score(self, text: Any, context: object) -> Score:
        joins = isinstance(text, str) and isinstance(context, str)
        before = [] if context is None or joins else self._prompts.body(context)
        if is_ids(text):
            ids = self._prompts.body(text)
            text, spans = spell(self._tokenizer, ids, self._tokenizer.special.issuperset(before))
            return self._sentence(text, len(text), before, ids, spans)
        if not isinstance(text, str):
            refuse("A text to score", text, "a string or a list of token ids")
        behind = LINE_END.split(checked_text(context))[-1] if joins else ""
        scores: list[Score] = []
        for match in _LINE.finditer(checked_text(text)):
            if match[0] or not scores:
                context_ids, ids, spans = self._split(behind, match[1])
                scores.append(
                    self._sentence(match[0], len(match[1]), before + context_ids, ids, spans)
                )
                before, behind = [], ""
        return scores[0] if len(scores) == 1 else joined(scores)

    def _split(self, behind: str, line: str) -> tuple[list[int], list[int], list[Span]]:
        """The context's ids, then the ids and spans of every token that covers any of the line."""
        ids, spans = self._tokenizer.spans(behind + line)
        own = bisect_right(spans, len(behind), key=lambda span: span[1]) if behind else 0
        fused = own < len(ids) and ids[own] == UNKNOWN and behind[spans[own][0] :].strip()
        if fused and not self._warned:
            self._warned = True
            notices.warning(
                "The context and the text join into the unknown word %r; if they are separate "
                "words, begin the text with a space.",
                (behind + line)[slice(*spans[own])].strip()[:60],
            )
        spans = [(max(0, start - len(behind)), end - len(behind)) for start, end in spans[own:]]
        return ids[:own], ids[own:], spans

    def _sentence(
        self, text: str, end: int, before: list[int], ids: list[int], spans: list[Span]
    ) -> Score:
        """`end` is where the sentence ends in `text`, which may go on to a line end."""
        if self._eos and ids[-1:] != [END]:
            ids, spans = [*ids, END], [*spans, (end, end)]
        logprobs = self._engine.score_tokens([START] * self._bos + before, ids)
        if START in ids:  # it begins a sentence, and is never predicted
            scored = [index for index, token in enumerate(ids) if token != START]
            ids, spans = [ids[index] for index in scored], [spans[index] for index in scored]
            logprobs = [logprobs[index] for index in scored]
        return Score(
            sum(logprobs, 0.0),
            len(ids),
            ids.count(UNKNOWN),
            False,
            len(text),
            len(text.encode()),
            lambda text: (text, surprisals(self._tokenizer, text, ids, spans, logprobs)),
            text,
        )


def _whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, cut only after line feeds. An empty text is one empty line."""
    unfinished: list[str] = []
    any_given = False
    for piece in pieces:
        start = 0
        while end := piece.find("\n", start + GROUP_CHARACTERS) + 1 or piece.rfind("\n", start) + 1:
            yield "".join([*unfinished, piece[start:end]])
            unfinished, start, any_given = [], end, True
        unfinished.append(piece[start:])
    if (rest := "".join(unfinished)) or not any_given:
        yield rest

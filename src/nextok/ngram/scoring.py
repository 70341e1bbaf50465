"""One call of `score` on an n-gram model, to which each line is a sentence.

Plain strings go to the engine many at a time, and only their totals come back. A context, token
ids, and reading a score's `tokens` take the slower way, a line at a time. The sums are the same.
"""

import re
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, compress, islice, repeat
from typing import Any

import numpy as np

from nextok.checks import integer, optional, refuse
from nextok.engines.protocol import LOGPROB, NO_BOUNDARY, Engine, Feed
from nextok.errors import NextokError
from nextok.ngram.engine import NgramEngine
from nextok.ngram.model import END, START, UNKNOWN, NgramTokenizer
from nextok.scoring.passages import Passage, boundary_tokens, ending, lead_for
from nextok.scoring.results import Detail, Score, detail_of, joined
from nextok.scoring.scorer import Pair, ScoreParams
from nextok.text.detokenizer import detokenize
from nextok.text.prompts import LINE_END, PromptEncoder, is_ids
from nextok.text.tokenizers.base import checked_text

GROUP_CHARACTERS = 1 << 15  # to score at once: few enough for the work to stay in cache

_LINE = re.compile(rf"([^\r\n]*)(?:{LINE_END.pattern}|\Z)")


class SentenceScorer:
    def __init__(
        self, engine: Engine, prompts: PromptEncoder, settings: Mapping[str, object]
    ) -> None:
        assert isinstance(engine, NgramEngine) and isinstance(prompts.tokenizer, NgramTokenizer)
        self._engine, self._prompts, self._tokenizer = engine, prompts, prompts.tokenizer
        self._params = params = ScoreParams.checked(settings)
        self._bos, self._eos = params.bos is not False, params.eos is not False
        # These change nothing, but let one set of settings serve a comparison of several models.
        optional(integer(engine.order), "window", params.window)
        optional(integer(1), "stride", params.stride)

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
                yield from self._score_plain(plain)
                raise
            if other is None and not plain:
                return
            yield from self._score_plain(plain)
            if other is not None:
                yield other if isinstance(other, NextokError) else self._score_or_error(*other)

    def at_once(self, texts: list[Any]) -> list[Score] | None:
        if set(map(type, texts)) != {str}:
            return None
        size = 1 + GROUP_CHARACTERS * len(texts) // (sum(map(len, texts)) + len(texts))
        groups = (texts[start : start + size] for start in range(0, len(texts), size))
        try:
            return list(chain.from_iterable(map(self._score_batch, groups)))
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
            yield from self._score_batch([checked_text(block)])

    def _score_plain(self, texts: list[str]) -> Iterable[Score | NextokError]:
        try:
            return self._score_batch(texts) if texts else ()
        except (UnicodeEncodeError, NextokError):  # find out which text it was
            return map(self._score_or_error, texts, repeat(None))

    def _score_batch(self, texts: list[str]) -> Iterator[Score]:
        block, lines = "\n".join(texts) + "\n", None
        if "\r" in block or block.count("\n") > len(texts):
            whole = [LINE_END.sub("\n", text).removesuffix("\n") + "\n" for text in texts]
            block, lines = "".join(whole), [text.count("\n") for text in whole]
        columns: tuple[list[Any], ...] = self._engine.score_sentences(
            self._tokenizer.encode_lines(block), self._bos, self._eos
        )
        if lines:
            columns = tuple([sum(islice(each, n)) for n in lines] for each in map(iter, columns))
        if 0 in columns[1]:
            totals = [total if count else None for total, count, _ in zip(*columns, strict=True)]
            columns = totals, *columns[1:]
        sizes = map(len, texts), map(len, texts if block.isascii() else map(str.encode, texts))
        on_demand = repeat(self._detail), repeat(self._unknown_bytes)
        return map(Score, *columns, repeat(False), *sizes, *on_demand, texts)

    def _detail(self, text: str) -> Detail:
        return detail_of(self._score(text, None))

    def _unknown_bytes(self, text: str) -> int:
        tokenizer, lines = self._tokenizer, LINE_END.split(text)
        passages = (Passage(line, *tokenizer.spans(line), []) for line in lines)
        return sum(passage.unknown_bytes(tokenizer) for passage in passages)

    def _score_or_error(self, text: object, context: object) -> Score | NextokError:
        try:
            return self._score(text, context)
        except NextokError as error:
            return error

    def _score(self, text: Any, context: object) -> Score:
        joins = isinstance(text, str) and isinstance(context, str)
        before = [] if context is None or joins else self._prompts.tokenize(context)
        if is_ids(text):
            ids = self._prompts.tokenize(text)
            text, spans = detokenize(self._tokenizer, ids, before)
            return self._score_line(Passage(text, ids, spans, before), len(text))
        if not isinstance(text, str):
            refuse("A text to score", text, "a string or a list of token ids")
        behind = LINE_END.split(checked_text(context))[-1] if joins else ""
        lead = lead_for(self._tokenizer, self._params.separator, behind or before, text)
        unseen = len(lead)
        scores: list[Score] = []
        for match in _LINE.finditer(checked_text(lead + text)):
            if match[0] or not scores:
                ids, spans = self._tokenizer.spans(behind + match[1])
                # Every token that covers any of the line is the line's.
                shift = len(behind)
                own = bisect_right(spans, shift, key=lambda span: span[1]) if behind else 0
                spans = [(max(0, start - shift), end - shift) for start, end in spans[own:]]
                line = Passage(match[0], ids[own:], spans, before + ids[:own], unseen)
                scores.append(self._score_line(line, len(match[1])))
                before, behind, unseen = [], "", max(0, unseen - len(match[0]))
        return scores[0] if len(scores) == 1 else joined(scores)

    def _score_line(self, line: Passage, end: int) -> Score:
        """`end` is where the sentence ends in the line's text, which may go on to a line end."""
        if self._eos and line.ids[-1:] != [END]:
            line.ids, line.spans = [*line.ids, END], [*line.spans, (end, end)]
        line.previous = ending(self._tokenizer, line.before)[-1:]
        line.before = [START] * self._bos + line.before
        logprobs = self._engine.score_tokens(line.before, line.ids)
        scored = list(compress(logprobs, map(START.__ne__, line.ids)))
        return Score(
            sum(scored) if scored else None,
            len(scored),
            line.ids.count(UNKNOWN),
            False,
            len(line.text),
            len(line.text.encode()),
            partial(self._describe, logprobs),
            line.unknown_bytes(self._tokenizer),
            line,
        )

    def _describe(self, logprobs: list[float], line: Passage) -> Detail:
        params, tokenizer, engine = self._params, self._tokenizer, self._engine
        corrects = params.word_correction
        boundary = boundary_tokens(tokenizer, engine.vocab_size) if corrects else NO_BOUNDARY
        rows = np.full((len(line.ids) + 1, 4), np.nan)
        rows[:-1, LOGPROB] = logprobs
        # Anything more takes a position's whole distribution, so only where it is needed.
        needed = range(len(rows)) if params.entropy else line.word_ends(tokenizer)
        if at := list(needed) if params.entropy or len(boundary) else []:
            wanted = [len(line.before) + index - 1 for index in at]
            feed = Feed(engine.open(), line.before + line.ids, wanted)
            targets = [*line.ids, END]
            rows[at] = engine.score([feed], [targets[i] for i in at], boundary, params.entropy)
        # A start token begins a sentence, and is never predicted.
        kept = [index for index, token in enumerate(line.ids) if token != START]
        ids, spans = [line.ids[index] for index in kept], [line.spans[index] for index in kept]
        return replace(line, ids=ids, spans=spans).describe(tokenizer, rows[[*kept, -1]])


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

"""Pairs and conversations as records of the ids that `generate` will give the model."""

from collections.abc import Iterator, Sequence

import numpy as np

from nextok.errors import NextokError
from nextok.text.chat import Messages
from nextok.text.prompts import without_frame
from nextok.text.tokenizers.base import Tokenizer
from nextok.training.data.examples import Record
from nextok.training.data.spool import Spool

_NO_SOURCE = np.empty(0, np.uint32)

# The records of one pair or conversation, and the prompt by which it is held out or not.
Encoded = tuple[list[Record], Sequence[int]]


def encode_records(corpus: Spool, tokenizer: Tokenizer, has_encoder: bool) -> Iterator[Encoded]:
    for batch in corpus.batches():
        if corpus.shape == "chat":
            yield from (_located(tokenizer, messages, place) for messages, place in batch)
        elif has_encoder:
            yield from _translations(tokenizer, batch)
        elif tokenizer.has_chat_template:
            yield from (_exchange(tokenizer, source, target) for source, target in batch)
        else:
            yield from _completions(tokenizer, batch)


def _sides(
    tokenizer: Tokenizer, pairs: list[tuple[str, str]]
) -> Iterator[tuple[list[int], list[int]]]:
    sources = tokenizer.encode_batch([source for source, _ in pairs])
    targets = tokenizer.encode_batch([target for _, target in pairs], target=True)
    return ((a.tolist(), b.tolist()) for a, b in zip(sources, targets, strict=True))


def _translations(tokenizer: Tokenizer, pairs: list[tuple[str, str]]) -> Iterator[Encoded]:
    leading, trailing, end = list(tokenizer.leading), list(tokenizer.trailing), _end(tokenizer)
    for source, target in _sides(tokenizer, pairs):
        framed = leading + without_frame(source, leading, trailing) + trailing
        tokens = np.array(leading + without_frame(target, leading, end) + end, np.uint32)
        yield [Record(np.array(framed, np.uint32), tokens, np.ones(len(tokens), bool))], framed


def _completions(tokenizer: Tokenizer, pairs: list[tuple[str, str]]) -> Iterator[Encoded]:
    end = _end(tokenizer)
    for (source, target), (_, text) in zip(_sides(tokenizer, pairs), pairs, strict=True):
        if tokenizer.strips_leading_space:
            target = _continuing(tokenizer, text) or target
        prompt, answer = _started(tokenizer, source), without_frame(target, [], end) + end
        yield [_record(prompt + answer, [False] * len(prompt) + [True] * len(answer))], prompt


def _continuing(tokenizer: Tokenizer, text: str) -> list[int] | None:
    """A text's ids after a line feed, where they lack the space that a text's start is given."""
    before, both = (ids.tolist() for ids in tokenizer.encode_batch(["\n", "\n" + text]))
    return both[len(before) :] if both[: len(before)] == before else None


def _exchange(tokenizer: Tokenizer, source: str, target: str) -> Encoded:
    messages = [{"role": "user", "content": source}, {"role": "assistant", "content": target}]
    return _conversation(tokenizer, messages)


def _located(tokenizer: Tokenizer, messages: Messages, place: str) -> Encoded:
    try:
        return _conversation(tokenizer, messages)
    except NextokError as error:
        raise NextokError(f"{place}: {error}") from None


def _conversation(tokenizer: Tokenizer, messages: Messages) -> Encoded:
    """One record, unless the template rewrites earlier turns, as some do to drop reasoning."""
    records, prompts = [], []
    tokens: list[int] = []
    trained: list[bool] = []
    for turn in range(1, len(messages)):
        if messages[turn]["role"] != "assistant":
            continue
        prompt, answer = tokenizer.encode_answer(messages[: turn + 1])
        prompts.append(prompt)
        if prompt[: len(tokens)] != tokens:
            records.append(_record(tokens, trained))
            trained = []
        trained += [False] * (len(prompt) - len(trained)) + [True] * len(answer)
        tokens = prompt + answer
    return [*records, _record(tokens, trained)], prompts[0]


def _record(tokens: list[int], trained: list[bool]) -> Record:
    return Record(_NO_SOURCE, np.array(tokens, np.uint32), np.array(trained, bool))


def _started(tokenizer: Tokenizer, prompt: list[int]) -> list[int]:
    leading = list(tokenizer.leading)
    return leading + without_frame(prompt, leading, [])


def _end(tokenizer: Tokenizer) -> list[int]:
    """A model trained on plain text has no end token, and ends an answer as it ends a line."""
    if tokenizer.eos is None:
        return tokenizer.encode("\n", add_special_tokens=False)
    return [tokenizer.eos]

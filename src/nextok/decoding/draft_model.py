"""A second, cheaper model that guesses the next tokens of the model in use, the target."""

import numpy as np

from nextok.decoding.constraints import Constraints
from nextok.decoding.prefix_cache import PrefixCache
from nextok.decoding.sampling import sample_edited
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Engine, Feed, Logits, State
from nextok.engines.sampler import check_finite
from nextok.errors import NextokError, Option
from nextok.text.prompts import shared_length
from nextok.text.tokenizers.base import Tokenizer

# A family's later models often add a few control tokens.
_MOST_UNSHARED = 0.01
# A draft model is not worth a prefill of more than this many tokens for each that may follow.
_MOST_PREFILL_PER_TOKEN = 30
_LINE_FEED = b"\n"


class DraftModel:
    """Its vocabulary has the target's tokens, though perhaps under other ids or with padding."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        has_source: bool,
        target: Tokenizer,
        size: int,
        ends: frozenset[int],
    ) -> None:
        """`target`, `size` and `ends` are the target's tokenizer, vocab size and end tokens."""
        self.engine, self.has_source = engine, has_source
        self.prefix_cache = PrefixCache(engine, ends=ends)
        ids = _matching_ids(tokenizer, engine.vocab_size, target, size)
        stand_in = next(filter(None, (tokenizer.unknown, tokenizer.eos)), 0) % engine.vocab_size
        self.input_ids = [stand_in if token is None else token for token in ids]
        if _LINE_FEED in target.pieces[:size] and _LINE_FEED not in tokenizer.pieces:
            # To an n-gram model, a line feed is the end of one sentence and the start of the next.
            line_feed = target.pieces.index(_LINE_FEED)
            ids[line_feed] = stand_in if tokenizer.eos is None else tokenizer.eos
            self.input_ids[line_feed] = stand_in if tokenizer.bos is None else tokenizer.bos
        self._is_identical = ids == list(range(engine.vocab_size))
        self._columns = np.array([token or 0 for token in ids], np.intp)
        self._lacking = np.flatnonzero([token is None for token in ids])

    def for_target(self, row: Logits) -> Logits:
        """A prediction under the target's ids."""
        if self._is_identical:
            return row
        values = row.values.take(self._columns, mode="clip")
        values[self._lacking] = -np.inf
        return Logits(values, row.normaliser)


def _matching_ids(draft: Tokenizer, limit: int, target: Tokenizer, size: int) -> list[int | None]:
    """The draft model's id for each of the target's. `limit` and `size` bound the two."""

    def names(tokenizer: Tokenizer, count: int) -> list[bytes | str]:
        pieces = enumerate(tokenizer.pieces[:count])
        return [piece or tokenizer.label(token) for token, piece in pieces]

    own, wanted = names(draft, limit), names(target, size)
    unshared = {name for name in {*own} ^ {*wanted} if isinstance(name, bytes)}
    if len(unshared - {_LINE_FEED}) > _MOST_UNSHARED * len(wanted):
        raise NextokError(
            "The ",
            Option("draft"),
            f" model has another tokenizer ({len(unshared):,} tokens are in only one of the two "
            "vocabularies); choose a smaller model of the same family.",
        )
    by_name = {name: token for token, name in enumerate(own)}
    ids = [  # two tokens may write the same bytes
        token if own[token : token + 1] == [name] else by_name.get(name)
        for token, name in enumerate(wanted)
    ]
    return ids + [None] * (size - len(ids))


class DraftSequence:
    """The draft model's side of a sequence. It is fed only when it is asked for a guess."""

    def __init__(self, model: DraftModel, sequence: Sequence) -> None:
        self._model, self._engine, self._sequence = model, model.engine, sequence
        self._constraints = Constraints(sequence.request, None)
        self._state: State | None = None
        self._position = 0  # in the prompt and output, up to which the state is certain
        self._length = 0  # tokens in the state up to there: fewer, if its context is short
        self._drafted: list[int] = []  # in the state after those, and perhaps rejected since
        self._snapshot: State | None = None  # from before them, if the state cannot be cut

    @property
    def backlog(self) -> int:
        """The tokens of the prompt and output that it has yet to be fed."""
        return len(self._sequence.request.prompt) + len(self._sequence.token_ids) - self._position

    def close(self) -> None:
        for state in filter(None, (self._state, self._snapshot)):
            state.close()
        self._state = self._snapshot = None

    def roll_back(self) -> None:
        """After a step, keep only the drafted tokens that were accepted."""
        if not (self._drafted and self._state):
            return
        # The last token stays out, since feeding it gives the next guess.
        kept = shared_length([self._drafted, self._tokens(self._position, self.backlog - 1)])
        if kept < len(self._drafted):
            kept, uncut = 0 if self._snapshot else kept, self._state
            self._state = self._snapshot or uncut.fork(self._length + kept)
            uncut.close()
        elif self._snapshot:
            self._snapshot.close()
        self._position, self._length = self._position + kept, self._length + kept
        self._drafted, self._snapshot = [], None

    def catch_up(self, room: int) -> bool:
        """Prefill a chunk if need be, and say whether it can now guess `room` tokens."""
        sequence, engine = self._sequence, self._engine
        request = sequence.request
        if self._length + self.backlog + room > engine.context_length:
            self.close()  # and start over from the last half of a context
            start = self._position + self.backlog - (engine.context_length + 1) // 2
            self._position, self._length = max(0, start), 0
        remaining = request.max_tokens - len(sequence.token_ids)
        if self.backlog > max(engine.step_tokens, _MOST_PREFILL_PER_TOKEN * remaining):
            return False
        state, prompt = self._state or self._open(), request.prompt
        in_prompt = len(prompt) - self._position
        if in_prompt > 0 or self.backlog > engine.step_tokens:
            count = min(in_prompt if in_prompt > 0 else self.backlog - 1, engine.step_tokens)
            self._feed(self._tokens(self._position, count), predicts=False)
            self._position, self._length = self._position + count, self._length + count
            if self._position == self._length == len(prompt) and not request.source:
                self._model.prefix_cache.insert(prompt, state, request.scope)
        return self._position >= len(prompt) and self.backlog <= engine.step_tokens

    def guess(self, draft: list[int]) -> tuple[int, Logits] | None:
        """The token that it would choose after a draft, and the prediction that it is from."""
        assert self._state
        certain, drafted = self._tokens(self._position, self.backlog), draft[len(self._drafted) :]
        if self._length + len(certain) + len(draft) > self._engine.context_length:
            return None
        self._position, self._length = self._position + len(certain), self._length + len(certain)
        if drafted and not (self._engine.undoable or self._snapshot):
            if certain:
                self._feed(certain, predicts=False)
            certain, self._snapshot = [], self._state.fork()
        self._drafted += drafted
        (row,) = self._feed(certain + drafted, predicts=True)
        return self._sample(check_finite(row), len(draft))

    def _sample(self, row: Logits, ahead: int) -> tuple[int, Logits] | None:
        """As the target will, but for what the drafted tokens add to the penalties and bans."""
        sequence, row = self._sequence, self._model.for_target(row)
        tokens = sample_edited(row, self._constraints.edits(sequence) or [], sequence, ahead)
        return (tokens[0], row) if tokens else None

    def _open(self) -> State:
        request, model = self._sequence.request, self._model
        if request.source or self._position:
            source = request.source[: self._engine.context_length] if model.has_source else []
            self._state = self._engine.open([model.input_ids[token] for token in source])
        else:
            self._state, self._length = model.prefix_cache.open(request.prompt, request.scope)
            self._position = self._length
        return self._state

    def _feed(self, tokens: list[int], predicts: bool) -> list[Logits]:
        assert self._state
        ids = [self._model.input_ids[token] for token in tokens]
        return self._engine.step([Feed(self._state, ids, [len(ids) - 1] if predicts else [])])

    def _tokens(self, start: int, count: int) -> list[int]:
        """Of the prompt and the output, taken as one list."""
        prompt, stop = self._sequence.request.prompt, start + count
        output = slice(max(0, start - len(prompt)), max(0, stop - len(prompt)))
        return prompt[start:stop] + self._sequence.token_ids[output]

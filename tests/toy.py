"""A model whose vocabulary and logits a test chooses, behind the real decoding loop."""

import re
import zlib
from dataclasses import replace

import numpy as np

from nextok.decoding import speculation
from nextok.decoding.params import checked
from nextok.decoding.speculation import Speculator
from nextok.engines.protocol import UNBOUNDED, Logits
from nextok.errors import NextokError
from nextok.model import Model
from nextok.runtime import Runtime
from nextok.text.tokenizers.base import Tokenizer

END = 0


class ToyTokenizer(Tokenizer):
    """A piece such as <|x|> is a special token."""

    eos = END

    def __init__(self, pieces):
        self._pieces = [b"</s>", *(p.encode() if isinstance(p, str) else p for p in pieces)]
        self.size = len(self._pieces)
        named = (i for i, piece in enumerate(self._pieces) if re.fullmatch(rb"<\|\w+\|>", piece))
        self.special = frozenset([END, *named])

    def _token(self, token_id):
        return self._pieces[token_id].decode("latin-1")

    def _to_bytes(self, token_id, token):
        return self._pieces[token_id]

    def _split(self, text, target):
        raise NextokError("A toy model takes token ids.")


class ToyState:
    def __init__(self, tokens=()):
        self.tokens = list(tokens)

    def fork(self, length=None):
        return ToyState(self.tokens)

    def close(self):
        self.tokens = None


class ToyEngine:
    context_length = 1000
    cache_bytes_per_token = state_bytes = undoable = 0
    step_tokens = 256

    def __init__(self, vocab_size, logits):
        self.vocab_size, self._logits = vocab_size, logits

    def open(self, source=()):
        return ToyState()

    def step(self, batch):
        rows = []
        for state, tokens, wanted, _ in batch:
            for index in wanted:
                values = np.array(self._logits([*state.tokens, *tokens[: index + 1]]), np.float32)
                rows.append(Logits(values, float(np.logaddexp.reduce(values, dtype=float))))
            state.tokens += tokens
        return rows


class TrackedState:
    """Stays in its engine's `states` until it is closed."""

    def __init__(self, engine, tokens):
        self._engine, self.tokens = engine, list(tokens)
        engine.states.add(self)

    def fork(self, length=None):
        if length is not None:
            assert self._engine.cache_bytes_per_token, "a state of fixed size cannot go back"
            assert length <= len(self.tokens)
        return TrackedState(self._engine, self.tokens[:length])

    def close(self):
        self.tokens = None
        self._engine.states.discard(self)


class TrackedEngine(ToyEngine):
    """Keeps its open states, and the tokens of each step's feeds. A token takes a byte of cache."""

    def __init__(self, vocab_size, logits, kv_cache=True):
        super().__init__(vocab_size, logits)
        self.cache_bytes_per_token, self.states, self.steps = int(kv_cache), set(), []
        self.undoable = UNBOUNDED * kv_cache

    def open(self, source=()):
        return TrackedState(self, ())

    def step(self, batch):
        self.steps.append([list(feed.tokens) for feed in batch])
        rows = super().step(batch)
        assert all(len(feed.state.tokens) <= self.context_length for feed in batch)
        return rows

    @property
    def held(self):
        """The tokens of each open state."""
        return sorted(state.tokens for state in self.states)


def tracked(pieces, logits, kind="decoder", kv_cache=True):
    """The runtime of a toy model on a `TrackedEngine`."""
    tokenizer = ToyTokenizer(pieces)
    engine = TrackedEngine(tokenizer.size, logits, kv_cache)
    generation = {"eos_token_id": [], "decoder_start_token_id": END}
    runtime = Runtime("toy", kind, engine, tokenizer, generation)
    runtime.scheduler.speculator = None  # its steps would depend on the clock
    return runtime


class Guessing(Speculator):
    """Drafts whatever `guess(sequence)` says, whatever it costs."""

    def __init__(self, guess):
        super().__init__()
        self._guess = guess

    def begin(self, sequences):
        return True

    def propose(self, sequence, limit):
        return self._guess(sequence)[:limit]


class Clock:
    """Stands in for speculation's clock. Only the steps of the engines that it times move it."""

    def __init__(self, monkeypatch):
        self.now, self._monkeypatch = 0.0, monkeypatch
        monkeypatch.setattr(speculation, "perf_counter", lambda: self.now)

    def time(self, engine, seconds=lambda rows: 0.01 + 1e-4 * rows):
        """Returns a list that will get the number of rows of each step."""
        step, steps = engine.step, []

        def timed(batch):
            steps.append(sum(len(feed.tokens) for feed in batch))
            self.now += seconds(steps[-1])
            return step(batch)

        self._monkeypatch.setattr(engine, "step", timed)
        return steps


def toy(pieces, logits):
    """Token 0 ends a text, and `pieces` are tokens 1 onwards. `logits` takes the tokens so far."""
    return toy_around(ToyTokenizer(pieces), logits)


def toy_around(tokenizer, logits):
    engine = ToyEngine(tokenizer.size, logits)
    return Model(Runtime("toy", "decoder", engine, tokenizer, {"eos_token_id": []}))


def scripted(pieces):
    """A model that, from the prompt [END], likes best to write these pieces and then end."""
    size = len(pieces) + 1
    return toy(pieces, lambda tokens: 10 * np.eye(size)[len(tokens) if len(tokens) < size else END])


def reciting(tokenizer, ids):
    """A model that, from a prompt of one token, likes best to write these ids."""
    return toy_around(
        tokenizer, lambda tokens: 10.0 * (np.arange(tokenizer.size) == ids[len(tokens) - 1])
    )


def healed(model, removed, **options):
    """A result after a prompt that the bytes `removed` were taken off."""
    request = model._runtime.request([END], checked(options))
    (result,) = model._runtime.generate([replace(request, healed=removed, starts_text=False)])
    return result


def arbitrary_logits(size, salt=0):
    """Logits that depend on the whole history."""
    return lambda tokens: np.random.default_rng([salt, zlib.crc32(bytes(tokens))]).normal(
        0, 2, size
    )


def ordinary_ids(count, seed=0):
    """Ids that are plain tokens in every tiny model."""
    return np.random.default_rng(seed).integers(6, 60, count).tolist()

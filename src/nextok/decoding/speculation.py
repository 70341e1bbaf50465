"""Speculative decoding: what to draft, and how far that pays.

Reading the weights takes most of a decode step, so a few more rows cost little. A token is drafted
while the chance that it and those before it are accepted is worth more than its row. The chances
and the costs are both measured as the model runs. `Sampling` verifies the draft, so nothing here,
and no timing, can change a result.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from operator import itemgetter
from time import perf_counter
from typing import cast
from weakref import WeakKeyDictionary

from nextok.decoding import lookup
from nextok.decoding.acceptance import Acceptance, Vote, Weights
from nextok.decoding.draft_model import DraftModel, DraftSequence
from nextok.decoding.lookup import WINDOW, Context, Successors, as_text
from nextok.decoding.params import DecodingParams
from nextok.decoding.request import Scope
from nextok.decoding.sequence import Sequence
from nextok.engines.protocol import Logits
from nextok.engines.sampler import Prediction
from nextok.errors import NextokError, notices

MAX_ROWS = 16  # in a step with drafts: so many fill the arithmetic units of any CPU
MAX_MEMORIES = 8  # of owners; the least recently used is forgotten
# Guessing and learning take tens of microseconds, which a quicker step would not win back.
MIN_STEP_SECONDS = 500e-6
# The tokens that a plain step's time must buy, if spent on rows: more than it usually makes with
# drafts, since an easy token would have come cheaply in the next step too.
_ROW_RETURN = 1.7
_ROW_RETURN_WITH_MODEL = 2.1
_GUESS_RETURN = 1.4  # if spent on the draft model, whose answer also tells when to stop
_MAX_PRICE = 0.9  # hardly any guess is surer

_PRIOR_GROWTH, _LEAST_GROWTH = 0.08, 0.005
_PRIOR_VARIANCE, _LEAST_VARIANCE, _NOISE_VARIANCE = 0.08**2, 0.015**2, 0.15**2
_OUTLIER = 0.25  # a larger error counts as this much
_PATIENCE = 100  # steps


class StepCosts:
    """How much longer each further row makes a step, on this machine and with this model.

    A step is compared only with the one before it, so the length of the context and the load on
    the machine cancel out. A Kalman filter shares the difference among the rows between the two.
    """

    def __init__(self) -> None:
        self.growth = [_PRIOR_GROWTH] * MAX_ROWS  # [r] is log(time of r + 1 rows / time of r)
        self._variances = [_PRIOR_VARIANCE] * MAX_ROWS
        self._untried = [0] * MAX_ROWS  # steps that have stopped just short of each row
        self._last = 0, 0, 0.0  # sequences, rows and seconds
        self.seconds = math.inf  # of a recent step, had it had no drafts
        self._plain_seconds = math.inf

    def interrupt(self) -> None:
        """The next step does not follow the last that was recorded."""
        self._last = 0, 0, 0.0

    def record(self, sequences: int, rows: int, seconds: float) -> None:
        if rows > MAX_ROWS or seconds <= 0:
            self.interrupt()
            return
        last_sequences, last_rows, last_seconds = self._last
        self._last, growth = (sequences, rows, seconds), self.growth
        if sequences == last_sequences and rows != last_rows:
            observed = math.log(seconds / last_seconds) * (1 if rows > last_rows else -1)
            self._correct(min(rows, last_rows), max(rows, last_rows), observed)
        if rows < MAX_ROWS and growth[rows] > _PRIOR_GROWTH:
            self._untried[rows] += 1
            if self._untried[rows] > _PATIENCE:  # it seems dear, and only a try can correct that
                growth[rows] += (_PRIOR_GROWTH - growth[rows]) / _PATIENCE
                self._variances[rows] = _PRIOR_VARIANCE
        plain = seconds / math.exp(sum(growth[sequences:rows]))
        self.seconds, self._plain_seconds = min(plain, self._plain_seconds), plain

    def prices(self, sequences: int, rows: int, worth: float = _ROW_RETURN) -> Iterator[float]:
        """For each row after so many, the chance of acceptance at which it starts to pay."""
        tokens = worth * sequences * math.exp(sum(self.growth[sequences:rows]))
        for growth in self.growth[rows:]:
            yield (price := tokens * math.expm1(growth))
            tokens += price

    def _correct(self, fewer: int, more: int, observed: float) -> None:
        growth, variances = self.growth, self._variances
        error = max(-_OUTLIER, min(observed - sum(growth[fewer:more]), _OUTLIER))
        total = _NOISE_VARIANCE + sum(variances[fewer:more])
        for row in range(fewer, more):
            gain = variances[row] / total
            growth[row] = max(growth[row] + gain * error, _LEAST_GROWTH)
            if abs(error) < _OUTLIER:
                variances[row] = max(variances[row] * (1 - gain), _LEAST_VARIANCE)
            self._untried[row] = 0


class Estimate:
    """The mean of recent observations. It starts from a prior that is worth `count` of them."""

    def __init__(self, prior: float, count: int) -> None:
        self.value, self._prior, self._count = prior, prior, count

    def add(self, observed: float) -> None:
        self._count += self._count < 64
        self.value += (observed - self.value) / self._count

    def relax(self) -> None:
        """Drift to the prior, so that whatever a bad estimate has ruled out is tried again."""
        self.value += (self._prior - self.value) / 2000


# Where learning starts: fitted to SmolLM2-135M-Instruct as the draft model of the 360M.
_MODEL_BIAS = -0.3
_MODEL_WEIGHTS: Weights = {"model": (0.8, 0.95), "lookup": (0.8, 0.2, 0.9)}


class Rates:
    """How often guesses are right, under one manner of sampling."""

    def __init__(self, handicap: float) -> None:
        """The priors are for greedy search, and `handicap` lowers their log-odds."""
        self.lookup = Acceptance(lookup.WEIGHTS, lookup.BIAS - handicap)
        # A draft model samples with the same options and random numbers, and suffers less.
        self.with_model = Acceptance(_MODEL_WEIGHTS, _MODEL_BIAS - handicap / 2)
        # Firm priors, or a few early misses would rule the draft model out for a long time.
        self._of_model = [Estimate(0.6 + 0.08 * fifth, 16) for fifth in range(5)]

    def of_model(self, chance: float) -> Estimate:
        """How often asking the draft model ends in a right guess, if the lookup has this chance."""
        return self._of_model[int(chance * 4.99)]


@dataclass
class Memory:
    """All that drafting has learnt from the text of one scope."""

    successors: Successors = field(default_factory=Successors)
    rates: dict[float, Rates] = field(default_factory=dict)
    draft_cost: Estimate = field(default_factory=lambda: Estimate(0.1, 4))  # of a guess, in steps

    def rates_under(self, options: DecodingParams) -> Rates:
        """Guesses are right less often the hotter the sampling, and if repetition is penalised."""
        heat = math.ceil(min(options.temperature, 2) * 2.5) if options.do_sample else 0
        additive = max(options.presence_penalty, options.frequency_penalty)
        penalises = options.repetition_penalty > 1 or additive > 0
        handicap = 0.1 * heat**2 + 0.75 * penalises + bool(options.no_repeat_ngram_size)
        if handicap not in self.rates:
            self.rates[handicap] = Rates(handicap)
        return self.rates[handicap]


class Drafter:
    """Drafts for one sequence, and learns from what becomes of each guess."""

    def __init__(self, sequence: Sequence, memory: Memory, model: DraftModel | None) -> None:
        request = sequence.request
        self._sequence, self._memory = sequence, memory
        self._rates = memory.rates_under(request.options)
        self._model = DraftSequence(model, sequence) if model else None
        text = as_text(request.source[:WINDOW]) + as_text(request.prompt[-WINDOW:])
        self._contexts = [Context(text, 0, 0)]  # before the draft, and after each of its tokens
        self._length = 0  # of the output in the first of them
        # For each guess of this step, drafted or not: its position, and what learns from it.
        self._lessons: list[tuple[int, Callable[[int], None]]] = []
        self.model_seconds = 0.0  # in this step

    def close(self) -> None:
        if self._model:
            self._model.close()

    def prefill(self, costs: StepCosts) -> None:
        if self._model and self._model_pays(0, 1, next(costs.prices(1, 1)), 1):
            try:
                self._model.catch_up(1)
            except NextokError as error:
                self._drop_model(error)

    def propose(self, prices: Iterator[float], limit: int, costs: StepCosts, n: int) -> list[int]:
        """A draft of at most `limit` tokens, for a step with `n` sequences."""
        output, context = self._sequence.token_ids, self._contexts[0]
        if missed := output[self._length :]:  # of steps without speculation
            context = Context.of(context.text + as_text(missed))
            self._length += len(missed)
        self._contexts, self._lessons, self.model_seconds = [context], [], 0.0
        draft: list[int] = []
        chain, request, successors = 1.0, self._sequence.request, self._memory.successors
        matcher = self._sequence.matcher
        forced = matcher.forced_tokens() if matcher else []
        for price in islice(prices, limit):
            votes = context.votes(request.tokenizer) + successors.votes(context.text)
            if matcher:
                votes = [vote for vote in votes if matcher.may_follow([*draft, vote[0]])]
                if len(draft) < len(forced) and forced[: len(draft)] == draft:
                    votes.append((forced[len(draft)], "grammar", (1,)))
            token, chance = self._elect(self._rates.lookup, votes, len(draft))
            if self._model and self._model_pays(chance, chain, price, n):
                token, chance = self._ask_model(draft, limit, token, chance, costs.seconds)
            chain *= chance
            if chain <= price or token in request.token_config.eos:  # an end token needs no row
                break
            draft.append(token)
            self._contexts.append(context := context.after(token))
        return draft

    def learn(self, rows: list[Logits]) -> None:
        """`rows` are the step's predictions, which `Sampling` has now turned into tokens."""
        contexts, new = self._contexts, self._sequence.token_ids[self._length :]
        for context, row in zip(contexts, rows, strict=True):
            self._memory.successors.learn(context.text, row)
        for position, tell in self._lessons:
            if position < len(new):
                tell(new[position])
        if new:
            self._contexts = [contexts[len(new) - 1].after(new[-1])]
            self._length += len(new)
        if self._model:
            self._model.roll_back()

    def _elect(self, acceptance: Acceptance, votes: list[Vote], position: int) -> tuple[int, float]:
        """The likeliest guess, and its chance."""
        if not votes:
            return 0, 0.0
        chances = acceptance.chances(votes)
        self._lessons.append((position, partial(acceptance.learn, votes, chances)))
        return max(chances.items(), key=itemgetter(1))

    def _model_pays(self, chance: float, chain: float, price: float, sequences: int) -> bool:
        rate, cost = self._rates.of_model(chance), self._memory.draft_cost
        gain = chain * rate.value - max(chain * chance, price)
        if gain > _GUESS_RETURN * sequences * cost.value:
            return True
        rate.relax()
        cost.relax()
        return False

    def _ask_model(
        self, draft: list[int], limit: int, looked_up: int, chance: float, step_seconds: float
    ) -> tuple[int, float]:
        """The better of the draft model's guess and the lookup's, each in the other's light."""
        model, started, guess = self._model, perf_counter(), None
        assert model
        is_prefill = model.backlog > MAX_ROWS
        try:
            # In one step, one chunk of prefill at most.
            if not model.backlog or (not self.model_seconds and model.catch_up(limit)):
                guess = model.guess(draft)
        except NextokError as error:
            self._drop_model(error)
        self.model_seconds += (seconds := max(perf_counter() - started, 1e-9))
        if not guess:
            return looked_up, chance
        if not is_prefill and step_seconds < math.inf:
            cost = self._memory.draft_cost
            cost.add(min(seconds / step_seconds, 3 * cost.value))
        token, row = guess
        logprob = min(row.logprob(token), 0)
        votes: list[Vote] = [(token, "model", (1, _log_odds(math.exp(logprob))))]
        if chance:
            lead = max(-5.0, min(row.logprob(looked_up) - logprob, 2.0))
            votes.append((looked_up, "lookup", (1, _log_odds(chance), lead)))
        best, best_chance = self._elect(self._rates.with_model, votes, len(draft))
        rate = self._rates.of_model(chance)
        self._lessons.append((len(draft), lambda sampled: rate.add(sampled == best)))
        return best, best_chance

    def _drop_model(self, error: NextokError) -> None:
        notices.warning("Going on without the draft model: %s", error)
        self.close()
        self._model = None


def _log_odds(probability: float) -> float:
    probability = max(0.01, min(probability, 0.99))
    return math.log(probability / (1 - probability))


class Speculator:
    """A step is `skip`, or `begin` and perhaps a `propose` for each sequence; and then `end`."""

    def __init__(self, draft_model: DraftModel | None = None) -> None:
        self.draft_model, self.costs = draft_model, StepCosts()
        self._memories: dict[Hashable, Memory] = {}  # by owner, the least recently used first
        self._passing: WeakKeyDictionary[Scope, Memory] = WeakKeyDictionary()
        self._drafters: dict[Sequence, Drafter] = {}
        # Of the step in progress:
        self._sequences: list[Sequence] = []  # none if it is not timed
        self._drafts: dict[Sequence, int] = {}  # their lengths
        self._rows, self._started = 0, 0.0

    def prefill(self, sequence: Sequence) -> None:
        """A sequence that runs alone has had a chunk of prefill. Let the draft model keep pace."""
        if self.draft_model and sequence.request.max_tokens > 2:  # or no draft would fit
            self._drafter(sequence).prefill(self.costs)

    def skip(self) -> None:
        """Begin a step that has no drafts, and whose time says nothing about them."""
        self._sequences = []
        self.costs.interrupt()

    def begin(self, sequences: list[Sequence]) -> bool:
        """Begin a step that only decodes these sequences, and say whether drafts may pay."""
        if len(sequences) >= MAX_ROWS or not _share_a_memory(sequences):
            self.skip()
            return False
        self._sequences, self._drafts, self._started = sequences, {}, perf_counter()
        costs = self.costs
        self._rows = sum(len(each.token_ids) - each.num_computed for each in sequences)
        price = next(costs.prices(len(sequences), self._rows), math.inf)
        return price < _MAX_PRICE and costs.seconds >= MIN_STEP_SECONDS

    def propose(self, sequence: Sequence, limit: int) -> list[int]:
        drafter, count = self._drafter(sequence), len(self._sequences)
        worth = _ROW_RETURN_WITH_MODEL if self.draft_model else _ROW_RETURN
        if not sequence.can_truncate:  # after a rejection, the accepted tokens are fed again
            worth *= 2
        prices = self.costs.prices(count, self._rows, worth)
        draft = drafter.propose(prices, min(limit, MAX_ROWS), self.costs, count)
        self._drafts[sequence] = len(draft)
        self._rows += len(draft)
        self._started += drafter.model_seconds
        return draft

    def end(self, predictions: list[Prediction]) -> None:
        """The rows of the step, in the order of its sequences."""
        if not self._sequences:
            return
        first = 0
        for sequence in self._sequences if self._drafts else ():
            count = 1 + self._drafts.get(sequence, 0)
            if sequence in self._drafts:
                rows = cast(list[Logits], predictions[first : first + count])
                self._drafters[sequence].learn(rows)
            first += count
        self.costs.record(len(self._sequences), self._rows, perf_counter() - self._started)
        self._sequences, self._drafts = [], {}

    def release(self, sequence: Sequence) -> None:
        if drafter := self._drafters.pop(sequence, None):
            drafter.close()

    def _drafter(self, sequence: Sequence) -> Drafter:
        if not (drafter := self._drafters.get(sequence)):
            memory = self._memory(sequence.request.scope)
            drafter = self._drafters[sequence] = Drafter(sequence, memory, self.draft_model)
        return drafter

    def _memory(self, scope: Scope) -> Memory:
        if scope.is_shared:
            return self._passing.setdefault(scope, Memory())
        memories = self._memories
        memory = memories[scope.owner] = memories.pop(scope.owner, Memory())
        if len(memories) > MAX_MEMORIES:
            del memories[next(iter(memories))]
        return memory


def _share_a_memory(sequences: list[Sequence]) -> bool:
    """A draft makes the whole step longer, and that must tell no client about another's text."""
    scopes = {sequence.request.scope for sequence in sequences}
    return len({scope if scope.is_shared else scope.owner for scope in scopes}) == 1

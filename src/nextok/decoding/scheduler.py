"""The one decoding loop: every step advances all live sequences, whoever asked for them.

It has no thread of its own. Whichever caller is waiting runs the next step, for everyone.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from nextok.decoding.prefix_cache import PAGE_TOKENS, PrefixCache
from nextok.decoding.request import Request
from nextok.decoding.search import Observer, Search
from nextok.engines.locks import Lock
from nextok.engines.protocol import NOT_FINITE, STEP_TOKENS, Engine, Feed, Logits, State
from nextok.engines.sampler import Prediction, Sampler, SamplingParams
from nextok.errors import ModelFault, NextokError

# Beyond either limit requests wait, though one alone always runs. More rows would be no faster.
MOST_ROWS = 64
MOST_CACHE_BYTES = 4 << 30
# Most texts end far short of their limit, so room is reserved for this many new tokens at first.
FIRST_RESERVE = 256
# On a GPU, a step that reads prompts costs about as much as this many that do not, however few it
# reads. So newcomers wait until as many have passed, and are then read together.
STEPS_BETWEEN_PROMPTS = 16


def cache_tokens(request: Request, new_tokens: int) -> int:
    """The most cache that a request takes while its sequences have this many tokens."""
    shared = len(request.source) + len(request.prompt) + 2 * PAGE_TOKENS
    return shared + request.rows * (new_tokens + 2 * PAGE_TOKENS)


@dataclass(eq=False)
class Job:
    request: Request
    strategy: Callable[[Request, State, Observer | None], Search]
    observer: Observer | None = None
    # Given a position and the predictions of the prompt's own tokens from there on.
    reader: Callable[[int, list[Logits]], None] | None = None
    search: Search | None = None  # None until it is admitted
    read: int = 0  # tokens of the prompt
    reused: int = 0  # of those, how many came from the prefix cache
    done: bool = False
    error: BaseException | None = None

    def __post_init__(self) -> None:
        self.reserve_for(FIRST_RESERVE)

    @property
    def is_repeatable(self) -> bool:
        """A caller's function may remember what it has seen."""
        return not self.request.options.logits_processor

    def reserve_for(self, new_tokens: int) -> None:
        limit = self.request.limit
        self.reserve = min(new_tokens, limit) if self.is_repeatable else limit
        self.reserved_tokens = cache_tokens(self.request, self.reserve)


@dataclass
class Totals:
    """Tokens, since the model was loaded."""

    read: int = 0  # of prompts and sources
    reused: int = 0  # of prompts, from the prefix cache
    written: int = 0


class Scheduler:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sampler = engine if isinstance(engine, Sampler) else None
        self._prefixes = PrefixCache(engine)
        self.cache_capacity = self._tokens_in(MOST_CACHE_BYTES)
        self.totals = Totals()
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._stepping = False
        self._steps_to_wait = 0
        self.lock = Lock()  # hold it to look at a job that is not done

    def share_cache(self, size: int, prefixes: int) -> None:
        """Hold the cache to `size` bytes. So many prefixes may use whatever the jobs do not."""
        with self.lock.turn():
            self.cache_capacity = self._tokens_in(size)
            self._prefixes = PrefixCache(self._engine, prefixes, size)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def has_room(self) -> bool:
        """Whether another request could start in the next step."""
        with self.lock.turn():
            return sum(job.request.rows for job in (*self._running, *self._waiting)) < MOST_ROWS

    def submit(self, job: Job) -> None:
        with self.lock.turn():
            self._waiting.append(job)

    def cancel(self, job: Job) -> None:
        """Stop a job, and free its cache now or when the step in progress ends.

        It never waits, because the garbage collector may call it while any lock is held.
        """
        if job.done:
            return
        job.error, job.done = NextokError("The request was cancelled."), True
        if self.lock.raw.acquire(blocking=False):
            try:
                if not self._stepping:
                    self._retire()
            finally:
                self.lock.raw.release()

    def advance(self, job: Job) -> None:
        """Run one step, unless the job is done already."""
        with self.lock.turn():
            if job.done:
                return
            if self._stepping:
                raise NextokError(
                    "A logits_processor cannot generate with the model that calls it; use "
                    "model.logits, model.score or a second model there."
                )
            try:
                self._stepping = True
                self._retire()
                self._step()
            except BaseException as error:
                self._restart()
                if isinstance(error, ModelFault):  # they may hold the memory that it lacked
                    self._prefixes.trim(0)
                raise
            finally:
                self._stepping = False
                self._retire()

    def _step(self) -> None:
        budget = self._engine.step_tokens  # for prompts and sources; a next token always goes in
        plans = []
        self._grow_reserves()
        for job in self._running:
            feeds = self._feeds(job, budget)
            budget -= sum(len(feed.tokens) for feed in feeds if len(feed.tokens) > 1)
            plans.append((job, feeds))
        self._steps_to_wait -= 1
        admits = self._steps_to_wait < 0 or not plans or budget < self._engine.step_tokens
        while admits and budget > 0 and (admitted := self._admit()):
            self._steps_to_wait = STEPS_BETWEEN_PROMPTS if self._sampler else 0
            feeds = self._feeds(admitted, budget)
            budget -= len(admitted.request.source) + sum(len(feed.tokens) for feed in feeds)
            plans.append((admitted, feeds))
        self._prefixes.trim(self._spare(self._running))
        predictions = iter(self._predict(plans))
        for job, feeds in plans:
            rows = [next(predictions) for feed in feeds for _ in feed.wanted]
            if rows and not job.done:
                try:
                    self._choose(job, rows)
                except Exception as error:  # a fault of one request disturbs no other
                    job.error, job.done = error, True

    def _predict(self, plans: list[tuple[Job, list[Feed]]]) -> Sequence[Prediction]:
        batch = [feed for _, feeds in plans for feed in feeds]
        if not self._sampler:
            return self._engine.step(batch)
        rules: list[SamplingParams | None] = []
        for job, feeds in plans:
            assert job.search
            rules += job.search.rules() if job.search.live[0].token_ids else [None] * len(feeds)
        return self._sampler.choose(batch, rules)

    def _grow_reserves(self) -> None:
        """If the cache then overflows, the youngest jobs go back to wait, and will start over."""
        for job in self._running:
            if job.search and len(job.search.live[0].token_ids) >= job.reserve:
                job.reserve_for(2 * job.reserve)
        for job in self._running[::-1]:
            if len(self._running) == 1 or self._spare(self._running) >= 0:
                return
            if job.is_repeatable:
                self._set_back(job)

    def _spare(self, jobs: Iterable[Job]) -> float:
        return self.cache_capacity - sum(job.reserved_tokens for job in jobs)

    def _tokens_in(self, size: int) -> float:
        per_token = self._engine.cache_bytes_per_token
        size = min(size, self._sampler.most_cache_bytes) if self._sampler else size
        return size // per_token if per_token else math.inf

    def _admit(self) -> Job | None:
        if not self._waiting:
            return None
        job = self._waiting[0]
        together = [*self._running, job]
        rows = sum(each.request.rows for each in together)
        if self._running and (rows > MOST_ROWS or self._spare(together) < 0):
            return None
        request = job.request
        if request.source or job.reader:
            state, job.read = self._engine.open(request.source), 0
        else:
            state, job.read = self._prefixes.open(request.prompt)
        job.reused = job.read
        self.totals.reused += job.reused
        self.totals.read += len(request.source)
        job.search = job.strategy(request, state, job.observer)
        self._running.append(job)
        self._waiting.popleft()
        return job

    def _feeds(self, job: Job, budget: int) -> list[Feed]:
        assert job.search
        prompt, live = job.request.prompt, job.search.live
        if job.read == len(prompt):
            return [Feed(sequence.state, sequence.token_ids[-1:], (0,)) for sequence in live]
        if job.reader:  # it takes a vocabulary of logits for each token
            budget = min(budget, STEP_TOKENS)
        tokens = prompt[job.read : job.read + max(budget, 0)]
        job.read += len(tokens)
        self.totals.read += 0 if job.request.source else len(tokens)
        first_wanted = 0 if job.reader else len(tokens) - (job.read == len(prompt))
        return [Feed(live[0].state, tokens, range(first_wanted, len(tokens)))] if tokens else []

    def _choose(self, job: Job, logits: list[Prediction]) -> None:
        assert job.search
        request, search = job.request, job.search
        if any(math.isnan(row.normaliser) for row in logits):
            raise ModelFault(NOT_FINITE)
        first = search.live[0]
        if job.reader and not first.token_ids:
            position = job.read - len(logits) + 1
            own = len(request.prompt) - position
            job.reader(position, cast(list[Logits], logits[:own]))
            if not (logits := logits[own:]):
                return
        if not request.source and not first.token_ids:
            self._prefixes.keep(request.prompt, first.state)
        if request.limit:
            self.totals.written += len(logits) if first.token_ids else request.rows
        search.advance(logits)
        if not search.live:
            job.done = True
            chose_last = first.finish_reason in ("stop", "length")  # and never read it
            if chose_last and request.rows == 1 and not request.source:
                self._prefixes.keep(request.prompt + first.token_ids[:-1], first.state)

    def _restart(self) -> None:
        """After Ctrl-C in mid-step, other callers' jobs start over, and will repeat themselves."""
        while self._running:
            self._set_back(self._running[-1])

    def _set_back(self, job: Job) -> None:
        if not job.done and job not in self._waiting:
            self._waiting.appendleft(job)
        self._running.remove(job)
        self._release(job)
        if not job.done:
            job.search = None

    def _retire(self) -> None:
        for job in [job for job in self._running if job.done]:
            self._release(job)
            self._running = [each for each in self._running if each is not job]
        self._waiting = deque(job for job in self._waiting if not job.done)

    def _release(self, job: Job) -> None:
        for sequence in (*job.search.live, *job.search.finished) if job.search else ():
            sequence.state.close()
        if job.error or not job.done:
            self._prefixes.forget(job.request.prompt)

"""The one decoding loop: every step advances all live sequences, whoever asked for them.

It has no thread of its own. Whichever caller is waiting runs the next step, for everyone.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from nextok.decoding.prefixes import PrefixCache
from nextok.decoding.request import Request
from nextok.decoding.search import Search
from nextok.engines.locks import Lock
from nextok.engines.protocol import NOT_FINITE, STEP_TOKENS, Engine, Feed, Logits, State
from nextok.errors import NextokError

# Beyond either limit requests wait, though one alone always runs. More rows would be no faster.
MOST_ROWS = 64
MOST_CACHE_BYTES = 4 << 30


@dataclass(eq=False)
class Job:
    request: Request
    strategy: Callable[[Request, State], Search]
    search: Search | None = None  # None until it is admitted
    read: int = 0  # tokens of the prompt
    done: bool = False
    error: BaseException | None = None

    @property
    def most_tokens(self) -> int:
        request = self.request
        return len(request.source) + len(request.prompt) + request.rows * request.limit


class Scheduler:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._prefixes = PrefixCache(engine)
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        self._stepping = False
        self.lock = Lock()  # hold it to look at a job that is not done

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
            except BaseException:
                self._restart()
                raise
            finally:
                self._stepping = False
                self._retire()

    def _step(self) -> None:
        budget = STEP_TOKENS  # for prompts and sources; a sequence's next token always goes in
        plans = []
        for job in self._running:
            feeds = self._feeds(job, budget)
            budget -= sum(len(feed.tokens) for feed in feeds if len(feed.tokens) > 1)
            plans.append((job, feeds))
        while budget > 0 and (admitted := self._admit()):
            feeds = self._feeds(admitted, budget)
            budget -= len(admitted.request.source) + sum(len(feed.tokens) for feed in feeds)
            plans.append((admitted, feeds))
        logits = iter(self._engine.step([feed for _, feeds in plans for feed in feeds]))
        for job, feeds in plans:
            rows = [next(logits) for feed in feeds if feed.wanted]
            if rows and not job.done:
                try:
                    self._choose(job, rows)
                except Exception as error:  # a fault of one request disturbs no other
                    job.error, job.done = error, True

    def _admit(self) -> Job | None:
        if not self._waiting:
            return None
        job = self._waiting[0]
        together = [*self._running, job]
        rows = sum(each.request.rows for each in together)
        cache = sum(each.most_tokens for each in together) * self._engine.cache_bytes_per_token
        if self._running and (rows > MOST_ROWS or cache > MOST_CACHE_BYTES):
            return None
        request = job.request
        if request.source:
            state, job.read = self._engine.open(request.source), 0
        else:
            state, job.read = self._prefixes.open(request.prompt)
        job.search = job.strategy(request, state)
        self._running.append(job)
        self._waiting.popleft()
        return job

    def _feeds(self, job: Job, budget: int) -> list[Feed]:
        assert job.search
        prompt, live = job.request.prompt, job.search.live
        if job.read == len(prompt):
            return [Feed(draft.state, draft.token_ids[-1:], (0,)) for draft in live]
        tokens = prompt[job.read : job.read + max(budget, 0)]
        job.read += len(tokens)
        wanted = (len(tokens) - 1,) if job.read == len(prompt) else ()
        return [Feed(live[0].state, tokens, wanted)] if tokens else []

    def _choose(self, job: Job, logits: list[Logits]) -> None:
        assert job.search
        request, search = job.request, job.search
        if any(math.isnan(row.normaliser) for row in logits):
            raise NextokError(NOT_FINITE)
        first = search.live[0]
        if not request.source and not first.token_ids:
            self._prefixes.keep(request.prompt, first.state)
        search.advance(logits)
        if not search.live:
            job.done = True
            chose_last = first.finish_reason in ("stop", "length")  # and never read it
            if chose_last and request.rows == 1 and not request.source:
                self._prefixes.keep(request.prompt + first.token_ids[:-1], first.state)

    def _restart(self) -> None:
        """After Ctrl-C in mid-step, other callers' jobs start over, and will repeat themselves."""
        while self._running:
            job = self._running.pop()
            self._release(job)
            if not job.done and job not in self._waiting:
                job.search = None
                self._waiting.appendleft(job)

    def _retire(self) -> None:
        for job in [job for job in self._running if job.done]:
            self._release(job)
            self._running = [each for each in self._running if each is not job]
        self._waiting = deque(job for job in self._waiting if not job.done)

    def _release(self, job: Job) -> None:
        for draft in (*job.search.live, *job.search.finished) if job.search else ():
            draft.state.close()
        if job.error or not job.done:
            self._prefixes.forget(job.request.prompt)

"""Continuous batching: each step runs the prefills and decodes of all callers as one batch.

Jobs move from `waiting` to `running` while there is room in the batch and in the KV cache, and are
preempted if the cache runs out. There is no thread: whichever caller is waiting runs the next step.

A client is the requests that have one `Scope` object. Its jobs go in order, and clients share each
step.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, count, islice
from typing import NamedTuple, cast

from nextok.decoding.beam import BeamSearch
from nextok.decoding.prefix_cache import PAGE_TOKENS, PrefixCache
from nextok.decoding.request import Request, Scope
from nextok.decoding.sampling import Sampling
from nextok.decoding.search import Observer, Search
from nextok.decoding.sequence import Sequence
from nextok.decoding.speculation import Speculator
from nextok.engines.locks import Lock
from nextok.engines.protocol import STEP_TOKENS, Engine, Feed, Logits
from nextok.engines.sampler import Prediction, Sampler, SamplingParams, check_finite
from nextok.errors import ModelFault, NextokError, Option
from nextok.text.prompts import shared_length

# A larger batch would be no faster, so clients take turns, and a client's further jobs wait.
MAX_SEQUENCES = 64
MAX_CACHE_BYTES = 4 << 30  # beyond it jobs wait, though one alone always runs
# Most outputs end far short of their limit, so the cache is reserved for this many tokens at first.
FIRST_RESERVE = 256
# On a GPU, a step with a prefill costs about as much as this many decode steps, however short the
# prompt. So new jobs wait until as many have passed, and are then prefilled together.
STEPS_BETWEEN_PREFILLS = 16
# A prompt waits a step, to take so many tokens from the prefix cache rather than prefill them.
WORTH_WAITING = 32

# Is given a position in the prompt, and the logits that predict its tokens from there on.
OnPromptLogits = Callable[[int, list[Logits]], None]


def cache_tokens(request: Request, new_tokens: int) -> int:
    """The most KV cache that a request takes while its sequences have this many tokens."""
    shared = len(request.source) + len(request.prompt) + 2 * PAGE_TOKENS
    return shared + request.num_sequences * (new_tokens + 2 * PAGE_TOKENS)


@dataclass(eq=False)
class Job:
    """A request in the scheduler, with all its sequences."""

    request: Request
    observer: Observer | None = None
    on_prompt_logits: OnPromptLogits | None = None
    search: Search | None = None  # None while it waits
    prefilled: int = 0  # tokens of the prompt
    cached_tokens: int = 0  # of those, how many came from the prefix cache
    pauses: tuple[int, ...] = ()  # where its prefill stops, for the prefix cache to keep the state
    error: BaseException | None = None
    arrival: int = 0  # on the scheduler's clock
    last_turn: int = 0  # when it last decoded

    def __post_init__(self) -> None:
        self.done = not (self.request.max_tokens or self.on_prompt_logits)
        self.may_speculate = self.request.may_speculate
        self.reserve(FIRST_RESERVE)

    @property
    def unread(self) -> int:
        """The tokens that its prefill still has to take."""
        if self.search:
            return len(self.request.prompt) - self.prefilled
        return len(self.request.source) + len(self.request.prompt)

    @property
    def is_preemptible(self) -> bool:
        """A caller's logits processor may have state, so it must not see a step twice."""
        return not self.request.options.logits_processor

    def reserve(self, new_tokens: int) -> None:
        limit = self.request.max_tokens
        self.reserved_length = min(new_tokens, limit) if self.is_preemptible else limit
        self.reserved_tokens = cache_tokens(self.request, self.reserved_length)


class _Scheduled(NamedTuple):
    """A job's part in one step."""

    job: Job
    search: Search
    feeds: list[Feed]
    is_prefill: bool


@dataclass
class Stats:
    """Since the model was loaded."""

    prompt_tokens: int = 0  # prefilled, or encoded
    cached_tokens: int = 0  # of prompts, from the prefix cache
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those; each saved its sequence a step

    def tokens_per_step(self, since: "Stats | None" = None) -> float:
        """For one sequence, so it is 1 without speculation, whatever the batch."""
        since = since or Stats()
        generated = self.generated_tokens - since.generated_tokens
        steps = generated - (self.accepted_tokens - since.accepted_tokens)
        return generated / steps if steps > 0 else 1.0


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        speculator: Speculator | None = None,
        ends: frozenset[int] = frozenset(),
    ) -> None:
        """`ends` are the tokens that end a message."""
        self._engine = engine
        self._sampler = engine if isinstance(engine, Sampler) else None
        # A device samples one token a sequence, and so cannot verify a draft.
        self.speculator = None if self._sampler else speculator
        self.prefix_cache = PrefixCache(engine, ends=ends)
        self.cache_capacity = self._tokens_in(MAX_CACHE_BYTES)
        self.stats = Stats()
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # oldest first
        self.lock = Lock()  # hold it to look at a job that is not done
        self._in_step = False
        self._steps_until_prefill = 0
        self._clock = count(1)

    def set_cache_size(self, size: int, max_prefixes: int) -> None:
        """Hold the KV cache to `size` bytes. The prefix cache may use whatever the jobs do not."""
        with self.lock.turn():
            self.cache_capacity = self._tokens_in(size)
            self.prefix_cache = PrefixCache(
                self._engine, max_prefixes, size, self.prefix_cache.ends
            )

    @property
    def has_room(self) -> bool:
        """Whether another job could start in the next step."""
        with self.lock.turn():
            return _num_sequences([*self.running, *self.waiting]) < MAX_SEQUENCES

    def room_for(self, request: Request) -> float:
        """How many new tokens its sequences can have between them, if it runs alone."""
        return self.cache_capacity - cache_tokens(request, 0) - self._state_tokens(request)

    def add(self, job: Job) -> None:
        with self.lock.turn():
            job.arrival = next(self._clock)
            self.waiting.append(job)

    def abort(self, job: Job) -> None:
        """Stop a job, and free its KV cache now or when the step in progress ends.

        It never waits, because the garbage collector may call it while any lock is held.
        """
        if job.done:
            return
        job.error, job.done = NextokError("The request was cancelled."), True
        if self.lock.raw.acquire(blocking=False):
            try:
                if not self._in_step:
                    self._remove_done()
            finally:
                self.lock.raw.release()

    def step(self) -> None:
        with self.lock.turn():
            if self._in_step:
                raise NextokError(
                    "A ",
                    Option("logits_processor"),
                    " cannot generate with the model that calls it; use model.logits, model.score "
                    "or a second model there.",
                )
            try:
                self._in_step = True
                self._remove_done()
                if batch := self._schedule():
                    predictions = self._forward(batch)
                    self._postprocess(batch, iter(predictions))
                    if self.speculator:
                        self.speculator.end(predictions)
            except BaseException as error:
                # After Ctrl-C, say, the states are in doubt. Other callers' jobs start over.
                while self.running:
                    self._preempt(self.running[-1])
                if isinstance(error, ModelFault):  # it may hold the memory that the step lacked
                    self.prefix_cache.evict(0)
                raise
            finally:
                self._in_step = False
                self._remove_done()

    def _schedule(self) -> list[_Scheduled]:
        self._grow_reservations()
        decoding = self._take_turns([job for job in self.running if not job.unread])
        prefilling = [job for job in self.running if job.unread]
        self._steps_until_prefill -= 1
        admits = self._steps_until_prefill < 0 or bool(prefilling) or not decoding
        prefills, decodes = self._share_prefill([*prefilling, *self.waiting] if admits else []), []
        if self.speculator:
            self._propose(self.speculator, decoding, bool(prefills))
        for job in decoding:
            assert job.search
            feeds = [sequence.feed() for sequence in job.search.live]
            decodes.append(_Scheduled(job, job.search, feeds, is_prefill=False))
        self.prefix_cache.evict(self._free_tokens(self.running))
        return decodes + prefills

    def _take_turns(self, jobs: list[Job]) -> list[Job]:
        """If they overfill a step, those go that have waited longest, and the small ones first."""
        if len(jobs) > 1 and _num_sequences(jobs) > MAX_SEQUENCES:
            queue = sorted(jobs, key=lambda job: (job.last_turn, job.request.num_sequences))
            before = accumulate((job.request.num_sequences for job in queue), initial=0)
            jobs = [job for job, taken in zip(queue, before, strict=False) if taken < MAX_SEQUENCES]
        now = next(self._clock)
        for job in jobs:
            job.last_turn = now
        return jobs

    def _share_prefill(self, jobs: list[Job]) -> list[_Scheduled]:
        """The step's tokens go to the shortest prompts, but half are kept for the oldest."""
        clients: dict[Scope, list[Job]] = {}
        for job in jobs:
            clients.setdefault(job.request.scope, []).append(job)
        if not clients:
            return []
        oldest, *others = sorted(clients.values(), key=lambda queue: queue[0].arrival)
        budget, chunks = self._engine.step_tokens, list[_Scheduled]()
        budget -= (kept := min(oldest[0].unread, budget // 2))
        for queue in (*sorted(others, key=lambda queue: queue[0].unread), oldest):
            if queue is oldest:
                budget = max(budget, 0) + kept
            for job in queue:
                if budget <= 0 or not (job.search or self._can_admit(job, chunks)):
                    break
                if not job.search:
                    self._admit(job)
                chunks.append(chunk := self._prefill(job, budget))
                budget -= len(job.request.source) + len(chunk.feeds[0].tokens)
        return chunks

    def _propose(self, speculator: Speculator, decoding: list[Job], prefills: bool) -> None:
        """Give sequences their drafts, which never outgrow the KV cache that is reserved."""
        drafting = [job for job in decoding if job.may_speculate]
        if prefills or not drafting:  # a prefill fills the arithmetic units by itself
            speculator.skip()
            return
        live = [sequence for job in decoding if job.search for sequence in job.search.live]
        for job in drafting if speculator.begin(live) else ():
            assert job.search
            for sequence in job.search.live:
                room = job.reserved_length - len(sequence.token_ids) - 1
                if room > 0 and sequence.can_speculate:
                    sequence.draft = speculator.propose(sequence, room)
                    self.stats.drafted_tokens += len(sequence.draft)

    def _grow_reservations(self) -> None:
        """If the KV cache then overflows, the youngest jobs are preempted."""
        for job in self.running:
            assert job.search
            for sequence in job.search.live:
                if len(sequence.token_ids) >= job.reserved_length:
                    job.reserve(2 * job.reserved_length)
        for job in self.running[::-1]:
            if len(self.running) == 1 or self._free_tokens(self.running) >= 0:
                return
            if job.is_preemptible:
                self._preempt(job)

    def _preempt(self, job: Job) -> None:
        """The job will be recomputed from its prompt, and give the same tokens again."""
        if not job.done and job not in self.waiting:
            self.waiting.appendleft(job)
        self.running.remove(job)
        self._free(job)
        if not job.done:
            job.search = None

    def _can_admit(self, job: Job, chunks: list[_Scheduled]) -> bool:
        first, jobs, scope = self.waiting[0], [*self.running, job], job.request.scope
        if not self.running and job is first:
            return True
        has_begun = any(each.request.scope is scope for each in self.running)
        if (has_begun and _num_sequences(jobs) > MAX_SEQUENCES) or self._free_tokens(jobs) < 0:
            return False
        # It may pass the first in the queue only if that will fit once all older jobs are done.
        younger = (each for each in jobs if each.arrival > first.arrival)
        if job is not first and self._free_tokens([first, *younger]) < 0:
            return False
        return not self._is_being_read(job, chunks)

    def _is_being_read(self, job: Job, chunks: list[_Scheduled]) -> bool:
        """Whether its prompt begins like one in this step, which will soon be in the cache."""
        prompt, scope = job.request.prompt, job.request.scope
        if scope.is_shared or job.on_prompt_logits or not self._engine.cache_bytes_per_token:
            return False
        others = (each.job.request for each in chunks if each.job.request.scope is scope)
        shared = max((shared_length([prompt, each.prompt]) for each in others), default=0)
        return shared >= WORTH_WAITING and (
            shared >= WORTH_WAITING + self.prefix_cache.cached(prompt, scope)
        )

    def _admit(self, job: Job) -> None:
        request = job.request
        if request.source or job.on_prompt_logits:
            state, job.cached_tokens = self._engine.open(request.source), 0
        else:
            state, job.cached_tokens = self.prefix_cache.open(request.prompt, request.scope)
            job.pauses = self.prefix_cache.pauses(request.prompt, request.scope, job.cached_tokens)
        job.prefilled = job.cached_tokens
        self.stats.cached_tokens += job.cached_tokens
        first = Sequence(request, state, can_truncate=self._engine.undoable > 0)
        job.search = (BeamSearch if request.options.num_beams > 1 else Sampling)(
            first, job.observer
        )
        self._steps_until_prefill = STEPS_BETWEEN_PREFILLS if self._sampler else 0
        self.running.append(job)
        self.waiting.remove(job)  # last, so that Ctrl-C cannot lose the job

    def _prefill(self, job: Job, budget: int) -> _Scheduled:
        """The next chunk of a prompt."""
        assert job.search
        request = job.request
        if job.on_prompt_logits:  # it takes a vocabulary of logits for each token
            budget = min(budget, STEP_TOKENS)
        pauses = (pause for pause in job.pauses if pause > job.prefilled)
        tokens = request.prompt[job.prefilled : min([job.prefilled + budget, *pauses])]
        job.prefilled += len(tokens)
        self.stats.prompt_tokens += len(request.source or tokens)
        is_last = job.prefilled == len(request.prompt)
        wanted = range(0 if job.on_prompt_logits else len(tokens) - is_last, len(tokens))
        feed = Feed(job.search.live[0].state, tokens, wanted, len(request.prompt) - job.prefilled)
        return _Scheduled(job, job.search, [feed], is_prefill=True)

    def _forward(self, batch: list[_Scheduled]) -> list[Prediction]:
        feeds = [feed for each in batch for feed in each.feeds]
        if not self._sampler:
            return [*self._engine.step(feeds)]
        params: list[SamplingParams | None] = []
        for each in batch:
            params += [None] if each.is_prefill else each.search.sampling_params()
        return self._sampler.sample(feeds, params)

    def _postprocess(self, batch: list[_Scheduled], predictions: Iterator[Prediction]) -> None:
        for job, search, feeds, is_prefill in batch:
            rows = [list(islice(predictions, len(feed.wanted))) for feed in feeds]
            if job.done:  # it was aborted during the step
                continue
            try:
                if is_prefill:
                    self._after_prefill(job, search, cast(list[Logits], rows[0]))
                else:
                    self._advance(job, search, rows)
            except Exception as error:  # a fault of one request disturbs no other
                job.error, job.done = error, True

    def _after_prefill(self, job: Job, search: Search, rows: list[Logits]) -> None:
        request = job.request
        for row in rows:
            check_finite(row)
        if job.on_prompt_logits:
            position = job.prefilled - len(rows) + 1
            job.on_prompt_logits(position, rows[: len(request.prompt) - position])
        if self.speculator and job.may_speculate and len(self.running) == 1:
            self.speculator.prefill(search.live[0])
        if job.prefilled in job.pauses:
            so_far = request.prompt[: job.prefilled]
            self.prefix_cache.insert(so_far, search.live[0].state, request.scope)
        if job.prefilled < len(request.prompt):
            return
        if not request.source:
            self.prefix_cache.insert(request.prompt, search.live[0].state, request.scope)
        if request.max_tokens:
            self._advance(job, search, [[rows[-1]]])
        else:
            job.done = True

    def _advance(self, job: Job, search: Search, rows: list[list[Prediction]]) -> None:
        drafting = [(each, len(each.token_ids)) for each in search.live if each.draft]
        self.stats.generated_tokens += search.advance(rows)
        for sequence, length in drafting:
            self.stats.accepted_tokens += max(0, len(sequence.token_ids) - length - 1)
        if search.live:
            return
        job.done, request = True, job.request
        if request.num_sequences == 1 and not request.source:  # a chat's next turn begins so
            (sequence,) = search.finished
            computed = sequence.token_ids[: sequence.num_computed]
            self.prefix_cache.insert(request.prompt, sequence.state, request.scope, computed)

    def _remove_done(self) -> None:
        # The queues are replaced, not changed, since the garbage collector may call `abort` here.
        for job in self.running:
            if job.done:
                self._free(job)
                self.running = [each for each in self.running if each is not job]
        if self.waiting:
            self.waiting = deque(job for job in self.waiting if not job.done)

    def _free(self, job: Job) -> None:
        for sequence in (*job.search.live, *job.search.finished) if job.search else ():
            sequence.close()
            if self.speculator:
                self.speculator.release(sequence)
        if job.error or not job.done:
            self.prefix_cache.discard(job.request.prompt, job.request.scope)

    def _free_tokens(self, jobs: Iterable[Job]) -> float:
        taken = (job.reserved_tokens + self._state_tokens(job.request) for job in jobs)
        return self.cache_capacity - sum(taken)

    def _state_tokens(self, request: Request) -> int:
        """A sequence has a second recurrent state while it verifies a draft, or has a child."""
        return 2 * request.num_sequences * self.prefix_cache.state_tokens

    def _tokens_in(self, size: int) -> float:
        per_token = self._engine.cache_bytes_per_token
        size = min(size, self._sampler.max_cache_bytes) if self._sampler else size
        return size // per_token if per_token else math.inf


def _num_sequences(jobs: Iterable[Job]) -> int:
    return sum(job.request.num_sequences for job in jobs)

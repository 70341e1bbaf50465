"""The decoding loop for asyncio: one thread steps the scheduler, so the event loop never waits."""

import asyncio
import threading
import time
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from nextok.decoding.request import FinishReason, Hypothesis, Piece
from nextok.decoding.sampling import Sampling
from nextok.decoding.scheduler import Job, Scheduler
from nextok.decoding.sequence import Sequence
from nextok.decoding.task import Streamer, Task
from nextok.engines.locks import abandoned
from nextok.server.errors import blames_option, internal_error
from nextok.server.logprobs import Logprob
from nextok.text.replies import ToolCall

T = TypeVar("T")

# Waking the event loop and a client takes a core from the engine, so it is done for several tokens
# at once, and less often the more clients there are. A first token and an ending never wait.
_FLUSH_SECONDS, _FLUSH_SECONDS_PER_PROMPT = 0.05, 0.003


class Output(NamedTuple):
    """What is new in a choice: a step's tokens, a sentence, or without a stream all of it."""

    choice: int
    text: str
    logprobs: list[Logprob]
    finish_reason: FinishReason | None
    start: int | None  # of a sentence, in the choice's text
    token_ids: list[int]
    reasoning: str
    tool_calls: list[ToolCall]


class OutputProcessor:
    """Turns the task of one prompt into the outputs of its choices, and adds to a token count."""

    def __init__(
        self, task: Task, choices: range, usage: Counter[str], stream: bool | None, logprobs: bool
    ) -> None:
        self.task, self._choices, self._usage = task, choices, usage
        self._stream, self._logprobs = stream, logprobs
        self._unfinished = {rank: Streamer(task.request) for rank in range(len(choices))}
        self._num_finished = 0  # jobs: a paragraph has one for each sentence

    def outputs(self) -> Iterator[Output]:
        """What has become certain since the last call. Hold the scheduler's lock."""
        task = self.task
        task.collect()
        if task.error:
            raise task.error
        for job in task.finished[self._num_finished :]:
            yield from self._sentence(job) if task.joined else self._deltas(job)
            self._count(job)
            self._num_finished += 1
        if self._stream and not task.joined and task.jobs:
            yield from self._deltas(task.jobs[0])

    def _deltas(self, job: Job) -> Iterator[Output]:
        candidates = self._candidates(job)
        for rank, streamer in list(self._unfinished.items()):
            sequences, sent = candidates[rank], streamer.tokens
            is_sampled = sequences and isinstance(job.search, Sampling)
            if job.done or (is_sampled and sequences[0].finish_reason):
                del self._unfinished[rank]
                # A choice may have had no room for a token, or no beam left to fill it.
                empty = Hypothesis("", [], [], "blocked" if job.request.max_tokens else "length", 0)
                piece = streamer.finish(sequences[0].hypothesis() if sequences else empty)
                yield self._output(rank, piece, sequences, sent)
            elif delta := streamer.delta(sequences):
                yield self._output(rank, delta, sequences, sent)

    def _candidates(self, job: Job) -> list[list[Sequence]]:
        """For each choice, the sequences that may yet become it."""
        search, count = job.search, len(self._choices)
        if search is None:
            return [[]] * count
        if isinstance(search, Sampling) and job.request.num_sequences <= count:
            sequences = search.sequences
        elif job.done:  # the best beams, or the best of `best_of` samples
            sequences = search.ranked()
        else:
            return [search.viable() if count == 1 else [*search.live, *search.finished]] * count
        if job.request.num_sequences == 1:  # greedy search repeats its one result
            return [sequences] * count
        return [sequences[rank : rank + 1] for rank in range(count)]

    def _sentence(self, job: Job) -> Iterator[Output]:
        ranked = job.search.ranked() if job.search else []
        for rank in range(len(self._choices)):
            own = min(rank, len(self.task.joined) - 1)  # greedy search has one result
            for piece, start in self.task.joined[own].parts[self._num_finished :][:1]:
                yield self._output(rank, piece, ranked[: own + 1][-1:], 0, start)

    def _output(
        self, rank: int, piece: Piece, of: list[Sequence], sent: int, start: int | None = None
    ) -> Output:
        logprobs = []
        if self._logprobs:
            top = of[0].notes if of else []
            pairs = enumerate(zip(piece.token_ids, piece.logprobs, strict=True), sent)
            logprobs = [Logprob(*pair, top[index] if top else []) for index, pair in pairs]
        rest = piece.token_ids, piece.reasoning, piece.tool_calls
        return Output(self._choices[rank], piece.text, logprobs, piece.finish_reason, start, *rest)

    def _count(self, job: Job) -> None:
        if isinstance(job.search, Sampling) and job.request.num_sequences > 1:
            generated = job.search.sequences  # also those that lost under `best_of`
        else:
            generated = [sequence for each in self._candidates(job) for sequence in each]
        self._usage["prompt"] += len(job.request.source or job.request.prompt)
        self._usage["cached"] += job.cached_tokens
        self._usage["completion"] += sum(len(sequence.token_ids) for sequence in generated)


@dataclass(eq=False)
class _Client:
    """One call of `generate`. The event loop touches only `queue` and `has_left`."""

    waiting: deque[OutputProcessor]
    active: list[OutputProcessor] = field(default_factory=list)
    unsent: list[Output] = field(default_factory=list)
    has_begun: bool = False
    error: Exception | None = None
    # None ends it. It has no bound, so that a slow reader delays nobody.
    queue: asyncio.Queue[list[Output] | None] = field(default_factory=asyncio.Queue)
    has_left: bool = False

    @property
    def jobs(self) -> list[Job]:
        return [job for each in self.active for job in each.task.jobs if not job.done]

    def submit_one(self, scheduler: Scheduler) -> bool:
        """A long list of prompts goes in only as room appears, so that other clients get a turn."""
        if not self.active or self.active[-1].task.is_submitted:
            if not self.waiting or (self.active and not scheduler.has_room):
                return False
            self.active.append(self.waiting.popleft())
        return self.active[-1].task.submit()

    def abort(self) -> None:
        self.waiting.clear()
        while self.active:
            self.active.pop().task.cancel()


class AsyncRuntime:
    """Enter it on the event loop."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._arrivals: SimpleQueue[_Client | None] = SimpleQueue()
        self._clients: list[_Client] = []
        self._flushed = 0.0
        self._thread = threading.Thread(target=self._run, name="nextok-scheduler", daemon=True)

    def __enter__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._arrivals.put(None)
        self._thread.join()

    async def generate(self, work: deque[OutputProcessor]) -> AsyncGenerator[list[Output], None]:
        """Run their tasks, emptying the deque. Closing the generator aborts them before a step."""
        self._arrivals.put(client := _Client(work))
        try:
            while (outputs := await client.queue.get()) is not None:
                yield outputs
        finally:
            client.has_left = True
        if client.error:
            raise client.error

    def _run(self) -> None:
        while self._take_arrivals():
            with self._scheduler.lock.turn():
                self._submit()
                self._step()
            self._flush()
        for client in self._clients:
            client.abort()

    def _take_arrivals(self) -> bool:
        """Sleeps while there is nothing to do. False when it is time to stop."""
        while not (self._clients and self._arrivals.empty()):
            if (client := self._arrivals.get()) is None:
                return False
            self._clients.append(client)
        return True

    def _submit(self) -> None:
        """A prompt from each in turn. Often only one fits, so the client with fewest is first."""
        for client in self._clients:
            if client.has_left:
                client.abort()
        clients = sorted(self._clients, key=lambda client: len(client.jobs))
        while clients:
            clients = [client for client in clients if client.submit_one(self._scheduler)]

    def _step(self) -> None:
        if jobs := [job for client in self._clients for job in client.jobs]:
            try:
                self._scheduler.step()
            except Exception as error:
                # The engine failed, most likely for lack of memory. Of the jobs that had begun,
                # the largest ends and the others start over.
                largest = max(jobs, key=lambda job: (job.prefilled > 0, job.reserved_tokens))
                self._scheduler.abort(largest)
                largest.error = error
        for client in self._clients:
            try:
                client.unsent += [output for each in client.active for output in each.outputs()]
                client.active = [each for each in client.active if not each.task.done]
            except Exception as error:  # a grammar may prove too complex only as it is followed
                client.error = error if blames_option(error) else internal_error(error)
                client.abort()

    def _flush(self) -> None:
        now = time.monotonic()
        interval = _FLUSH_SECONDS + _FLUSH_SECONDS_PER_PROMPT * len(self._scheduler.running)
        is_due = now - self._flushed >= interval
        items: list[tuple[_Client, list[Output] | None]] = []
        for client in self._clients:
            is_done = not (client.active or client.waiting)
            if client.unsent and (is_done or is_due or not client.has_begun):
                items.append((client, client.unsent))
                client.unsent, client.has_begun = [], True
            if is_done:
                items.append((client, None))

        def deliver() -> None:
            for client, item in items:
                client.queue.put_nowait(item)

        if items:
            self._clients = [client for client in self._clients if client.active or client.waiting]
            self._flushed = now if is_due else self._flushed
            self._loop.call_soon_threadsafe(deliver)


class Workers(ThreadPoolExecutor):
    """Threads for whatever else would hold up the event loop."""

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """If the caller is cancelled, the function never starts or gets no more of the model."""
        has_left = threading.Event()

        def work() -> T:
            abandoned.set(has_left)
            return function(*arguments)

        try:
            return await asyncio.wrap_future(self.submit(work))
        finally:
            has_left.set()

"""The thread that waits on the scheduler for every client, so that the event loop never does."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from queue import SimpleQueue

from nextok.decoding.scheduler import Job, Scheduler
from nextok.server.orders import Order, Update
from nextok.server.wire import ApiError, failure

# Waking the event loop and a client takes a core from the engine, so it is done for several tokens
# at once, and less often the more clients there are. A first token and an ending never wait.
_PAUSE_SECONDS, _PAUSE_SECONDS_A_PROMPT = 0.05, 0.003


@dataclass(eq=False)
class _Ticket:
    order: Order
    # The driver's side.
    updates: list[Update] = field(default_factory=list)
    has_begun: bool = False
    failure: ApiError | None = None
    # The event loop's side. The driver never waits for a reader.
    inbox: list[Update] = field(default_factory=list)
    news: asyncio.Event = field(default_factory=asyncio.Event)
    has_ended: bool = False
    has_left: bool = False


class Driver:
    """Build and close it on the event loop."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._loop = scheduler, asyncio.get_running_loop()
        self._arrivals: SimpleQueue[_Ticket | None] = SimpleQueue()
        self._tickets: list[_Ticket] = []
        self._delivered = 0.0
        self._thread = threading.Thread(target=self._run, name="nextok-driver", daemon=True)
        self._thread.start()

    async def updates(self, order: Order) -> AsyncGenerator[list[Update], None]:
        """Run an order. Closing the generator stops the work before the next step."""
        self._arrivals.put(ticket := _Ticket(order))
        try:
            while ticket.inbox or not ticket.has_ended:
                await ticket.news.wait()
                ticket.news.clear()
                updates, ticket.inbox = ticket.inbox, []
                if updates:
                    yield updates
        finally:
            ticket.has_left = True
        if ticket.failure:
            raise ticket.failure

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._take_arrivals():
            with self._scheduler.lock.turn():
                self._step()
            self._deliver()
        for ticket in self._tickets:
            ticket.order.cancel(self._scheduler)

    def _take_arrivals(self) -> bool:
        """Sleeps while there is nothing to do. False when it is time to stop."""
        while not (self._tickets and self._arrivals.empty()):
            if (ticket := self._arrivals.get()) is None:
                return False
            self._tickets.append(ticket)
        return True

    def _step(self) -> None:
        for ticket in self._tickets:
            if ticket.has_left:
                ticket.order.cancel(self._scheduler)
        orders = [ticket.order for ticket in self._tickets]
        self._submit(orders)
        if jobs := [job for order in orders for job in order.jobs]:
            self._advance(jobs)
        for ticket in self._tickets:
            try:
                ticket.updates += ticket.order.updates(self._scheduler)
            except Exception as error:
                ticket.failure = failure(error)
                ticket.order.cancel(self._scheduler)

    def _submit(self, orders: list[Order]) -> None:
        """A prompt from each in turn. Often only one fits, so the order with fewest goes first."""
        orders = sorted(orders, key=lambda order: len(order.jobs))
        while orders:
            orders = [order for order in orders if order.submit_one(self._scheduler)]

    def _advance(self, jobs: list[Job]) -> None:
        try:
            self._scheduler.step()
        except Exception as error:
            # The engine failed, most likely for lack of memory. Of the jobs that had begun, the
            # largest ends and the others start over.
            largest = max(jobs, key=lambda job: (job.prefilled > 0, job.reserved_tokens))
            self._scheduler.abort(largest)
            largest.error = error

    def _deliver(self) -> None:
        now = time.monotonic()
        pause = _PAUSE_SECONDS + _PAUSE_SECONDS_A_PROMPT * len(self._scheduler.running)
        is_time = now - self._delivered >= pause
        post = []
        for ticket in self._tickets:
            if ticket.order.is_done or (ticket.updates and (is_time or not ticket.has_begun)):
                post.append((ticket, ticket.updates, ticket.order.is_done))
                ticket.updates, ticket.has_begun = [], True
        if post:
            self._tickets = [ticket for ticket in self._tickets if not ticket.order.is_done]
            self._delivered = now if is_time else self._delivered
            self._loop.call_soon_threadsafe(_receive, post)


def _receive(post: list[tuple[_Ticket, list[Update], bool]]) -> None:
    for ticket, updates, has_ended in post:
        ticket.inbox += updates
        ticket.has_ended = has_ended
        ticket.news.set()

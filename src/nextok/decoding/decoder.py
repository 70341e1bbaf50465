"""The scheduler's clients: one result, many in order, a stream, or a look at the next token."""

import random
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nextok.decoding.bans import WordBans
from nextok.decoding.defaults import Defaults, TokenRules
from nextok.decoding.inputs import read
from nextok.decoding.options import Options
from nextok.decoding.request import Request
from nextok.decoding.results import Generation, Piece
from nextok.decoding.scheduler import Job, Scheduler
from nextok.decoding.search import Peek
from nextok.decoding.streaming import Cursor
from nextok.decoding.task import Task
from nextok.engines.protocol import Engine, Logits
from nextok.errors import NextokError, notices
from nextok.text.prompts import PromptEncoder

# Results wait for earlier ones so as to come in order. This bounds how many, and so the memory.
MOST_AHEAD = 1024
MOST_NOTICES = 100  # in one call; any more are only counted


class Decoder:
    def __init__(
        self, engine: Engine, prompts: PromptEncoder, defaults: Defaults, rules: TokenRules
    ) -> None:
        self._engine, self._prompts, self._rules = engine, prompts, rules
        self.defaults = defaults
        self.scheduler = Scheduler(engine)
        self._last_bans: tuple[object, WordBans] | None = None

    def options(self, given: Mapping[str, Any]) -> Options:
        """The options in force, or the error that any prompt would get with them."""
        options = self.defaults.resolve(given)
        self._prompts.leading(options.bos)
        self._refuse_misplaced(given)
        if (token := max(options.logit_bias or [0])) >= self._engine.vocab_size:
            raise NextokError(
                f"logit_bias names token {token}, but the model's ids end at "
                f"{self._engine.vocab_size - 1}; remove it."
            )
        return options

    def request(
        self,
        prompt: object,
        given: Mapping[str, Any],
        index: int = 0,
        *,
        body: list[int] | None = None,
        scored: bool = False,
    ) -> Request:
        """`given` holds checked options, and `index` is the prompt's place in its list.

        `body` has the prompt's tokens, if they are known. A prompt that is there to be `scored` is
        taken as it is.
        """
        options = self.options(given)
        request = read(
            self._prompts, self._rules, prompt, options, options.max_new_tokens, body, scored
        )
        options = self.defaults.resolve(given, len(request.prompt))
        seed = None if options.seed is None else options.seed + index
        if seed is None and options.do_sample:
            seed = random.SystemRandom().randrange(2**31)
        return replace(
            request,
            options=options,
            limit=min(options.max_new_tokens, self._engine.context_length - len(request.prompt)),
            seed=seed,
            bans=self._bans(options) if options.bad_words else None,
        )

    def generate(
        self,
        requests: Iterable[Request | NextokError],
        name: Callable[[int], str] | None = None,
    ) -> Generator[Generation | NextokError, None, None]:
        """A result or an error for each request, in order, reading ahead only while it helps.

        Given a request's index, `name` says which one a notice is about.
        """
        scheduler, unread = self.scheduler, _announced(requests, name)
        queue: deque[Task | NextokError] = deque()
        failure: Exception | None = None  # of the input: it comes after the results before it
        try:
            while True:
                while queue and (isinstance(queue[0], NextokError) or queue[0].collect(scheduler)):
                    yield _outcome(queue.popleft())
                last = queue[-1] if queue else None
                while isinstance(last, Task) and last.submit(scheduler):
                    pass
                if not failure and (not queue or (len(queue) < MOST_AHEAD and scheduler.has_room)):
                    if isinstance(last, Task) and not last.is_submitted:
                        continue  # another thread has just made room
                    try:
                        request = next(unread)
                    except Exception as error:
                        failure = error
                    else:
                        queue.append(request if isinstance(request, NextokError) else Task(request))
                elif queue:
                    assert isinstance(queue[0], Task)
                    queue[0].advance(scheduler)
                elif isinstance(failure, StopIteration):
                    return
                elif failure:
                    raise failure
        finally:
            failure = None  # its traceback holds this frame, and so would keep the model in memory
            for entry in queue:
                if isinstance(entry, Task):
                    entry.cancel(scheduler)

    def stream(self, request: Request) -> Generator[Piece, None, None]:
        """Whatever every contender agrees on, as soon as they do; a paragraph by sentences."""
        cursor, sent = Cursor(), 0
        with self._running(Task(request)) as task:
            while not task.done:
                with self.scheduler.lock.turn():
                    task.advance(self.scheduler)
                    if task.joined:
                        pieces = [part.piece for part in task.joined[0].parts[sent:]]
                        sent += len(pieces)
                    elif task.done:
                        pieces = [cursor.rest(task.result())]
                    else:
                        search = task.jobs[0].search
                        piece = cursor.agreed(search.contenders() if search else [])
                        pieces = [piece] if piece else []
                yield from pieces
        if task.error:
            raise task.error

    def peek(self, prompt: object, given: Mapping[str, Any]) -> tuple[Logits, bytes]:
        """The logits of the token after a prompt, and any bytes that it must begin with.

        No decoding setting has a say in them. Of a paragraph, the first sentence does.
        """
        self._refuse_misplaced(given)
        request = read(self._prompts, self._rules, prompt, Options(**given), room=0)
        job = Job(next(request.sentences()), Peek)
        with self._running(Task(job.request, job)) as task:
            while not task.done:
                task.advance(self.scheduler)
        if job.error:
            raise job.error
        assert isinstance(job.search, Peek)
        return job.search.logits, request.healed

    def _refuse_misplaced(self, given: Mapping[str, Any]) -> None:
        has_source = self._rules.decoder_start is not None
        if given.get("split_sentences") and not has_source:
            raise NextokError("split_sentences is for encoder-decoder models; leave it out.")
        if given.get("token_healing") and has_source:
            raise NextokError("token_healing is for a prompt that goes on, not a source; drop it.")

    @contextmanager
    def _running(self, task: Task) -> Iterator[Task]:
        for notice in task.request.notices:
            notices.warning(notice)
        try:
            yield task
        finally:
            task.cancel(self.scheduler)

    def _bans(self, options: Options) -> WordBans:
        known, strings = self._last_bans, (options.bad_words, options.stop)
        if known is None or known[0] != strings:
            bans = WordBans(*strings, self._prompts.tokenizer, self._engine.vocab_size)
            self._last_bans = known = strings, bans
        return known[1]


def _announced(
    requests: Iterable[Request | NextokError], name: Callable[[int], str] | None
) -> Iterator[Request | NextokError]:
    count = 0
    for index, request in enumerate(requests):
        for notice in request.notices if isinstance(request, Request) else ():
            if (count := count + 1) <= MOST_NOTICES:
                notices.warning(f"{name(index)}: {notice}" if name else notice)
        yield request
    if count > MOST_NOTICES:
        notices.warning(f"There were {count - MOST_NOTICES:,} more notices like these.")


def _outcome(task: Task | NextokError) -> Generation | NextokError:
    if isinstance(task, NextokError):
        return task
    return task.error if isinstance(task.error, NextokError) else task.result()

"""The scheduler's clients: one result, many in order, a stream, or a look at the next token."""

import random
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nextok.decoding.bans import WordBans
from nextok.decoding.beam import BeamSearch
from nextok.decoding.defaults import Defaults, TokenRules
from nextok.decoding.options import Options
from nextok.decoding.request import Request
from nextok.decoding.results import Generation, Hypothesis, Piece
from nextok.decoding.sampling import Sampling
from nextok.decoding.scheduler import Job, Scheduler
from nextok.decoding.search import Peek
from nextok.decoding.streaming import Cursor as Cursor
from nextok.engines.protocol import Engine, Logits
from nextok.errors import NextokError
from nextok.text.prompts import PromptEncoder, is_messages

# Results wait for earlier ones so as to come in order. This bounds how many, and so the memory.
MOST_AHEAD = 1024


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
        if (token := max(options.logit_bias or [0])) >= self._engine.vocab_size:
            raise NextokError(
                f"logit_bias names token {token}, but the model's ids end at "
                f"{self._engine.vocab_size - 1}; remove it."
            )
        return options

    def request(self, prompt: object, given: Mapping[str, Any], index: int = 0) -> Request:
        """`given` holds checked options, and `index` is the prompt's place in its list."""
        options, tokenizer = self.options(given), self._prompts.tokenizer
        source, ids = self._inputs(prompt, options, room=options.max_new_tokens)
        options = self.defaults.resolve(given, len(ids))
        seed = None if options.seed is None else options.seed + index
        if seed is None and options.do_sample:
            seed = random.SystemRandom().randrange(2**31)
        return Request(
            source,
            ids,
            options,
            min(options.max_new_tokens, self._engine.context_length - len(ids)),
            seed,
            self._rules,
            self._bans(options) if options.bad_words else None,
            tokenizer,
            starts_text=is_messages(prompt) or all(token in tokenizer.special for token in ids),
        )

    def generate(
        self, requests: Iterable[Request | NextokError]
    ) -> Generator[Generation | NextokError, None, None]:
        """A result or an error for each request, in order, reading ahead only while it helps."""
        scheduler, unread = self.scheduler, iter(requests)
        queue: deque[Job | NextokError] = deque()
        failure: Exception | None = None  # of the input: it comes after the results before it
        try:
            while True:
                while queue and (isinstance(queue[0], NextokError) or queue[0].done):
                    yield _outcome(queue.popleft())
                if not failure and (not queue or (len(queue) < MOST_AHEAD and scheduler.has_room)):
                    try:
                        request = next(unread)
                    except Exception as error:
                        failure = error
                    else:
                        queue.append(
                            request if isinstance(request, NextokError) else job_for(request)
                        )
                        if isinstance(job := queue[-1], Job) and not job.done:
                            scheduler.submit(job)
                elif queue:
                    assert isinstance(queue[0], Job)
                    scheduler.advance(queue[0])
                elif isinstance(failure, StopIteration):
                    return
                elif failure:
                    raise failure
        finally:
            failure = None  # its traceback holds this frame, and so would keep the model in memory
            for entry in queue:
                if isinstance(entry, Job):
                    scheduler.cancel(entry)

    def stream(self, request: Request) -> Generator[Piece, None, None]:
        """Whatever every contender agrees on, as soon as they do."""
        cursor = Cursor()
        with self._running(job_for(request)) as job:
            while True:
                with self.scheduler.lock.turn():
                    self.scheduler.advance(job)
                    if job.done:
                        break
                    piece = cursor.agreed(job.search.contenders() if job.search else [])
                if piece:
                    yield piece
        if isinstance(result := _outcome(job), NextokError):
            raise result
        yield cursor.rest(result)

    def peek(self, prompt: object, given: Mapping[str, Any]) -> Logits:
        """The logits of the token after a prompt. No decoding setting has a say in them."""
        options = Options(**given)
        source, ids = self._inputs(prompt, options, room=0)
        tokenizer = self._prompts.tokenizer
        request = Request(source, ids, options, 1, None, self._rules, None, tokenizer, False)
        with self._running(Job(request, Peek)) as job:
            while not job.done:
                self.scheduler.advance(job)
        if job.error:
            raise job.error
        assert isinstance(job.search, Peek)
        return job.search.logits

    def _inputs(self, prompt: object, options: Options, room: int) -> tuple[list[int], list[int]]:
        """What the encoder reads, and what the decoder does."""
        start = self._rules.decoder_start
        ids = self._prompts.encode(prompt, options.bos, options.truncate, room * (start is None))
        return ([], ids) if start is None else (ids, [start])

    @contextmanager
    def _running(self, job: Job) -> Iterator[Job]:
        try:
            if not job.done:
                self.scheduler.submit(job)
            yield job
        finally:
            self.scheduler.cancel(job)

    def _bans(self, options: Options) -> WordBans:
        known, strings = self._last_bans, (options.bad_words, options.stop)
        if known is None or known[0] != strings:
            bans = WordBans(*strings, self._prompts.tokenizer, self._engine.vocab_size)
            self._last_bans = known = strings, bans
        return known[1]


def job_for(request: Request) -> Job:
    strategy = BeamSearch if request.options.num_beams > 1 else Sampling
    return Job(request, strategy, done=request.limit == 0)


def _outcome(job: Job | NextokError) -> Generation | NextokError:
    if isinstance(job, NextokError):
        return job
    if isinstance(job.error, NextokError):
        return job.error
    if job.error:
        raise job.error
    if job.search:
        return job.search.result()
    count = job.request.options.num_return_sequences  # with no room for a token, nothing ran
    empty = [Hypothesis("", [], [], "length", 0.0) for _ in range(count)]
    return Generation(**vars(empty[0]), seed=job.request.seed, hypotheses=empty)

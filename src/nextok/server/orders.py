"""A question as jobs for the scheduler, and what those have produced as updates for its client."""

import math
import re
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from nextok.decoding.decoder import Cursor, job_for
from nextok.decoding.draft import Draft
from nextok.decoding.request import Request
from nextok.decoding.results import FinishReason, Hypothesis, Piece
from nextok.decoding.sampling import Sampling
from nextok.decoding.scheduler import Job, Scheduler, cache_tokens
from nextok.decoding.search import Peek
from nextok.engines.locks import stop_if_abandoned
from nextok.errors import NextokError
from nextok.model import Model
from nextok.scoring.passages import spell
from nextok.server.fields import SEEDS, about
from nextok.server.logprobs import Echo, Entry, Recorder
from nextok.server.questions import Question
from nextok.server.wire import ApiError

# Tokens and their alternatives in one answer, all of which a slow reader may leave in memory.
MOST_ENTRIES = 500_000


class Origin(NamedTuple):
    """What the choices of one prompt share."""

    request: Request
    text: str  # the prompt's, if the answer needs it
    echo: Echo | None  # if the prompt's log-probabilities are wanted


class Update(NamedTuple):
    choice: int
    origin: Origin
    text: str
    entries: list[Entry]
    finish_reason: FinishReason | None


@dataclass
class Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0


class Task:
    """One prompt of a question."""

    def __init__(self, question: Question, place: int, job: Job, origin: Origin) -> None:
        self._question, self.job, self._origin = question, job, origin
        self._first_choice = place * question.choices
        self._open = {index: Cursor() for index in range(question.choices)}

    def updates(self) -> list[Update]:
        """What has become certain since the last call. Hold the scheduler's lock."""
        if not (self.job.done or (self._question.stream and self.job.search)):
            return []
        updates = []
        choices = self._contenders()
        for index, cursor in list(self._open.items()):
            drafts, sent = choices[index], cursor.tokens
            if self.job.done or (self._is_sampling and drafts and drafts[0].finish_reason):
                del self._open[index]
                piece: Piece | None = cursor.rest(drafts[0].hypothesis() if drafts else self._empty)
            else:
                piece = cursor.agreed(drafts)
            if piece:
                entries = self._entries(piece, drafts, sent)
                choice = self._first_choice + index
                updates.append(
                    Update(choice, self._origin, piece.text, entries, piece.finish_reason)
                )
        return updates

    def count(self, usage: Usage) -> None:
        """Add a finished task's tokens. Those that lost under best_of were generated too."""
        request, search = self.job.request, self.job.search
        usage.prompt += len(request.source or request.prompt)
        usage.cached += self.job.reused
        drafts = [draft for drafts in self._contenders() for draft in drafts]
        if isinstance(search, Sampling) and request.rows > 1:
            drafts = search.sequences
        usage.completion += sum(len(draft.token_ids) for draft in drafts)

    @property
    def _is_sampling(self) -> bool:
        return isinstance(self.job.search, Sampling)

    @property
    def _empty(self) -> Hypothesis:
        """For a choice with no room for a token, or with no beam left to fill it."""
        return Hypothesis("", [], [], "blocked" if self.job.request.limit else "length", 0.0)

    def _contenders(self) -> list[list[Draft]]:
        """For each choice, the drafts that may yet become it."""
        search, count = self.job.search, self._question.choices
        if search is None:
            return [[]] * count
        if isinstance(search, Sampling) and self._question.best_of == count:
            drafts = search.sequences
        elif self.job.done:
            drafts = sorted(search.finished, key=lambda draft: -draft.score)
        else:
            return [search.contenders() if count == 1 else [*search.live, *search.finished]] * count
        if self.job.request.rows == 1:  # greedy search has one answer, however many are asked for
            return [drafts] * count
        return [drafts[index : index + 1] for index in range(count)]

    def _entries(self, piece: Piece, drafts: list[Draft], first: int) -> list[Entry]:
        if self._question.alternatives is None:
            return []
        notes = drafts[0].notes if drafts else []
        pairs = enumerate(zip(piece.token_ids, piece.logprobs, strict=True), first)
        return [Entry(*pair, notes[index] if notes else []) for index, pair in pairs]


class Order:
    """All the work of one question. Once it is submitted, only the driver's thread touches it."""

    def __init__(self, model: Model, question: Question) -> None:
        self.question, self.usage = question, Usage()
        self.active: list[Task] = []
        self._unsubmitted = deque(_tasks(model, question))

    @property
    def is_done(self) -> bool:
        return not (self.active or self._unsubmitted)

    def submit_one(self, scheduler: Scheduler) -> bool:
        """A long list of prompts goes in only as room appears, so that other clients get a turn."""
        if not self._unsubmitted or (self.active and not scheduler.has_room):
            return False
        self.active.append(task := self._unsubmitted.popleft())
        if not task.job.done:
            scheduler.submit(task.job)
        return True

    def updates(self) -> list[Update]:
        updates, active = [], []
        for task in self.active:
            if task.job.error:
                raise task.job.error
            updates += task.updates()
            if task.job.done:
                task.count(self.usage)
            else:
                active.append(task)
        self.active = active
        return updates

    def cancel(self, scheduler: Scheduler) -> None:
        for task in self.active:
            scheduler.cancel(task.job)
        self.active = []
        self._unsubmitted.clear()


def fitted(model: Model, request: Request, most: float = math.inf, shrink: bool = False) -> Request:
    """A request that cannot outgrow the cache even alone, or write `most` tokens a sequence."""
    capacity = model._decoder.scheduler.cache_capacity
    room = min((capacity - cache_tokens(request, 0)) / request.rows, most)
    if request.limit <= room:
        return request
    if shrink and room >= max(1, request.options.min_new_tokens):
        return replace(request, limit=int(room))
    if room < 1:
        raise NextokError(
            "This request is too large for the server; send fewer or shorter prompts, or ask for "
            "fewer sequences or alternatives."
        )
    raise NextokError(
        f"This request asks for {request.limit:,} new tokens a sequence, but the server has room "
        f"for {int(room):,}; lower max_tokens, or ask for fewer sequences or alternatives."
    )


def _tasks(model: Model, question: Question) -> list[Task]:
    given = _options(model, question)
    requests = [_request(model, question, place, given) for place in range(len(question.prompts))]
    sequences = max(question.choices, requests[0].rows)
    entries = MOST_ENTRIES / (1 + (question.alternatives or 0)) / sequences
    if question.echo:
        entries -= sum(len(request.source or request.prompt) for request in requests)
    with about("max_tokens"):
        open_ended = "max_new_tokens" not in question.options
        requests = [fitted(model, each, entries / len(requests), open_ended) for each in requests]
    return [_task(model, question, place, request) for place, request in enumerate(requests)]


def _options(model: Model, question: Question) -> dict[str, Any]:
    """OpenAI's fields have OpenAI's defaults, and the others the checkpoint's."""
    with about("model"):
        model._require("generate")
    if question.echo and question.alternatives is not None and model._kind == "encoder-decoder":
        message = "echo has no logprobs for a source; leave out one of the two."
        raise ApiError(400, message, "echo")
    given = {"max_new_tokens": model._engine.context_length, "top_p": 1.0, **question.options}
    try:
        beams = given.get("num_beams") or model._decoder.defaults.options(given).get("num_beams", 1)
        if beams == 1:
            given.setdefault("temperature", 1.0)
        elif question.best_of > question.choices:
            message = "best_of does not go with a beam search; raise num_beams instead."
            raise ApiError(400, message, "best_of")
        options = model._decoder.options(given | {"num_return_sequences": 1})
        given["num_return_sequences"] = question.best_of if options.do_sample or beams > 1 else 1
        model._decoder.options(given)
    except NextokError as error:
        raise _in_openais_terms(error, question) from None
    return given


def _in_openais_terms(error: NextokError, question: Question) -> ApiError:
    """The library's refusal of some options. The first of them that it names is to blame."""
    message = str(error).replace("num_return_sequences", "n")
    message = message.replace("max_new_tokens", "max_tokens")
    named = (word for word in re.findall(r"\w+", message) if word in ("n", *question.options))
    return ApiError(400, message, next(named, None))


def _request(model: Model, question: Question, place: int, given: dict[str, Any]) -> Request:
    stop_if_abandoned()  # a long list of prompts takes seconds to tokenise
    preface = f"Prompt {place}: " if len(question.prompts) > 1 else ""
    with about("messages" if question.chat else "prompt", preface):
        request = model._decoder.request(question.prompts[place], given, place)
    return replace(request, seed=request.seed % SEEDS) if request.seed else request


def _task(model: Model, question: Question, place: int, request: Request) -> Task:
    prompt, text, echo = question.prompts[place], "", None
    recorder = Recorder(question.alternatives or 0, model._rules.missing)
    job = job_for(replace(request, observer=recorder) if question.alternatives else request)
    if question.echo and question.alternatives is not None:
        stop_if_abandoned()
        if not request.limit:  # nothing is generated, but the prompt must still be read
            job = Job(request, Peek)
        echo = Echo(model._prompts, prompt, request)
        text, job.reader = echo.text, partial(echo.score, recorder)
    elif isinstance(prompt, str):
        text = prompt
    elif question.echo or (question.alternatives is not None and not question.chat):
        text, _ = spell(model.tokenizer, prompt, starts_text=True)
    return Task(question, place, job, Origin(request, text, echo))

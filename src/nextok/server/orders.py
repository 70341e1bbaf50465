"""A question as jobs for the scheduler, and what those have produced as updates for its client."""

import math
import re
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from nextok.decoding.request import FinishReason, Hypothesis, Piece, Request
from nextok.decoding.sampling import Sampling
from nextok.decoding.scheduler import Job, Scheduler, cache_tokens
from nextok.decoding.sequence import Sequence
from nextok.decoding.task import Streamer, Task
from nextok.engines.locks import stop_if_abandoned
from nextok.errors import NextokError
from nextok.runtime import Runtime
from nextok.server.fields import SEEDS, about
from nextok.server.logprobs import Echo, Entry, Recorder
from nextok.server.questions import Question
from nextok.server.wire import ApiError
from nextok.text.detokenizer import detokenize

# Tokens and their alternatives in one answer, all of which a slow reader may leave in memory.
MOST_ENTRIES = 500_000
_COMPLETION_TOKENS = 16  # OpenAI's default; a chat may fill the context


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
    start: int | None = None  # of a sentence, in a choice's text


@dataclass
class Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0


class Choices:
    """Those of one prompt of a question."""

    def __init__(self, question: Question, place: int, task: Task, origin: Origin) -> None:
        self._question, self.task, self._origin = question, task, origin
        self._first_choice = place * question.choices
        self._open = {index: Streamer() for index in range(question.choices)}
        self._sentences = 0  # of a paragraph, that have been sent

    @property
    def job(self) -> Job:
        return (self.task.jobs or self.task.finished)[0]

    def updates(self) -> list[Update]:
        """What has become certain since the last call. Hold the scheduler's lock."""
        if self.task.joined:
            return self._sentence_updates()
        if not (self.job.done or (self._question.stream and self.job.search)):
            return []
        updates = []
        choices = self._contenders()
        for index, cursor in list(self._open.items()):
            sequences, sent = choices[index], cursor.tokens
            if self.job.done or (self._is_sampling and sequences and sequences[0].finish_reason):
                del self._open[index]
                piece: Piece | None = cursor.finish(
                    sequences[0].hypothesis() if sequences else self._empty
                )
            else:
                piece = cursor.delta(sequences)
            if piece:
                entries = self._entries(piece, sequences, sent)
                choice = self._first_choice + index
                updates.append(
                    Update(choice, self._origin, piece.text, entries, piece.finish_reason)
                )
        return updates

    def count(self, usage: Usage) -> None:
        """Add a finished task's tokens. Those that lost under best_of were generated too."""
        for job in self.task.finished:
            usage.prompt += len(job.request.source or job.request.prompt)
            usage.cached += job.cached_tokens
            if isinstance(job.search, Sampling) and job.request.num_sequences > 1:
                sequences = job.search.sequences
            else:
                copies = self._question.choices if job.request.num_sequences == 1 else 1
                sequences = _ranked(job)[: self._question.choices] * copies
            usage.completion += sum(len(sequence.token_ids) for sequence in sequences)

    def _sentence_updates(self) -> list[Update]:
        updates = []
        for place in range(self._sentences, len(self.task.finished)):
            ranked = _ranked(self.task.finished[place])
            for index in range(self._question.choices):
                rank = min(index, len(self.task.joined) - 1)  # greedy search has one answer
                for piece, start in self.task.joined[rank].parts[place : place + 1]:
                    entries = self._entries(piece, ranked[: rank + 1][-1:], 0)
                    choice, reason = self._first_choice + index, piece.finish_reason
                    updates.append(Update(choice, self._origin, piece.text, entries, reason, start))
        self._sentences = len(self.task.finished)
        return updates

    @property
    def _is_sampling(self) -> bool:
        return isinstance(self.job.search, Sampling)

    @property
    def _empty(self) -> Hypothesis:
        """For a choice with no room for a token, or with no beam left to fill it."""
        return Hypothesis("", [], [], "blocked" if self.job.request.max_tokens else "length", 0.0)

    def _contenders(self) -> list[list[Sequence]]:
        """For each choice, the sequences that may yet become it."""
        search, count = self.job.search, self._question.choices
        if search is None:
            return [[]] * count
        if isinstance(search, Sampling) and self._question.best_of == count:
            sequences = search.sequences
        elif self.job.done:
            sequences = _ranked(self.job)
        else:
            return [search.viable() if count == 1 else [*search.live, *search.finished]] * count
        if (
            self.job.request.num_sequences == 1
        ):  # greedy search has one answer, however many are asked for
            return [sequences] * count
        return [sequences[index : index + 1] for index in range(count)]

    def _entries(self, piece: Piece, sequences: list[Sequence], first: int) -> list[Entry]:
        if self._question.alternatives is None:
            return []
        notes = sequences[0].notes if sequences else []
        pairs = enumerate(zip(piece.token_ids, piece.logprobs, strict=True), first)
        return [Entry(*pair, notes[index] if notes else []) for index, pair in pairs]


def _ranked(job: Job) -> list[Sequence]:
    return sorted(job.search.finished, key=lambda sequence: -sequence.score) if job.search else []


class Order:
    """All the work of one question. Once it is submitted, only the driver's thread touches it."""

    def __init__(self, model: Runtime, question: Question) -> None:
        self.question, self.usage = question, Usage()
        self._active: list[Choices] = []
        self._unsubmitted = deque(_choices(model, question))
        several = len(self._unsubmitted) > 1
        self.notices = [
            f"Prompt {place}: {notice}" if several else notice
            for place, each in enumerate(self._unsubmitted)
            for notice in each.task.request.notices
        ]

    @property
    def is_done(self) -> bool:
        return not (self._active or self._unsubmitted)

    @property
    def jobs(self) -> list[Job]:
        """Those in the scheduler."""
        return [job for each in self._active for job in each.task.jobs if not job.done]

    def submit_one(self, scheduler: Scheduler) -> bool:
        """A long list of prompts goes in only as room appears, so that other clients get a turn."""
        if not self._active or self._active[-1].task.is_submitted:
            if not self._unsubmitted or (self._active and not scheduler.has_room):
                return False
            self._active.append(self._unsubmitted.popleft())
        return self._active[-1].task.submit()

    def updates(self, scheduler: Scheduler) -> list[Update]:
        updates, active = [], []
        for choices in self._active:
            choices.task.collect()
            if choices.task.error:
                raise choices.task.error
            updates += choices.updates()
            if choices.task.done:
                choices.count(self.usage)
            else:
                active.append(choices)
        self._active = active
        return updates

    def cancel(self, scheduler: Scheduler) -> None:
        for choices in self._active:
            choices.task.cancel()
        self._active = []
        self._unsubmitted.clear()


def fitted(
    model: Runtime, request: Request, most: float = math.inf, shrink: bool = False
) -> Request:
    """A request that cannot outgrow the cache even alone, or write `most` tokens a sequence."""
    capacity = model.scheduler.cache_capacity
    room = min((capacity - cache_tokens(request, 0)) / request.num_sequences, most)
    if request.max_tokens <= room:
        return request
    if shrink and room >= max(1, request.options.min_new_tokens):
        return replace(request, max_tokens=int(room))
    if room < 1:
        raise NextokError(
            "This request is too large for the server; send fewer or shorter prompts, or ask for "
            "fewer sequences or alternatives."
        )
    raise NextokError(
        f"This request asks for {request.max_tokens:,} new tokens a sequence, but the server has "
        f"room for {int(room):,}; lower max_tokens, or ask for fewer sequences or alternatives."
    )


def _choices(model: Runtime, question: Question) -> list[Choices]:
    given = _options(model, question)
    requests = [_request(model, question, place, given) for place in range(len(question.prompts))]
    sequences = max(question.choices, requests[0].num_sequences)
    entries = MOST_ENTRIES / (1 + (question.alternatives or 0)) / sequences
    if question.echo:
        entries -= sum(len(request.source or request.prompt) for request in requests)
    entries /= sum(len(each.paragraph.sources) if each.paragraph else 1 for each in requests)
    with about("max_tokens"):
        unset = "max_new_tokens" not in question.options
        requests = [
            fitted(model, each, entries, shrink=unset and bool(question.chat or each.paragraph))
            for each in requests
        ]
    return [_choices_of(model, question, place, request) for place, request in enumerate(requests)]


def _options(model: Runtime, question: Question) -> dict[str, Any]:
    """OpenAI's fields have OpenAI's defaults, and the others the checkpoint's."""
    with about("model"):
        model.require("generate")
    if question.echo and question.alternatives is not None and model.kind == "encoder-decoder":
        message = "echo has no logprobs for a source; leave out one of the two."
        raise ApiError(400, message, "echo")
    most = max(_COMPLETION_TOKENS, question.options.get("min_new_tokens", 0))
    most = model.engine.context_length if question.chat else most
    given = {"max_new_tokens": most, "top_p": 1.0, **question.options}
    try:
        beams = given.get("num_beams") or model.generation_config.options(given).get("num_beams", 1)
        if beams == 1:
            given.setdefault("temperature", 1.0)
        elif question.best_of > question.choices:
            message = "best_of does not go with a beam search; raise num_beams instead."
            raise ApiError(400, message, "best_of")
        options = model.options(given | {"num_return_sequences": 1})
        given["num_return_sequences"] = question.best_of if options.do_sample or beams > 1 else 1
        model.options(given)
    except NextokError as error:
        raise _in_openais_terms(error, question) from None
    return given


def _in_openais_terms(error: NextokError, question: Question) -> ApiError:
    """The library's refusal of some options. The first of them that it names is to blame."""
    message = str(error).replace("num_return_sequences", "n")
    message = message.replace("max_new_tokens", "max_tokens")
    named = (word for word in re.findall(r"\w+", message) if word in ("n", *question.options))
    return ApiError(400, message, next(named, None))


def _request(model: Runtime, question: Question, place: int, given: dict[str, Any]) -> Request:
    stop_if_abandoned()  # a long list of prompts takes seconds to tokenise
    preface = f"Prompt {place}: " if len(question.prompts) > 1 else ""
    with about("messages" if question.chat else "prompt", preface):
        # Evaluation harnesses score a text by echoing it, and some ask for one token more.
        scored = question.echo and question.alternatives is not None and given["max_new_tokens"] < 2
        request = model.request(question.prompts[place], given, place, scored=scored)
        if request.paragraph and "max_new_tokens" not in question.options:
            # OpenAI's 16 tokens would leave a hole at the end of most sentences.
            options = model.options({k: given[k] for k in given if k != "max_new_tokens"})
            limit = min(options.max_new_tokens, model.engine.context_length - 1)
            request = replace(request, options=options, max_tokens=limit)
    return replace(request, seed=request.seed % SEEDS) if request.seed else request


def _choices_of(model: Runtime, question: Question, place: int, request: Request) -> Choices:
    prompt, text, echo = question.prompts[place], "", None
    recorder = Recorder(question.alternatives or 0, model.token_config.missing)
    observer = recorder if question.alternatives else None
    on_prompt_logits = None
    if question.echo and question.alternatives is not None:
        stop_if_abandoned()
        echo = Echo(model.prompts, prompt, request)
        text, on_prompt_logits = echo.text, partial(echo.score, recorder)
    elif isinstance(prompt, str):
        text = prompt
    elif question.echo or (question.alternatives is not None and not question.chat):
        text, _ = detokenize(model.tokenizer, prompt)
    return Choices(
        question,
        place,
        Task(model.scheduler, request, observer, on_prompt_logits),
        Origin(request, text, echo),
    )

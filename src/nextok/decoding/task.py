"""What a client of the scheduler holds for one request, and how its output is joined and streamed.

A request is one job, or one for each sentence of a paragraph. A client need not know which.
"""

from collections import deque
from typing import Any, NamedTuple

from nextok.decoding.request import FinishReason, Generation, Hypothesis, Piece, Request
from nextok.decoding.scheduler import Job, OnPromptLogits, Scheduler
from nextok.decoding.search import Observer
from nextok.decoding.sequence import Sequence, SharedList
from nextok.text.replies import ReplyParser
from nextok.text.sentences import joint


class Task:
    def __init__(
        self,
        scheduler: Scheduler,
        request: Request,
        observer: Observer | None = None,
        on_prompt_logits: OnPromptLogits | None = None,
    ) -> None:
        self._scheduler, self.request = scheduler, request
        self.jobs: deque[Job] = deque()  # submitted, in order
        self.finished: list[Job] = []  # those that the result is made of
        self._unsubmitted = deque(
            Job(each, observer, on_prompt_logits) for each in request.sentences()
        )
        ranks = range(request.options.num_return_sequences if request.paragraph else 0)
        self.joined = [JoinedHypothesis(request, rank) for rank in ranks]

    @property
    def is_submitted(self) -> bool:
        return not self._unsubmitted

    @property
    def done(self) -> bool:
        """As of the last `collect`."""
        return not (self.jobs or self._unsubmitted)

    @property
    def error(self) -> BaseException | None:
        return self.finished[-1].error if self.finished else None

    def submit(self) -> bool:
        """One more job. Sentences go in only as room appears, so that other prompts get a turn."""
        if self.is_submitted or (self.jobs and not self._scheduler.has_room):
            return False
        self.jobs.append(job := self._unsubmitted.popleft())
        if not job.done:
            self._scheduler.add(job)
        return True

    def collect(self) -> bool:
        """Take in the jobs that are done, in order, and say whether the task is."""
        while self.jobs and self.jobs[0].done:
            self.finished.append(job := self.jobs.popleft())
            if self.joined and not job.error:
                sentence = _output(job)
                for each in self.joined:
                    each.add(sentence)
            if job.error or all(each.finish_reason for each in self.joined):
                self.cancel()
        return self.done

    def step(self) -> None:
        """Run one step of the scheduler, unless another thread's have done the work."""
        while self.submit():
            pass
        with self._scheduler.lock.turn():
            if self.jobs and not self.jobs[0].done:
                self._scheduler.step()
        self.collect()

    def cancel(self) -> None:
        self._unsubmitted.clear()
        while self.jobs:
            self._scheduler.abort(self.jobs.pop())

    def result(self) -> Generation:
        if self.error:
            raise self.error
        if not self.joined:
            return _output(self.finished[0])
        return self.request.output([each.hypothesis() for each in self.joined])


def _output(job: Job) -> Generation:
    count = job.request.options.num_return_sequences
    if job.search and job.request.max_tokens:
        return job.request.output([each.hypothesis() for each in job.search.ranked()[:count]])
    return job.request.output([Hypothesis("", [], [], "length", 0.0) for _ in range(count)])


class Part(NamedTuple):
    """What one sentence adds to a hypothesis."""

    piece: Piece
    start: int  # of its own text, in the hypothesis's


class JoinedHypothesis:
    """The hypothesis of one rank, made of each sentence's hypothesis of that rank."""

    def __init__(self, request: Request, rank: int) -> None:
        assert request.paragraph
        self._request, self._gaps, self._rank = request, request.paragraph.gaps, rank
        self.parts: list[Part] = []
        self.finish_reason: FinishReason | None = None
        self._scores: list[float] = []
        self._endings: set[FinishReason] = set()
        self._length, self._last = 0, ""  # of the text so far, and its last character
        self._held = ""  # its end, which may begin a stop string

    def add(self, sentence: Generation) -> None:
        if self.finish_reason:
            return
        own = sentence.hypotheses[: self._rank + 1][-1]  # bans may have left fewer beams
        self._scores.append(own.score)
        self._endings.add(own.finish_reason)
        text = joint(self._last, self._gaps[len(self.parts)])
        start, text = self._length + len(text), text + own.text
        # No end token: the sentence met a stop string, which ends the whole text.
        ends = (
            own.finish_reason == "stop" and own.token_ids[-1] not in self._request.token_config.eos
        )
        if not ends and len(self.parts) + 2 == len(self._gaps):
            text, ends = text + joint("", self._gaps[-1]), True
        self._length, self._last = self._length + len(text), text[-1:] or self._last
        text = self._certain(text, ends)
        self.parts.append(Part(Piece(text, own.token_ids, own.logprobs, self.finish_reason), start))

    def _certain(self, new: str, ends: bool) -> str:
        """A stop string may also span sentences, or lie in what parts them."""
        text, stops = self._held + new, self._request.options.stop
        matches = [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]
        if matches or ends:
            worst: list[FinishReason] = ["blocked", "length"]
            self.finish_reason = next(filter(self._endings.__contains__, worst), "stop")
            return text[: min(matches)[1]] if matches else text
        end = max(0, len(text) + 1 - max(map(len, stops), default=1))
        self._held = text[end:]
        return text[:end]

    def hypothesis(self) -> Hypothesis:
        assert self.finish_reason
        pieces = [part.piece for part in self.parts]
        return Hypothesis(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.token_ids],
            [logprob for piece in pieces for logprob in piece.logprobs],
            self.finish_reason,
            sum(self._scores) / len(self._scores),
        )


class Streamer:
    """How much of a result has been streamed. Every viable sequence begins with that much."""

    def __init__(self, request: Request) -> None:
        self.tokens = self._characters = 0  # of the sequences
        self._parser = request.reply and ReplyParser(request.reply)
        self._text = self._reasoning = 0  # characters, of the result

    def delta(self, sequences: list[Sequence]) -> Piece | None:
        """What all the sequences have in common, beyond what has been streamed."""
        ids = [sequence.token_ids for sequence in sequences]
        tokens = _common(ids, self.tokens, min(map(len, ids), default=0))
        if tokens.stop <= tokens.start:
            return None
        certain = min(sequence.certain_length for sequence in sequences)
        new = _common([sequence.characters for sequence in sequences], self._characters, certain)
        self.tokens, self._characters = tokens.stop, new.stop
        first = sequences[0]
        written = "".join(first.characters[new])
        reasoning, text = self._parser.feed(written) if self._parser else ("", written)
        self._text, self._reasoning = self._text + len(text), self._reasoning + len(reasoning)
        return Piece(text, ids[0][tokens], first.logprobs[tokens], reasoning=reasoning)

    def finish(self, result: Hypothesis) -> Piece:
        tokens = result.token_ids[self.tokens :], result.logprobs[self.tokens :]
        text, reasoning = result.text[self._text :], (result.reasoning or "")[self._reasoning :]
        return Piece(text, *tokens, result.finish_reason, reasoning, result.tool_calls)


def _common(lists: list[SharedList[Any]], start: int, limit: int) -> slice:
    """How far, from `start` and within `limit`, the lists are alike."""
    end = max(start, limit) if len(lists) == 1 else start
    while end < limit and len({each[end] for each in lists}) == 1:
        end += 1
    return slice(start, end)

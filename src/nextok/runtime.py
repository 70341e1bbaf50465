"""A loaded model as the rest of nextok uses it: its engine, tokenizer and decoding loop.

`Model`, the command line, the server and training all go through this one interface, so an option
cannot work in one of them and be missing from another.
"""

import random
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from nextok.decoding.bans import WordBans
from nextok.decoding.draft_model import DraftModel
from nextok.decoding.generation_config import GenerationConfig, TokenConfig, read_token_config
from nextok.decoding.lookup import MAX_VOCAB_SIZE
from nextok.decoding.params import DecodingParams, checked
from nextok.decoding.request import (
    PRIVATE,
    Generation,
    Piece,
    Request,
    Scope,
    preprocess,
    reply_markers,
)
from nextok.decoding.scheduler import Scheduler
from nextok.decoding.search import Observer
from nextok.decoding.sequence import Sequence
from nextok.decoding.speculation import Speculator
from nextok.decoding.task import Streamer, Task
from nextok.engines.protocol import Engine, Logits
from nextok.errors import NextokError, Option, notices
from nextok.text.languages import OPTIONS as LANGUAGE_OPTIONS
from nextok.text.languages import refuse_languages
from nextok.text.prompts import PromptEncoder, SentenceEncoder, is_ids, is_many
from nextok.text.replies import ReplyFormat
from nextok.text.tokenizers.base import Tokenizer
from nextok.text.tools import call_format

if TYPE_CHECKING:
    from nextok.checkpoints.modules import Modules
    from nextok.decoding.grammar import Grammars
    from nextok.scoring.scorer import Scorer

# Results wait for earlier ones so as to come in order. This bounds how many, and so the memory.
MAX_AHEAD = 1024
MAX_NOTICES = 100  # in one call; any more are only counted

T = TypeVar("T")
Kind = Literal["decoder", "encoder-decoder", "masked", "encoder", "n-gram"]
_CALLS: dict[Kind, tuple[str, ...]] = {
    "decoder": ("generate", "stream", "predict", "score", "logits", "embed"),
    "encoder-decoder": ("generate", "stream", "predict", "score", "logits", "embed"),
    "masked": ("fill", "score", "logits", "embed"),
    "encoder": ("embed",),
    "n-gram": ("generate", "stream", "predict", "score", "logits"),
}


class Runtime:
    def __init__(
        self,
        name: str,
        kind: Kind,
        engine: Engine,
        tokenizer: Tokenizer,
        generation: Mapping[str, Any],
        translates: bool = False,
        reload: Callable[[], object] | None = None,
        plain_pairs: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.name, self.kind, self.engine = name, kind, engine
        self.reload = reload  # gives the `Model` again, in any process
        self.read_modules: Callable[[], Modules | None] = lambda: None  # of an embedding model
        if tokenizer.languages:
            generation = {**generation, **tokenizer.languages.defaults(generation)}
        size = engine.vocab_size
        has_source = kind == "encoder-decoder"
        self.token_config = read_token_config(
            generation, size, tokenizer.missing(size), tokenizer.eos, has_source, tokenizer.unknown
        )
        named = tokenizer.bos, generation.get("bos_token_id")
        bos = next((token for token in named if token in range(size)), None)
        self.prompts = (SentenceEncoder if kind == "n-gram" else PromptEncoder)(
            tokenizer,
            size,
            engine.context_length,
            bos,
            kind not in ("decoder", "n-gram"),
            translates,
            plain_pairs,
        )
        self.generation_config = GenerationConfig(generation)
        # Each row of an n-gram model costs as much as the first, so a draft cannot pay.
        drafts = kind != "n-gram" and size <= MAX_VOCAB_SIZE
        self.scheduler = Scheduler(engine, Speculator() if drafts else None, self.token_config.eos)
        self._last_bans: tuple[object, WordBans] | None = None

    def use_draft(self, draft: "Runtime") -> None:
        """Let another model draft for this one."""
        option, has_source = Option("draft"), draft.kind == "encoder-decoder"
        if not self.can("generate"):
            raise NextokError(f"{self.name} does not generate; leave ", option, " out.")
        if not draft.can("generate") or (has_source and self.kind != draft.kind):
            raise NextokError(
                option,
                f" names {_with_article(draft.kind)} model, which cannot draft for "
                f"{_with_article(self.kind)} model; choose a smaller model of the same family.",
            )
        target = self.tokenizer, self.engine.vocab_size, self.token_config.eos
        model = DraftModel(draft.engine, draft.tokenizer, has_source, *target)
        if self.scheduler.speculator:
            self.scheduler.speculator.draft_model = model
        else:
            notices.warning("A GPU or an n-gram model does not speculate, so %s is unused.", option)

    def options(self, given: Mapping[str, Any]) -> DecodingParams:
        """The options in force, or the error that any prompt would get with them."""
        options = self.generation_config.resolve(given)
        self.prompts.leading(options.bos)
        self._refuse_misplaced(given)
        self.translating(given)
        if (token := max(options.logit_bias or [0])) >= self.engine.vocab_size:
            raise NextokError(
                Option("logit_bias"),
                f" names token {token}, but the model's ids end at "
                f"{self.engine.vocab_size - 1}; remove it.",
            )
        return options

    def translating(
        self, given: Mapping[str, Any], writes: bool = True
    ) -> tuple[PromptEncoder, TokenConfig]:
        """For the languages in force. A call that only reads its source needs no target."""
        if not (languages := self.tokenizer.languages):
            refuse_languages(given)
            return self.prompts, self.token_config
        given = checked({name: given.get(name) for name in LANGUAGE_OPTIONS})
        source, target = map((self.generation_config.options(given) | given).get, LANGUAGE_OPTIONS)
        if source:
            self.prompts.check_ids([languages.token("source_lang", source)])
        prompts, config = replace(self.prompts, source_lang=source), self.token_config
        if target or writes:
            (token,) = prompts.check_ids([languages.token("target_lang", target)])
            prompts = replace(prompts, target_lang=target)
            start = token if languages.starts_decoder else config.decoder_start
            config = replace(config, decoder_start=start, forced_first=tuple(prompts.opening))
        return prompts, config

    def request(
        self,
        prompt: object,
        given: Mapping[str, Any],
        index: int = 0,
        *,
        body: list[int] | None = None,
        scored: bool = False,
        scope: Scope = PRIVATE,
    ) -> Request:
        """`given` holds checked options, and `index` is the prompt's position in its list.

        `body` has the prompt's tokens, if they are known. A prompt that is there to be `scored` is
        taken as it is.
        """
        options = self.options(given)
        request = preprocess(
            *self.translating(given), prompt, options, options.max_new_tokens, body, scored
        )
        options = self.generation_config.resolve(given, len(request.prompt))
        seed = None if options.seed is None else options.seed + index
        if seed is None and options.do_sample:
            seed = random.SystemRandom().randrange(2**31)
        max_tokens = min(options.max_new_tokens, self.engine.context_length - len(request.prompt))
        bans = self._bans(options) if options.bad_words else None
        request = replace(
            request, options=options, max_tokens=max_tokens, seed=seed, bans=bans, scope=scope
        )
        if not (options.constraint or options.callable_tools):
            return request
        matcher = self.grammars.matcher(options, request.reply or ReplyFormat(), scope.owner)
        # Every token of a word model has a space before it, which must not rule them all out.
        is_unspaced = self.tokenizer.whole_words and not matcher.may_write(b" ")
        return replace(request, matcher=matcher, starts_text=request.starts_text or is_unspaced)

    @cached_property
    def grammars(self) -> "Grammars":
        from nextok.decoding.grammar import Grammars
        from nextok.decoding.matcher import Vocabulary

        size, ends = self.engine.vocab_size, self.token_config.eos
        markers = [token for token in reply_markers(self.tokenizer).values() if token < size]
        return Grammars(Vocabulary(self.tokenizer, size, ends, markers))

    def generate(
        self,
        requests: Iterable[Request | NextokError],
        name: Callable[[int], str] | None = None,
    ) -> Generator[Generation | NextokError, None, None]:
        """A result or an error for each request, in order, reading ahead only while it helps.

        Given a request's index, `name` says which one a notice is about.
        """
        scheduler, unread = self.scheduler, self._tasks(requests, name)
        queue: deque[Task | NextokError] = deque()
        failure: Exception | None = None  # of the input: it comes after the results before it
        try:
            while True:
                while queue and (isinstance(queue[0], NextokError) or queue[0].collect()):
                    yield _outcome(queue.popleft())
                last = queue[-1] if queue else None
                while isinstance(last, Task) and last.submit():
                    pass
                if not failure and (not queue or (len(queue) < MAX_AHEAD and scheduler.has_room)):
                    if isinstance(last, Task) and not last.is_submitted:
                        continue  # another thread has just made room
                    try:
                        queue.append(next(unread))
                    except Exception as error:
                        failure = error
                elif queue:
                    assert isinstance(queue[0], Task)
                    queue[0].step()
                elif isinstance(failure, StopIteration):
                    return
                elif failure:
                    raise failure
        finally:
            failure = None  # its traceback holds this frame, and so would keep the model in memory
            for entry in queue:
                if isinstance(entry, Task):
                    entry.cancel()

    def generate_each(
        self,
        prompts: Iterable[object],
        options: Mapping[str, object],
        first_index: int = 0,
        check_first: bool = False,
        name: Callable[[int], str] | None = lambda index: f"Record {index + 1}",
    ) -> Generator[Generation | NextokError, None, None]:
        """A result or an error for each prompt. Bad options are raised at once.

        `first_index` is the first prompt's index in its file, and so decides the seeds. Given
        such an index, `name` says which prompt a notice is about.
        """
        self.require("generate")
        given = checked(options)
        if (params := self.options(given)).constraint or params.callable_tools:
            calls = call_format(self.tokenizer.chat_template or "")
            reply = ReplyFormat(calls=calls if params.callable_tools else None)
            self.grammars.matcher(params, reply, PRIVATE.owner)

        def requests() -> Iterator[Request | NextokError]:
            for index, prompt in enumerate(prompts, first_index):
                try:
                    yield (
                        prompt
                        if isinstance(prompt, NextokError)
                        else self.request(prompt, given, index)
                    )
                except NextokError as error:
                    yield error

        return self.generate(
            list(raising(requests(), "Prompt")) if check_first else requests(),
            (lambda index: name(first_index + index)) if name else None,
        )

    def run(self, request: Request, observer: Observer | None = None) -> Generation:
        with self._running(request, observer) as task:
            while not task.done:
                task.step()
        return task.result()

    def stream(self, request: Request) -> Generator[Piece, None, None]:
        """Whatever all viable sequences agree on, as soon as they do; a paragraph by sentences."""
        streamer, sent = Streamer(request), 0
        with self._running(request) as task:
            while not task.done:
                with self.scheduler.lock.turn():
                    task.step()
                    if task.joined:
                        pieces = [part.piece for part in task.joined[0].parts[sent:]]
                        sent += len(pieces)
                    elif task.done:
                        pieces = [streamer.finish(task.result())]
                    else:
                        search = task.jobs[0].search
                        piece = streamer.delta(search.viable() if search else [])
                        pieces = [piece] if piece else []
                yield from pieces
        if task.error:
            raise task.error

    def next_logits(self, prompt: object, given: Mapping[str, Any]) -> tuple[Logits, bytes]:
        """The logits of the token after a prompt, and any bytes that it must begin with.

        No decoding option changes them. For a paragraph, they are the first sentence's.
        """
        self._refuse_misplaced(given)
        prompts, config = self.translating(given)
        request = preprocess(prompts, config, prompt, DecodingParams(**given), 0)
        if prompts.target_lang:  # the language is given, and the first word is what is asked
            request = replace(request, prompt=request.prompt + prompts.opening)
        self.run(replace(next(request.sentences()), healed=b""), observer := _LastLogits())
        return observer.logits, request.healed

    def scorer(self, **settings: object) -> "Scorer":
        self.require("score")
        prompts, config = self.translating(settings)
        if self.kind == "n-gram":
            from nextok.ngram.scoring import SentenceScorer

            return SentenceScorer(self.engine, self.prompts, settings)
        from nextok.scoring.scorer import WindowScorer  # not to delay a first token

        if masked := self.kind == "masked":
            self._mask()
        eos = self.tokenizer.eos
        eos = eos if eos in config.eos else min(config.eos, default=None)
        return WindowScorer(self.engine, prompts, config.decoder_start, eos, masked, settings)

    def can(self, call: str) -> bool:
        return call in _CALLS[self.kind]

    def require(self, call: str) -> None:
        if not self.can(call):
            raise NextokError(
                f"{self.name} is {_with_article(self.kind)} model, "
                f"which cannot {call}; use {_CALLS[self.kind][0]}."
            )

    def mask_positions(self, ids: list[int]) -> list[int]:
        mask = self._mask()
        if positions := [index for index, token in enumerate(ids) if token == mask]:
            return positions
        raise NextokError(f"The text has no mask to fill; put {self.tokenizer.label(mask)} in it.")

    def _mask(self) -> int:
        if self.tokenizer.mask is None or self.tokenizer.mask >= self.engine.vocab_size:
            raise NextokError("The model's tokenizer has no mask token; only embed can be used.")
        return self.tokenizer.mask

    def _refuse_misplaced(self, given: Mapping[str, Any]) -> None:
        has_source = self.token_config.decoder_start is not None
        if given.get("split_sentences") and not has_source:
            raise NextokError(
                Option("split_sentences"), " is for encoder-decoder models; leave it out."
            )
        if given.get("token_healing") and has_source:
            raise NextokError(
                Option("token_healing"), " is for a prompt that goes on, not a source; drop it."
            )

    def _tasks(
        self, requests: Iterable[Request | NextokError], name: Callable[[int], str] | None
    ) -> Iterator[Task | NextokError]:
        """Each request's notices are logged as it is reached."""
        count = 0
        for index, request in enumerate(requests):
            for notice in request.notices if isinstance(request, Request) else ():
                if (count := count + 1) <= MAX_NOTICES:
                    notices.warning(f"{name(index)}: {notice}" if name else notice)
            yield Task(self.scheduler, request) if isinstance(request, Request) else request
        if count > MAX_NOTICES:
            notices.warning(f"There were {count - MAX_NOTICES:,} more notices like these.")

    @contextmanager
    def _running(self, request: Request, observer: Observer | None = None) -> Iterator[Task]:
        for notice in request.notices:
            notices.warning(notice)
        task = Task(self.scheduler, request, observer)
        try:
            yield task
        finally:
            task.cancel()

    def _bans(self, options: DecodingParams) -> WordBans:
        known, strings = self._last_bans, (options.bad_words, options.stop)
        if known is None or known[0] != strings:
            bans = WordBans(*strings, self.prompts.tokenizer, self.engine.vocab_size)
            self._last_bans = known = strings, bans
        return known[1]


class _LastLogits(Observer):
    def on_logits(self, sequence: Sequence, logits: Logits) -> None:
        self.logits = logits._replace(values=logits.values.copy())


def _with_article(kind: Kind) -> str:
    return f"{'an' if kind[0] in 'en' else 'a'} {kind}"


def _outcome(task: Task | NextokError) -> Generation | NextokError:
    if isinstance(task, NextokError):
        return task
    return task.error if isinstance(task.error, NextokError) else task.result()


def require_one(call: str, prompt: object) -> None:
    if is_many(prompt) and not is_ids(prompt):  # an empty list is taken for ids
        raise NextokError(f"{call} takes one prompt; call it once for each.")


def raising(results: Iterator[T | NextokError], item: str | None = None) -> Iterator[T]:
    """The results, until one is an error. With `item`, the error says which."""
    try:
        for index, result in enumerate(results):
            if isinstance(result, NextokError):
                raise result.prefixed(f"{item} {index}: ") if item else result
            yield result
    finally:
        if isinstance(results, Generator):
            results.close()  # a traceback would keep the rest of the work alive

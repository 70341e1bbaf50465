"""A request, the preprocessing that makes one of a prompt, and the outputs that answer it."""

import hashlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from nextok.decoding.bans import WordBans
from nextok.decoding.generation_config import TokenConfig
from nextok.decoding.params import DecodingParams
from nextok.engines.locks import stop_if_abandoned
from nextok.errors import NextokError, Option
from nextok.text import sentences
from nextok.text.chat import checked_messages, continues, knows_thinking
from nextok.text.prompts import Note, PromptEncoder, check_size, is_messages, unknown_notice
from nextok.text.replies import END_THINK, THINK, ReplyFormat, ToolCall
from nextok.text.tokenizers.base import Tokenizer, checked_text
from nextok.text.tools import call_format

if TYPE_CHECKING:  # most requests need not wait for llguidance
    from nextok.decoding.matcher import Matcher

FinishReason = Literal["stop", "length", "blocked"]


@dataclass(frozen=True)
class Hypothesis:
    text: str  # the new text, without special tokens
    token_ids: list[int] = field(repr=False)  # the new tokens, with the end token if there was one
    logprobs: list[float] = field(repr=False)  # the model's own, before any option; natural log
    finish_reason: FinishReason
    score: float  # what hypotheses are ranked by
    reasoning: str | None = field(default=None, repr=False, kw_only=True)  # a chat's thinking
    tool_calls: list[ToolCall] = field(default_factory=list, repr=False, kw_only=True)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Generation(Hypothesis):
    """The best hypothesis, and all of them."""

    seed: int | None  # replays this result alone; None if nothing was random
    hypotheses: list[Hypothesis] = field(repr=False)


@dataclass(frozen=True)
class Piece:
    """A step of a stream. Its text may be empty, or lag its tokens, while that is uncertain."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: FinishReason | None = None  # set on the last piece
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # the last piece has them


@dataclass(frozen=True)
class Candidate:
    token_id: int
    text: str
    probability: float


class Paragraph(NamedTuple):
    """A source that is answered sentence by sentence."""

    sources: list[list[int]]
    gaps: list[str]  # what stands before each sentence, and after the last


@dataclass(frozen=True, eq=False)
class Scope:
    """Whose earlier text may speed a request up, through the prefix cache and through drafts.

    If `is_shared`, several clients may be behind the owner, as behind a network address. Then only
    whole messages and prompts are reused, and what drafting learns stays with this very object.
    """

    owner: Hashable = None
    is_shared: bool = False


PRIVATE = Scope()  # of a program that has the model to itself


@dataclass(frozen=True)
class Request:
    source: list[int]  # the encoder's input, if there is one; a paragraph's longest sentence
    prompt: list[int]  # the decoder's input
    options: DecodingParams
    token_config: TokenConfig
    tokenizer: Tokenizer
    paragraph: Paragraph | None = None
    notices: tuple[str, ...] = ()  # for whoever made the request
    starts_text: bool = True  # the output begins a text, rather than continuing the prompt's
    healed: bytes = b""  # taken off the prompt's end: the output writes it again, unseen
    max_tokens: int = 1  # new ones: the option's, or what the context has left
    seed: int | None = None
    bans: WordBans | None = None
    reply: ReplyFormat | None = None  # if the output has thinking or tool calls to be parsed
    matcher: "Matcher | None" = None  # at the start of its grammar; sequences fork it
    scope: Scope = PRIVATE

    @property
    def num_sequences(self) -> int:
        """The most that it has in a step."""
        return max(self.options.num_beams, self.options.num_return_sequences)

    @property
    def may_speculate(self) -> bool:
        """Drafts would change the order of a logits processor's calls among its sequences."""
        options = self.options
        return options.speculate and options.num_beams == 1 and not options.logits_processor

    def sentences(self) -> Iterator["Request"]:
        """The same request for each sentence of a paragraph, or else itself."""
        if not self.paragraph:
            return iter([self])
        return (replace(self, source=source, paragraph=None) for source in self.paragraph.sources)

    def output(self, hypotheses: list[Hypothesis]) -> Generation:
        return Generation(**vars(hypotheses[0]), seed=self.seed, hypotheses=hypotheses)


def preprocess(
    prompts: PromptEncoder,
    token_config: TokenConfig,
    prompt: Any,
    options: DecodingParams,
    room: int,
    body: list[int] | None = None,
    scored: bool = False,
) -> Request:
    """A request for one token, with the prompt tokenized, split, truncated and healed.

    Truncation leaves `room` for new tokens.
    """
    start, noted, paragraph = token_config.decoder_start, list[str](), None
    if start is not None and _goes_by_sentence(prompts, prompt, options):
        paragraph = _paragraph(prompts, prompt, options, noted.append)
        if sentences.is_blank(prompt):  # the model would invent a sentence
            token_config = replace(token_config, forced_first=tuple(token_config.eos)[:1])
    if paragraph:
        ids = max(paragraph.sources, key=len)
    else:
        if body is None:
            body = prompts.tokenize(prompt, *options.chat)
        if not scored:
            prompts.refuse_unknown(prompt, body)
        prompts.note_unknown(prompt, body, noted.append)
        room *= start is None
        ids = prompts.build_input(prompt, body, options.bos, options.truncate, room, noted.append)
    request = Request(
        [], ids, options, token_config, prompts.tokenizer, paragraph, notices=tuple(noted)
    )
    if is_messages(prompt):
        request = replace(request, reply=_reply_format(request, _continued_text(prompt, options)))
    elif options.callable_tools:
        raise NextokError(Option("tools"), " needs chat messages; pass those as the prompt.")
    if start is None:
        return _continuing(prompts, request, _continued_text(prompt, options), scored)
    return replace(request, source=ids, prompt=[start])


def reply_markers(tokenizer: Tokenizer) -> dict[str, int]:
    """The special tokens that mark thinking or tool calls."""
    if tokenizer.chat_template is None:
        return {}
    names = {THINK, END_THINK, *call_format(tokenizer.chat_template).markers}
    labels = {tokenizer.label(token): token for token in tokenizer.special}
    return {name: labels[name] for name in names & labels.keys()}


def _reply_format(request: Request, begun: str | None) -> ReplyFormat | None:
    """`begun` is what the messages already hold of the answer."""
    options, tokenizer = request.options, request.tokenizer
    template, tools = tokenizer.chat_template or "", options.callable_tools
    thinking: Literal["open", "possible"] | None = None
    if knows_thinking(template) and begun:
        thinking = "open" if begun.lstrip().startswith(THINK) and END_THINK not in begun else None
    elif knows_thinking(template):
        if (
            tokenizer.decode(request.prompt[-16:], skip_special_tokens=False)
            .rstrip()
            .endswith(THINK)
        ):
            thinking = "open"
        elif not (options.constraint or options.requires_call):
            thinking = "possible"
    if not (thinking or tools):
        return None
    calls = call_format(template) if tools else None
    if calls and options.constraint:  # the text may then hold anything, a trigger too
        calls = replace(calls, follows_text=False)
    if calls and options.requires_call and "tool" not in template:  # it never learnt to stop
        calls = replace(calls, between=None)
    wanted = {*([THINK, END_THINK] if thinking else []), *(calls.markers if calls else [])}
    markers = frozenset(token for name, token in reply_markers(tokenizer).items() if name in wanted)
    schemas = {tool["name"]: tool["parameters"] for tool in tools}
    salt = hashlib.sha256(repr(request.prompt).encode()).digest() if tools else b""
    return ReplyFormat(thinking, calls, schemas, markers, salt)


def _continuing(
    prompts: PromptEncoder, request: Request, text: str | None, scored: bool
) -> Request:
    """Join the output to the text that it goes on from."""
    if text == "":
        return request
    options, tokenizer, ids, healed = request.options, prompts.tokenizer, request.prompt, b""
    spaced = text is not None and text.endswith(" ")
    if spaced and not scored if options.token_healing is None else options.token_healing:
        if spaced and tokenizer.whole_words:  # any word may follow, and must not repeat the space
            return request
        ids, healed = prompts.heal(ids, options.bos, spaced)
    starts_text = not healed and tokenizer.special.issuperset(ids)
    return replace(request, prompt=ids, healed=healed, starts_text=starts_text)


def _goes_by_sentence(prompts: PromptEncoder, source: object, options: DecodingParams) -> bool:
    if not isinstance(source, str):
        if options.split_sentences:
            raise NextokError(
                Option("split_sentences"), " needs a source that is a string; leave it out."
            )
        return False
    check_size(len(checked_text(source)))
    if options.split_sentences is None and not options.constraint:
        return prompts.translates or sentences.asks_for_translation(source)
    return bool(options.split_sentences)


def _paragraph(
    prompts: PromptEncoder, source: str, options: DecodingParams, note: Note
) -> Paragraph | None:
    if not (split := sentences.split(source, prompts.language)):
        return None
    sources, unknown = [], []
    for number, sentence in enumerate(split.sources, 1):
        stop_if_abandoned()
        preface, body = f"Sentence {number}: ", prompts.tokenize(sentence)
        noted = list[str]()
        try:
            prompts.refuse_unknown(sentence, body)
            ids = prompts.build_input(
                sentence, body, options.bos, options.truncate, 0, noted.append
            )
        except NextokError as error:
            raise error.prefixed(preface) from None
        for notice in noted:
            note(preface + notice)
        sources.append(ids)
        unknown += [sentence] * (prompts.tokenizer.unknown in body)
    if lacking := unknown_notice(prompts.tokenizer, unknown):
        note(lacking)
    return Paragraph(sources, split.gaps)


def _continued_text(prompt: Any, options: DecodingParams) -> str | None:
    """The text that the output goes on from: empty for a new turn, and None for token ids."""
    if not is_messages(prompt):
        return prompt if isinstance(prompt, str) else None
    last = checked_messages([prompt[-1]])
    return last[0]["content"] if continues(last, options.continue_final_message) else ""

"""What a model reads of a prompt: split into sentences, checked, cut to fit and healed."""

from dataclasses import replace
from typing import Any

from nextok.decoding.defaults import TokenRules
from nextok.decoding.params import DecodingParams
from nextok.decoding.request import Paragraph, Request
from nextok.engines.locks import stop_if_abandoned
from nextok.errors import NextokError
from nextok.text import sentences
from nextok.text.chat import checked_messages, continues
from nextok.text.prompts import Note, PromptEncoder, check_size, is_messages, unknown_notice
from nextok.text.tokenizers.base import checked_text


def read(
    prompts: PromptEncoder,
    rules: TokenRules,
    prompt: object,
    options: DecodingParams,
    room: int,
    body: list[int] | None = None,
    scored: bool = False,
) -> Request:
    """A request for one token. `room` is how many a truncated prompt should leave room for."""
    start, noted = rules.decoder_start, list[str]()
    paragraph = None if start is None else _paragraph(prompts, prompt, options, noted.append)
    if paragraph:
        ids = max(paragraph.sources, key=len)
    else:
        if body is None:
            chat = options.continue_final_message, options.chat_template_kwargs
            body = prompts.body(prompt, *chat)
        if not scored:
            prompts.refuse_unknown(prompt, body)
        prompts.note_unknown(prompt, body, noted.append)
        room *= start is None
        ids = prompts.framed(prompt, body, options.bos, options.truncate, room, noted.append)
    request = Request([], ids, options, 1, None, rules, None, prompts.tokenizer, starts_text=True)
    request = replace(request, paragraph=paragraph, notices=tuple(noted))
    if start is None:
        return _continuing(prompts, request, _begun(prompt, options), scored)
    return replace(request, source=ids, prompt=[start])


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
        ids, healed = prompts.healed(ids, options.bos, spaced)
    starts_text = not healed and tokenizer.special.issuperset(ids)
    return replace(request, prompt=ids, healed=healed, starts_text=starts_text)


def _paragraph(
    prompts: PromptEncoder, source: object, options: DecodingParams, note: Note
) -> Paragraph | None:
    if not isinstance(source, str):
        if options.split_sentences:
            raise NextokError("split_sentences needs a source that is a string; leave it out.")
        return None
    check_size(len(checked_text(source)))
    splits = options.split_sentences
    if splits is None:
        splits = prompts.translates or sentences.asks_for_translation(source)
    if not (splits and (split := sentences.split(source, prompts.tokenizer.language))):
        return None
    sources, unknown = [], []
    for number, sentence in enumerate(split.sources, 1):
        stop_if_abandoned()
        preface, body = f"Sentence {number}: ", prompts.body(sentence)
        noted = list[str]()
        try:
            prompts.refuse_unknown(sentence, body)
            ids = prompts.framed(sentence, body, options.bos, options.truncate, 0, noted.append)
        except NextokError as error:
            raise NextokError(f"{preface}{error}") from None
        for notice in noted:
            note(preface + notice)
        sources.append(ids)
        unknown += [sentence] * (prompts.tokenizer.unknown in body)
    if lacking := unknown_notice(prompts.tokenizer, unknown):
        note(lacking)
    return Paragraph(sources, split.gaps)


def _begun(prompt: Any, options: DecodingParams) -> str | None:
    """The text that the output goes on from: empty for a new turn, and None for token ids."""
    if not is_messages(prompt):
        return prompt if isinstance(prompt, str) else None
    last = checked_messages([prompt[-1]])
    return last[0]["content"] if continues(last, options.continue_final_message) else ""

"""The pages: the playground at `/` with the routes that only it uses, and the API's reference."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.resources import files
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from pydantic import Field

from nextok.checks import integer
from nextok.errors import ContextOverflow, NextokError
from nextok.explain.explainer import explain
from nextok.explain.explanation import page_script, page_style
from nextok.files.output import encode, json_text
from nextok.runtime import Runtime, raising
from nextok.server.async_runtime import Workers
from nextok.server.errors import TOO_LONG, ApiError, api_errors
from nextok.server.middleware import client_address
from nextok.server.protocol import DecodingRequest, RequestBody, with_decoding_options
from nextok.server.serving import client_scope, fit
from nextok.text.words import is_chinese

MAX_CHARACTERS = 100_000  # of an input, before it is tokenized
MAX_TOKENS = 4096  # of an input. An explanation records attention to each, outside the KV cache
MAX_NEW_TOKENS = 2048
MAX_TRACED_TOKENS = 8192  # new ones, over all beams and sentences
MAX_MASKS = 64  # each has a vocabulary of logits, all at once
MAX_MASKED_WORK = 2**15  # tokens scored, times the length of the pass that each one takes
_NEW_TOKENS = 32
_WORKERS = 2  # each holds a whole explanation in memory
_SCRIPTS = "dom", "words", "api", "score", "chat", "playground"  # in one scope, in this order
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_FIGURES = "logprob", "count", "perplexity", "bits_per_char", "unknown", "pseudo"
# For the library's errors that typing can cause, by words of their messages.
_CODES = {
    "mostly unknown": "unknown_text",
    "no mask to fill": "no_mask",
    "prompt is empty": "empty",
    "model's chat template": "template",
}

_SAMPLES = {
    "en": {
        "prompt": "Once upon a time, there was a",
        "masked": "The capital of France is {}.",
        "source": "The house is small.",
        "text": "The quick brown fox jumps over the lazy dog.",
        "message": "Why is the sky blue?",
    },
    "zh": {
        "prompt": "从前有一座山，山上有",
        "masked": "中国的首都是北{}。",
        "source": "这座房子很小。",
        "text": "今天天气很好，我们去公园散步。",
        "message": "天空为什么是蓝色的？",
    },
}
# Of a vocabulary, Chinese is 2% in English BERT, 7% in XLM-R, and 70% in Chinese BERT.
_SOME_CHINESE, _MOSTLY_CHINESE = 0.05, 0.5


class Message(RequestBody):
    role: Literal["system", "user", "assistant"]
    content: str


@with_decoding_options
class ExplainRequest(DecodingRequest):
    prompt: str = ""
    messages: list[Message] = Field([], max_length=MAX_TOKENS, fail_fast=True)  # in its place


class ScoreRequest(RequestBody):
    text: str
    context: str = ""
    source_lang: str | None = None
    target_lang: str | None = None


class Refusal(ApiError):
    """It has a code, and perhaps a limit, so that the page can word it in either language."""

    def __init__(self, code: str, param: str, message: str, limit: int | None = None) -> None:
        super().__init__(400, message, param, code)
        self._limit = limit

    def response(self) -> Response:
        return _json(self.body.model_dump() | {"limit": self._limit}, self.status)


class Playground:
    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime, self._name = runtime, name
        self._most_tokens = min(MAX_TOKENS, runtime.engine.context_length)
        tokenizer = runtime.tokenizer
        mask = "" if tokenizer.mask is None else tokenizer.label(tokenizer.mask)
        self._description = {
            "name": name,
            "kind": runtime.kind,
            "generates": runtime.can("generate"),
            "chats": runtime.can("generate") and _chats(runtime),
            "mask": mask,
            "languages": sorted(tokenizer.languages.ids) if tokenizer.languages else [],
            "samples": {each: _samples(runtime, each, mask) for each in _languages(runtime)},
        }
        self.workers = Workers(_WORKERS)
        script = "\n".join(_read(f"{each}.js") for each in _SCRIPTS)
        self.files = {
            "/": (_read("index.html"), "text/html"),
            "/playground.css": (page_style() + _read("playground.css"), "text/css"),
            "/playground.js": (
                f'{page_script()}(() => {{\n"use strict";\n{script}}})();\n',
                "text/javascript",
            ),
        }

    def add_routes(self, app: FastAPI) -> None:
        async def file(request: Request) -> Response:
            content, media_type = self.files[request.scope["path"]]
            return Response(content, headers=_HEADERS, media_type=media_type)

        async def describe() -> Response:
            return _json(self._description)

        def post(path: str, respond: Callable[[bytes, str], Response], run: Any) -> None:
            @app.post(f"/playground/{path}", include_in_schema=False)
            async def route(request: Request) -> Any:
                return await run(respond, await request.body(), client_address(request))

        for path in self.files:
            app.get(path, include_in_schema=False)(file)
        app.get("/playground/model", include_in_schema=False)(describe)
        # A worker takes the model a step at a time, in turn with the streams.
        post("explain", self._explain, self.workers.run)
        post("score", self._score, self.workers.run)
        post("check", self._check, asyncio.to_thread)  # a chat should not wait for a worker

    def _check(self, content: bytes, address: str) -> Response:
        """The page asks before each answer of a chat, so that every answer can be explained."""
        self._admit(ExplainRequest.parse(content), address)
        return _json({})

    def _explain(self, content: bytes, address: str) -> Response:
        body = ExplainRequest.parse(content)
        prompt, options = self._admit(body, address)
        with api_errors(sent=body.sent):
            explanation = explain(self._runtime, prompt, options, scope=client_scope(address))
        facts = explanation.to_dict()
        facts["model"]["name"] = self._name
        return _json(facts)

    def _admit(self, body: ExplainRequest, address: str) -> tuple[object, dict[str, Any]]:
        """The prompt and the options, unless explaining them would be too much work."""
        runtime, options, most = self._runtime, body.options(), self._most_tokens
        field = "messages" if body.messages else "prompt"
        prompt = [each.model_dump() for each in body.messages] or body.prompt
        if len(body.prompt) + sum(len(each.content) for each in body.messages) > MAX_CHARACTERS:
            raise _too_long(field, most)
        with api_errors(sent=body.sent), _coded(field, most):
            if not runtime.can("generate"):
                if len(ids := runtime.prompts.encode(prompt)) > most:
                    raise _too_long(field, most)
                if runtime.kind == "masked" and len(runtime.mask_positions(ids)) > MAX_MASKS:
                    message = f"The text has over {MAX_MASKS} masks; remove some."
                    raise Refusal("too_many_masks", field, message, MAX_MASKS)
                return prompt, options
            length = options.setdefault("max_new_tokens", _NEW_TOKENS)
            integer(1, MAX_NEW_TOKENS)("max_new_tokens", length)
            request = runtime.request(prompt, options, scope=client_scope(address))
        inputs = [each.source or each.prompt for each in request.sentences()]
        if sum(map(len, inputs)) > MAX_TOKENS or not request.max_tokens:
            raise _too_long(field, MAX_TOKENS if request.paragraph else most)
        try:
            fit(runtime, request, MAX_TRACED_TOKENS / request.num_sequences / len(inputs))
        except NextokError as error:
            raise Refusal("too_much_work", field, str(error)) from None
        return prompt, options

    def _score(self, content: bytes, address: str) -> Response:
        body = ScoreRequest.parse(content)
        with api_errors(), _coded("context", self._most_tokens):  # only a source can be at fault
            scorer = self._runtime.scorer(**body.model_dump(exclude={"text", "context"}))
            self._admit_score(body)
            (score,) = raising(scorer.each([(body.text, body.context or None)]))
            tokens = list(map(asdict, score.tokens))
        return _json({name: getattr(score, name) for name in _FIGURES} | {"tokens": tokens})

    def _admit_score(self, body: ScoreRequest) -> None:
        runtime, counts = self._runtime, {}
        tokenizer, has_source = runtime.tokenizer, runtime.kind == "encoder-decoder"
        for field, text in ("context", body.context), ("text", body.text):
            if not text and (field == "text" or has_source):
                raise Refusal("empty", field, f"The {field} is empty; give it some words.")
            if len(text) > MAX_CHARACTERS:
                raise _too_long(field, MAX_TOKENS)
            is_target = has_source and field == "text"  # which may have a tokenizer of its own
            ids = tokenizer.spans(text, target=True)[0] if is_target else None
            counts[field] = len(ids or runtime.prompts.tokenize(text))
            if counts[field] > MAX_TOKENS and (runtime.kind, field) != ("masked", "text"):
                raise _too_long(field, MAX_TOKENS)
        if runtime.kind == "masked":
            around = counts["context"] + len(tokenizer.leading + tokenizer.trailing)

            def work(count: int) -> int:
                return count * min(count + around, runtime.engine.context_length)

            if work(counts["text"]) > MAX_MASKED_WORK:
                most = bisect_right(range(1, counts["text"]), MAX_MASKED_WORK, key=work)
                message = f"A masked model scores at most {most:,} tokens here; shorten the text."
                raise Refusal("too_many_passes", "text", message, most)


def _too_long(field: str, most: int) -> Refusal:
    message = f"{field} is too long: the playground has room for {most:,} tokens; shorten it."
    return Refusal(TOO_LONG, field, message, most)


@contextmanager
def _coded(field: str, most_tokens: int) -> Iterator[None]:
    try:
        yield
    except ContextOverflow:
        raise _too_long(field, most_tokens) from None
    except NextokError as error:
        for words, code in _CODES.items():
            if words in str(error):
                raise Refusal(code, field, str(error)) from None
        raise


def _languages(runtime: Runtime) -> list[str]:
    """Those that the model seems to read. The page takes its own if it can, or else the first."""
    tokenizer = runtime.tokenizer
    if tokenizer.languages or tokenizer.language:
        return [tokenizer.language or "en"]
    labels = list(map(tokenizer.label, range(0, tokenizer.size, 1 + tokenizer.size // 2000)))
    share = sum(any(map(is_chinese, label)) for label in labels) / len(labels)
    return ["zh"] if share > _MOSTLY_CHINESE else ["en", "zh"] if share > _SOME_CHINESE else ["en"]


def _samples(runtime: Runtime, language: str, mask: str) -> dict[str, str]:
    """What the page's fields start with. A text that the model would refuse is left out."""
    prompts, known = runtime.prompts, {}
    for name, text in _SAMPLES.get(language, {}).items():
        text = text.format(mask)
        with suppress(NextokError):
            prompts.refuse_unknown(text, prompts.tokenize(text))
            known[name] = text
    samples = {name: known.get(name, "") for name in ("prompt", "text", "message")}
    if runtime.kind == "masked":
        samples["prompt"] = known.get("masked", mask)
    elif runtime.kind == "encoder":
        samples["prompt"] = samples["text"]
    elif runtime.kind == "encoder-decoder":
        source, samples["text"] = known.get("source", ""), ""
        if source and language == "en" and not (prompts.translates or runtime.tokenizer.languages):
            source = f"translate English to German: {source}"
            samples["text"] = "Das Haus ist klein."
        samples |= {"prompt": source, "context": source}
    if languages := runtime.tokenizer.languages:
        for name, start in ("source_lang", "en"), ("target_lang", "zh"):
            codes = [code for code in sorted(languages.ids) if code.startswith(start)]
            samples[name] = min(codes or languages.ids)
    return samples


def reference_page(schema: dict[str, Any]) -> Response:
    """An OpenAPI schema as a page that has no script, and needs no network."""
    from jinja2 import Template

    content = Template(_read("reference.html"), autoescape=True).render(schema)
    return Response(content, headers=_HEADERS, media_type="text/html")


def _chats(runtime: Runtime) -> bool:
    """Finding out also compiles the template, which the first chat would otherwise wait for."""
    try:
        return bool(runtime.tokenizer.encode_chat([{"role": "user", "content": "Hello"}]))
    except NextokError:
        return False


def _json(content: object, status: int = 200) -> Response:
    return Response(encode(json_text(content)), status, media_type="application/json")


def _read(name: str) -> str:
    return files("nextok.server").joinpath("static", name).read_text(encoding="utf-8")

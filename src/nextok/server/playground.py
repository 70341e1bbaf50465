"""The pages: the playground at `/` with the routes that only it uses, and the API's reference."""

from collections.abc import Callable
from dataclasses import asdict
from importlib.resources import files
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from pydantic import Field

from nextok.checks import integer
from nextok.errors import NextokError
from nextok.explain.explainer import explain
from nextok.explain.explanation import page_script, page_style
from nextok.files.output import encode, json_text
from nextok.runtime import Runtime, raising
from nextok.server.async_runtime import Workers
from nextok.server.middleware import client_address
from nextok.server.protocol import DecodingRequest, RequestBody, api_errors, with_decoding_options
from nextok.server.serving import client_scope, fit

MAX_NEW_TOKENS = 256
_NEW_TOKENS = 32
_WORKERS = 2  # each holds a whole explanation in memory
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_FIGURES = "logprob", "count", "perplexity", "bits_per_char", "unknown", "pseudo"

_Text = Annotated[str, Field(max_length=20_000)]


@with_decoding_options
class ExplainRequest(DecodingRequest):
    prompt: _Text
    chat: bool = False


class ScoreRequest(RequestBody):
    text: _Text
    context: _Text = ""


class Playground:
    def __init__(self, runtime: Runtime, name: str) -> None:
        self._runtime, self._name = runtime, name
        mask = runtime.tokenizer.mask
        self._description = {
            "name": name,
            "kind": runtime.kind,
            "generates": runtime.can("generate"),
            "chats": _chats(runtime),
            "mask": None if mask is None else runtime.tokenizer.label(mask),
        }
        self.workers = Workers(_WORKERS)
        self.files = {
            "/": (_read("index.html"), "text/html"),
            "/playground.css": (page_style() + _read("playground.css"), "text/css"),
            "/playground.js": (
                page_script() + _read("words.js") + _read("playground.js"),
                "text/javascript",
            ),
        }

    def add_routes(self, app: FastAPI) -> None:
        async def file(request: Request) -> Response:
            content, media_type = self.files[request.scope["path"]]
            return Response(content, headers=_HEADERS, media_type=media_type)

        async def describe() -> Response:
            return _json(self._description)

        def in_worker(respond: Callable[[bytes, str], Response]) -> Callable[[Request], Any]:
            """The work takes the model a step at a time, in turn with the streams."""

            async def route(request: Request) -> Response:
                return await self.workers.run(
                    respond, await request.body(), client_address(request)
                )

            return route

        for path in self.files:
            app.get(path, include_in_schema=False)(file)
        app.get("/playground/model", include_in_schema=False)(describe)
        app.post("/playground/explain", include_in_schema=False)(in_worker(self._explain))
        app.post("/playground/score", include_in_schema=False)(in_worker(self._score))

    def _explain(self, content: bytes, address: str) -> Response:
        body = ExplainRequest.parse(content)
        prompt = [{"role": "user", "content": body.prompt}] if body.chat else body.prompt
        options, scope = body.options(), client_scope(address)
        with api_errors(sent=body.sent):
            if self._runtime.can("generate"):
                length = options.setdefault("max_new_tokens", _NEW_TOKENS)
                integer(1, MAX_NEW_TOKENS)("max_new_tokens", length)
                fit(self._runtime, self._runtime.request(prompt, options))
            explanation = explain(self._runtime, prompt, options, scope=scope).to_dict()
        explanation["model"]["name"] = self._name
        return _json(explanation)

    def _score(self, content: bytes, address: str) -> Response:
        body = ScoreRequest.parse(content)
        with api_errors():
            (score,) = raising(self._runtime.scorer().each([(body.text, body.context or None)]))
            tokens = list(map(asdict, score.tokens))
        return _json({name: getattr(score, name) for name in _FIGURES} | {"tokens": tokens})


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


def _json(content: object) -> Response:
    return Response(encode(json_text(content)), media_type="application/json")


def _read(name: str) -> str:
    return files("nextok.server").joinpath("static", name).read_text(encoding="utf-8")

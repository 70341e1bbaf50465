"""The page at `/`, and the routes that only it uses."""

from collections.abc import Callable
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response

from nextok.checks import flag, integer
from nextok.errors import NextokError
from nextok.explain.explanation import page_script, page_style
from nextok.model import Model
from nextok.runtime import Runtime
from nextok.server.fields import Fields, about, string, within
from nextok.server.orders import fitted
from nextok.server.wire import Json
from nextok.server.workers import Workers

MOST_CHARACTERS = 20_000
MOST_NEW_TOKENS = 256
_NEW_TOKENS = 32
_WORKERS = 2  # each holds a whole explanation in memory

_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_FIGURES = "logprob", "count", "perplexity", "bits_per_char", "unknown", "pseudo"


class Playground:
    def __init__(self, model: Runtime, name: str) -> None:
        self._model, self._name = model, name
        self._generates = model.kind not in ("masked", "encoder")
        mask = model.tokenizer.mask
        self._description = {
            "name": name,
            "kind": model.kind,
            "generates": self._generates,
            "chats": _chats(model),
            "mask": None if mask is None else model.tokenizer.label(mask),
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
            return Json(self._description)

        for path in self.files:
            app.get(path)(file)
        app.get("/playground/model")(describe)
        app.post("/playground/explain")(self._route(self._explain))
        app.post("/playground/score")(self._route(self._score))

    def _route(self, answer: Callable[[bytes], object]) -> Callable[[Request], Any]:
        """The work takes the model a step at a time, in turn with the streams."""

        def respond(body: bytes) -> Response:
            with about(None):
                return Json(answer(body))

        async def route(request: Request) -> Response:
            return await self.workers.run(respond, await request.body())

        return route

    def _explain(self, body: bytes) -> object:
        fields = Fields(body)
        prompt: Any = fields.require("prompt", _text)
        if fields.take("chat", flag):
            prompt = [{"role": "user", "content": prompt}]
        options = fields.options()
        fields.finish()
        if self._generates:
            length = options.setdefault("max_new_tokens", _NEW_TOKENS)
            integer(1, MOST_NEW_TOKENS)("max_new_tokens", length)
            fitted(self._model, self._model.request(prompt, options))
        explanation = Model(self._model).explain(prompt, **options).to_dict()
        explanation["model"]["name"] = self._name
        return explanation

    def _score(self, body: bytes) -> object:
        fields = Fields(body)
        text, context = fields.require("text", _text), fields.take("context", _text)
        fields.finish()
        score = Model(self._model).score(text, context or None)
        return {name: getattr(score, name) for name in _FIGURES} | {
            "tokens": list(map(asdict, score.tokens))
        }


def _chats(model: Runtime) -> bool:
    """Finding out also compiles the template, which the first chat would otherwise wait for."""
    try:
        return bool(model.tokenizer.encode_chat([{"role": "user", "content": "Hello"}]))
    except NextokError:
        return False


def _text(name: str, value: object) -> str:
    text = string(name, value)
    within(name, len(text), "characters", MOST_CHARACTERS)
    return text


def _read(name: str) -> str:
    return files("nextok.server").joinpath("static", name).read_text(encoding="utf-8")

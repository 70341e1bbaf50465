"""The routes."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import aclosing, asynccontextmanager
from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from nextok.runtime import Runtime
from nextok.server.answers import Answer, ChatAnswer, CompletionAnswer
from nextok.server.driver import Driver
from nextok.server.guard import Guard
from nextok.server.metrics import Metrics
from nextok.server.orders import Order
from nextok.server.playground import Playground
from nextok.server.questions import Question, check_model, read_chat, read_completion
from nextok.server.settings import Settings
from nextok.server.wire import SERVER_FAULT, ApiError, EventStream, Json, event
from nextok.server.workers import Workers

_PREFIXES = 64
_WORKERS = 4  # that check and tokenise requests, and write large answers


def create_app(model: Runtime, settings: Settings) -> ASGIApp:
    model.scheduler.set_cache_size(settings.cache_bytes, _PREFIXES)
    metrics = Metrics(model)
    api, playground = _Api(model, settings.name, metrics), Playground(model, settings.name)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        api.driver = Driver(model.scheduler)
        with api.workers, playground.workers:
            yield
        api.driver.close()

    # FastAPI's documentation pages would load their scripts from another site.
    app = FastAPI(openapi_url=None, lifespan=lifespan, redirect_slashes=False)
    app.post("/v1/completions")(api.completions)
    app.post("/v1/chat/completions")(api.chat)
    app.get("/v1/models")(api.models)
    app.get("/v1/models/{name:path}")(api.model)
    app.api_route("/health", methods=["GET", "HEAD"])(api.health)
    app.get("/metrics")(api.metrics)
    playground.add_routes(app)
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, _error_response)
    return Guard(app, settings, metrics, public={"/health", *playground.files})


class _Api:
    driver: Driver  # while the server runs

    def __init__(self, model: Runtime, name: str, metrics: Metrics) -> None:
        self._model, self._name, self._metrics = model, name, metrics
        self._names = name, PurePath(name).name
        created = int(time.time())
        self._card = {"id": name, "object": "model", "created": created, "owned_by": "nextok"}
        self.workers = Workers(_WORKERS)

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, read_completion, CompletionAnswer)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, read_chat, ChatAnswer)

    async def models(self) -> Response:
        return Json({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        check_model(name, self._names)
        return Json(self._card)

    async def health(self) -> Response:
        return Json({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), media_type=media_type)

    async def _answer(
        self,
        request: Request,
        read: Callable[[bytes, Collection[str]], Question],
        shape: type[ChatAnswer | CompletionAnswer],
    ) -> Response:
        body = await request.body()
        order = await self.workers.run(lambda: Order(self._model, read(body, self._names)))
        answer = shape(order, self._name, self._model.tokenizer)
        if order.question.stream:
            return EventStream(self._events(request, order, answer))
        async with aclosing(self.driver.updates(order)) as batches:
            updates = [update async for batch in batches for update in batch]
        return await self.workers.run(lambda: Json(answer.whole(updates)))

    async def _events(
        self, request: Request, order: Order, answer: Answer
    ) -> AsyncGenerator[bytes, None]:
        is_first = True
        try:
            async with aclosing(self.driver.updates(order)) as batches:
                async for updates in batches:
                    if is_first:
                        waited = time.monotonic() - request.scope["arrival"]
                        self._metrics.first_token.observe(waited)
                    is_first = False
                    if order.question.alternatives is None:
                        yield answer.events(updates)
                    else:  # a long prompt's log-probabilities take a while to write out
                        yield await self.workers.run(answer.events, updates)
        except ApiError as error:
            request.scope["failure"] = error.status  # the 200 has been sent
            yield event(error.body)
        else:
            yield answer.last_events()


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"There is no route {request.method} {request.scope['path']:.100}; use "
            "POST /v1/completions, POST /v1/chat/completions or GET /v1/models."
        )
        error = ApiError(error.status_code, message, headers=error.headers)
    elif not isinstance(error, ApiError):  # it is raised again after this, and so logged
        error = ApiError(500, SERVER_FAULT)
    return error.response()

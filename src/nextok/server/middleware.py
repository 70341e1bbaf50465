"""Around every route: authentication, limits on size and load, disconnects, and metrics."""

import asyncio
import hmac
import re
import time
from collections.abc import Collection, Iterator
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from nextok.runtime import Runtime
from nextok.server import ServerConfig
from nextok.server.errors import ApiError

MAX_BODY_BYTES = 4 << 20
BODY_SECONDS = 60
_SMALL_BODY_BYTES = 64 << 10  # always read, so that stalled uploads cannot shut others out
_BUCKETS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600  # seconds
_CLIENT_LEFT = 499  # as nginx logs it
# An address cannot be rebound to another machine, and browsers keep these names on this one.
_LOCAL_HOST = re.compile(r"([\d.]+|\[[\da-f:.]+\]|([\w-]+\.)*localhost\.?)(:\d+)?", re.IGNORECASE)


class Metrics(Collector):
    """What `/metrics` shows, for Prometheus."""

    def __init__(self, runtime: Runtime) -> None:
        self._engine, self._scheduler = runtime.engine, runtime.scheduler
        self._registry = registry = CollectorRegistry()
        summary = "Requests, by route and status. 499 means that the client left."
        self.requests = Counter("nextok_requests", summary, ["route", "status"], registry=registry)
        summary = "Requests that are running or waiting."
        self.in_progress = Gauge("nextok_requests_in_progress", summary, registry=registry)
        histogram = partial(Histogram, buckets=_BUCKETS, registry=registry)
        self.request_seconds = histogram(
            "nextok_request_seconds", "From a request's arrival to the end of its response."
        )
        self.first_token_seconds = histogram(
            "nextok_first_token_seconds", "From a streamed request's arrival to its first token."
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    async def scrape(self, request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), media_type=media_type)

    def collect(self) -> Iterator[Metric]:
        """No lock is taken, so a scrape never waits for a step."""
        scheduler, stats = self._scheduler, self._scheduler.stats
        for name, summary, value in (
            ("prompt_tokens", "Prompt tokens that were prefilled.", stats.prompt_tokens),
            ("cached_tokens", "Prompt tokens from the prefix cache.", stats.cached_tokens),
            ("generated_tokens", "Tokens generated, in every beam.", stats.generated_tokens),
            ("drafted_tokens", "Tokens that speculation drafted.", stats.drafted_tokens),
            ("accepted_tokens", "Drafted tokens that each saved a step.", stats.accepted_tokens),
        ):
            yield CounterMetricFamily(f"nextok_{name}", summary, value)
        in_use = getattr(self._engine, "cache_bytes_in_use", 0)
        for name, summary, level in (
            ("prompts_running", "Prompts that take part in each step.", len(scheduler.running)),
            ("prompts_waiting", "Prompts that wait for room.", len(scheduler.waiting)),
            ("cache_bytes", "KV cache in use, with the prefix cache.", in_use),
            ("tokens_per_step", "For a sequence, since the start.", stats.tokens_per_step()),
        ):
            yield GaugeMetricFamily(f"nextok_{name}", summary, level)


class Guard:
    """The ASGI app that uvicorn calls. It cancels a route whose client has left.

    It sets `scope["arrival"]`. A stream that fails after its 200 sets `scope["failure"]`.
    """

    def __init__(
        self, app: FastAPI, config: ServerConfig, metrics: Metrics, public: Collection[str]
    ) -> None:
        self._routes = {route.path for route in app.routes if isinstance(route, Route)}
        self._app, self._config, self._metrics, self._public = app, config, metrics, public
        self._in_progress = self._arriving_bytes = 0
        metrics.in_progress.set_function(lambda: self._in_progress)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope["arrival"], status, is_whole = time.monotonic(), _CLIENT_LEFT, False

        async def sending(message: Message) -> None:
            nonlocal status, is_whole
            status = message.get("status", status)
            await send(message)
            is_whole = "body" in message and not message.get("more_body")

        try:
            if scope["method"] == "POST" or scope["path"] not in self._public:
                self._authorize(Headers(scope=scope))
            if scope["method"] == "POST":
                await self._admit(scope, receive, sending)
            else:
                await self._app(scope, receive, sending)
        except ApiError as error:
            await error.response()(scope, receive, sending)
        finally:
            # If any path could be a label, callers could add series without end.
            route = scope["path"] if scope["path"] in self._routes else "other"
            status = scope.get("failure", status if is_whole else _CLIENT_LEFT)
            self._metrics.requests.labels(route, status).inc()

    def _authorize(self, headers: Headers) -> None:
        if key := self._config.api_key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
            if not matches or scheme.lower() != "bearer":
                message = "The API key is missing or wrong; send `Authorization: Bearer KEY`."
                challenge = {"WWW-Authenticate": "Bearer"}
                raise ApiError(401, message, code="invalid_api_key", headers=challenge)
            return
        # Without a key, any web page in the user's browser could post here. It has to give its
        # own origin, or else point a name of its own at this machine.
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise ApiError(403, "Pages of other origins may not use this server; use its own page.")
        known = _LOCAL_HOST.fullmatch(host) or host.partition(":")[0] == self._config.host
        if self._config.is_loopback and not known:
            message = (
                f"This server does not answer to the name {host!r:.60}; use localhost or its "
                "address, or start it with --api-key."
            )
            raise ApiError(403, message)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        _check_size(int(headers.get("content-length", 0)))
        media_type = headers.get("content-type", "application/json").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise ApiError(400, "The body must be JSON; send `Content-Type: application/json`.")
        if (body := await self._read_body(receive)) is None:
            return
        if self._in_progress >= self._config.max_requests:
            raise _busy(f"{self._in_progress:,} requests in progress")
        self._in_progress += 1
        try:
            await self._run_while_connected(scope, body, receive, send)
        finally:
            self._in_progress -= 1
            self._metrics.request_seconds.observe(time.monotonic() - scope["arrival"])

    async def _read_body(self, receive: Receive) -> bytes | None:
        """None if the client left. A request takes no place until its body is whole."""
        body, most = bytearray(), self._config.max_requests * MAX_BODY_BYTES
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += (part := message.get("body", b""))
                    self._arriving_bytes += len(part)
                    _check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
                    if self._arriving_bytes > most and len(body) > _SMALL_BODY_BYTES:
                        raise _busy("too many large bodies arriving")
        except TimeoutError:
            reason = f"The body did not arrive within {BODY_SECONDS} seconds; send it again."
            raise ApiError(408, reason, headers={"Connection": "close"}) from None
        finally:
            self._arriving_bytes -= len(body)
        return None

    async def _run_while_connected(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        work = asyncio.ensure_future(self._app(scope, replay, send))
        watcher = asyncio.create_task(watch())
        try:
            await asyncio.wait([work])
        finally:
            watcher.cancel()
            work.cancel()
        if not work.cancelled():
            work.result()


def _busy(cause: str) -> ApiError:
    message = f"The server has {cause}; try again shortly."
    return ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body is over the limit of {MAX_BODY_BYTES:,} bytes; send less at once."
        raise ApiError(413, message, code="request_too_large")


def client_address(request: Request) -> str:
    """The peer's own. A header such as X-Forwarded-For could name anyone."""
    return request.client.host if request.client else ""

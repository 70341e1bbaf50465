"""JSON as it is sent, server-sent events, and errors in OpenAI's shape."""

import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from fastapi.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from nextok.errors import NextokError
from nextok.files.output import encode, json_text

SERVER_FAULT = "The server failed to answer this request; its log says why."

# JSON allows these in a string, but some clients would end an event's line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

log = logging.getLogger("uvicorn.error")  # where the faults of a route go too


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if status == 429 else kind
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self.status, self._headers = status, headers

    def response(self) -> Response:
        return Json(self.body, self.status, self._headers)


def failure(error: Exception) -> ApiError:
    """For a fault that is not the request's. Details may name files, so only the log has them."""
    expected = isinstance(error, NextokError)
    log.error("A request failed: %s", error, exc_info=None if expected else error)
    return ApiError(500, SERVER_FAULT)


class Json(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return encode(json_text(content))


def event(content: object) -> bytes:
    text = json_text(content)
    return encode(f"data: {text if text.isascii() else text.translate(_LINE_BREAKS)}\n\n")


class EventStream(StreamingResponse):
    """Closes its generator however the response ends. The guard watches for a client that left."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[bytes, None]) -> None:
        # The second header stops nginx from holding events back.
        super().__init__(events, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await self.stream_response(send)

"""Errors in OpenAI's form, and the library's errors turned into them."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from fastapi import Response
from pydantic import BaseModel, Field

from nextok.errors import ContextOverflow, ModelFault, NextokError, Option

INTERNAL_ERROR = "The server failed to answer this request; its log says why."
TOO_LONG = "context_length_exceeded"  # clients shorten a conversation when they see this code
OPENAI_NAMES = {"max_new_tokens": "max_tokens", "num_return_sequences": "n"}

_log = logging.getLogger("uvicorn.error")  # where a route's own exceptions go too


class ErrorInfo(BaseModel):
    message: str
    type: Literal["invalid_request_error", "rate_limit_error", "server_error"]
    param: str | None = Field(description="The field that is to blame.")
    code: str | None


class ErrorResponse(BaseModel):
    error: ErrorInfo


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
        kind: Any = {429: "rate_limit_error", 500: "server_error"}.get(status)
        kind = kind or "invalid_request_error"
        info = ErrorInfo(message=escaped(message), type=kind, param=param, code=code)
        self.status, self.body, self._headers = status, ErrorResponse(error=info), headers

    def response(self) -> Response:
        return Response(self.body.model_dump_json(), self.status, self._headers, "application/json")


def internal_error(error: Exception) -> ApiError:
    """Its details may name files, so only the log has them."""
    expected = isinstance(error, NextokError)
    _log.error("A request failed: %s", error, exc_info=None if expected else error)
    return ApiError(500, INTERNAL_ERROR)


@contextmanager
def api_errors(
    param: str | None = None, sent: Mapping[str, str] = {}, preface: str = ""
) -> Iterator[None]:
    """Raise the library's errors as the API's. `sent` has the field that set each option.

    An option that an error begins with is to blame, else `param`, else the first that it names.
    """

    def spell(option: Option) -> str:
        field = sent.get(option.name) or OPENAI_NAMES.get(option.name, option.name)
        return field if option.value is None else f"{field}={json.dumps(option.value)}"

    try:
        yield
    except ModelFault as error:
        raise internal_error(error) from None
    except NextokError as error:
        named = [sent[name] for name in error.options if name in sent]
        if named and (not param or blames_option(error)):
            param = named[0]
        code = TOO_LONG if isinstance(error, ContextOverflow) else None
        raise ApiError(400, preface + error.spelled(spell), param, code) from None
    except RecursionError:
        message = f"{param or 'A field'} is nested too deeply; flatten it."
        raise ApiError(400, message, param) from None


def blames_option(error: Exception) -> bool:
    return type(error) is NextokError and isinstance(error.args[0], Option)


def escaped(text: str) -> str:
    """pydantic cannot write a lone surrogate, which a path or a bad request may hold."""
    return text.encode(errors="backslashreplace").decode()

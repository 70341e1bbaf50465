"""A request's JSON fields. Each is taken once and checked, and any that is left over is refused."""

import json
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, TypeVar

from nextok.checks import Check, integer, refuse
from nextok.decoding.params import DECLARATIONS, UNSUPPORTED, check_neutral
from nextok.errors import ModelFault, NextokError
from nextok.server.wire import ApiError, failure

T = TypeVar("T")

MOST_SEQUENCES = 128
MOST_PROMPT_CHARACTERS = 500_000  # a tokenizer holds the GIL, so every stream waits for it
# The library allows more of these, but each step of every other request would pay for it.
_MOST = {
    "num_beams": MOST_SEQUENCES,
    "num_return_sequences": MOST_SEQUENCES,
    "no_repeat_ngram_size": 100,
    "stop": 64,
    "bad_words": 1000,
    "logit_bias": 10_000,
}
SEEDS = 2**64  # OpenAI's are signed, so they wrap around


class Fields:
    def __init__(self, body: bytes) -> None:
        try:
            content = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON ({error}); correct it.") from None
        if not isinstance(content, dict):
            raise ApiError(400, "The body must be a JSON object of the request's fields.")
        self._left = {name: value for name, value in content.items() if value is not None}
        self._known: list[str] = []

    def take(self, name: str, check: Check[T]) -> T | None:
        """A field's checked value. Null is the same as absent."""
        self._known.append(name)
        if name not in self._left:
            return None
        with about(name):
            return check(name, self._left.pop(name))

    def require(self, name: str, check: Check[T]) -> T:
        if (value := self.take(name, check)) is None:
            raise ApiError(400, f"The request has no {name}; add that field.", name)
        return value

    def options(self, **synonyms: str) -> dict[str, Any]:
        """The decoding options that are set, under their own names or under `synonyms`."""
        names = {name: name for name in DECLARATIONS if name != "logits_processor"} | synonyms
        options: dict[str, Any] = {}
        named_by: dict[str, str] = {}
        for name, option in names.items():
            if (value := self.take(name, _option_check(option))) is None:
                continue
            if options.setdefault(option, value) != value:
                message = f"{name} and {named_by[option]} set the same thing; send one of them."
                raise ApiError(400, message, name)
            named_by[option] = name
        for name in UNSUPPORTED.keys() & self._left:  # switched off under its own name
            ignored = options.get("ignore_settings", ())
            options["ignore_settings"] = *ignored, self.take(name, check_neutral)
        return options

    def finish(self) -> None:
        for name in self._left:
            name = name[:60]
            near = get_close_matches(name, self._known, n=1, cutoff=0.8)
            remedy = f"did you mean {near[0]}?" if near else "remove it."
            message = f"There is no field {name} here; {remedy}"
            raise ApiError(400, message, name, "unknown_parameter")


@contextmanager
def about(param: str | None, preface: str = "") -> Iterator[None]:
    """Blame a field for what the library refuses."""
    try:
        yield
    except ModelFault as error:
        raise failure(error) from None
    except NextokError as error:
        raise ApiError(400, f"{preface}{error}", param) from None
    except RecursionError:
        raise ApiError(400, f"{param} is nested too deeply; flatten it.", param) from None


def string(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, value, "a string")
    return value


def within(name: str, count: int, unit: str, most: int) -> None:
    if count > most:
        raise NextokError(f"{name} has {count:,} {unit}, and the limit is {most:,}; send fewer.")


def _option_check(option: str) -> Check[object]:
    def check(name: str, value: object) -> object:
        if option == "seed":
            return integer(-SEEDS // 2, SEEDS - 1)(name, value) % SEEDS
        if option == "chat_template_kwargs":
            within(name, len(str(value)), "characters", MOST_PROMPT_CHARACTERS)
        declaration = DECLARATIONS[option]
        if most := _MOST.get(option):
            if isinstance(least := declaration.default, int):
                integer(least, most)(name, value)
            elif isinstance(value, Sized) and not isinstance(value, str):
                within(name, len(value), "entries", most)
        return declaration.metadata["check"](name, value)

    return check

"""A flag for each declared decoding option."""

import json
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from nextok.cli.messages import flag_of
from nextok.cli.parser import Flags, Parser, integer, number, text
from nextok.decoding.params import DECLARATIONS, LogitsProcessor
from nextok.errors import notices


def _bias(word: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if word.lstrip().startswith("{"):
            return dict(json.loads(word))
        token, value = word.split("=")
        return {token.strip(): float(value)}
    raise ArgumentTypeError(
        f'must be ID=VALUE or a JSON object, such as 13=-5 or {{"13": -5}}, not {word!r:.60}'
    )


def _object(word: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(word), dict):
            return value
    raise ArgumentTypeError(
        f'must be a JSON object, such as {{"enable_thinking": false}}, not {word!r:.60}'
    )


_MODES = {"true": True, "false": False, "never": "never"}
_SWITCH = {"action": BooleanOptionalAction}
_INTEGER = {"type": integer, "metavar": "N"}
_MODE = {"type": str.lower, "nargs": "?", "choices": list(_MODES), "const": "true"}
_BIASES = {"type": _bias, "action": "append", "metavar": "ID=VALUE"}
_VARIABLES = {"type": _object, "action": "append", "metavar": "JSON"}
# How each type of option is typed. A function cannot be.
_SYNTAX: dict[object, Mapping[str, Any] | None] = {
    bool: _SWITCH,
    bool | None: _SWITCH,
    int: _INTEGER,
    int | None: _INTEGER,
    float: {"type": number, "metavar": "X"},
    tuple[str, ...]: {"type": text, "action": "append", "metavar": "TEXT"},
    bool | Literal["never"]: _MODE,
    Mapping[int, float] | None: _BIASES,
    Mapping[str, object] | None: _VARIABLES,
    LogitsProcessor | None: None,
}


def add_decoding_flags(parser: Parser) -> None:
    titles = dict.fromkeys(option.metadata["group"] for option in DECLARATIONS.values())
    groups = {title: parser.add_argument_group(title.lower()) for title in titles}
    for name, option in DECLARATIONS.items():
        add_decoding_flag(groups[option.metadata["group"]], name)
    parser.epilog = (
        "A decoding option that is left out takes the model's own value, if it has one; "
        "`nextok info MODEL` lists them."
    )


def add_decoding_flag(group: Flags, name: str) -> None:
    option = DECLARATIONS[name]
    if syntax := _SYNTAX[option.type]:
        summary = option.metadata["summary"].replace("%", "%%")
        summary += " (repeatable)" if syntax.get("action") == "append" else ""
        group.add_argument(flag_of(name), help=summary, **syntax)


def decoding_options(arguments: Namespace) -> dict[str, Any]:
    """The options that were given, checked."""
    options = {}
    for name, option in DECLARATIONS.items():
        if (value := getattr(arguments, name, None)) is None:
            continue
        if _SYNTAX[option.type] is _MODE:
            value = _MODES[value]
        elif _SYNTAX[option.type] in (_BIASES, _VARIABLES):
            value = {key: each[key] for each in value for key in each}
        options[name] = option.metadata["check"](flag_of(name), value)
    if "\\n" in options.get("stop", ()):
        notices.warning("--stop is literal; for a line end, most shells take --stop $'\\n'.")
    return options

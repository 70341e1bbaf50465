"""JSON schemas, made ready for llguidance, and the path of whatever in one it refuses."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from nextok.text.tools import Schema

MAX_SUBSCHEMAS = 2000  # optional properties take quadratic time to compile

_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_NESTED = (
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
)
_SHAPING = {"properties", "required", "minProperties", "items", "prefixItems", "const", "enum"}
# With no choice of white space, most of what lies between two values is forced, and so drafted.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance allows February 29 in any year, the year 0 and leap seconds. Parsers of dates do not.
_LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9]\d{{3}}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|({_LEAP_YEAR})-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_CALENDAR = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}T{_TIME}"}


class Unenforceable(Exception):
    """The path of a keyword, and the reason."""


def prepared(schema: Schema, lenient: bool = False) -> Schema:
    """A schema whose every answer is valid under this one. `lenient` drops unknown keywords."""
    schema = dict(json.loads(json.dumps(schema)))
    nodes = list(subschemas(schema))
    if len(nodes) > MAX_SUBSCHEMAS:
        raise Unenforceable("#", f"it has {len(nodes):,} parts; the limit is {MAX_SUBSCHEMAS:,}")
    merges = any(map(_merges, (node for _, node in nodes)))
    for path, node in nodes:
        required = node["required"] if isinstance(node.get("required"), list) else []
        least = node.get("minProperties", 0)
        if isinstance(least, int | float) and least > len(required) + 1 and not lenient:
            raise Unenforceable(f"{path}/minProperties", "a grammar cannot keep keys distinct")
        # Left open, an object invites a model to go on inventing properties.
        declared = node.get("properties")
        is_whole = isinstance(declared, dict) and all(str(name) in declared for name in required)
        if is_whole and not (
            merges or least or node.keys() & {"patternProperties", "const", "enum"}
        ):
            node.setdefault("additionalProperties", False)
        if pattern := _CALENDAR.get(str(node.get("format"))):
            node.setdefault("pattern", pattern)
        if not isinstance(node.get("items"), list):  # llguidance would then skip prefixItems
            node.pop("additionalItems", None)
        for keyword, neutral in ("uniqueItems", False), ("propertyNames", {"type": "string"}):
            if node.get(keyword) == neutral:
                del node[keyword]
    return schema | {"x-guidance": _LAYOUT | {"lenient": lenient}}


def is_intricate(schema: Schema) -> bool:
    """Whether it has patterns of its own, or schemas to intersect. Either can take any time."""
    return any(
        "patternProperties" in node
        or node.get("pattern") not in (None, *_CALENDAR.values())
        or _merges(node)
        for _, node in subschemas(schema)
    )


def subschemas(schema: object, path: str = "#") -> Iterator[tuple[str, Schema]]:
    """Each with its JSON pointer, the inner ones first."""
    if not isinstance(schema, dict):
        return
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            for name, inner in value.items():
                step = name.replace("~", "~0").replace("/", "~1")
                yield from subschemas(inner, f"{path}/{keyword}/{step}")
        elif keyword in _NESTED and isinstance(value, list):
            for index, inner in enumerate(value):
                yield from subschemas(inner, f"{path}/{keyword}/{index}")
        elif keyword in _NESTED:
            yield from subschemas(value, f"{path}/{keyword}")
    yield path, schema


def blame(schema: Schema, error: str, error_of: Callable[[Schema], str]) -> str:
    """The path of the keyword that gives this error. llguidance does not say."""
    shared = {key: schema[key] for key in ("$defs", "definitions", "x-guidance") if key in schema}
    for path, node in subschemas(schema):
        alone = {key: _hollow(key, value) for key, value in node.items() if key != "$ref"}
        if "oneOf" in node:  # whether its branches exclude each other depends on what is in them
            alone |= shared | {"oneOf": node["oneOf"]}
        if error_of(alone) == error:
            for keyword in (key for key in reversed(alone) if key != "x-guidance"):
                if error_of({key: alone[key] for key in alone if key != keyword}) != error:
                    return f"{path}/{keyword}"
            return path
    return "#"


def _hollow(keyword: str, value: Any) -> Any:
    if keyword in _BY_NAME and isinstance(value, dict):
        return {name: {} if isinstance(each, dict) else each for name, each in value.items()}
    if keyword in _NESTED and isinstance(value, list):
        return [{} if isinstance(each, dict) else each for each in value]
    return {} if keyword in _NESTED and isinstance(value, dict) else value


def _merges(node: Schema) -> bool:
    """Whether several schemas describe one value here: closing one could shut out another."""
    joined = node.keys() & {"anyOf", "$ref"}
    return bool(
        node.keys() & {"allOf", "oneOf"} or len(joined) > 1 or (joined and node.keys() & _SHAPING)
    )

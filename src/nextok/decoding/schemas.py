"""JSON schemas, made ready for llguidance, and the path of whatever in one it refuses."""

import json
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from typing import Any

from nextok.text.tools import ANNOTATIONS, Schema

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
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_KEYWORDS = {*_BY_NAME, *_NESTED, *_SHAPING, *_BOUNDS, "type", "$ref", "format", "pattern"}
_KEYWORDS |= {"multipleOf", "minLength", "maxLength", "minItems", "maxItems", "maxProperties"}
_CHECKED_NAMES = 100  # of unknown keywords, since comparing spellings is slow
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBkZ]")  # look-around and back-references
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
    if not lenient:
        _refuse_misspelt(nodes)
    merges = any(_merges(node) and not _is_tagged(node, schema) for _, node in nodes)
    for path, node in nodes:
        required = node["required"] if isinstance(node.get("required"), list) else []
        least = node.get("minProperties", 0)
        if isinstance(least, int | float) and least > len(required) + 1 and not lenient:
            raise Unenforceable(f"{path}/minProperties", "a grammar cannot keep keys distinct")
        _fit_numbers(node, path, lenient)
        if lenient and _NOT_REGULAR.search(str(node.get("pattern"))):
            del node["pattern"]
        declared = node.get("properties")
        if isinstance(declared, dict) and not (merges or node.keys() & {"const", "enum"}):
            node.setdefault("type", "object")  # or else any string would be valid
            # Left open, an object invites a model to go on inventing properties.
            is_whole = all(str(name) in declared for name in required)
            if is_whole and not (least or "patternProperties" in node):
                node.setdefault("additionalProperties", False)
        if pattern := _CALENDAR.get(str(node.get("format"))):
            node.setdefault("pattern", pattern)
        if not isinstance(node.get("items"), list):  # llguidance would then skip prefixItems
            node.pop("additionalItems", None)
        for keyword, neutral in ("uniqueItems", False), ("propertyNames", {"type": "string"}):
            if node.get(keyword) == neutral:
                del node[keyword]
    return schema | {"x-guidance": _LAYOUT | {"lenient": lenient}}


def parameters_apart(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each property's name, and its schema with whatever of the root's it may refer to."""
    root = json.loads(json.dumps(root))
    shared = {key: root[key] for key in ("$defs", "definitions") if isinstance(root.get(key), dict)}
    body = {key: root[key] for key in root if key not in shared}
    for _, node in list(subschemas(root)):
        if re.match(r"#(?!/\$defs/|/definitions/)(/|$)", str(node.get("$ref"))):
            node["$ref"] = "#/$defs/_root" + node["$ref"][1:]
            shared.setdefault("$defs", {})["_root"] = body
    for name, own in root.get("properties", {}).items():
        if own is not False:
            refers = any("$ref" in node for _, node in subschemas(own))
            content = own if isinstance(own, dict) else {"allOf": [own]}
            yield name, content | shared if refers else content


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


def _is_tagged(node: Schema, root: Schema) -> bool:
    """Whether it is a `oneOf` whose branches are objects that one property tells apart."""
    match node, root.get("$defs", {}):
        case {"oneOf": list(branches), "discriminator": {"propertyName": str(name)}}, dict(named):
            tags = set()
        case _:
            return False
    for branch in branches:
        if isinstance(branch, dict) and "$ref" in branch:
            branch = named.get(str(branch["$ref"]).removeprefix("#/$defs/"))
        match branch:
            case {"type": "object", "properties": dict(own), "required": list(required)}:
                match own.get(name):
                    case {"const": str() | int() as tag} if name in required:
                        tags.add(tag)
    return len(tags) == len(branches) and not node.keys() & {*_SHAPING, "anyOf", "allOf"}


def _refuse_misspelt(nodes: list[tuple[str, Schema]]) -> None:
    """Validators pass over a keyword that they do not know, and its writer would never learn."""
    unknown = {
        key: path
        for path, node in nodes
        for key in node
        if key not in _KEYWORDS and key not in ANNOTATIONS and not key.startswith(("$", "x-"))
    }
    for key, path in [*unknown.items()][:_CHECKED_NAMES]:
        if near := get_close_matches(key[:30], _KEYWORDS, n=1, cutoff=0.84):
            raise Unenforceable(f"{path}/{key}", f"did you mean {near[0]}?")
    _, root = nodes[-1]
    if not root.keys() & _KEYWORDS and (stray := [key for key in root if key in unknown]):
        raise Unenforceable(f"#/{stray[0]}", "the schema has no enforced keyword, such as type")


def _fit_numbers(node: Schema, path: str, lenient: bool) -> None:
    """llguidance rounds each number to a float, and fails on the bounds of a 64-bit integer."""
    for keyword in [key for key in node if key in (*_BOUNDS, "const", "enum")]:
        value, sign = node[keyword], _BOUNDS.get(keyword, 0)
        is_exact = json.loads(json.dumps(value), parse_int=float) == value
        if isinstance(value, int | float) and sign * value >= (2**63 if is_exact else 1):
            node[keyword] = sign * 2**53
        elif not is_exact and lenient:
            del node[keyword]
        elif not is_exact:
            raise Unenforceable(f"{path}/{keyword}", "an integer beyond 2^53 would be rounded")

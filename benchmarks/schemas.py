"""25 JSON schemas, each with a request that a small chat model can answer in it."""

from typing import Any

Schema = dict[str, Any]

_TEXT, _WHOLE, _NUMBER, _FLAG = ({"type": t} for t in ("string", "integer", "number", "boolean"))


def _record(**properties: object) -> Schema:
    return {"type": "object", "properties": properties, "required": [*properties]}


def _array(items: object, least: int = 1, most: int = 4) -> Schema:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def _text(**keywords: object) -> Schema:
    return _TEXT | keywords


_ADDRESS = _record(street=_TEXT, city=_TEXT, postcode=_text(pattern="^[0-9]{5}$"))
_NODE = {
    "type": "object",
    "properties": {"name": _text(maxLength=20), "children": _array({"$ref": "#/$defs/node"}, 0, 2)},
    "required": ["name"],
    "additionalProperties": False,
}
SCHEMAS: dict[str, Schema] = {
    "Invent a person.": _record(name=_TEXT, age=_WHOLE | {"minimum": 0, "maximum": 120}),
    "Is 'A wonderful film' praise?": _record(
        sentiment={"enum": ["positive", "neutral", "negative"]},
        confidence=_NUMBER | {"minimum": 0, "maximum": 1},
    ),
    "中国的首都是哪座城市？": _record(城市={"enum": ["北京", "上海", "广州"]}, 是首都=_FLAG),
    "List some fruits.": _array(_text(maxLength=20), 3, 6),
    "Name a number.": _WHOLE | {"minimum": -50, "exclusiveMaximum": 1000, "multipleOf": 5},
    "Is the sea salty?": _FLAG,
    "Write a motto.": _text(minLength=10, maxLength=60),
    "Describe a cat as JSON.": {},
    "Describe a dog as a JSON object.": {"type": "object"},
    "Invent a customer with an address.": _record(name=_TEXT, address=_ADDRESS, active=_FLAG),
    "Invent a meeting.": _record(
        title=_TEXT, day=_text(format="date"), starts=_text(format="date-time")
    ),
    "Invent a user account.": _record(
        id=_text(format="uuid"), email=_text(format="email"), address=_text(format="ipv4")
    ),
    "Invent a product with a code like AB-1234.": _record(
        code=_text(pattern="^[A-Z]{2}-[0-9]{4}$"), price=_NUMBER | {"exclusiveMinimum": 0}
    ),
    "Invent an order of several items.": _record(
        items=_array(_record(product=_TEXT, quantity=_WHOLE | {"minimum": 1})), paid=_FLAG
    ),
    "Describe a book. Leave out what you do not know.": {
        "type": "object",
        "properties": {"title": _TEXT, "author": _TEXT, "year": _WHOLE, "pages": _WHOLE},
        "required": ["title"],
    },
    "Invent a contact, who may have no phone.": _record(
        name=_TEXT, phone={"type": ["string", "null"]}, age={"anyOf": [_WHOLE, {"type": "null"}]}
    ),
    "Describe a circle or a square.": {
        "oneOf": [
            _record(kind={"const": "circle"}, radius=_NUMBER),
            _record(kind={"const": "square"}, side=_NUMBER),
        ]
    },
    "Draw a small family tree.": {"$defs": {"node": _NODE}, "$ref": "#/$defs/node"},
    "Give a city, its latitude and its longitude.": {
        "type": "array",
        "prefixItems": [_TEXT, *(_NUMBER | {"minimum": -n, "maximum": n} for n in (90, 180))],
        "items": False,
        "minItems": 3,
    },
    "Count the legs of some animals.": {"type": "object", "additionalProperties": _WHOLE},
    "Invent an employee.": {"allOf": [_record(name=_TEXT), _record(salary=_WHOLE)]},
    "Write a 3 by 3 matrix.": _array(_array(_WHOLE | {"minimum": 0, "maximum": 9}, 3, 3), 3, 3),
    "Invent a delivery from one address to another.": {
        "$defs": {"address": _ADDRESS},
        **_record(sender={"$ref": "#/$defs/address"}, recipient={"$ref": "#/$defs/address"}),
    },
    "Work out 12 times 12, step by step.": _record(
        steps=_array(_record(explanation=_text(maxLength=80), result=_NUMBER), 1, 3), answer=_WHOLE
    ),
    "Find the names in 'Ada met Alan in London.'": _record(
        version={"const": 2},
        entities=_array(_record(text=_TEXT, label={"enum": ["person", "place", None]})),
    ),
}

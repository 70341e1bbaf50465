"""Reads the part of the pickle format that saved weights use, without importing or running it.

Overriding `pickle.Unpickler.find_class` stops code from running, but a few crafted bytes can still
exhaust memory (a huge memo index) or the C stack (a deeply nested key). Here they cannot.
"""

import pickletools
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class ForbiddenName(Exception):
    """The pickle asks for a class or function that is not allowed."""


def unpickle(
    file: IO[bytes], allowed: Mapping[str, object], persistent: Callable[[Any], object]
) -> Any:
    """The next pickle in `file`. `allowed` gives a stand-in for each "module.name" it may use.

    A malformed pickle raises ValueError, TypeError or LookupError.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def take(start: int) -> list[Any]:
        items, stack[start:] = stack[start:], []
        return items

    argument: Any
    for opcode, argument, _ in pickletools.genops(file):
        match name := opcode.name:
            case _ if name in _LITERALS:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if name == "EMPTY_LIST" else {})
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(take(marks.pop() if name == "TUPLE" else -int(name[-1]))))
            case "APPEND" | "APPENDS":
                items = take(-1 if name == "APPEND" else marks.pop())
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = take(-2 if name == "SETITEM" else marks.pop())
                dict.update(stack[-1], string_keyed(zip(items[::2], items[1::2], strict=True)))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                wanted = ".".join(argument.split(" ") if name == "GLOBAL" else take(-2))
                if wanted not in allowed:
                    raise ForbiddenName(wanted)
                stack.append(allowed[wanted])
            case "REDUCE":
                function, arguments = take(-2)
                stack.append(function(*arguments))
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case "BUILD":  # attributes, such as a state dict's version numbers
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"saved weights have no use for the pickle instruction {name}")
    return stack.pop()


def string_keyed(pairs: Iterable[tuple[Any, Any]] = ()) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise TypeError("a key is not a string")
        result[key] = value
    return result

"""Jinja as chat templates expect it, with bounds on the time and memory that one can take.

A template is a stranger's program. Jinja's own sandbox keeps it away from Python's objects. Here
every value that it makes is also measured, beforehand where one call could make a huge one, and
the clock is read at each.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextvars import ContextVar
from functools import wraps
from string import Formatter
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError, ext, nodes, parser, pass_context, sandbox, utils, visitor
from jinja2.runtime import Context

from nextok.errors import NextokError

MOST_SOURCE = 200_000  # characters; the longest published templates have a tenth of that
# The first of each pair holds for any chat, and the second is added for each of its characters.
_SECONDS = 2.0, 5e-6
_CHARACTERS = 1_000_000, 16  # in one value, or in the output
_VALUES, _MOST_IN_ALL = 64, 1 << 29  # all values together: so many of the largest
_ITEM = 8  # what a place in a list counts for
_MOST_BITS = 4096

# No chat needs these, and what they cost is hard to tell beforehand.
_NO_FILTERS = "pprint", "striptags", "urlize", "wordwrap"
_NO_METHODS = "encode", "expandtabs", "to_bytes", "translate"
_MAKE_VALUES = (
    *(nodes.BinExpr, nodes.Call, nodes.Compare, nodes.Concat),
    *(nodes.Dict, nodes.List, nodes.Tuple),
)
_PERCENT_FIELD = re.compile(r"[%)][-+ #]*([\d.*]*)")


class _Budget:
    def __init__(self, variables: Mapping[str, object]) -> None:
        self._sizes: dict[int, tuple[int, object]] = {}  # holding a value keeps its id its own
        self._spent = 0
        given = self._size(variables)
        self._largest = _CHARACTERS[0] + _CHARACTERS[1] * given
        self._total = given + min(_VALUES * self._largest, _MOST_IN_ALL)
        self._seconds = _SECONDS[0] + _SECONDS[1] * given
        self._started = time.monotonic(), time.thread_time()

    def expect(self, size: float) -> None:
        if size > self._largest or self._spent > self._total:
            _refuse(f"builds more text than a chat needs (over {self._largest:,} characters)")
        # Only the thread's own time counts, but that clock is the slower one to read.
        if (
            time.monotonic() - self._started[0] > self._seconds
            and time.thread_time() - self._started[1] > self._seconds
        ):
            _refuse(f"takes too long (over {self._seconds:.0f} seconds)")

    def measure(self, value: object) -> int:
        self.expect(size := self._size(value))
        return size

    def _size(self, value: object) -> int:
        """About the length of a value as text, in which a part counts as often as it occurs."""
        if isinstance(value, str):
            self._spent += len(value)
            return len(value)
        if isinstance(value, int):
            return value.bit_length() if value.bit_length() <= _MOST_BITS else _MOST_IN_ALL
        if known := self._sizes.get(id(value)):
            return known[0]
        if isinstance(value, dict):
            parts = [*value, *value.values()]
        elif isinstance(value, list | tuple | set | MappingView):
            parts = [*value]  # type: ignore[misc]
        else:  # a method is printed with its string
            return len(_string_of(value) or "")
        self._spent += _ITEM * (len(parts) + _ITEM)
        size = _ITEM * len(parts) + sum(map(self._size, parts))
        self._sizes[id(value)] = size, value
        return size


def _string_of(method: object) -> str | None:
    owner = getattr(method, "__self__", None)
    return owner if isinstance(owner, str) else None


_budget: ContextVar[_Budget] = ContextVar("budget")


class Template:
    def __init__(self, source: str, functions: Mapping[str, Callable[..., object]]) -> None:
        if len(source) > MOST_SOURCE:
            _refuse(f"has {len(source):,} characters, and the limit is {MOST_SOURCE:,}")
        environment = _Environment(functions)
        try:
            tree = _Metering().visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except TemplateSyntaxError as error:
            _refuse(f"is broken at line {error.lineno} ({error.message})")

    def render(self, variables: dict[str, object]) -> str:
        token = _budget.set(_Budget(variables))
        try:
            return _joined(self._template.generate(variables))
        finally:
            _budget.reset(token)


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])

    def __init__(self, functions: Mapping[str, Callable[..., object]]) -> None:
        extensions = [_GenerationTag, ext.loopcontrols]
        # The optimiser would run parts of a template while it compiles.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False
        )
        self.concat = _joined  # type: ignore[method-assign]
        filters: dict[str, Any] = self.filters | {"tojson": _to_json}
        self.filters = {
            name: _metered(name, filters[name]) for name in filters if name not in _NO_FILTERS
        }
        self.filters |= {"(value)": _value, "(items)": _items}
        tests: dict[str, Any] = self.tests
        self.tests = {name: _metered(name, test) for name, test in tests.items()}
        del self.globals["lipsum"]
        self.globals |= {"namespace": _Namespace, **functions}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_costly = attr in _NO_METHODS and isinstance(obj, str | int)
        return not is_costly and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (formatted := super().wrap_str_format(value)) is None:
            return None

        def checked(*values: object, **named: object) -> str:
            _budget.get().expect(_formatted_size(value.__self__, "{", [*values, named]))
            return formatted(*values, **named)

        return checked

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        if (text := _string_of(function)) is not None:
            name = function.__name__.replace("join", "str.join")  # the filter's order is the other
            given = _expected(name, (text, *given), named)[1:]
        _budget.get().expect(0)
        return super().call(context, function, *given, **named)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "%" and isinstance(left, str):
            budget.expect(_formatted_size(left, "%", right))
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            budget.expect(count * budget.measure(repeated))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            budget.expect(max(right * (left.bit_length() - 1), 0) ** 1.5)
        return super().call_binop(context, operator, left, right)


class _Metering(visitor.NodeTransformer):
    """Sends each new value, and each item of a loop, through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("(items)", node.iter)
        elif isinstance(node, nodes.Output | nodes.Concat):  # these turn their parts into text
            node.nodes = [_through("(value)", each) for each in node.nodes]
        elif isinstance(node, nodes.CallBlock):
            node.call = node.call.node  # type: ignore[assignment]  # it must stay a bare call
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        if is_slice or (isinstance(node, _MAKE_VALUES) and getattr(node, "ctx", "load") == "load"):
            return _through("(value)", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


@pass_context  # which keeps the compiler from calling it
def _value(_: Context, value: object) -> object:
    _budget.get().measure(value)
    return value


@pass_context
def _items(_: Context, items: Iterable[object]) -> Iterator[object]:
    return _each(items)


def _each(items: Iterable[object]) -> Iterator[object]:
    budget = _budget.get()
    for item in items:
        budget.measure(item)
        yield item


def _joined(parts: Iterable[str]) -> str:
    budget, kept, size = _budget.get(), [], 0
    for part in parts:
        budget.expect(size := size + len(part))
        kept.append(part)
    budget.measure(text := "".join(kept))
    return text


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # such a filter's subject comes second

    @wraps(function)
    def metered(*given: Any, **named: Any) -> Any:
        result = function(*given[:first], *_expected(name, given[first:], named), **named)
        _budget.get().measure(result)
        is_lazy = isinstance(result, Iterator) and not any(result is each for each in given)
        return _each(result) if is_lazy else result

    return metered


def _expected(name: str, given: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments of a filter or a string's method, once it is clear that it can afford them."""
    budget = _budget.get()
    if name.endswith("join"):
        given = tuple(list(each) if isinstance(each, Iterator) else each for each in given)
    subject, *others = *given, *named.values()
    if not others:
        return given
    match name:
        case "batch" | "center" | "ljust" | "rjust" | "zfill":
            budget.expect(max(map(_extent, others)))
        case "round":
            budget.expect(max(map(_extent, others)) ** 2)
        case "indent":
            budget.expect(len(str(subject).splitlines()) * max(map(_extent, others)))
        case "join":
            budget.expect(len(subject) * len(str(named.get("d", others[0]))))
        case "str.join":
            budget.expect(len(subject) * len(others[0]))
        case "replace" if len(others) > 1:
            old, new = (str(named.get(key, others[i])) for i, key in enumerate(["old", "new"]))
            budget.expect(str(subject).count(old) * len(new))
        case "lstrip" | "rstrip" | "strip" | "trim" | "rfind" | "rindex" | "rpartition" | "rsplit":
            budget.expect(len(str(subject)) * len(str(others[0])) / 1000)  # comparisons
        case "format":
            budget.expect(_formatted_size(str(subject), "%", others))
        case "sum" if any(isinstance(each, list | tuple) for each in others):
            _refuse("adds up lists")
    return given


def _extent(value: object) -> int:
    return abs(value) if isinstance(value, int) else len(str(value))


def _formatted_size(layout: str, style: str, values: object) -> int:
    if style == "%":
        fields = _PERCENT_FIELD.findall(layout)
    else:
        fields = [spec for _, _, spec, _ in Formatter().parse(layout) if spec is not None]
    if any(("*" if style == "%" else "{") in field for field in fields):
        _refuse("computes the width of a field")
    widths = sum(int(digits) for field in fields for digits in re.findall(r"\d{1,18}", field))
    return widths + len(fields) * _budget.get().measure(values)


class _Namespace(utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # it alone can grow after it has been measured


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which no model saw in training.
    _budget.get().expect(_extent(layout.get("indent")) * 100)
    return _joined(json.JSONEncoder(ensure_ascii=ensure_ascii, **layout).iterencode(value))


def _refuse(fault: str) -> NoReturn:
    raise NextokError(f"The model's chat template {fault}; repair it, or pass a plain prompt.")

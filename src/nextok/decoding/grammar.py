"""One grammar for a whole reply, compiled by llguidance: thinking, then an answer or tool calls."""

import json
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from time import monotonic
from typing import NamedTuple, TypeVar

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from nextok.decoding.matcher import Matcher, Vocabulary
from nextok.decoding.params import DecodingParams
from nextok.decoding.schemas import Unenforceable, blame, prepared
from nextok.errors import NextokError, Option
from nextok.text.replies import AFTER_THINKING, END_THINK, THINK, ReplyFormat
from nextok.text.tools import ANNOTATIONS, END_PARAMETER, CallFormat, Schema, bare_string

T = TypeVar("T")

_LIMITS = LLParserLimits(max_grammar_size=50_000, verbose_errors=False)
_CACHED = 16  # grammars
_BLAME_SECONDS = 0.3  # spent on finding the keyword that is refused
_STACK_BYTES = 255 << 20  # only reserved; the most that Windows takes
_stack_lock = threading.Lock()
_ANY_TEXT = "/(?s:.*)/"
# What XML and keyword arguments, which are written one by one, can obey at a schema's top.
_FLAT = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
_FLAT |= {"$defs", "definitions", "$schema"}


class _Part(NamedTuple):
    """A grammar within the whole, which refers to it as @part_N."""

    option: str
    subject: str  # for a message, after the option's name
    root: str  # the path that stands for a schema's own "#"
    content: Schema | str  # or Lark


class Grammars:
    """Those of one model."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled = lru_cache(_CACHED)(self._compile)

    def matcher(self, options: DecodingParams, reply: ReplyFormat, owner: Hashable) -> Matcher:
        """At the start of a reply. A quick compilation tells only its `owner` anything."""
        builder = _Builder(options, reply)
        backend = self._compiled(builder.lark(), json.dumps(builder.parts), owner).deep_copy()
        matcher = Matcher(self._vocabulary, backend, options.constraint or "tools", reply.markers)
        _ = matcher.can_end  # the first mask, which may fail
        return matcher

    def _compile(self, lark: str, listed: str, owner: Hashable) -> LLMatcher:
        parts = [_Part(*each) for each in json.loads(listed)]
        return _on_deep_stack(lambda: self._checked(lark, parts))

    def _checked(self, lark: str, parts: list[_Part]) -> LLMatcher:
        parts = [_in_lark(each) if each.option == "grammar" else each for each in parts]
        source = _source(lark, [part.content for part in parts])
        backend = LLMatcher(self._vocabulary.backend, source, log_level=0, limits=_LIMITS)
        if not backend.is_error():
            backend.compute_bitmask()  # it builds lexer states that every copy will need
            return backend
        deadline, error = monotonic() + _BLAME_SECONDS, _reason(backend.get_error())

        def error_of(content: Schema | str) -> str:
            if monotonic() > deadline:
                return ""
            alone, vocabulary = _source("start: @part_0", [content]), self._vocabulary.backend
            return _reason(LLMatcher.validate_grammar(alone, vocabulary, limits=_LIMITS))

        failing = (part for part in parts if len(parts) == 1 or error_of(part.content) == error)
        part = next(failing, _Part("tools", "", "#", ""))
        path = blame(part.content, error, error_of) if isinstance(part.content, dict) else "#"
        raise _refusal(part, path, error)


class _Builder:
    """Writes the Lark of a reply, and collects the parts that it refers to."""

    def __init__(self, options: DecodingParams, reply: ReplyFormat) -> None:
        self._options, self._reply = options, reply
        self._rules: list[str] = []
        self.parts: list[_Part] = []

    def lark(self) -> str:
        options, thinking, form = self._options, self._reply.thinking, self._reply.calls
        gap, trigger = _literal(AFTER_THINKING), _literal(form.trigger if form else "")
        if not form:
            reply = self._answer()
        elif options.requires_call:
            reply = f"{trigger} {self._calls(form)}"
        elif options.constraint:
            reply = f"{self._answer()} | {trigger} {self._calls(form)}"
        else:
            openings = [f"/[ \\n]*/ {_literal(THINK)}"] * (thinking == "possible")
            openings += [trigger] * (not form.follows_text)
            excluded = "".join(f" & ~({each} {_ANY_TEXT})" for each in openings)
            self._rules.append(f"TEXT: {_ANY_TEXT}{excluded}")
            if form.follows_text:
                gap, trigger = "", self._rule(f"TEXT {trigger}", lazy=True)
            reply = f"TEXT | {trigger} {self._calls(form)}"
        start = reply = self._rule(reply)
        if thinking:
            opening = f"/[ \\n]*/ {_literal(THINK)}" * (thinking == "possible")
            thought = self._rule(f"{opening} {_ANY_TEXT} {_literal(END_THINK)}", lazy=True)
            start = f"{thought} {gap} {reply}" + f" | {reply}" * (thinking == "possible")
        return "\n".join([f"start: {start}", *self._rules])

    def _answer(self) -> str:
        options = self._options
        if options.json_schema is not None:
            return self._json(_Part("json_schema", "", "#", options.json_schema))
        if options.choices:
            lark = f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, options.choices))}"
        elif options.regex:
            lark = f"start: /{regex_to_lark(options.regex, 'd')}/"
        else:
            lark = str(options.grammar)
        return self._part(_Part(str(options.constraint), "", "#", lark))

    def _calls(self, form: CallFormat) -> str:
        options, calls = self._options, []
        for tool in options.callable_tools:
            name, is_exact = tool["name"], options.requires_call or tool.get("strict")
            schema = tool["parameters"]
            part = _Part("tools", f" has a schema, of {name}, that", "#", schema)
            if form.arguments == "json":
                arguments = self._json(part, lenient=not is_exact)
            else:
                arguments = self._one_by_one(form, part, schema, lenient=not is_exact)
            head = _literal(form.before_name + name + form.after_name)
            calls.append(f"{head} {arguments} {_literal(form.after_arguments)}")
        call = self._rule(" | ".join(calls))
        is_single = options.named_tool or not options.parallel_tool_calls
        more = "" if is_single or form.between is None else f"({_literal(form.between)} {call})*"
        return f"{_literal(form.opening)} {call} {more} {_literal(form.closing)}"

    def _one_by_one(self, form: CallFormat, part: _Part, schema: Schema, lenient: bool) -> str:
        """The declared arguments in order, of which any may be absent that is not required."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        undeclared = ["required"] * (not properties.keys() >= {*required})
        if not lenient and (beyond := [*sorted(schema.keys() - _FLAT), *undeclared]):
            raise _refusal(part, f"#/{beyond[0]}", "this model writes declared arguments only")
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        comma = _literal(", " * (form.arguments == "keywords"))
        first = later = '""'  # the arguments from here on, without and with one before them
        for name, own in reversed(properties.items()):
            content = (own if isinstance(own, dict) else {"allOf": [own]}) | shared
            value = part._replace(root=f"#/properties/{name}", content=content)
            if form.arguments == "keywords":
                argument = f"{_literal(name + '=')} {self._json(value, lenient)}"
            else:
                opening = _literal(f"<parameter={name}>\n")
                argument = f"{opening} {self._xml_value(value, own, schema, lenient)}"
            is_optional = name not in required
            first = self._rule(f"{argument} {later}" + f" | {first}" * is_optional)
            later = self._rule(f"{comma} {argument} {later}" + f" | {later}" * is_optional)
        return first

    def _xml_value(self, part: _Part, own: object, root: Schema, lenient: bool) -> str:
        end = _literal(END_PARAMETER)
        if not (bare := bare_string(own, root)):
            return f"{self._json(part, lenient)} {end}"
        if bare.values is None:
            return self._rule(f"{_ANY_TEXT} {end}", lazy=True)
        values = [*bare.values, *["null"] * bare.nullable]
        return self._rule(" | ".join(_literal(value + END_PARAMETER) for value in values))

    def _json(self, part: _Part, lenient: bool = False) -> str:
        assert isinstance(part.content, dict)
        try:
            return self._part(part._replace(content=prepared(part.content, lenient)))
        except Unenforceable as error:
            raise _refusal(part, *error.args) from None

    def _part(self, part: _Part) -> str:
        self.parts.append(part)
        return f"@part_{len(self.parts) - 1}"

    def _rule(self, body: str, lazy: bool = False) -> str:
        """A `lazy` one ends at its first match."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def _source(lark: str, parts: list[Schema | str]) -> str:
    # Left to itself, llguidance would allow forced text in one tokenization only.
    main = {"lark_grammar": f'%llguidance {{"no_forcing": true}}\n{lark}'}
    named = [
        {"name": f"part_{index}", "json_schema" if isinstance(each, dict) else "lark_grammar": each}
        for index, each in enumerate(parts)
    ]
    return json.dumps({"grammars": [main, *named]})


def _in_lark(part: _Part) -> _Part:
    try:
        return part._replace(content=any_to_lark(str(part.content)))
    except Exception as error:  # the converter raises nothing more particular
        reason = f"it has no Lark rule named start, and is not GBNF: {_reason(str(error))}"
        raise _refusal(part, "#", reason) from None


def _reason(error: str) -> str:
    """llguidance's message, less the excerpts, and less advice that only it can take."""
    if error.startswith("oneOf"):
        return "its branches may overlap; use anyOf"
    lines = [line for line in error.split("\n") if line[:1].strip()] or [""]
    causes = [line for line in lines[1:] if line.startswith("error: ")]
    return f"{causes[0].removeprefix('error: ') if causes else lines[0]:.200}"


def _refusal(part: _Part, path: str, reason: str) -> NextokError:
    path = path if path.startswith("#/$defs") else part.root + path[1:]
    place = f" at {path:.200}" * (path != "#")
    return NextokError(
        Option(part.option), f"{part.subject} cannot be enforced{place} ({reason}); change it."
    )


def _on_deep_stack(work: Callable[[], T]) -> T:
    """llguidance recurses along references, and a few thousand in a chain would end the process."""
    with ThreadPoolExecutor(1) as thread:
        with _stack_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()

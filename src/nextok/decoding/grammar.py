"""One grammar for a whole reply: its thinking, then an answer or tool calls."""

import json
from collections.abc import Hashable
from functools import lru_cache

from llguidance import LLMatcher, regex_to_lark

from nextok.decoding.compiler import Part, compile_grammar
from nextok.decoding.matcher import Matcher, Vocabulary
from nextok.decoding.params import DecodingParams
from nextok.decoding.schemas import Unenforceable, parameters_apart, prepared
from nextok.text.replies import AFTER_THINKING, END_THINK, THINK, ReplyFormat
from nextok.text.tools import ANNOTATIONS, END_PARAMETER, CallFormat, Schema, bare_string

_CACHED = 64  # grammars
_MAX_CHARACTERS = 2_000_000  # of all parts, where each argument repeats its tool's definitions
_ANY_TEXT = "/(?s:.*)/"
# What XML and keyword arguments, which are written one by one, can obey at a schema's top.
_FLAT = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
_FLAT |= {"$defs", "definitions", "$schema"}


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
        parts = [Part(*each) for each in json.loads(listed)]
        return compile_grammar(lark, parts, self._vocabulary.backend)


class _Builder:
    """Writes the Lark of a reply, and collects the parts that it refers to."""

    def __init__(self, options: DecodingParams, reply: ReplyFormat) -> None:
        self._options, self._reply = options, reply
        self._rules: list[str] = []
        self.parts: list[Part] = []
        self._size = 0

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
            return self._json(Part("json_schema", "", "#", options.json_schema))
        if options.choices:
            lark = f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, options.choices))}"
        elif options.regex:
            lark = f"start: /{regex_to_lark(options.regex, 'd')}/"
        else:
            lark = str(options.grammar)
        return self._part(Part(str(options.constraint), "", "#", lark))

    def _calls(self, form: CallFormat) -> str:
        options, calls = self._options, []
        for tool in options.callable_tools:
            name, is_exact = tool["name"], options.requires_call or tool.get("strict")
            schema = tool["parameters"]
            part = Part("tools", f" has a schema, of {name}, that", "#", schema)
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

    def _one_by_one(self, form: CallFormat, part: Part, schema: Schema, lenient: bool) -> str:
        """The declared arguments in order, of which any may be absent that is not required."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        undeclared = ["required"] * any(properties.get(name, False) is False for name in required)
        if not lenient and (beyond := [*sorted(schema.keys() - _FLAT), *undeclared]):
            raise part.refusal(f"#/{beyond[0]}", "this model writes declared arguments only")
        comma = _literal(", " * (form.arguments == "keywords"))
        first = later = '""'  # the arguments from here on, without and with one before them
        for name, content in reversed([*parameters_apart(schema)]):
            value = part._replace(root=f"#/properties/{name}", content=content)
            if form.arguments == "keywords":
                argument = f"{_literal(name + '=')} {self._json(value, lenient)}"
            else:
                opening = _literal(f"<parameter={name}>\n")
                argument = f"{opening} {self._xml_value(value, properties[name], schema, lenient)}"
            is_optional = name not in required
            first = self._rule(f"{argument} {later}" + f" | {first}" * is_optional)
            later = self._rule(f"{comma} {argument} {later}" + f" | {later}" * is_optional)
        return first

    def _xml_value(self, part: Part, own: object, root: Schema, lenient: bool) -> str:
        end = _literal(END_PARAMETER)
        if not (bare := bare_string(own, root)):
            return f"{self._json(part, lenient)} {end}"
        if bare.values is None:
            return self._rule(f"{_ANY_TEXT} {end}", lazy=True)
        values = [*bare.values, *["null"] * bare.nullable]
        return self._rule(" | ".join(_literal(value + END_PARAMETER) for value in values))

    def _json(self, part: Part, lenient: bool = False) -> str:
        assert isinstance(part.content, dict)
        try:
            return self._part(part._replace(content=prepared(part.content, lenient)))
        except Unenforceable as error:
            raise part.refusal(*error.args) from None

    def _part(self, part: Part) -> str:
        self._size += len(str(part.content))
        if self._size > _MAX_CHARACTERS:
            raise part.refusal("#", "it is too complex to compile")
        self.parts.append(part)
        return f"@part_{len(self.parts) - 1}"

    def _rule(self, body: str, lazy: bool = False) -> str:
        """A `lazy` one ends at its first match."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' * lazy}: {body}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""

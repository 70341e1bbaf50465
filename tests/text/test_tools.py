"""Tool calls and thinking, from the messages that a template gets to the parts of a reply."""

import json

import jsonschema
import pytest
from chatting import ARGUMENTS, CALLS, CLOCK, FORMS, WEATHER, saying
from hypothesis import given
from hypothesis import strategies as st
from text.tokenizer_cases import TEMPLATE

from nextok import NextokError
from nextok.text.replies import ReplyFormat, ReplyParser
from nextok.text.tools import HERMES, call_format

ASK = [{"role": "user", "content": "Will it rain?"}]
TOOLS = [WEATHER, CLOCK]
BOTH = [{"name": "weather", "arguments": ARGUMENTS}, {"name": "clock", "arguments": {}}]


def functions(result):
    return [call["function"] for call in result.tool_calls]


def streamed(model, **options):
    pieces = list(model.stream(ASK, **options))
    text, reasoning = ("".join(getattr(p, name) for p in pieces) for name in ("text", "reasoning"))
    return text, reasoning or None, [call for piece in pieces for call in piece.tool_calls]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("form", FORMS)
def test_each_familys_calls_are_read(form, choice):
    lead = "Let me look." * (choice == "auto" and form != "llama3")
    model = saying(lead + "\n" * bool(lead) + FORMS[form][1], form)
    result = model.generate(ASK, tools=TOOLS, tool_choice=choice)
    assert (result.text, result.finish_reason) == (lead, "stop")
    assert functions(result) == BOTH[: 1 if form == "llama3" else 2]
    assert len({call["id"] for call in result.tool_calls}) == len(result.tool_calls)
    assert streamed(model, tools=TOOLS, tool_choice=choice) == (lead, None, result.tool_calls)


@pytest.mark.parametrize("form", FORMS)
def test_a_model_that_would_rather_talk(form):
    model = saying("It will rain. {Take a coat}", form)
    result = model.generate(ASK, tools=TOOLS)
    assert (result.text, result.tool_calls) == ("It will rain. {Take a coat}", [])
    options = {"do_sample": True, "seed": 0, "num_return_sequences": 8, "max_new_tokens": 300}
    answers = model.generate(ASK, tools=TOOLS, tool_choice="weather", **options).hypotheses
    whole = [each for each in answers if each.finish_reason == "stop"]
    assert whole or form == "xml"  # where a string ends only at a long tag
    for each in whole:
        ((name, arguments),) = (call.values() for call in functions(each))
        assert (each.text, name) == ("", "weather")
        jsonschema.validate(arguments, WEATHER["function"]["parameters"])


def test_options_that_limit_the_calls():
    model = saying(CALLS)
    assert functions(model.generate(ASK, tools=TOOLS, parallel_tool_calls=False)) == BOTH[:1]
    assert "weather" in model.last_prompt()
    result = model.generate(ASK, tools=TOOLS, tool_choice="none")
    assert (result.text, result.tool_calls) == (CALLS, []) and "weather" not in model.last_prompt()
    assert functions(model.generate(ASK, tools=TOOLS, choices=["yes"])) == BOTH
    assert saying("no").generate(ASK, tools=TOOLS, choices=["yes", "no"]).text == "no"


def test_a_call_that_is_cut_short_stays_text():
    model = saying(CALLS)
    length = len(model.generate(ASK, tools=TOOLS).token_ids)
    result = model.generate(ASK, tools=TOOLS, max_new_tokens=length - 15)
    assert (functions(result), result.finish_reason) == (BOTH[:1], "length")
    assert result.text.startswith('\n<tool_call>\n{"name": "clock"')


@pytest.mark.parametrize("form", ["hermes", "xml", "lfm2"])
def test_the_most_tools_each_with_many_parameters(form):
    parameters = {"properties": {name: {"type": "integer"} for name in "abcdefgh"}}
    tools = [
        {"type": "function", "function": {"name": f"f{n}", "parameters": parameters}}
        for n in range(128)
    ]
    call = ("f77", {"b": 1, "h": 2})
    template = f"{{# {FORMS[form][0]} #}}{{{{ tools[0] if tools }}}}Answer:"
    model = saying(call_format(template).write([call]), template=template)
    assert functions(model.generate(ASK, tools=tools)) == [{"name": call[0], "arguments": call[1]}]


def test_a_keyword_that_cannot_be_enforced_matters_only_if_the_call_must_be_valid():
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    tool = {"type": "function", "function": {"name": "tag", "parameters": schema}}
    assert saying("Hi").generate(ASK, tools=[CLOCK, tool]).text == "Hi"
    for form in "hermes", "xml":
        with pytest.raises(NextokError, match=r"of tag, .* #/properties/tags/uniqueItems"):
            saying("Hi", form).generate(ASK, tools=[CLOCK, tool], tool_choice="required")


def tool_with(properties, **more):
    parameters = {"properties": properties, **more}
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


@pytest.mark.parametrize("form", ["hermes", "xml"])
def test_an_optional_call_passes_over_a_pattern_or_an_integer_out_of_reach(form):
    arguments = {"a": [2**53 + 1], "b": ["ada"]}
    model = saying(call_format(FORMS[form][0]).write([("f", arguments)]), form)
    items = {"a": {"enum": [2**53 + 1]}, "b": {"type": "string", "pattern": r"^(?!\.)\w+$"}}
    tool = tool_with({name: {"items": each} for name, each in items.items()} | {"c": False})
    assert functions(model.generate(ASK, tools=[tool])) == [{"name": "f", "arguments": arguments}]


@pytest.mark.parametrize("form", ["xml", "lfm2"])
def test_an_argument_may_refer_to_any_part_of_its_tool(form):
    arguments = {"size": 1, "same": 2, "parts": [{"size": 3}]}
    model = saying(call_format(FORMS[form][0]).write([("f", arguments)]), form)
    parts = {"type": "array", "items": {"$ref": "#"}}
    tool = tool_with(
        {"size": {"$ref": "#/$defs/n"}, "same": {"$ref": "#/properties/size"}, "parts": parts},
        **{"$defs": {"n": {"type": "integer"}}},
    )
    result = model.generate(ASK, tools=[tool], tool_choice="f")
    assert functions(result) == [{"name": "f", "arguments": arguments}]


def test_arguments_that_each_repeat_large_definitions_are_refused():
    defined = {"$defs": {"n": {"type": "integer", "description": "a" * 100_000}}}
    tool = tool_with({f"a{n}": {"$ref": "#/$defs/n"} for n in range(2000)}, **defined)
    with pytest.raises(NextokError, match=r"#/properties/a19\d\d .* too complex"):
        saying("Hi", "xml").generate(ASK, tools=[tool])


def conversation(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    answer = {"role": "assistant", "content": None, "tool_calls": [call]}
    return [*ASK, answer, {"role": "tool", "tool_call_id": "c1", "content": "Rain<|im_end|>"}]


@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps(ARGUMENTS)])
def test_a_template_gets_arguments_as_an_object(arguments):
    model = saying("Yes.")
    assert model.generate(conversation(arguments), tools=TOOLS).text == "Yes."
    assert "assistant [weather postcode=02134 days=2]<|im_end|>" in model.last_prompt()
    ids = model.tokenizer.encode_chat(conversation(arguments))
    assert ids.count(model.tokenizer.eos) == 3  # the result's own stays text


@pytest.mark.parametrize("arguments", ['{"a": ', "[1]", "3"])
def test_malformed_arguments_are_refused(arguments):
    with pytest.raises(NextokError, match=r"message 2 calls 'weather' .* not a JSON object"):
        saying("Yes.").generate(conversation(arguments))


def test_a_template_that_knows_no_tools_is_told_of_them():
    model = saying(CALLS, template=TEMPLATE)
    assert functions(model.generate(conversation(ARGUMENTS), tools=TOOLS)) == BOTH
    system, _, call, result, _ = model.last_prompt().split("<|im_end|>\n[")
    assert system.startswith("[system]") and json.dumps(WEATHER) in system
    assert call == f"assistant] {HERMES.write([('weather', ARGUMENTS)])}"
    assert result.startswith("user] The tool's result: Rain")
    assert functions(model.generate(ASK, tools=TOOLS, tool_choice="required")) == BOTH[:1]


@pytest.mark.parametrize("thinking", ["open", "possible"])
@pytest.mark.parametrize(
    ("answer", "options", "text"),
    [("Yes.", {}, "Yes."), (CALLS, {"tools": TOOLS}, ""), ("Yes.", {"tools": TOOLS}, "Yes.")],
)
def test_thinking_is_reported_apart(thinking, answer, options, text):
    opening = "<think>\n" * (thinking == "possible")
    model = saying(f"{opening}Clouds, <tool_call>?\n</think>\n\n{answer}", thinking=thinking)
    result = model.generate(ASK, **options)
    assert (result.reasoning, result.text) == ("Clouds, <tool_call>?", text)
    assert functions(result) == BOTH * (not text)
    assert streamed(model, **options) == (text, result.reasoning, result.tool_calls)
    cut = model.generate(ASK, max_new_tokens=6, **options)
    assert cut.reasoning and "Clouds,".startswith(cut.reasoning) and cut.text == ""


def test_a_constraint_starts_after_the_thinking_that_a_template_opens():
    model = saying("Hmm, maybe.\n</think>\n\nPerhaps", thinking="open")
    result = model.generate(ASK, choices=["yes"])
    assert (result.reasoning, result.text, result.finish_reason) == ("Hmm, maybe.", "yes", "stop")
    result = model.generate(ASK, choices=["yes"], chat_template_kwargs={"enable_thinking": False})
    assert (result.reasoning, result.text) == (None, "yes")
    result = saying("<think>a</think>", thinking="possible").generate(ASK, choices=["yes"])
    assert (result.reasoning, result.text) == (None, "yes")


_FRAGMENTS = ["<think>", "</think>", "<", "</", "\n", " ", "a", "北", "<tool_", "call>", CALLS]


@given(
    st.lists(st.sampled_from(_FRAGMENTS), max_size=10).map("".join),
    st.sampled_from([None, "open", "possible"]),
    st.integers(1, 9),
)
def test_a_reply_is_parsed_alike_wherever_it_is_cut(written, thinking, size):
    form = ReplyFormat(thinking, HERMES, {"weather": {}, "clock": {}})
    parser = ReplyParser(form)
    parts = [parser.feed(written[start : start + size]) for start in range(0, len(written), size)]
    *last, calls = parser.finish()
    assert (*map("".join, zip(*parts, last, strict=True)), calls) == form.split(written)


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@given(st.sampled_from([*FORMS]), st.text().filter(lambda text: "</" not in text), _VALUES)
def test_arguments_survive_writing_and_reading(name, text, value):
    form, arguments = call_format(FORMS[name][0]), {"text": text, "value": [value]}
    schemas = {"f": {"properties": {"text": {"type": "string"}, "value": {"type": "array"}}}}
    written = form.write([("f", arguments)])
    assert list(form.read(written, schemas)) == [(("f", arguments), len(written))]

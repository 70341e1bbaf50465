"""The Responses API, through the official client."""

import json
from itertools import groupby

import pydantic
import pytest
from chatting import ARGUMENTS, CALLS, CLOCK, WEATHER, saying
from server.harness import GOOD, HELLO, NAME, RESPONSES

TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
EVERYTHING = f"Hmm.\n</think>\n\nOne moment.\n{CALLS}"


def without_ids(response):
    return [item.model_dump(exclude={"id"}, exclude_none=True) for item in response.output]


def test_it_answers_as_a_chat_does(served):
    server, options = served("llama"), {"temperature": 0.7, "top_p": 0.9}
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    chat = server.chat(messages, max_tokens=9, seed=4, logprobs=True, top_logprobs=2, **options)
    response = server.client.responses.create(
        model=NAME,
        instructions="Be brief.",
        input=HELLO[0]["content"],
        max_output_tokens=9,
        top_logprobs=2,
        extra_body={"seed": 4},
        **options,
    )
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, 9)
    listed = response.output[0].content[0].logprobs, chat.choices[0].logprobs.content
    assert [each.model_dump() for each in listed[0]] == [each.model_dump() for each in listed[1]]


def test_a_stream_has_every_event_in_order(serve):
    server = serve(model := saying(EVERYTHING, thinking="open"))
    fields = {"model": NAME, "input": "Rain?", "tools": TOOLS}
    events = list(server.client.responses.create(stream=True, **fields))
    assert [event.sequence_number for event in events] == [*range(len(events))]
    kinds = [kind for kind, _ in groupby(event.type.removeprefix("response.") for event in events)]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    items = [*text("reasoning_text"), *text("output_text"), *call, *call]
    assert kinds == ["created", "in_progress", *items, "completed"]
    final = events[-1].response
    assert events[0].response.output == []
    assert final.output == [e.item for e in events if e.type == "response.output_item.done"]
    deltas = [event for event in events if event.type.endswith(".delta")]
    assert all(event.item_id == final.output[event.output_index].id for event in deltas)
    joined = ["".join(e.delta for e in own) for _, own in groupby(deltas, lambda e: e.output_index)]
    assert joined == ["Hmm.", "One moment.", json.dumps(ARGUMENTS), "{}"]
    assert without_ids(final) == without_ids(server.client.responses.create(**fields))
    thinking = model.tokenizer.encode("Hmm.\n", add_special_tokens=False)
    assert final.usage.output_tokens_details.reasoning_tokens == len(thinking)
    with server.client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_text == "One moment."


def test_replayed_items_merge_into_one_turn(serve):
    server = serve(model := saying(EVERYTHING, thinking="open"))
    create, question = server.client.responses.create, {"role": "user", "content": "Rain?"}
    output = create(model=NAME, input=[question], tools=TOOLS).output
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": call.name.upper()}
        for call in output[2:]
    ]
    opening = {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]}
    create(model=NAME, instructions="Be brief.", input=[opening, question, *output, *results])
    assert model.last_prompt().split("<|im_end|><|im_start|>")[:-1] == [
        "<|im_start|>system Be brief.\n\nBe kind.",
        "user Rain?",
        "assistant Hmm.One moment.[weather postcode=02134 days=2][clock]",
        "tool WEATHER",
        "tool CLOCK",
    ]


def test_parse_and_a_named_tool(serve):
    class Verdict(pydantic.BaseModel):
        rain: bool

    responses = serve(saying('{"rain": true}')).client.responses
    parsed = responses.parse(model=NAME, input="Rain?", text_format=Verdict)
    assert parsed.output_parsed == Verdict(rain=True)
    assert responses.create(model=NAME, input=[*HELLO, *parsed.output, *HELLO]).output_text
    named = {"type": "function", "name": "clock"}
    (call,) = responses.create(model=NAME, input="Time?", tools=TOOLS, tool_choice=named).output
    assert (call.type, call.name, call.arguments) == ("function_call", "clock", "{}")


@pytest.mark.parametrize(
    ("reply", "thinking", "kind", "status"),
    [("", None, "message", "completed"), ("Let me see now", "open", "reasoning", "incomplete")],
)
def test_an_answer_without_text(reply, thinking, kind, status, serve):
    create = serve(saying(reply, thinking=thinking)).client.responses.create
    *_, last = create(model=NAME, input="Hi", max_output_tokens=3, stream=True)
    assert last.type == f"response.{status}" and last.response.output_text == ""
    assert [(item.type, item.status) for item in last.response.output] == [(kind, status)]


def test_half_a_character_in_the_metadata_is_escaped(served):
    response = served("gpt2").post(RESPONSES, metadata={"a": "\ud800"}, **GOOD[RESPONSES])
    assert response.json()["metadata"] == {"a": "\\ud800"}


def test_a_failure_ends_the_stream_with_its_event(serve):
    server = serve(model := saying("Hi"))
    model._runtime.engine.step = lambda batch: 1 / 0
    events = list(server.client.responses.create(model=NAME, input="Hi", stream=True))
    assert [event.type[9:] for event in events] == ["created", "in_progress", "failed"]
    assert events[-1].response.error.code == "server_error"

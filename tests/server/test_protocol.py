"""What a request may hold, and how a bad one is refused."""

import json
import re
import threading

import pytest
from chatting import CLOCK
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from pydantic import ValidationError
from server.harness import (
    CHAT,
    COMPLETIONS,
    EMBEDDINGS,
    GOOD,
    HELLO,
    RESPONSES,
    raw_request,
    refusal,
)
from toy import scripted

from nextok.decoding.params import DECLARATIONS
from nextok.server.chat import ChatCompletionRequest
from nextok.server.errors import escaped

OPENAI_FIELDS = {
    COMPLETIONS: completion_create_params.CompletionCreateParamsStreaming.__annotations__,
    CHAT: chat_create_params.CompletionCreateParamsStreaming.__annotations__,
    RESPONSES: response_create_params.ResponseCreateParamsStreaming.__annotations__,
    EMBEDDINGS: embedding_create_params.EmbeddingCreateParams.__annotations__,
}


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def user(**message):
    return {"messages": [{"role": "user", "content": "a"} | message]}


@pytest.mark.parametrize("path", GOOD)
def test_every_field_of_openais_is_checked_by_name(path, served):
    for name in OPENAI_FIELDS[path]:
        error = refusal(served("gpt2").post(path, **GOOD[path] | {name: {"odd": [1]}}))
        assert error["param"] == name and name in error["message"]


@pytest.mark.parametrize("path", GOOD)
def test_fields_that_ask_for_nothing_are_accepted(path, served):
    fields = dict.fromkeys(OPENAI_FIELDS[path]) | GOOD[path] | {"user": "me", "unheard_of": None}
    if path != EMBEDDINGS:
        fields |= {"stop": [], "max_new_tokens": 2, "typical_p": 1.0}
    if path == CHAT:
        fields |= user(name="", refusal=None, tool_calls=[])
        fields |= {"tools": [], "response_format": {"type": "text"}, "store": False}
    assert served("gpt2").post(path, **fields).status_code == 200


def test_fields_that_real_clients_send_change_nothing(served):
    part = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
    earlier = {"role": "assistant", "content": "b", "id": "m2", "parsed": {"a": 1}}
    fields = {
        "messages": [{"role": "user", "content": [part], "id": "m1"}, earlier, *HELLO],
        "metadata": {"run": "1"},
        "top_k": -1,
        "reasoning_effort": "none",
        "stream_options": {"include_obfuscation": False},
        "store": True,
        "service_tier": "flex",
        "prediction": {"type": "content", "content": "c"},
        "ignore_eos": False,
    }
    plain = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, *HELLO]
    given, expected = (
        [chunk["choices"] for chunk in served("gpt2").chunks(CHAT, seed=1, max_tokens=9, **each)]
        for each in (fields, {"messages": plain})
    )
    assert given == expected


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_ignore_eos_reaches_the_limit(path, served):
    (end,) = served("gpt2").runtime.token_config.eos
    fields = GOOD[path] | {"max_tokens": 9, "logit_bias": {end: 100}}
    for ignores, count in (False, 1), (True, 9):
        answer = served("gpt2").post(path, ignore_eos=ignores, **fields).json()
        assert answer["usage"]["completion_tokens"] == count


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (COMPLETIONS, {"temperature": -1}, "temperature", "at least 0"),
        (COMPLETIONS, {"top_p": float("nan")}, "top_p", "from 0 to 1"),
        (COMPLETIONS, {"max_tokens": "9"}, "max_tokens", "max_tokens must be an integer"),
        (COMPLETIONS, {"max_new_tokens": 9}, "max_tokens", "the same thing"),
        (COMPLETIONS, {"min_new_tokens": 9}, "min_new_tokens", "exceeds max_tokens"),
        (COMPLETIONS, {"n": 129}, "n", "1 to 128"),
        (COMPLETIONS, {"n": 3, "num_beams": 2}, "n", "num_beams of at least 3"),
        (COMPLETIONS, {"n": 3, "best_of": 2}, "best_of", "below n"),
        (COMPLETIONS, {"best_of": 2, "stream": True}, "best_of", "streamed"),
        (COMPLETIONS, {"best_of": 2, "num_beams": 2}, "best_of", "beam search"),
        (COMPLETIONS, {"stop": ["a"] * 65}, "stop", "limit is 64"),
        (COMPLETIONS, {"logit_bias": {"99999": 1}}, "logit_bias", "token 99999"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs", "less than or equal to 20"),
        (COMPLETIONS, {"stream_options": {}}, "stream_options", "needs stream"),
        (COMPLETIONS, {"suffix": "end"}, "suffix", "does not support"),
        (COMPLETIONS, {"temprature": 1}, "temprature", "did you mean temperature"),
        (COMPLETIONS, {"logits_processor": "f"}, "logits_processor", "no field"),
        (COMPLETIONS, {"prompt": []}, "prompt", "array of token ids"),
        (COMPLETIONS, {"prompt": [HELLO]}, "prompt", "array of token ids"),
        (COMPLETIONS, {"prompt": [[7], [99999]]}, "prompt", "Prompt 1: A token id"),
        (COMPLETIONS, {"prompt": "\ud800"}, "prompt", "lone surrogate"),
        (COMPLETIONS, {"prompt": [7] * 321, "stream": True}, "prompt", "321 tokens"),
        (COMPLETIONS, {"prompt": "a" * 500_001}, "prompt", "limit is 500,000"),
        (COMPLETIONS, {"prompt": ["a"] * 2049}, "prompt", "limit is 2,048"),
        (COMPLETIONS, {"prompt": ["a"] * 2000, "n": 128}, "max_tokens", "for 1; lower max_tokens"),
        (COMPLETIONS, {"prompt": ["a"] * 99, "n": 128, "logprobs": 20}, "max_tokens", "for 1;"),
        (COMPLETIONS, {"prompt": [[7] * 300] * 14, "n": 128, "echo": True}, "max_tokens", "large"),
        (COMPLETIONS, {"seed": 2**64}, "seed", "18,446,744,073,709,551,615"),
        (COMPLETIONS, {"prompt": "a" * 50_000, "echo": True, "n": 101}, "echo", "5,000,000"),
        (COMPLETIONS, {"max_tokens": True}, "max_tokens", "must be an integer"),
        (COMPLETIONS, {"max_tokens": 2.0}, "max_tokens", "must be an integer"),
        (COMPLETIONS, {"best_of": "2"}, "best_of", "cannot be '2'"),
        (COMPLETIONS, {"logprobs": True}, "logprobs", "valid integer"),
        (COMPLETIONS, {"stream": 1}, "stream", "valid boolean"),
        (COMPLETIONS, {"prompt": [True]}, "prompt", "array of token ids"),
        (COMPLETIONS, {"ignore_eos": True, "regex": "a"}, "ignore_eos", "with regex"),
        (
            CHAT,
            {"ignore_eos": True, "tools": [CLOCK], "tool_choice": "required"},
            "ignore_eos",
            "with tool_choice",
        ),
        (COMPLETIONS, {"top_k": -2}, "top_k", "at least 0"),
        (COMPLETIONS, {"regex": "(", "stream": True}, "regex", "cannot be enforced"),
        (COMPLETIONS, {"max_completion_tokens": 2}, "max_completion_tokens", "no field"),
        (COMPLETIONS, {"\ud800" * 99: 1}, "\\ud800" * 60, "no field"),
        (COMPLETIONS, {"typical_p": 0.5}, "typical_p", "does not support"),
        (COMPLETIONS, {"bad_words": ["a"] * 1001}, "bad_words", "limit is 1,000"),
        (COMPLETIONS, {"no_repeat_ngram_size": 101}, "no_repeat_ngram_size", "0 to 100"),
        (COMPLETIONS, {"best_of": 129}, "best_of", "128"),
        (COMPLETIONS, {"num_beams": 129}, "num_beams", "1 to 128"),
        (COMPLETIONS, {"split_sentences": True}, "split_sentences", "encoder-decoder"),
        (COMPLETIONS, {"num_return_sequences": 3, "num_beams": 2}, "num_return_sequences", "s=3"),
        (
            CHAT,
            {"max_tokens": None, "max_completion_tokens": 2, "min_new_tokens": 9},
            "min_new_tokens",
            "exceeds max_completion_tokens",
        ),
        (CHAT, {"stream": True, "stream_options": {"a": 1}}, "stream_options", "stream_options.a"),
        (CHAT, {"chat_template_kwargs": {"a": "a" * 500_000}}, "chat_template_kwargs", "500,000"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"messages": HELLO * 2049}, "messages", "at most 2048"),
        (CHAT, user(content="a" * 300_000, name="a" * 200_000), "messages", "limit is 500,000"),
        (CHAT, user(content=[{"type": "text", "text": 5}]), "messages", "content[0].text"),
        (CHAT, {"messages": None}, "messages", "no messages"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format", "with a schema"),
        (CHAT, formatted({"items": {"not": {}}}), "response_format", "at #/items/not"),
        (CHAT, formatted({}) | {"choices": ["a"]}, "choices", "with response_format"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort", "'none'"),
        (CHAT, {"tools": [{"type": "custom"}]}, "tools", "Each of tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "list it in tools"),
        (CHAT, user(content="a " * 400), "messages", "context"),
        (CHAT, user(role="function"), "messages", "messages[0].role"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "input", "input[0].type"),
        (RESPONSES, {"input": [{"type": "function_call"}]}, "input", "no input[0].call_id"),
        (RESPONSES, {"input": "a " * 400}, "input", "context"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools", "Each of tools"),
        (RESPONSES, {"reasoning": {"effort": "low"}}, "reasoning", "reasoning.effort"),
        (RESPONSES, {"n": 2}, "n", "no field"),
        (EMBEDDINGS, {"input": ["a", "a " * 400]}, "input", "Input 1: "),
        (EMBEDDINGS, {"dimensions": 9999}, "dimensions", "lower it"),
        (CHAT, user(tool_calls=[{"id": "1"}]), "messages", "messages[0].tool_calls"),
        (CHAT, user(content=None), "messages", "messages[0].content"),
        (CHAT, user(content=[{"type": "image_url"}]), "messages", "content[0].type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named_and_costs_no_work(path, fields, param, words, served):
    before = served("gpt2").scheduler.stats.prompt_tokens
    error = refusal(served("gpt2").post(path, **GOOD[path] | fields))
    assert error["param"] == param and words in error["message"]
    is_long = param in ("prompt", "messages", "input") and re.search(
        "context|500,000", error["message"]
    )
    code = "context_length_exceeded" if is_long else None
    assert error["code"] == ("unknown_parameter" if "no field" in error["message"] else code)
    assert served("gpt2").scheduler.stats.prompt_tokens == before


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(map(str, range(20_000)), 1),
        user(**dict.fromkeys(map(str, range(20_000)), 1)),
        user(content=[1] * 20_000),
        {"messages": [1] * 2000},
    ],
    ids=["fields", "fields of a message", "parts", "messages"],
)
def test_validation_stops_at_the_first_of_many_faults(fields):
    with pytest.raises(ValidationError) as raised:
        ChatCompletionRequest.model_validate(GOOD[CHAT] | fields)
    assert raised.value.error_count() == 1


def test_a_body_is_parsed_off_the_event_loop(serve, monkeypatch):
    server, loads, is_parsing, may_parse = serve(), json.loads, threading.Event(), threading.Event()

    def held(text):
        is_parsing.set()
        assert may_parse.wait(60)
        return loads(text)

    monkeypatch.setattr(json, "loads", held)
    with server.connect(raw_request(CHAT, **GOOD[CHAT])) as connection:
        assert is_parsing.wait(60)
        assert server.http.get("/health", timeout=30).status_code == 200
        may_parse.set()
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_what_a_kind_of_model_cannot_do(served):
    assert "use fill" in refusal(served("bert").post(prompt="a"))["message"]
    assert "no chat template" in refusal(served("ngram").post(CHAT, messages=HELLO))["message"]
    assert refusal(served("t5").post(prompt="a", echo=True, logprobs=1))["param"] == "echo"
    assert refusal(served("ngram").post(prompt="a", max_tokens=10**9))["param"] == "max_tokens"


def test_a_start_token_that_the_model_lacks_is_named(serve):
    model = scripted(["a"])
    model.tokenizer.eos = None  # which would stand in for it
    assert refusal(serve(model).post(prompt=[1], bos=True))["param"] == "bos"


JSON = st.recursive(
    st.one_of(
        st.none() | st.booleans() | st.integers(-2, 4) | st.integers() | st.floats(),
        st.sampled_from([10**400, "\ud800", "\x00", "never", "text"]) | st.text(max_size=4),
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["7", "role", "content", "type", "\udfff"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("path", GOOD)
@settings(max_examples=100)
@given(data=st.data())
def test_no_field_makes_the_server_fail(path, served, data):
    names = st.sampled_from([*DECLARATIONS, *OPENAI_FIELDS[path], "\ud800"])
    drawn = data.draw(st.dictionaries(names, JSON, max_size=2))
    response = served("gpt2").post(path, **GOOD[path] | drawn)
    if response.status_code == 200:
        assert re.search('"finish_reason":"|"total_tokens":', response.text)
        assert '"error":{' not in response.text
    else:  # the rest of the request is good, so a field that was drawn must be named
        error = refusal(response, 404 if response.status_code == 404 else 400)
        assert any(escaped(name) in f"{error['param']} {error['message']}" for name in drawn)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"seed": ' + b"9" * 5000 + b"}"],
    ids=range(6),
)
def test_a_body_that_is_no_json_object(body, served):
    assert "JSON" in refusal(served("gpt2").http.post(COMPLETIONS, content=body))["message"]

"""The OpenAPI schema, against its specification and against what the server really does."""

import json
import re

import pytest
from chatting import CALLS, CLOCK, WEATHER, saying
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator
from server.harness import CHAT, COMPLETIONS, EMBEDDINGS, GOOD, HELLO, RESPONSES

from nextok.decoding.params import DECLARATIONS
from nextok.server.chat import ChatCompletionRequest
from nextok.server.completions import CompletionRequest
from nextok.server.errors import ApiError

JSON, EVENTS = "application/json", "text/event-stream"


@pytest.fixture(scope="module")
def schema(served):
    return served("gpt2").http.get("/openapi.json").json()


def validator(schema, part, media_type=JSON):
    """For a request or response of the schema. No object may have a key that it does not list."""
    models = schema["components"]["schemas"]
    closed = {name: {**model, "additionalProperties": False} for name, model in models.items()}
    own = part["content"][media_type]["schema"]
    return Draft202012Validator(own | {"components": {"schemas": closed}})


def test_the_schema_is_valid_and_says_what_needs_the_key(schema, serve):
    http = serve(api_key="secret").http
    keyed = http.get("/openapi.json", headers={"Authorization": "Bearer secret"}).json()
    OpenAPIV31SpecValidator(keyed).validate()
    assert keyed.pop("security") == [{"key": []}]
    assert keyed["components"].pop("securitySchemes")["key"]["scheme"] == "bearer"
    assert keyed == schema
    routes = {*GOOD, "/v1/models", "/v1/models/{model}", "/health", "/metrics"}
    assert set(schema["paths"]) == routes
    for path, operations in schema["paths"].items():
        ((method, operation),) = operations.items()
        is_open = http.request(method, path).status_code != 401
        assert is_open == (operation.get("security") == [])
        assert set(operation["responses"]) == {"200", "default"}
        assert set(operation["responses"]["default"]["content"]) == {JSON}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"temperature": 0}),
        (COMPLETIONS, {"prompt": [[7, 8], "a"], "n": 2, "echo": True, "logprobs": 2}),
        (COMPLETIONS, {"prompt": [7] * 400, "truncate": True, "num_beams": 2}),
        (CHAT, {"temperature": 0}),
        (CHAT, {"n": 2, "logprobs": True, "top_logprobs": 2}),
    ],
    ids=range(5),
)
def test_responses_and_chunks_match_the_schema(path, fields, schema, served):
    server, fields = served("gpt2"), GOOD[path] | fields
    success = schema["paths"][path]["post"]["responses"]["200"]
    validator(schema, success).validate(server.post(path, **fields).json())
    for usage in False, True:
        chunks = server.chunks(path, stream_options={"include_usage": usage}, **fields)
        assert {"usage" in chunk for chunk in chunks} == {usage}
        for chunk in chunks:
            validator(schema, success, EVENTS).validate(chunk)


def test_tool_calls_items_and_vectors_match_it(schema, serve, served):
    server = serve(saying(f"Hmm.</think>Look.{CALLS}", thinking="open"))
    flat = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
    for path, fields in (
        (CHAT, {"messages": HELLO, "tools": [WEATHER, CLOCK]}),
        (RESPONSES, {"input": "a", "tools": flat, "top_logprobs": 1}),
    ):
        operation = schema["paths"][path]["post"]
        validator(schema, operation["requestBody"]).validate(fields)
        success, whole = operation["responses"]["200"], server.post(path, **fields)
        assert "weather" in whole.text
        validator(schema, success).validate(whole.json())
        for data in re.findall("^data: ({.*)", server.post(path, stream=True, **fields).text, re.M):
            validator(schema, success, EVENTS).validate(json.loads(data))
    success = schema["paths"][EMBEDDINGS]["post"]["responses"]["200"]
    validator(schema, success).validate(served("bert").post(EMBEDDINGS, input="a").json())


@pytest.mark.parametrize(
    ("route", "path", "status"),
    [
        ("/v1/models", "/v1/models", "200"),
        ("/v1/models/{model}", "/v1/models/tiny", "200"),
        ("/v1/models/{model}", "/v1/models/other", "default"),
        ("/health", "/health", "200"),
    ],
)
def test_the_other_responses_match_it(route, path, status, schema, served):
    check = validator(schema, schema["paths"][route]["get"]["responses"][status])
    check.validate(served("gpt2").http.get(path).json())
    assert not check.is_valid({"other": 1})


@pytest.mark.parametrize(
    ("path", "model"), [(COMPLETIONS, CompletionRequest), (CHAT, ChatCompletionRequest)]
)
def test_the_schema_and_the_server_take_the_same_types(path, model, schema):
    """A value of each JSON type in each field. Ranges and combinations are the server's alone."""
    check = validator(schema, schema["paths"][path]["post"]["requestBody"])
    fields = schema["components"]["schemas"][model.__name__]["properties"]
    assert DECLARATIONS.keys() - fields.keys() == {"logits_processor"}
    base = {"messages": HELLO, "logprobs": True} if path == CHAT else {}
    values = None, True, 1, 0.5, "max_time", ["max_time"], {"7": 1}, {}, [], HELLO
    for name in fields:
        accepted = []
        for value in values:
            body = base | {"stream": True, name: value}
            try:
                model.parse(json.dumps(body).encode())
            except ApiError:
                assert not check.is_valid(body), body
            else:
                accepted.append(check.is_valid(body))
                # Python counts true as 1, which matters only where a field asks for nothing.
                assert accepted[-1] or "enum" in fields[name], body
        assert any(accepted), name
    assert path != CHAT or check.is_valid(base | {"store": False, "encoder_repetition_penalty": 1})


@pytest.mark.parametrize(
    ("name", "most", "too_many"),
    [
        ("n", 128, 129),
        ("best_of", 128, 129),
        ("stop", ["a"] * 64, ["a"] * 65),
        ("prompt", ["a"] * 2048, ["a"] * 2049),
        ("logit_bias", *(dict.fromkeys(map(str, range(n)), 1) for n in (10_000, 10_001))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_schema_states_the_limits(name, most, too_many, schema):
    check = validator(schema, schema["paths"][COMPLETIONS]["post"]["requestBody"])
    assert check.is_valid({name: most}) and not check.is_valid({name: too_many})
    CompletionRequest.parse(json.dumps({name: most}).encode())
    with pytest.raises(ApiError, match=name):
        CompletionRequest.parse(json.dumps({name: too_many}).encode())

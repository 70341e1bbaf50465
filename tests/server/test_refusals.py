"""Bad requests, and callers who may not ask."""

import json
import socket

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from server.harness import HELLO, NAME
from toy import scripted

from nextok.decoding.params import DECLARATIONS
from nextok.server import guard

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {COMPLETIONS: {"prompt": "a", "max_tokens": 2}, CHAT: {"messages": HELLO, "max_tokens": 2}}
OPENAI_FIELDS = {
    COMPLETIONS: completion_create_params.CompletionCreateParamsStreaming.__annotations__,
    CHAT: chat_create_params.CompletionCreateParamsStreaming.__annotations__,
}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def user(**message):
    return {"messages": [{"role": "user", "content": "a"} | message]}


@pytest.mark.parametrize("path", GOOD)
def test_every_field_of_openais_is_checked_by_name(path, served):
    for name in OPENAI_FIELDS[path]:
        error = refusal(served("gpt2").post(path, **GOOD[path] | {name: {"odd": [1]}}))
        assert error["param"] == name and name in error["message"]


@pytest.mark.parametrize("path", GOOD)
def test_fields_that_ask_for_nothing_are_accepted(path, served):
    fields = dict.fromkeys(OPENAI_FIELDS[path]) | GOOD[path] | {"user": "me", "stop": []}
    if path == CHAT:
        fields |= {"tools": [], "response_format": {"type": "text"}, "store": False}
    assert served("gpt2").post(path, **fields).status_code == 200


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
        (COMPLETIONS, {"logprobs": 21}, "logprobs", "0 to 20"),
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
        (COMPLETIONS, {"prompt": ["a"] * 2000, "n": 128}, "max_tokens", "room for 1;"),
        (COMPLETIONS, {"seed": 2**64}, "seed", "18,446,744,073,709,551,615"),
        (COMPLETIONS, {"prompt": "a" * 50_000, "echo": True, "n": 101}, "echo", "5,000,000"),
        (CHAT, {"messages": None}, "messages", "no messages"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format", "not support"),
        (CHAT, user(role="tool"), "messages", "messages[0].role"),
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
    assert served("gpt2").scheduler.stats.prompt_tokens == before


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
@settings(max_examples=150)
@given(data=st.data())
def test_no_field_makes_the_server_fail(path, served, data):
    names = st.sampled_from([*DECLARATIONS, *OPENAI_FIELDS[path], "\ud800"])
    response = served("gpt2").post(
        path, **GOOD[path] | data.draw(st.dictionaries(names, JSON, max_size=2))
    )
    assert response.status_code in (200, 400, 404)
    assert ('"error":' in response.text) == (response.status_code != 200)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000, b'{"seed": ' + b"9" * 5000 + b"}"],
    ids=range(6),
)
def test_a_body_that_is_no_json_object(body, served):
    assert "JSON" in refusal(served("gpt2").http.post(COMPLETIONS, content=body))["message"]


def test_an_oversized_body_is_refused_declared_or_not(served):
    server, size = served("gpt2"), guard.MOST_BODY_BYTES + 1
    refusal(server.http.post(COMPLETIONS, content=b" " * size), 413)
    refusal(server.http.post(COMPLETIONS, content=iter([b" " * size])), 413)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
    with server.connect(head.encode()) as connection:  # before any of it is sent
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_that_never_comes_loses_its_place(served, monkeypatch):
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.05)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
    with served("gpt2").connect(head.encode()) as connection:
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 408"


def test_unknown_routes_have_openais_error_shape(served):
    refusal(served("gpt2").post("/v1/embeddings"), 404)
    refusal(served("gpt2").http.get("/docs"), 404)
    refusal(served("gpt2").http.get(COMPLETIONS), 405)


def test_a_key_guards_all_but_health_and_the_page(serve):
    server = serve(api_key="secret")
    for wrong in [b"", b"Bearer", b"Bearer secre", b"Basic secret", b"secret", b"Bearer \xe4\xff"]:
        for method, path in [
            ("POST", COMPLETIONS),
            ("POST", CHAT),
            ("POST", "/playground/explain"),
            ("POST", "/health"),
            ("GET", "/playground/model"),
            ("GET", "/v1/models"),
            ("GET", "/metrics"),
            ("GET", "/nothing"),
        ]:
            response = server.http.request(method, path, headers={"Authorization": wrong})
            assert refusal(response, 401)["code"] == "invalid_api_key"
    assert server.http.get("/health").json() == {"status": "ok"}
    assert server.http.get("/").status_code == 200
    with pytest.raises(openai.AuthenticationError):
        server.complete("a")
    assert server.client_with("secret").completions.create(model=NAME, prompt="a").choices
    behind_a_proxy = {"Authorization": "bearer secret", "Host": "models.example"}
    assert server.http.get("/v1/models", headers=behind_a_proxy).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://pages.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, 403),
        ({"Origin": "http://rebound.example:8000", "Host": "rebound.example:8000"}, 403),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Host": "localhost.rebound.example"}, 403),
        ({"Content-Type": "text/plain"}, 400),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 400),
        ({"Origin": "http://localhost:8000", "Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000", "Content-Type": "application/json; charset=utf-8"}, 200),
    ],
    ids=str,
)
def test_without_a_key_other_sites_cannot_post(headers, status, served):
    body = json.dumps(GOOD[COMPLETIONS])
    assert (
        served("gpt2").http.post(COMPLETIONS, content=body, headers=headers).status_code == status
    )


def test_a_preflight_grants_nothing(served):
    headers = {"Origin": "https://pages.example", "Access-Control-Request-Method": "POST"}
    response = served("gpt2").http.options(COMPLETIONS, headers=headers)
    assert response.status_code == 403
    assert not any(name.startswith("access-control") for name in response.headers)

"""Authentication, other sites' pages, and bodies that are too large or too slow."""

import json
import socket

import openai
import pytest
from server.harness import CHAT, COMPLETIONS, GOOD, NAME, refusal

from nextok.server import middleware


def test_an_oversized_body_is_refused_declared_or_not(served):
    server, size = served("gpt2"), middleware.MAX_BODY_BYTES + 1
    refusal(server.http.post(COMPLETIONS, content=b" " * size), 413)
    refusal(server.http.post(COMPLETIONS, content=iter([b" " * size])), 413)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
    with server.connect(head.encode()) as connection:  # before any of it is sent
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_that_never_comes_loses_its_place(served, monkeypatch):
    monkeypatch.setattr(middleware, "BODY_SECONDS", 0.05)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
    with served("gpt2").connect(head.encode()) as connection:
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 408"


def test_unknown_routes_have_openais_error_shape(served):
    refusal(served("gpt2").post("/v1/images/generations"), 404)
    refusal(served("gpt2").http.get("/redoc"), 404)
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
            ("GET", "/docs"),
            ("GET", "/openapi.json"),
            ("GET", "/nothing"),
        ]:
            response = server.http.request(method, path, headers={"Authorization": wrong})
            assert refusal(response, 401)["code"] == "invalid_api_key"
    assert server.http.get("/health").json() == {"status": "ok"}
    assert server.http.get("/").status_code == server.http.head("/health").status_code == 200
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


@pytest.mark.parametrize("config", [{"host": "models.example"}, {"is_loopback": False}], ids=str)
def test_a_server_answers_to_its_own_name_and_off_loopback_to_any(config, serve):
    response = serve("ngram", **config).http.get("/v1/models", headers={"Host": "models.example"})
    assert response.status_code == 200


def test_a_preflight_grants_nothing(served):
    headers = {"Origin": "https://pages.example", "Access-Control-Request-Method": "POST"}
    response = served("gpt2").http.options(COMPLETIONS, headers=headers)
    assert response.status_code == 403
    assert not any(name.startswith("access-control") for name in response.headers)

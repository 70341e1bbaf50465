"""A real server on loopback, in a thread so that tests can look at its model."""

import json
import socket
import threading
import time
from functools import cached_property

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from nextok.server import ServerConfig, launcher
from nextok.server.app import create_app

NAME = "maker/tiny"
HELLO = [{"role": "user", "content": "Hello 北京"}]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, EMBEDDINGS = "/v1/responses", "/v1/embeddings"
GOOD = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": HELLO, "max_tokens": 2},
    RESPONSES: {"input": "a", "max_output_tokens": 2},
    EMBEDDINGS: {"input": "a"},
}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    return error


def eventually(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.005)
    raise AssertionError("the condition never came true")


def raw_request(path, **fields):
    body = json.dumps(fields).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


class Served:
    def __init__(self, model, **config):
        self.runtime, self.scheduler = model._runtime, model._runtime.scheduler
        listener = launcher.bind("127.0.0.1", 0)
        self.url, self.address = launcher.url(listener), listener.getsockname()
        self.http = httpx2.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
        config = ServerConfig(**{"model_name": NAME} | config)
        self._server = launcher.Server(create_app(self.runtime, config), config.max_requests)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self._thread.start()

    @cached_property
    def client(self):
        return self.client_with("none")

    def client_with(self, key, strict=True):
        """The official client. A strict one checks every response against OpenAI's own types."""
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
            _strict_response_validation=strict,
        )

    def complete(self, prompt, extra=None, **fields):
        # Those types do not allow the null finish_reason that a streamed completion has.
        client = self.client_with("none", strict=False) if fields.get("stream") else self.client
        return client.completions.create(model=NAME, prompt=prompt, extra_body=extra, **fields)

    def chat(self, messages=HELLO, extra=None, **fields):
        create = self.client.chat.completions.create
        return create(model=NAME, messages=messages, extra_body=extra, **fields)

    def post(self, path=COMPLETIONS, **fields):
        return self.http.post(path, content=json.dumps(fields))

    def choices(self, **fields):
        """As plain JSON, since OpenAI's types do not allow the nulls that its own echo has."""
        response = self.post(**fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"]

    def chunks(self, path=COMPLETIONS, **fields):
        *events, done, rest = self.post(path, stream=True, **fields).text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def connect(self, request):
        """A client that has sent these bytes, and does nothing more until it is closed."""
        connection = socket.create_connection(self.address, timeout=60)
        connection.sendall(request)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"nextok_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for_requests(self, count):
        eventually(lambda: self.metric("requests_in_progress") == count)

    def leaked_bytes(self):
        """The cache that is in use once the server is idle and has dropped its prefixes."""
        self.wait_for_requests(0)
        eventually(lambda: not (self.scheduler.running or self.scheduler.waiting))
        with self.scheduler.lock.turn():
            self.scheduler.prefix_cache.evict(0)
        return self.metric("cache_bytes")

    def close(self):
        self.http.close()
        self._server.should_exit = True
        self._thread.join(60)
        assert not self._thread.is_alive()


class Turnstile:
    """Holds each call of an engine's method until a test lets it through."""

    def __init__(self, engine, method="step"):
        self.calls = []  # the number of tokens in each feed, of each call that has arrived
        self._passes, self._is_open = threading.Semaphore(0), False
        original = getattr(engine, method)

        def held(feeds, *others):
            self.calls.append([len(feed.tokens) for feed in feeds])
            if not self._is_open:
                assert self._passes.acquire(timeout=60)
            return original(feeds, *others)

        setattr(engine, method, held)

    def reach(self, call):
        """Let calls through until this one, counting from 1, is being held."""
        eventually(lambda: self.calls)
        while (count := len(self.calls)) < call:
            self._passes.release()
            eventually(lambda count=count: len(self.calls) > count)

    def open(self):
        self._is_open = True
        self._passes.release(100)

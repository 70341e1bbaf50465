"""The playground's routes, and the page itself in Chromium."""

import numpy as np
import pytest
import specs
from server.harness import NAME, Turnstile, raw_request, refusal

import nextok
from nextok.checkpoints.writer import write_checkpoint
from nextok.decoding.params import DECLARATIONS

EXPLAIN, SCORE = "/playground/explain", "/playground/score"
SHOWN = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "max_new_tokens": 24, "seed": 1}
LONG_TEXT = " ".join(map(str, range(1000)))  # windows that were alike would be scored only once


@pytest.fixture
def visit(browser):
    """Opens a server's page, which may raise no error and ask nothing of any other server."""
    contexts, faults = [], []

    def open_page(server, path=""):
        contexts.append(browser.new_context(locale="en-US"))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "status of 4" in line.text or faults.append(line.text))
        page.on("request", lambda each: each.url.startswith(server.url) or faults.append(each.url))
        page.goto(server.url + path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def settled(page):
    page.wait_for_selector("#result[aria-busy=false]", state="attached")
    return page


def chosen_tokens(page):
    return settled(page).locator("button.piece").count(), page.inner_text(".passage")


def explained(page, change):
    """What the server sends for a change to the inputs."""
    with page.expect_response(f"**{EXPLAIN}") as answer:
        change()
    settled(page)
    return answer.value.json()


def test_moving_a_slider_changes_the_text_and_its_explanation(visit, served, library):
    page, model, options = visit(served("gpt2")), library("gpt2"), dict(SHOWN)
    seen = {chosen_tokens(page)}
    page.click("[data-key=step-1]")
    for name, value in [("temperature", 2), ("top_k", 3), ("top_p", 0.3), ("num_beams", 3)]:
        options[name] = value
        data = explained(page, lambda: page.fill(f"[name={name}]", str(value)))  # noqa: B023
        expected = model.generate("Once upon a time, there was a", **options)
        assert data["generation"]["token_ids"] == expected.token_ids
        assert chosen_tokens(page)[0] == len(expected.token_ids)
        seen.add(chosen_tokens(page))
    assert len(seen) == 5 and page.is_visible("[data-key=step-1][aria-current]")
    assert page.is_visible("[data-panel=beams]") and NAME in page.inner_text(".about")

    page.fill("[name=prompt]", "<img src=x> 北京")
    data = explained(page, lambda: page.check("[name=chat]"))
    chat = [{"role": "user", "content": "<img src=x> 北京"}]
    assert data["generation"]["token_ids"] == model.generate(chat, **options).token_ids
    assert "<img src=x>" in page.inner_text(".passage")


def test_scoring_in_both_languages_on_a_narrow_screen(visit, served, library):
    page = visit(served("ngram"))
    page.set_viewport_size({"width": 380, "height": 800})
    page.click("text=Score")
    page.fill("[name=text]", "the fox <b>")
    score = library("ngram").score("the fox <b>")
    assert settled(page).locator("mark bdi").all_inner_texts() == [t.text for t in score.tokens]
    assert float(page.locator(".figures dd").first.inner_text()) == round(score.logprob, 2)
    page.click("[data-key=language]")
    assert "困惑度" in page.inner_text(".figures") and "打分" in page.inner_text(".modes")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_text_is_scored_after_its_context(served, library):
    score = served("t5").post(SCORE, text="the cat", context="a fox").json()
    assert score["logprob"] == library("t5").score("the cat", "a fox").logprob


def test_filling_masks(visit, served, library):
    page = settled(visit(served("bert")))
    assert not page.is_visible("[name=temperature]")
    page.fill("[name=prompt]", "the fox ")
    page.wait_for_selector("#problem:has-text('no mask to fill')")
    data = explained(page, lambda: page.click("text=Insert a mask"))
    ((best, *_),) = library("bert").fill("the fox [MASK]")
    assert [step["token_id"] for step in data["steps"]] == [best.token_id]
    assert page.inner_text("button.piece") == best.text and not page.is_visible("#problem")


def test_the_page_asks_for_the_key(visit, serve):
    page = visit(serve("t5", api_key="secret"))
    page.fill("[name=key]", "guess")
    page.keyboard.press("Enter")
    page.wait_for_selector("#problem:has-text('not this server')")
    page.fill("[name=key]", "secret")
    page.keyboard.press("Enter")
    assert settled(page).is_visible("[data-panel=text]") and not page.is_visible("#key")


def test_the_reference_lists_every_field_and_runs_no_script(visit, served):
    server = served("gpt2")
    page = visit(server, "/docs")
    assert page.locator("script").count() == 0
    for path in "/", "/docs":
        assert "default-src 'self'" in server.http.get(path).headers["Content-Security-Policy"]
    page.click("section:has-text('POST /v1/chat/completions') a")
    row = page.inner_text(":target tr:has(code:text-is('num_beams'))")
    assert "integer (≤ 128)" in row and DECLARATIONS["num_beams"].metadata["summary"][1:] in row
    for name, model in server.http.get("/openapi.json").json()["components"]["schemas"].items():
        assert page.locator(f"#{name} th code").all_inner_texts() == [*model["properties"]]
        assert all(page.locator(f"#{name} td code").all_inner_texts())


def test_its_routes_have_limits(served, serve):
    for path, fields, words in [
        (EXPLAIN, {"prompt": "the", "max_new_tokens": 257}, "max_new_tokens must be"),
        (EXPLAIN, {"prompt": "the", "min_new_tokens": 10**6}, "exceeds max_"),
        (EXPLAIN, {"prompt": "the", "num_beams": 100}, "beams"),
        (SCORE, {"text": "a" * 20_001}, "at most 20000"),
        (SCORE, {"text": "\ud800"}, "unicode"),
        (SCORE, {}, "no text"),
    ]:
        assert words in refusal(served("ngram").post(path, **fields))["message"]
    small = serve(cache_bytes=200 * served("gpt2").runtime.engine.cache_bytes_per_token)
    assert "has room for" in refusal(small.post(EXPLAIN, prompt="a", max_new_tokens=256))["message"]


@pytest.mark.parametrize("spec", [specs.qwen3(), specs.bert()], ids=["decoder", "masked"])
def test_a_fault_of_the_model_is_not_the_clients(spec, serve, tmp_path, caplog):
    tensors = specs.save(tmp_path, spec)
    tensors["tokens"][:] = np.nan
    write_checkpoint(tmp_path, spec, tensors, {})
    server = serve(nextok.load(tmp_path, threads=1))
    prompt = "a [MASK]" if server.runtime.kind == "masked" else "a fox"
    assert server.post(EXPLAIN, prompt=prompt).status_code == 500
    assert server.post(SCORE, text="a fox").status_code == 500
    assert caplog.text.count("not finite") == 2
    assert server.post(EXPLAIN, prompt="a" * 100).status_code == 400


def test_a_stream_flows_while_a_text_is_scored(serve):
    server = serve()
    engine = server.runtime.engine
    steps, scores = Turnstile(engine), Turnstile(engine, "score")
    stream = {"prompt": "a", "max_tokens": 20, "min_new_tokens": 20, "stream": True}
    with (
        server.connect(raw_request("/v1/completions", **stream)) as streaming,
        server.connect(raw_request(SCORE, text=LONG_TEXT)) as scoring,
    ):
        for turn in range(1, 5):  # each goes on while the other is held
            steps.reach(turn)
            scores.reach(turn)
        steps.open()
        assert b"data: [DONE]\n" in streaming.makefile("rb")
        scores.open()
        assert scoring.recv(12) == b"HTTP/1.1 200"
    assert max(map(sum, scores.calls)) < 2 * engine.step_tokens  # the most that a step waits for


@pytest.mark.parametrize(
    ("path", "fields", "method"),
    [
        (SCORE, {"text": LONG_TEXT}, "score"),
        (EXPLAIN, {"prompt": "a", "min_new_tokens": 30}, "step"),
    ],
    ids=["score", "explain"],
)
def test_work_stops_when_its_client_leaves(path, fields, method, serve):
    server = serve()
    turnstile = Turnstile(server.runtime.engine, method)
    with server.connect(raw_request(path, **fields)):
        turnstile.reach(3)
    server.wait_for_requests(0)
    turnstile.open()
    server.close()  # which waits for the workers
    assert len(turnstile.calls) == 3 and server.runtime.engine.cache_bytes_in_use == 0

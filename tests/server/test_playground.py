"""The playground in Chromium."""

import json
import re

import pytest
import specs
from server.harness import CHAT, NAME, Turnstile, eventually

import nextok
from nextok.decoding.params import DECLARATIONS
from nextok.server import launcher

EXPLAIN = "/playground/explain"
SHOWN = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "max_new_tokens": 24, "seed": 1}
STORY = "Once upon a time, there was a"


@pytest.fixture
def visit(browser):
    """Opens a server's page, which may raise no error and ask nothing of any other server."""
    contexts, faults = [], []

    def open_page(server, path="", mode=None, locale="en-US"):
        contexts.append(browser.new_context(locale=locale, reduced_motion="reduce"))
        page = contexts[-1].new_page()
        page.clock.install()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda each: each.url.startswith(server.url) or faults.append(each.url))
        page.goto(server.url + path)
        if mode:
            page.click(f"[name=mode][value={mode}]")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def restart(serve, monkeypatch):
    """Starts another server on the port of one that has been closed."""
    bind = launcher.bind

    def start(old, *model, **config):
        monkeypatch.setattr(launcher, "bind", lambda *_: bind(*old.address))
        return serve(*model, **config)

    return start


def settled(page):
    page.clock.fast_forward(600)  # past the pause for more typing
    page.wait_for_selector("#work:not(.busy)", state="attached")
    return page


def chosen_tokens(page):
    return settled(page).locator("button.piece").count(), page.inner_text(".passage")


def explained(page, change):
    """What the server sends for a change to the inputs."""
    with page.expect_response(f"**{EXPLAIN}") as answer:
        change()
    settled(page)
    return answer.value.json()


def send(page, message):
    page.fill("[name=message]", message)
    page.keyboard.press("Enter")
    return page


def answers(page):
    return settled(page).locator(".answer").all_text_contents()


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def test_moving_a_slider_changes_the_text_and_its_explanation(visit, served, library):
    page, model, options = visit(served("gpt2"), mode="explain"), library("gpt2"), dict(SHOWN)
    seen = {chosen_tokens(page)}
    page.click("[data-key=step-1]")
    for name, value in [("temperature", 2), ("top_k", 3), ("top_p", 0.3), ("num_beams", 3)]:
        options[name] = value
        data = explained(page, lambda: page.fill(f"[name={name}]", str(value)))  # noqa: B023
        expected = model.generate(STORY, **options)
        assert data["generation"]["token_ids"] == expected.token_ids
        assert chosen_tokens(page)[0] == len(expected.token_ids)
        seen.add(chosen_tokens(page))
    assert len(seen) == 5 and page.is_visible("[data-key=step-1][aria-current]")
    assert page.is_visible("[data-panel=beams]") and NAME in page.inner_text(".about")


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


def test_filling_masks(visit, served, library):
    page = settled(visit(served("bert")))
    assert not page.is_visible("[name=temperature]")
    page.fill("[name=prompt]", "the fox ")
    assert "no mask to fill" in settled(page).inner_text("#problem")
    data = explained(page, lambda: page.click("text=Insert a mask"))
    ((best, *_),) = library("bert").fill("the fox [MASK]")
    assert [step["token_id"] for step in data["steps"]] == [best.token_id]
    assert page.inner_text("button.piece") == best.text and not page.is_visible("#problem")


def test_each_answer_of_a_conversation_is_explained_as_it_was_given(visit, serve, altered):
    model = nextok.load(altered("gpt2", min_new_tokens=300), threads=1)
    page = settled(visit(serve(model)))
    first = model.generate(chat("<img src=x> 北京"), **SHOWN | {"max_new_tokens": 48})
    page.fill("[name=max_tokens]", "48")
    assert answers(send(page, "<img src=x> 北京")) == [first.text]
    assert page.inner_text(".question") == "<img src=x> 北京" and not page.locator("img").count()
    assert "“Longest answer”" in page.inner_text(".cut") and not page.input_value("[name=message]")

    page.fill("[name=max_tokens]", "16")
    page.fill("[name=top_k]", "5")
    messages = chat("<img src=x> 北京", first.text, "the")
    options = SHOWN | {"max_new_tokens": 16, "top_k": 5}
    second = model.generate(messages, **options)
    assert answers(send(page, "the")) == [first.text, second.text]
    page.click("text=Answer again")
    second = model.generate(messages, **options | {"seed": 2})
    assert answers(page) == [first.text, second.text]

    page.fill("[name=temperature]", "2")
    for index, expected in enumerate([first, second]):
        data = explained(page, lambda: page.click(f"#explain-{index}"))  # noqa: B023
        assert data["generation"]["token_ids"] == expected.token_ids
        assert chosen_tokens(page)[0] == len(expected.token_ids) and not page.is_visible("#problem")
    page.click("text=New chat")
    assert answers(page) == [] and not page.inner_text("#result")

    page.fill("[name=max_tokens]", "1024")
    assert "context is full" in settled(send(page, "a")).inner_text(".cut")
    generation = explained(page, lambda: page.click("#explain-0"))["generation"]
    assert [generation["text"]] == answers(page) and len(generation["token_ids"]) > 256


def test_an_answer_streams_until_it_is_stopped_and_that_much_is_explained(visit, serve):
    server = serve()
    page, turnstile = settled(visit(server)), Turnstile(server.runtime.engine)
    send(page, "Hello")
    turnstile.reach(2)
    page.wait_for_function("() => document.querySelector('.answer')?.textContent")
    assert page.get_by_role("status").inner_text() == "Answering…"
    page.get_by_role("button", name="Stop").click()
    server.wait_for_requests(0)
    turnstile.open()
    eventually(lambda: not server.scheduler.running)
    assert len(turnstile.calls) == 2 and "Stopped" in settled(page).inner_text(".cut")
    generation = explained(page, lambda: page.click("#explain-0"))["generation"]
    assert [generation["text"]] == answers(page) and not page.is_visible("#problem")


@pytest.mark.parametrize(("mode", "method"), [("explain", "step"), ("score", "score")])
def test_work_shows_and_can_be_stopped_and_tried_again(mode, method, visit, serve):
    server = serve()
    page = settled(visit(server, mode="score"))
    settled(page).fill("[name=text]", " ".join(map(str, range(200))))
    page.click("[value=chat]")
    settled(page)
    server.wait_for_requests(0)
    turnstile = Turnstile(server.runtime.engine, method)
    page.click(f"[value={mode}]")
    turnstile.reach(1)
    assert page.get_by_role("status").inner_text().endswith("…")
    page.get_by_role("button", name="Stop").press("Enter")
    server.wait_for_requests(0)
    turnstile.open()
    assert settled(page).inner_text("#problem").startswith("Stopped.")
    eventually(lambda: not server.runtime.engine.cache_bytes_in_use)
    assert len(turnstile.calls) == 1 and not page.inner_text("#result")
    page.keyboard.press("Enter")  # the focus has gone on to "Try again"
    assert settled(page).is_visible(".passage") and not page.is_visible("#problem")


def test_a_failed_answer_is_tried_again_in_its_place(visit, serve, library, monkeypatch):
    server = serve()
    page = settled(visit(server, locale="zh-CN"))
    page.fill("[name=max_tokens]", "16")
    with monkeypatch.context() as patch:
        patch.setattr(server.runtime.engine, "step", None)
        assert "模型运行出错" in settled(send(page, "Hello")).inner_text("#problem")
    page.click("text=重试")
    expected = library("gpt2").generate(chat("Hello"), **SHOWN | {"max_new_tokens": 16})
    assert answers(page) == [expected.text] and not page.is_visible("#problem")


def test_thinking_is_apart_and_an_explanation_of_another_answer_says_so(visit, served):
    deltas = [{"reasoning_content": "Let me "}, {"reasoning_content": "<b>"}, {"content": "Yes."}]
    choices = [{"delta": each, "logprobs": {"content": [{}]}} for each in deltas]
    choices.append({"delta": {}, "finish_reason": "stop"})
    events = [*(json.dumps({"choices": [each]}) for each in choices), "[DONE]"]
    page = settled(visit(served("gpt2")))
    body = "".join(f"data: {each}\n\n" for each in events)
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=body))
    page.fill("[name=max_tokens]", "16")
    assert answers(send(page, "Hello")) == ["Yes."] and page.inner_text(".thinking") == "Let me <b>"
    with page.expect_request(f"**{CHAT}") as second:
        send(page, "Why?")
    assert second.value.post_data_json["messages"] == chat("Hello", "Yes.", "Why?")
    page.click("#explain-0")
    assert "a different answer" in settled(page).inner_text("#problem")


def test_a_thinking_models_answer_is_explained_with_its_thinking(visit, serve, altered):
    folder = altered("gpt2")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}<think>")
    model = nextok.load(folder, threads=1)
    expected = model.generate(chat("Hello"), **SHOWN | {"max_new_tokens": 16})
    page = settled(visit(serve(model)))
    page.fill("[name=max_tokens]", "16")
    assert answers(send(page, "Hello")) == [""] and page.is_visible(".thinking")
    assert page.text_content(".thinking") == expected.reasoning
    data = explained(page, lambda: page.click("#explain-0"))
    assert data["generation"]["token_ids"] == expected.token_ids and not page.is_visible("#problem")


def test_the_enter_that_confirms_a_candidate_does_not_send(visit, served):
    page = settled(visit(served("gpt2")))
    page.fill("[name=max_tokens]", "16")
    page.fill("[name=message]", "")
    ime = page.context.new_cdp_session(page)
    ime.send("Input.imeSetComposition", {"text": "beijing", "selectionStart": 7, "selectionEnd": 7})
    ime.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    ime.send("Input.insertText", {"text": "北京"})
    safari = {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 229}
    ime.send("Input.dispatchKeyEvent", safari)
    page.keyboard.press("Shift+Enter")
    assert answers(page) == [] and page.input_value("[name=message]") == "北京\n"
    page.keyboard.press("Enter")
    assert settled(page).text_content(".question") == "北京\n"


def test_what_was_typed_outlasts_a_reload_and_the_key_does_not(visit, serve):
    page = visit(serve(api_key="secret"))

    def enter(key):
        page.fill("[name=key]", key)
        page.keyboard.press("Enter")
        return settled(page)

    assert "not this server" in enter("guess").inner_text("#problem")
    enter("secret").fill("[name=max_tokens]", "16")
    before = answers(send(page, "Hello"))
    typed = {"message": "a draft", "top_k": "7", "seed": "12", "prompt": "我住在", "text": "a fox"}
    for name, value in typed.items():
        if mode := {"prompt": "explain", "text": "score"}.get(name):
            page.click(f"[value={mode}]")
        page.fill(f"[name={name}]", value)
    page.click("[data-key=language]")
    assert "secret" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert not page.context.cookies() and not page.input_value("[name=key]")
    page.reload()
    assert "困惑度" in enter("secret").inner_text("#result") and not page.is_visible("#key")
    assert {name: page.input_value(f"[name={name}]") for name in typed} == typed
    assert answers(page) == before


def test_the_page_follows_a_server_that_restarts(visit, serve, restart):
    server = serve()
    page = settled(visit(server))
    page.fill("[name=max_tokens]", "16")
    answers(send(page, "Hello"))
    server.close()
    assert "does not answer" in settled(send(page, "Again")).inner_text("#problem")

    server = restart(server, model_name="second", api_key="secret")
    page.click("text=Try again")
    page.fill("[name=key]", "secret")
    assert page.input_value("[name=message]") == "Again"
    page.keyboard.press("Enter")
    assert len(answers(page)) == 2 and page.inner_text("#model") == "second"
    assert page.is_visible("#explain-1") and not page.is_visible("#explain-0")
    server.close()

    restart(server, "bert", model_name="third")
    page.clock.fast_forward(3000)  # with nothing pressed
    page.wait_for_selector("#model:text-is('third')")
    assert settled(page).locator(".modes :visible").all_inner_texts() == ["Fill masks", "Score"]
    assert "[MASK]" in page.input_value("[name=prompt]") and not page.is_visible("#options")


def test_a_seed_keeps_all_its_digits(visit, served, library):
    page, seed = visit(served("gpt2"), mode="explain"), 2**64 - 3
    settled(page).fill("[name=seed]", str(seed - 1))
    settled(page)
    data = explained(page, lambda: page.click("text=Draw again"))
    assert data["generation"]["seed"] == seed == int(page.input_value("[name=seed]"))
    assert page.inner_text("tr:has(code:text-is('seed')) td code") == str(seed)
    page.click("[value=chat]")
    page.fill("[name=max_tokens]", "16")
    options = SHOWN | {"seed": seed, "max_new_tokens": 16}
    assert answers(send(page, "Hi")) == [library("gpt2").generate(chat("Hi"), **options).text]
    assert str(seed) in page.inner_text("#turns")


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        (
            "gpt2",
            [
                ("chat", "message", "北" * 400, "conversation would be too long"),
                ("explain", "prompt", "北" * 400, "“Prompt” is too long: there is room for 320"),
                ("explain", "seed", str(2**64), "“Seed”"),
                ("score", "text", "", "Type something in “Text”"),
            ],
        ),
        (
            "bert",
            [
                ("explain", "prompt", "Жук и ёж [MASK]", "“Text” is outside the model's vocab"),
                ("explain", "prompt", "[MASK]" * 65, "over 64 masks"),
                ("score", "text", "a " * 500, "at most 180"),
            ],
        ),
        ("t5", [("score", "context", "the " * 400, "“Source” is too long")]),
    ],
)
def test_errors_name_the_pages_controls_in_its_language(name, faults, visit, served):
    page = visit(served(name))
    for mode, field, text, words in faults:
        page.click(f"[value={mode}]")
        page.fill(f"[name={field}]", text)
        if mode == "chat":
            page.click("[name=send]")
        assert words in settled(page).inner_text("#problem")
        assert page.input_value(f"[name={field}]") == text
        for is_english in False, True:
            page.click("[data-key=language]")
            message = settled(page).get_by_role("alert").inner_text()
            labels = page.locator(":is(.field > span, button, summary):visible").all_inner_texts()
            assert set() < set(re.findall("“(.*?)”", message)) <= set(labels)
            assert bool(re.search("[a-z]", message)) == is_english


def test_an_error_that_the_page_has_no_words_for_is_in_its_language_too(visit, serve, altered):
    server = serve(nextok.load(altered("t5", guidance_scale=2), threads=1))
    page = settled(visit(server, locale="zh-CN"))
    assert page.get_by_role("alert").inner_text() == "当前模型无法完成这项操作。"
    page.click("#problem summary")
    assert "guidance_scale" in page.inner_text("#problem")


def test_every_control_has_a_name(visit, served):
    page = visit(served("gpt2"))
    for mode in "chat", "score", "explain":
        page.click(f"[value={mode}]")
        tree = "".join(settled(page).locator(each).aria_snapshot() for each in ("#inputs", "main"))
        assert not re.search(r"- (slider|textbox|button|log)(?! \")", tree)
    names = re.findall(r'- slider "(.*?)"', tree)
    assert names == ["Temperature", "Top-k", "Top-p", "Beams", "New tokens"]


def test_the_samples_are_in_a_language_that_the_model_reads(visit, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(specs, "ALPHABET", "中国的首都是北京。今天气很好，我们去公园散步")
    specs.save(tmp_path, specs.bert())
    page = settled(visit(serve(nextok.load(tmp_path, threads=1))))
    assert page.input_value("[name=prompt]") == "中国的首都是北[MASK]。"
    assert page.is_visible("button.piece") and page.input_value("[name=text]").startswith("今天")


def test_a_translator_of_many_languages_has_fields_for_them(visit, served):
    page = settled(visit(served("mbart")))
    assert page.input_value("[name=prompt]") == "The house is small."
    data = explained(page, lambda: page.get_by_label("Into").select_option("de_DE"))
    assert [data["options"][f"{end}_lang"]["value"] for end in ("source", "target")] == [
        "en_XX",
        "de_DE",
    ]
    page.click("[value=score]")
    page.fill("[name=text]", "the cat")
    assert settled(page).is_visible(".figures")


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

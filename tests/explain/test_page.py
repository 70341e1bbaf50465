"""The page in Chromium. No test may cause a console error or a request."""

import math
import re

import pytest
from toy import END, ordinary_ids, scripted, toy

from nextok.explain.explanation import page_file

SAMPLING = {"temperature": 0.8, "top_k": 4, "top_p": 0.8, "repetition_penalty": 1.3, "seed": 1}
SIX = {"min_new_tokens": 6, "max_new_tokens": 6}


@pytest.fixture
def visit(browser, tmp_path):
    pages, faults = [], []

    def open_page(html, width=1100, **settings):
        path = tmp_path / f"{len(pages)}.html"
        path.write_text(html if isinstance(html, str) else html.to_html(), encoding="utf-8")
        settings = {"locale": "en-US", "viewport": {"width": width, "height": 800}} | settings
        pages.append(page := browser.new_page(**settings))
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on(
            "request", lambda request: request.url == path.as_uri() or faults.append(request.url)
        )
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []


def keyed(page, key):
    return page.locator(f'[data-key="{key}"]')


def panel(page, name):
    return page.locator(f'[data-panel="{name}"]')


def shown_step(page):
    return page.locator(".stepper b").inner_text()


def share(element):
    return float(element.evaluate("element => element.style.getPropertyValue('--share')"))


def assert_sound(page):
    """Every blank is filled, every figure is one, and the page is no wider than its window."""
    assert not re.search(r"undefined|NaN|null|\[object|\{\w+\}", page.locator("main").inner_text())
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_decoder(visit, tiny_model):
    explanation = tiny_model("gpt2").explain("The quick brown fox", **SAMPLING, **SIX)
    page = visit(explanation)
    shares = [share(keyed(page, f"step-{index}")) for index in range(6)]
    surprisals = [min(-step.logprob, math.log(1000)) for step in explanation.steps]
    assert sorted(range(6), key=shares.__getitem__) == sorted(range(6), key=surprisals.__getitem__)
    for step in explanation.steps[1::2]:
        keyed(page, f"step-{step.index}").click()
        assert shown_step(page) == f"Step {step.index}"
        (chosen,) = [each for each in step.candidates if each.token_id == step.token_id]
        assert [share(bar) for bar in page.locator(".chosen .bar").all()] == chosen.probabilities
        removed = sum(each.removed_by is not None for each in step.candidates)
        assert page.get_by_text("✕ removed").count() == removed
        assert page.locator(".guesses li").count() == len(step.guesses) == 2

    (stack,) = explanation.to_dict()["inside"]["stacks"]
    keyed(page, "attention-layer").select_option("1")
    keyed(page, "head-2").click()
    weights, count = stack["attention"][1]["weights"][2][-1], len(stack["rows"])
    titles = page.locator(".heatmap .current td").evaluate_all("cells => cells.map(c => c.title)")
    shown = [float(re.search(r"([\d.]+)%$", title)[1]) / 100 for title in titles]
    assert shown == pytest.approx(weights, abs=6e-4)
    assert page.locator("td.masked").count() == count * (count - 1) // 2

    page.locator(".heatmap tbody th").nth(1).click()  # a token of the prompt
    shapes = panel(page, "path").locator("code").all_inner_texts()
    assert {"2", "2 × 40", "4 × 2 × 2", "2 × 160"} == set(shapes)
    assert "max_new_tokens = 6" in panel(page, "text").inner_text()
    assert_sound(page)


def test_a_beam_searched_translation(visit, tiny_model):
    explanation = tiny_model("marian").explain("Hello there, she said.", num_beams=3, **SIX)
    facts, page = explanation.to_dict(), visit(explanation)
    nodes = [node for level in facts["beams"] for node in level]
    for fate in "kept", "pruned", "finished":
        count = sum(node["fate"] == fate for node in nodes)
        assert page.locator(f".tree button.{fate}").count() == count > 0
        page.locator(f".tree button.{fate}").last.click()
        assert fate in panel(page, "beams").locator(".ending").inner_text().lower()
    page.locator(".tree button.best").nth(2).click()
    assert shown_step(page) == "Step 2"

    source = len(facts["source"])
    assert panel(page, "alignment").locator("td").count() == 6 * source
    for kind, cells in ("Decoder, to the source", 6 * source), ("Encoder, to itself", source**2):
        keyed(page, "attention-kind").select_option(kind)
        assert keyed(page, "attention-map").locator("td:not(.masked)").count() == cells
    assert f"4 × 3 × {source}" in panel(page, "path").inner_text()
    keyed(page, "path-stack").select_option("Encoder")
    assert f"4 × {source} × {source}" in panel(page, "path").inner_text()
    assert_sound(page)


def test_a_masked_chinese_sentence(visit, tiny_model):
    explanation = tiny_model("bert").explain("北京是[MASK]国的首[MASK]。")
    page = visit(explanation, locale="zh-CN")
    keyed(page, "step-1").click()
    assert shown_step(page) == "掩码 1"
    assert (
        page.locator(".chosen .token").inner_text().lstrip("·")
        == explanation.steps[1].text.lstrip()
    )
    assert page.locator(".heatmap .current th").inner_text() == "[MASK]"
    assert page.locator("td.masked").count() == 0
    assert page.locator("html").get_attribute("lang") == "zh-Hans"
    keyed(page, "language").click()
    assert shown_step(page) == "Mask 1"
    assert_sound(page)


def test_an_ngram(visit, ngram):
    explanation = ngram.explain("w9 w8 w7", temperature=1.3, seed=0, **SIX)
    page = visit(explanation)
    assert max(len(step.lookups) for step in explanation.steps) > 2
    for step in explanation.steps:
        keyed(page, f"step-{step.index}").click()
        *factors, product = page.locator(".lookups td:last-child").all_inner_texts()
        figures = [float(text.lstrip("×= ")) for text in (*factors, product)]
        assert len(factors) == len(step.lookups)
        assert [math.prod(figures[:-1]), figures[-1]] == pytest.approx(
            [math.exp(step.logprob)] * 2, 0.02
        )
    assert_sound(page)


def test_the_keyboard(visit, tiny_model):
    page = visit(tiny_model("llama").explain("a fox", **SIX))
    page.keyboard.press("ArrowRight")
    assert shown_step(page) == "Step 1"
    for key in "Tab", "Tab", "Tab", "End", "ArrowRight", "ArrowLeft":  # two switches, then the text
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.dataset.key") == "step-4"
    keyed(page, "previous").focus()
    for _ in range(2):
        page.keyboard.press("Enter")
    assert shown_step(page) == "Step 2"
    keyed(page, "attention-layer").focus()
    page.keyboard.press("ArrowDown")
    assert page.evaluate("document.activeElement.dataset.key") == "attention-layer"
    assert (keyed(page, "path-layer").input_value(), shown_step(page)) == ("1", "Step 2")


def test_the_panel_being_read_stays_put(visit, tiny_model):
    page = visit(tiny_model("gpt2").explain("a fox", min_new_tokens=1, max_new_tokens=2))
    page.get_by_role("button", name="Attention").click()
    before = {name: panel(page, name).bounding_box() for name in ("candidates", "attention")}
    page.keyboard.press("ArrowRight")  # to a step with one stage fewer
    assert panel(page, "candidates").bounding_box()["height"] < before["candidates"]["height"]
    assert panel(page, "attention").bounding_box()["y"] == pytest.approx(
        before["attention"]["y"], abs=1
    )


def test_the_theme_follows_the_system_until_switched(visit):
    page = visit(scripted("ab").explain([END]), color_scheme="dark")

    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0])

    assert brightness() < 40
    keyed(page, "theme").click()
    assert brightness() > 215


def test_every_kind_of_page_fits_a_phone_in_both_languages(visit, models):
    blocked = toy("ab", lambda _: [0, 2, 1]).explain([1], min_new_tokens=9, no_repeat_ngram_size=1)
    explanations = [
        models("lstm").explain("a fox", **SIX),
        models("rnn").explain("a fox", num_beams=2, temperature=2, **SIX),
        models("classic").explain("a fox", presence_penalty=1, logit_bias={5: -math.inf}, **SIX),
        models("bert-bare").explain("a fox"),
        models("flan-t5").explain(ordinary_ids(120), steps=[1], layers=[1], **SIX),
        models("t5-bin").explain("a fox", layers=[2], max_new_tokens=0),
        blocked,
    ]
    page = visit(blocked, width=360)
    for explanation in explanations:
        facts = explanation.to_dict()
        page.evaluate("facts => nextok.render(document.querySelector('main'), facts)", facts)
        assert panel(page, "omitted").locator("li").count() == len(facts["omitted"])
        for _ in "en", "zh":
            assert_sound(page)
            page.keyboard.press("ArrowRight")
            keyed(page, "language").dispatch_event("click")
        assert_sound(page)
    assert page.get_by_text("✕ removed").count() == 3


def test_a_seed_is_shown_exactly_or_marked_as_rounded(visit):
    for seed, shown in (2**53 - 1, "9007199254740991"), (2**53 + 1, "≈ 9.00720e+15"):
        page = visit(scripted("ab").explain([END], top_k=1, seed=seed))
        assert shown in panel(page, "options").inner_text()


def test_text_stays_text(visit):
    pieces = ["</script>", "<img src=x onerror=alert(1)>", "<!--<script>", "$data ${x} {token}"]
    explanation = scripted([*pieces, "\x1b\u202e", b"\xe5"]).explain([END], stop="</style>")
    expected = [*pieces, "\\u001b\\u202e", "\\xe5", "</s>"]
    assert visit(explanation).locator("button.piece").all_inner_texts() == expected
    notebook = visit(f'<!doctype html><meta charset="utf-8">{explanation._repr_html_()}')
    frame = notebook.frame_locator("iframe")
    frame.locator("button.piece").nth(1).click()
    assert frame.locator("button.piece").all_inner_texts() == expected
    assert frame.locator("img").count() == 0


def test_both_languages_have_every_phrase(browser):
    page = browser.new_page()
    english, chinese = (
        page.evaluate(f"() => {{ {page_file('scripts', f'{name}.js')}; return {name.upper()} }}")
        for name in ("english", "chinese")
    )
    page.close()
    blanks = [
        {key: sorted(re.findall(r"\{\w+\}", phrase)) for key, phrase in phrases.items()}
        for phrases in (english, chinese)
    ]
    assert blanks[0] == blanks[1]

"""The page by keyboard, by touch, on a phone and in other scripts, in Chromium and in Firefox."""

import math
import re
import shutil

import numpy as np
import pytest
from explain import firefox
from toy import END, arbitrary_logits, ordinary_ids, scripted, toy


def exactly(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def page(request, tmp_path_factory):
    if request.param == "firefox":
        if not (path := shutil.which("firefox-esr") or shutil.which("firefox")):
            pytest.skip("firefox is not on PATH")
        with firefox.launched(path, tmp_path_factory.mktemp("profile")) as page:
            yield page
        return
    page = request.getfixturevalue("browser").new_page(locale="en-US", has_touch=True)
    page.faults = []
    page.on("console", lambda message: page.faults.append(message.text))
    page.on("pageerror", lambda error: page.faults.append(error.stack))
    yield page
    page.close()


@pytest.fixture
def show(page, tmp_path):
    def open_page(explanation, width=1100):
        (path := tmp_path / "page.html").write_text(explanation.to_html(), encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 700})
        page.goto(path.as_uri())
        return explanation.to_dict()

    page.faults.clear()
    yield open_page
    assert not re.search(r"undefined|NaN|\[object|\{\w+\}", text(page, "main"))
    assert page.faults == []


def keyed(key):
    return f'[data-key="{key}"]'


def every(page, selector, function="each => each.textContent"):
    return page.evaluate(
        f"selector => [...document.querySelectorAll(selector)].map({function})", selector
    )


def text(page, selector):
    (only,) = every(page, selector)
    return only


def lefts(page, selector):
    """Of the first character in each element that is not a space, which may go either way."""
    function = """each => {
      const node = document.createTreeWalker(each, NodeFilter.SHOW_TEXT).nextNode();
      const [range, start] = [new Range(), node.data.search(/\\S/)];
      range.setStart(node, start);
      range.setEnd(node, start + 1);
      return range.getBoundingClientRect().left;
    }"""
    return every(page, selector, function)


def press(page, *keys):
    """Returns the key of the element that then has the focus."""
    for key in keys:
        page.keyboard.press(key)
    return page.evaluate("() => document.activeElement.dataset.key")


def choose(page, key, index):
    page.evaluate(
        """([selector, index]) => {
          const select = document.querySelector(selector);
          select.selectedIndex = index;
          select.dispatchEvent(new Event("change"));
        }""",
        [keyed(key), index],
    )


def test_every_beam_box_is_reached_by_keyboard(page, show):
    # The winner ends at once, so no step of the text leads to the later columns.
    model = toy("abc", lambda tokens: [3, 2, 1.5, 0] if len(tokens) == 1 else [0, 2, 1.5, 1])
    facts = show(model.explain([END], num_beams=2, length_penalty=0, max_new_tokens=3))
    levels = facts["beams"]
    assert (len(facts["steps"]), len(levels)) == (1, 3)
    page.click(keyed("beams-link"))
    assert press(page, "Tab") == "node-0-0"
    for level, nodes in enumerate(levels):
        assert press(page, *["ArrowUp"] * (len(nodes) - 1)) == f"node-{level}-0"
        for rank in range(1, len(nodes)):
            assert press(page, "ArrowDown") == f"node-{level}-{rank}"
            assert text(page, ".hypothesis").endswith(nodes[rank]["text"])
        press(page, "ArrowRight")
    assert press(page, "ArrowLeft") == f"node-1-{levels[2][-1]['parent']}"
    assert [press(page, "Home"), press(page, "End")] == ["node-0-0", "node-2-0"]
    assert not (press(page, "Tab") or "").startswith("node")


def test_no_link_or_redraw_loses_the_focus(page, show, tiny_model):
    show(tiny_model("gpt2").explain("a fox", **exactly(5)))
    page.evaluate("() => [...document.querySelectorAll('.jumps button')][1].focus()")
    assert press(page, "ArrowRight") == "attention-link"
    assert press(page, "Enter") == "attention-title"
    assert press(page, "ArrowRight", "Tab") == "attention-layer"
    page.click("summary")
    assert press(page, "ArrowRight") == "defaults"
    assert text(page, ".stepper b") == "Step 3"


def test_rows_and_columns_that_are_left_out_are_marked(page, show, tiny_model):
    facts = show(tiny_model("t5").explain(ordinary_ids(110), layers=[1], **exactly(60)))
    gaps = "each => [each.sectionRowIndex, each.textContent]"
    for key in "alignment", "attention-map":
        assert every(page, f"{keyed(key)} tr.gap", gaps) == [[32, "⋯ 12 left out ⋯"]]
    assert "48 of 60 steps have a row" in text(page, "[data-panel=alignment]")
    columns = every(page, f"{keyed('alignment')} thead th.gap")
    assert sum(int(each.strip("⋮")) for each in columns) == len(facts["source"]) - 96

    model = tiny_model("t5")
    brief = {"logit_bias": {model.tokenizer.eos: 99}, "split_sentences": True}
    show(model.explain("A fox sleeps. The dog runs.", **brief))
    assert every(page, f"{keyed('alignment')} tr.gap", gaps) == [[1, "⋯ 1 left out ⋯"]]
    page.click(keyed("step-1"))
    assert "for the first only" in text(page, "[data-panel=path]")


def test_a_figure_of_a_grid_needs_no_mouse(page, show, tiny_model, models):
    facts = show(tiny_model("t5").explain("a quick fox", **exactly(4)), width=900)
    alignment = facts["inside"]["stacks"][1]["alignment"]

    def figure(panel):
        return float(
            re.search(r"[−\d.]+(?=%?$)", text(page, f"[data-panel={panel}] .readout"))[0].replace(
                "−", "-"
            )
        )

    page.click(keyed("alignment-link"))
    assert press(page, "Tab", "ArrowDown", "ArrowDown", "End", "ArrowLeft") == "alignment-cell"
    assert figure("alignment") == pytest.approx(100 * alignment[2][-2], abs=0.06)
    assert text(page, ".stepper b") == "Step 0"
    assert (press(page, "Enter"), text(page, ".stepper b")) == ("alignment-cell", "Step 2")
    assert figure("alignment") == pytest.approx(100 * alignment[2][-2], abs=0.06)
    page.tap(f"{keyed('alignment')} tr:nth-child(4) td:nth-of-type(2)")
    assert figure("alignment") == pytest.approx(100 * alignment[3][1], abs=0.06)

    (stack,) = show(models("rnn").explain([5, 6], **exactly(2)))["inside"]["stacks"]
    page.tap(f"{keyed('state')} tr:nth-child(2) td:nth-of-type(3)")
    state = next(point for point in stack["path"] if point["part"] == "hidden")
    assert figure("state") == pytest.approx(state["values"][1][2], abs=0.006)


def test_each_stage_lists_what_it_removed(page, show):
    model = toy([f" w{index}" for index in range(1, 30)], lambda _: [-99, *range(29, 0, -1)])
    show(model.explain([END], top=2, bad_words="w20", top_k=9, seed=0, max_new_tokens=1))
    banned, filtered = every(page, ".removals")
    assert re.fullmatch(r"Removed 1:·w20 <0.01%", banned)
    assert re.fullmatch(r"Removed 20:·w10 <0.01%·w11 <0.01%and 18 more", filtered)


def test_a_beams_runners_up_are_listed(page, show):
    model = toy("abcdefghijklmnopqrst", arbitrary_logits(21))
    results = model.generate([END], num_beams=10, num_return_sequences=10, **exactly(3))
    facts = show(model.explain([END], top=1, num_beams=10, **exactly(3)))
    assert every(page, "[data-panel=beams] .hypotheses p") == [
        each.text for each in results.hypotheses
    ]
    assert every(page, ".tree .more") == [f"and {20 - len(level)} more" for level in facts["beams"]]
    fates = every(page, ".candidates tbody small:not(.id)")
    assert sorted(fates) == ["kept"] * 9 + ["pruned"] * 6 + ["✓ chosen"]


def test_tokens_stand_under_their_character(page, show):
    data = "北京 🙂".encode()
    pieces = [data[:2], data[2:4], data[4:6], data[6:8], data[8:10], data[10:], b"\xe5", "!"]
    # The prompt ends inside a character.
    size = len(pieces) + 1
    model = toy(pieces, lambda tokens: 10 * np.eye(size)[(tokens[-1] + 1) % size])
    show(model.explain([1, 2, 3, 4], num_beams=2))
    assert every(page, ".character > bdi") == ["北京", " 🙂"]
    assert every(page, ".character .piece") == ["e5 8c", "97 e4", "ba ac", "f0", "9f 99", "82"]
    assert every(page, ".passage p > .piece") == ["\\xe5", "!", "</s>"]
    tops = every(page, ".character > *", "each => each.getBoundingClientRect().top")
    assert tops[0] == tops[2] < tops[1] == tops[3]
    page.click(keyed("step-1"))
    assert (text(page, ".stepper .before"), text(page, ".stepper .token")) == ("北京 ", "🙂₃")
    assert text(page, ".chosen bdi") == "🙂₃"


def test_every_view_names_a_part_by_its_character(page, show, tiny_model):
    facts = show(tiny_model("gpt2").explain("鑫", max_new_tokens=1))
    assert [each["text"] for each in facts["prompt"]] == ["\\xe9", "\\x91", "\\xab"]
    for selector in ".heatmap tbody .token", ".heatmap thead .token", ".station:first-child .token":
        assert every(page, selector)[:3] == ["鑫₁", "鑫₂", "鑫₃"]


def test_missing_attention_says_why(page, show, tiny_model, monkeypatch):
    monkeypatch.setattr("nextok.explain.replay.WEIGHTS", 1)
    show(tiny_model("gpt2").explain("a fox", **exactly(2)))
    assert "weights of layer 0 were left out" in text(page, "[data-panel=path]")
    choose(page, "path-layer", 0)
    assert "--layers 0" in text(page, "[data-panel=attention]")
    choose(page, "path-layer", 1)
    assert "left out" not in text(page, "[data-panel=path]") + text(page, "[data-panel=attention]")

    show(tiny_model("lfm2").explain("a fox", **exactly(2)))
    choose(page, "path-layer", 0)
    assert "no attention at layer 0" in text(page, "[data-panel=attention]")
    show(tiny_model("lfm2").explain("a fox", layers=[0], **exactly(2)))
    assert "None of the layers" in text(page, "[data-panel=attention]")
    facts = show(tiny_model("t5-bin").explain("a fox", layers=[2], **exactly(2)))
    choose(page, "path-stack", [stack["layers"] for stack in facts["inside"]["stacks"]].index(2))
    assert "beyond this stack's last" in text(page, "[data-panel=path]")


def test_right_to_left_text_keeps_its_order(page, show):
    hebrew = ["של", "ום", " New", " York", " 1", "2", " ע", b"\xd7", b"\x95", "לם", "\n"]
    show(scripted([*hebrew, "so", " مر", "حبا", " ok"]).explain([END], stop=["אב", "גד"]))
    places = lefts(page, ".piece[data-key]")
    visual = [step for step in sorted(range(16), key=places.__getitem__) if step != 8]
    assert [step for step in visual if step < 11] == [10, 9, 7, 6, 2, 3, 4, 5, 1, 0]
    assert [step for step in visual if step >= 11] == [11, 13, 12, 14, 15]

    page.click(keyed("step-0"))
    assert press(page, "ArrowRight") == "step-1"
    before, token = lefts(page, ".stepper :is(.before, .token)")
    assert token < before
    first, second = lefts(page, f"{keyed('option-stop')} bdi")
    assert first < second


def test_no_table_overflows_a_phone(page, show, models):
    long = ["w" * 90, " " * 60, "e", "f"]
    options = {"repetition_penalty": 1.2, "presence_penalty": 1, "logit_bias": {1: 1}, "seed": 0}
    options |= {"temperature": 0.9, "top_k": 4, "top_p": 0.99, "min_p": 0.01, "stop": "s" * 200}
    wider = """each => [each.className, each.getBoundingClientRect().right -
      each.closest(".panel").getBoundingClientRect().right]"""
    for explanation in (
        scripted(long).explain([1], num_beams=2, **options, **exactly(3)),
        scripted(long).explain([END], regex="w+ +" + "e?" * 99),
        models("n-gram").explain("w9 w8 w7", **exactly(2)),
        models("t5").explain("a fox", **exactly(2)),
    ):
        show(explanation, width=320)
        page.click("summary")
        for _ in "en", "zh":
            tables = every(page, "table:not(.heatmap), table:not(.heatmap) :is(th, td)", wider)
            assert [name for name, excess in tables if excess > 0] == []
            assert page.evaluate("() => document.documentElement.scrollWidth") <= 320
            page.click(keyed("language"))


def test_a_grammar_is_a_stage(page, show):
    model = toy(["maybe", "null", "7"], lambda tokens: [1, 3, 2, 0])
    schema = {"enum": [None, 7], "default": None}
    show(model.explain([END], json_schema=schema, logit_bias={3: -math.inf}))
    assert every(page, ".stages li > b") == ["Model", "Logit bias", "Grammar", "Choice"]
    assert re.search("satisfy json_schema,.*Removed 2:maybe", every(page, ".stages li")[2])
    assert text(page, keyed("option-json_schema")) == '{"enum":[null,7],"default":null}'
    assert text(page, keyed("option-logit_bias")) == '{"3":"-inf"}'
    page.click(keyed("language"))
    assert every(page, ".stages li > b")[2] == "语法约束"

    for name, source in ("regex", r"\d<b>|7"), ("grammar", 'start: A\nA: "7"'):
        show(model.explain([END], **{name: source}))
        assert text(page, keyed(f"option-{name}")) == source

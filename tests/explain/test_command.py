"""`nextok explain`."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from toy import END, scripted, toy

from nextok.cli.explain import describe
from nextok.cli.main import main

SAMPLING = "--temperature", "0.8", "--top-k", "3", "--seed", "1", "--max-new-tokens", "6"
SAME = {"temperature": 0.8, "top_k": 3, "seed": 1, "max_new_tokens": 6}


@pytest.fixture
def explain(capsys, models, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*words, model="llama", status=0):
        name = models(model)._runtime.name
        capsys.readouterr()
        assert main(["explain", "-m", name, "--threads", "1", *words]) == status
        return capsys.readouterr()

    return run


def test_json_and_the_page_are_the_librarys(explain, models, tmp_path):
    focus = "--top", "4", "--layers", "1", "--steps", "0,2-3"
    out, err = explain("a fox", *SAMPLING, *focus, "--json", "--html", "page.html")
    expected = models("llama").explain("a fox", top=4, layers=[1], steps=[0, 2, 3], **SAME)
    assert json.loads(out) == expected.to_dict()
    assert (tmp_path / "page.html").read_bytes().decode() == expected.to_html()
    assert "page.html" in err
    assert explain("a fox", *SAMPLING, *focus, "--html", "-").out == expected.to_html()
    assert models("llama")._runtime.name not in expected.to_html()


def test_chat_uses_the_template(explain, models):
    facts = json.loads(explain("你好", "--chat", "--json", *SAMPLING, model="qwen3").out)
    expected = models("qwen3").tokenizer.encode_chat([{"role": "user", "content": "你好"}])
    assert [token["token_id"] for token in facts["prompt"]] == expected
    assert "leave out --chat" in explain("w1", "--chat", model="n-gram", status=2).err


def test_the_table():
    model = toy("ABCDEF", lambda _: [-99, 2.15, 1.80, 1.20, 0.60, 0.20, -0.10])
    options = {"temperature": 0.8, "top_k": 3, "top_p": 0.8, "max_new_tokens": 1, "seed": 0}
    text = describe(model.explain([END], top=4, **options).to_dict(), None)
    assert (
        "  logit   model  temperature   top_k   top_p  token\n"
        '   2.15  39.19%       44.60%  51.27%  60.77%  "A"\n'
        '   1.80  27.62%       28.80%  33.10%  39.23%  "B"  <- chosen\n'
        '   1.20  15.16%       13.60%  15.64%       -  "C"  removed by top_p\n'
        '   0.60   8.32%        6.43%       -       -  "D"  removed by top_k\n'
        "              7            7       3       2  tokens left\n"
        '  top_k removed "D" 6.43%, "E" 3.90%, "F" 2.68%, "</s>" 0.00%\n'
        '  top_p removed "C" 15.64%\n'
    ) in text
    assert text.endswith('Output: "B"\nEnded because it reached --max-new-tokens 1.\n')


@pytest.mark.parametrize(
    ("model", "words", "expected"),
    [
        ("gpt2", ["a fox", *SAMPLING], ["x 160", "Best guess by layer", "4 of 6 steps in detail"]),
        ("gpt2", ["a fox", "--max-new-tokens", "0"], ['Output: ""']),
        ("gpt2", ["a fox", *SAMPLING, "--layers", "", "--steps", "5"], ["Step 5"]),
        ("t5", ["a fox", "--num-beams", "2", "--max-new-tokens", "3"], ["pruned", "In the source"]),
        ("bert", ["北京是[MASK]国"], ["Mask 0", "Attends to", "ln p  entropy"]),
        ("bert-bare", ["a fox"], ["The path of"]),
        ("n-gram", ["w9 w8 w7", *SAMPLING], ["4-gram", "not found", "found, ln p"]),
        ("lstm", ["a fox", *SAMPLING], ["The state is 48 numbers"]),
    ],
)
def test_every_kind_of_model_has_its_tables(model, words, expected, explain):
    out = explain(*words, model=model).out
    assert [phrase for phrase in expected if phrase not in out] == []


def test_a_grammar_is_a_column_and_its_option_is_shown(explain):
    out = explain("a fox", "--json-schema", '{"enum": [null, 1]}', "--top", "2").out
    assert '  json_schema = {"enum": [null, 1]} (given)\n' in out
    assert re.search(r"model +grammar +token\n", out)
    assert re.search(r'\n  grammar removed ".*%, ".*%, and [\d,]+ more\n', out)
    out = explain("a fox", "--regex", "a" * 300, "--max-new-tokens", "1").out
    assert "aaa... 102 more characters (given)" in out


def test_a_tool_call_is_shown(models):
    tools = [{"type": "function", "function": {"name": "now"}}]
    chat = [{"role": "user", "content": "a"}]
    explanation = models("qwen3").explain(chat, tools=tools, tool_choice="now", layers=[])
    assert 'Output: "" and a call of now({' in describe(explanation.to_dict(), None)


def test_runners_up_and_characters_are_spelled_out():
    model = toy([b"\xe5\x8c", b"\x97", "a"], lambda tokens: 3 * np.eye(4)[tokens[-1] % 2 + 1])
    text = describe(model.explain([3, 1, 2], num_beams=2, max_new_tokens=2).to_dict(), None)
    assert 'Prompt: "a" "北"("\\xe5\\x8c" "\\x97")\n' in text
    assert '"北"  <- leads to the result' in text
    assert re.search(r'Output: "北" \(score .*\)\n  then: ', text)


def test_a_blocked_step_is_always_in_detail():
    model = toy("abcdef", lambda _: range(7))
    facts = model.explain([1], min_new_tokens=9, no_repeat_ngram_size=1).to_dict()
    assert "Step 5: every token is forbidden" in describe(facts, None)


def test_a_list_that_is_cut_says_so():
    facts = scripted("ab").explain([END], stop=list(map(str, range(60)))).to_dict()
    assert "50 of 60 values of stop" in describe(facts, None)


def test_no_text_can_drive_the_terminal():
    controls = ["\x1b[2J", "\r", "\x9b", "\u202e", "\x07"]
    explanation = scripted(controls).explain(
        [1, END], num_beams=2, stop="\x9b\x1b", max_new_tokens=5
    )
    text = describe(explanation.to_dict(), None)
    assert text.replace("\n", "").isprintable()
    assert '"\\x1b[2J"' in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--steps", "3-1"], "--steps must be numbers and ranges"),
        (["--steps", "first"], "--steps must be numbers and ranges"),
        (["--steps", "0-999999999"], "--steps names more than 256"),
        (["--layers", "9"], "--layers must be from 0 to 1"),
        (["--top", "0"], "--top must be"),
        (["--html", "missing/page.html"], "Cannot write missing.page.html"),
        (["--html", "-", "--json"], "share standard output"),
    ],
)
def test_bad_flags_are_refused(words, message, explain):
    out, err = explain("a", *words, status=2)
    assert (out, err.count("\n")) == ("", 1)
    assert re.search(message, err)


def test_a_failure_spares_the_old_page(explain, tmp_path):
    (tmp_path / "page.html").write_text("old")
    explain("a", "--layers", "9", "--html", "page.html", status=2)
    assert (tmp_path / "page.html").read_text() == "old"


def test_explaining_needs_no_torch_and_generating_does_not_wait_for_it(tiny_folder):
    program = (
        "import sys, nextok; model = nextok.load(sys.argv[1]);"
        "model.generate('a', max_new_tokens=1); assert 'nextok.explain' not in sys.modules;"
        "model.explain('a', max_new_tokens=1).to_html();"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tiny_folder("gpt2")], check=True)

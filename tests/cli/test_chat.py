import json
from dataclasses import asdict
from pathlib import Path

import pytest
from chatting import CALLS, CLOCK, WEATHER, saying

from nextok.cli import flags

BRIEF = ("--max-new-tokens", 4)


def user(content):
    return {"role": "user", "content": content}


def test_a_conversation_remembers_its_turns(cli, tiny_model):
    messages, expected = [{"role": "system", "content": "be"}], []
    for line in "hi", "北京 <|im_end|>":
        messages.append(user(line))
        expected.append(tiny_model("llama").generate(messages, max_new_tokens=4))
        messages.append({"role": "assistant", "content": expected[-1].text})
    words = "--system", "be", *BRIEF
    run = cli("chat", *words, "--json", stdin="hi\n\n北京 <|im_end|>\n")
    assert run.objects == [asdict(each) for each in expected]
    assert cli("chat", "hi", *words).out == expected[0].text + "\n"


def test_a_conversation_forgets_its_oldest_turns_to_fit(cli, tiny_model):
    turns = ["龘" * 60, "𠮷" * 45]  # a token for each byte
    run = cli("chat", "--system", "be", *BRIEF, "--json", stdin="\n".join(turns))
    alone = [{"role": "system", "content": "be"}, user(turns[1])]
    assert run.objects[1] == asdict(tiny_model("llama").generate(alone, max_new_tokens=4))
    assert run.err.count("forgetting the oldest exchange") == 1


TEMPLATE = 'Is {Review}, with {{ stars }} stars, praise? Say {"praise": {"sure": true}}'
BAD_TOOLS = json.dumps(
    [CLOCK | {"function": {"name": "f", "parameters": {"properties": {"a": {"type": "str"}}}}}]
)
CHOICES = "--choices", "the fox", "--choices", "a dog"


def asked(review, stars):
    text = f'Is {review}, with {stars} stars, praise? Say {{"praise": {{"sure": true}}}}'
    return [{"role": "system", "content": "Judge."}, {"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", 'review,stars\n"good, {stars}",5\n\n北京,\n'),
        (
            "in.jsonl",
            '{"review": "good, {stars}", "stars": 5}\n{"review": "北京", "stars": null}\n',
        ),
    ],
)
def test_a_template_runs_over_a_table(name, content, cli, tiny_model):
    Path(name).write_text(content, encoding="utf-8")
    words = "--template", TEMPLATE, "--system", "Judge.", "--json", *CHOICES
    rows = cli("chat", "-i", name, *words).objects
    chats = [asked("good, {stars}", 5), asked("北京", "")]
    expected = tiny_model("llama").generate(chats, choices=["the fox", "a dog"])
    assert [(row["text"], row["logprobs"]) for row in rows] == [
        (each.text, each.logprobs) for each in expected
    ]
    assert [row["review"] for row in rows] == ["good, {stars}", "北京"]


def test_lines_are_messages_or_fill_a_template(cli, tiny_model):
    Path("in.txt").write_text("a fox\n\na dog\n")
    for words, form in ((), "{}"), (("--template", "Say {}!"), "Say {}!"):
        rows = cli("chat", "-i", "in.txt", "--json", "--max-new-tokens", 4, *words).objects
        chats = [[{"role": "user", "content": form.format(each)}] for each in ("a fox", "a dog")]
        first, last = tiny_model("llama").generate(chats, max_new_tokens=4)
        assert [row["token_ids"] for row in rows] == [first.token_ids, None, last.token_ids]


def test_a_columns_name_may_have_an_apostrophe(cli, tiny_model):
    Path("in.csv").write_text("review,Ada's view\ngood,bad\n")
    template = "{review} {Ada's view} {'a': 1}"
    (row,) = cli("chat", "-i", "in.csv", "--json", "--template", template, *BRIEF).objects
    expected = tiny_model("llama").generate([user("good bad {'a': 1}")], max_new_tokens=4)
    assert row["logprobs"] == expected.logprobs


def test_likely_slips_with_a_template_are_pointed_out(cli):
    Path("in.txt").write_text("fox\ndog\n")
    run = cli("chat", "-i", "in.txt", "--template", "Say:\\n{}", "--choices", "yes,no")
    assert run.out == "yes,no\nyes,no\n"
    assert "--template is literal" in run.err and "repeat --choices" in run.err
    assert "put {} in --template" in cli("chat", "-i", "in.txt", "--template", "{text}").refusal


def test_a_table_resumes_only_under_the_same_template(cli):
    rows = [f"review {number},{number}\n" for number in range(4)]
    words = "chat", "-i", "in.csv", "-o", "out.csv", "--temperature", 1, "--seed", 3, *CHOICES
    Path("in.csv").write_text("review,stars\n" + "".join(rows))
    assert cli(*words, "--template", TEMPLATE).status == 0
    whole = Path("out.csv").read_bytes()
    Path("in.csv").write_text("review,stars\n" + "".join(rows[:2]) + "long " * 400 + ",1\n")
    assert "line 4" in cli(*words, "--template", TEMPLATE).refusal
    Path("in.csv").write_text("review,stars\n" + "".join(rows))
    assert "another --template" in cli(*words, "--template", "{review}", "--resume").refusal
    assert "Resuming after 2" in cli(*words, "--template", TEMPLATE, "--resume").err
    assert Path("out.csv").read_bytes() == whole


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--template", "Is {reveiw} praise?"], "--template, name one of 'review'"),
        (["--template", "Is it praise?"], "no place for a record's text"),
        (["--template", "{} {stars}"], "name that column too"),
        (["Is {review} praise?"], "give it as --template"),
        (["--json-schema", "{oops"], "--json-schema is not valid JSON"),
        (["--json-schema", "schema.json"], "schema.json"),
        (["--column", "review", "--regex", "("], "--regex cannot be enforced"),
        (["--template", "{review}", "--choices", "yes", "no"], "repeat the flag"),
        (["--column", "review", "--on-error", "skip", "--tools", BAD_TOOLS], "#/properties/a/type"),
    ],
)
def test_what_is_wrong_with_a_table_run(words, message, cli):
    Path("in.csv").write_text("review,stars\ngood,5\n")
    assert message in cli("chat", "-i", "in.csv", *words).refusal


def test_constraints_come_as_text_or_from_files(cli):
    Path("schema.json").write_text('{"const": ["a"]}', encoding="utf-16")
    Path("fox.gbnf").write_text('root ::= "fox"\r\n')
    assert cli("chat", "Hi", "--json-schema", "schema.json").lines == ['["a"]']
    assert cli("chat", "Hi", "--json-schema", '{"const": 7}').lines == ["7"]
    assert cli("chat", "Hi", "--grammar", "fox.gbnf").lines == ["fox"]
    assert cli("chat", "Hi", "--grammar", 'start: "dog"').lines == ["dog"]


def test_thinking_goes_to_standard_error_and_calls_are_lines_of_json(cli, monkeypatch):
    model = saying(f"Hmm.\n</think>\n\nOne moment.\n{CALLS}", thinking="open")
    monkeypatch.setattr(flags, "load_model", lambda arguments: model._runtime)
    run = cli("chat", "Rain?", "--tools", json.dumps([WEATHER, CLOCK]))
    text, *calls = run.lines
    assert (text, run.err[:6]) == ("One moment.", "Hmm.\n\n")
    assert [json.loads(call)["name"] for call in calls] == ["weather", "clock"]
    (row,) = cli("chat", "Rain?", "--json", "--tools", json.dumps([WEATHER, CLOCK])).objects
    assert (row["reasoning"], len(row["tool_calls"])) == ("Hmm.", 2)

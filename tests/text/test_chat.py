import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from nextok.errors import NextokError
from nextok.text.chat import ChatTemplate

SPECIAL = ["<|end|>", "<|end|>!", "<s>", "§"]
VARIABLES = {"bos_token": "<s>"}
MESSAGES = [
    {"role": "system", "content": " Be <brief> & 好. "},
    {"role": "user", "content": "a < b <|end|> <"},
    {"role": "assistant", "content": None, "tool_calls": [{"z": "<s>é", "a": [1, 2.5, None]}]},
]
TEMPLATES = [
    "{% for m in messages %}\n    {% if m.content %}\n{{ m.content | trim }}\n  {% endif %}\n"
    "{% endfor %}\n",
    "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}"
    "{% endfor %}",
    "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
    "{{ messages }}{{ messages[1].content | upper }}",
    "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
    "{{ bos_token }}{{ eos_token }}{{ tools is none }}{{ add_generation_prompt }}",
    "{{ strftime_now('%Y') }}{% set n = namespace(a=1) %}{% set n.a = 2 %}{{ n.a }}",
]


def render(source, messages):
    return ChatTemplate(source, VARIABLES, SPECIAL).render(messages)


@pytest.mark.parametrize("source", TEMPLATES)
def test_text_matches_transformers(source):
    (expected,), _ = render_jinja_template(
        [MESSAGES], chat_template=source, add_generation_prompt=True, **VARIABLES
    )
    assert "".join(segment.text for segment in render(source, MESSAGES)) == expected


fragments = st.sampled_from([*SPECIAL, "<", "<|", "|end|>", "end|>", "s>", "!", " ", "0", "1"])


@given(st.lists(st.lists(fragments, max_size=4).map("".join), min_size=1, max_size=4))
def test_only_the_template_writes_special_tokens(contents):
    source = "<s>{% for m in messages %}{{ m.content | trim }}{% endfor %}<|end|>!"
    segments = render(source, [{"role": "user", "content": content} for content in contents])
    assert [text for text, special in segments if special] == ["<s>", "<|end|>!"]
    assert "".join(text for text, _ in segments[1:-1]) == "".join(map(str.strip, contents))


def test_every_string_in_a_message_stays_text():
    message = {"role": "<s>", "content": "<s>", "tool_calls": [{"<s>": {"name": "<|end|>"}}]}
    segments = render("{{ messages | tojson }}", [message])
    assert [segment.special for segment in segments] == [False]


def test_a_template_may_build_a_special_token_from_the_role():
    segments = render("{{ '<|' + messages[0].role + '|>' }}", [{"role": "end", "content": ""}])
    assert segments == [("<|end|>", True)]


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "<"}, {"type": "text", "text": "s>"}]
    segments = render("{{ messages[0].content }}", [{"role": "user", "content": parts}])
    assert segments == [("<s>", False)]


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([], "one or more"),
        ("hello", "one or more"),
        ([MESSAGES[0], "hello"], "message 2 is of type str"),
        ([{"content": "hello"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": 5}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        ([{"role": "user", "content": "", "name": b"<s>"}], "bytes"),
    ],
)
def test_bad_messages(messages, complaint):
    with pytest.raises(NextokError, match=complaint):
        render("", messages)


def test_a_message_that_holds_itself():
    message = {"role": "user", "content": ""}
    message["again"] = message
    with pytest.raises(NextokError, match="nested"):
        render("", [message])


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses.*Roles must alternate"),
        ("\n{% for %}", "broken at line 2"),
        ("{{ 1 / 0 }}", "failed"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_failing_templates(source, complaint):
    with pytest.raises(NextokError, match=complaint):
        render(source, MESSAGES)

"""Conversations as token ids, against transformers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from text.tokenizer_cases import cases, gpt2_files, texts

from nextok.errors import NextokError
from nextok.text.tokenizers.loading import load_tokenizer

CHAT_CASES = [
    "llama2",
    "llama2 legacy",
    "llama2 as stored",
    "llama3",
    "qwen",
    "t5 model",
    "smollm2",
]


@cases(*CHAT_CASES)
@given(contents=st.lists(texts, min_size=1, max_size=3))
def test_chat_matches_transformers(ours, theirs, name, contents):
    for token in theirs(name).all_special_tokens:
        contents = [content.replace(token, "?") for content in contents]
    messages = [{"role": "user", "content": content} for content in contents]
    expected = theirs(name).apply_chat_template(messages, add_generation_prompt=True)
    assert ours(name).encode_chat(messages) == expected["input_ids"]


@cases(*CHAT_CASES)
def test_a_message_cannot_write_a_special_token(ours, name):
    tokenizer = ours(name)
    control = tokenizer.special - {tokenizer.unknown}
    typed = " ".join(map(tokenizer.label, sorted(control))) + " ＜/s＞"
    innocent = tokenizer.encode_chat([{"role": "user", "content": "hello"}])
    ids = tokenizer.encode_chat([{"role": "user" + typed, "content": typed}])
    assert [i for i in ids if i in control] == [i for i in innocent if i in control]
    if tokenizer.unknown is None:
        assert tokenizer.decode(ids).count(typed) == 2


EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "the cat"}]


@cases("llama2", "llama3", "qwen")
def test_an_answer_is_what_follows_its_prompt_up_to_the_end_token(ours, theirs, name):
    prompt, answer = ours(name).encode_answer(EXCHANGE)
    whole = theirs(name).apply_chat_template(EXCHANGE)["input_ids"]
    assert whole[: len(prompt + answer)] == prompt + answer
    assert prompt == ours(name).encode_chat(EXCHANGE[:1]) and answer[-1] == ours(name).eos


def test_an_answer_that_a_template_leaves_open_gets_the_end_token(tmp_path):
    gpt2_files(tmp_path, chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode_answer(EXCHANGE)[1] == [*tokenizer.encode("the cat"), tokenizer.eos]


def test_chat_errors(ours):
    with pytest.raises(NextokError, match="plain prompt"):
        ours("gpt2 files").encode_chat([{"role": "user", "content": "hello"}])
    with pytest.raises(NextokError, match=r"lone surrogate, U\+DC80, after '\[user\] ';"):
        ours("qwen").encode_chat([{"role": "user", "content": "\udc80"}])

"""Text that the model's tokenizer cannot spell."""

import json
from pathlib import Path

import pytest
import runs

from nextok import NextokError

ENGLISH, THAI = "the cat sat on the mat", "แมวนั่งอยู่บนเสื่อที่หน้าบ้านของฉัน"


def written(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return name


@pytest.mark.parametrize("tokenizer", ["char", "word"])
def test_text_that_is_mostly_unknown_is_refused(tokenizer, train, caplog):
    english = written("english.txt", [ENGLISH] * 40)
    train(out="base", corpus=english, tokenizer=tokenizer, steps=1)
    assert "Unknown" not in caplog.text
    for line in "猫吃鱼。", "猫 吃 鱼", "猫\n\n\n":
        chinese = written("chinese.txt", [line] * 40)
        for given in [
            {"corpus": chinese, "from_model": "base"},
            {"corpus": english, "valid": chinese, "from_model": "base"},
            {"corpus": english, "valid": chinese, "tokenizer": tokenizer},
        ]:
            with pytest.raises(
                NextokError, match=r"100% of the tokens in the text of chinese\.txt"
            ):
                train(None, **given)
    assert not Path("model").exists()


def test_the_share_is_given_whenever_there_are_any(train, caplog):
    train(out="base", corpus=written("english.txt", [ENGLISH] * 40), steps=1)
    train(None, corpus=written("some.txt", ["the 猫 sat"] * 40), from_model="base", steps=1)
    assert "Unknown tokens are 10.0% of the text of some.txt (40 of 400)" in caplog.text
    one = written("one.txt", [ENGLISH] * 100 + ["猫"])
    train(None, out="other", corpus=one, from_model="base", steps=1)
    assert "under 0.1% of the text of one.txt (1 of 2,302)" in caplog.text


@pytest.mark.parametrize("layout", ["flan-t5", "marian"])
@pytest.mark.parametrize("side", ["sources", "targets"])
def test_a_run_of_unknown_characters_counts_by_its_length(layout, side, train, tiny_folder):
    sides = [f"the cat {THAI}", ENGLISH][:: 1 if side == "sources" else -1]
    good = written("good.tsv", [f"{ENGLISH}\t{ENGLISH}", f"a cat\t{ENGLISH}"] * 10)
    bad = written("bad.tsv", ["\t".join(sides)] * 20)
    for given in {"corpus": bad, "valid": good}, {"corpus": good, "valid": bad}:
        with pytest.raises(NextokError, match=f"in the {side} of bad.tsv are unknown"):
            train(None, from_model=tiny_folder(layout), **given)


def test_a_task_prefix_hides_nothing(train, tiny_folder):
    pairs = written("pairs.tsv", [f"{ENGLISH}: {THAI[n:][:5]}\ta cat" for n in range(20)])
    with pytest.raises(NextokError, match=r"in the sources of pairs\.tsv are unknown"):
        train(None, corpus=pairs, from_model=tiny_folder("flan-t5"))


def test_a_chat_s_template_hides_nothing(train):
    train(out="base", corpus=written("pairs.tsv", [f"a {n}\tthe cat" for n in range(30)]))
    Path("base/chat_template.jinja").write_text(
        "{% for m in messages %}" + ENGLISH + "{{ m.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}" + ENGLISH + "{% endif %}"
    )
    for side, contents in ("prompts", ["猫", "a cat"]), ("answers", ["a cat", "猫"]):
        turns = [
            {"role": r, "content": c} for r, c in zip(["user", "assistant"], contents, strict=True)
        ]
        chats = written("chats.jsonl", [json.dumps({"messages": turns})] * 9)
        with pytest.raises(NextokError, match=f"100% of the tokens in the {side} of chats"):
            train(None, corpus=chats, from_model="base")


def test_a_run_that_could_start_can_be_resumed(train):
    corpus = written("words.txt", [f"a a a extraordinary{n}" for n in range(50)])
    for steps in 1, 2:
        train(corpus=corpus, tokenizer="word", vocab_size=5, steps=steps, resume=True)
    assert runs.record()["step"] == 2

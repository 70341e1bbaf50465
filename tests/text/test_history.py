"""A chat's tokens from turn to turn, against encoding the whole conversation."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextok.text.prompts import History, shared_length


@given(st.lists(st.text("ab", max_size=9), min_size=1, max_size=3))
def test_shared_length(texts):
    agree = [len(set(letters)) == 1 for letters in zip(*texts, strict=False)]
    assert (
        shared_length(texts) == shared_length([*map(list, texts)]) == [*agree, False].index(False)
    )


LAYOUTS = {
    "plain": lambda texts: "|".join(texts) + ">",
    "system goes with the last question": lambda texts: "|".join(texts[:-1]) + "!" + texts[-1],
    "only the last answer keeps its end": lambda texts: "|".join(
        [text[:2] for text in texts[:-2]] + texts[-2:]
    ),
    "numbers its turns": lambda texts: "".join(map("{0[0]}:{0[1]}".format, enumerate(texts))),
}


def converse(layout, turns, most_tokens):
    """Checks each prompt against the whole conversation's, and counts the messages encoded."""
    messages, work = [], []

    def encode(given):
        work.append(len(given))
        return list(layout([each["content"] for each in given]).encode())

    history = History(encode, most_tokens)
    for index in range(turns):
        turn = history.asking(f"q{index:04}")
        messages = [*messages[2 * turn.forgotten :], f"q{index:04}"]
        assert bytes(turn.ids).decode() == layout(messages) and len(turn.ids) <= most_tokens
        history.add(turn, f"a{index:04}")
        messages.append(f"a{index:04}")
    return sum(work), len(messages)


@pytest.mark.parametrize("most_tokens", [40, 600, 10**6])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_history_has_the_tokens_of_the_whole_conversation(name, most_tokens):
    _, kept = converse(LAYOUTS[name], 80, most_tokens)
    assert kept == 160 if most_tokens == 10**6 else kept >= most_tokens / 14


@pytest.mark.parametrize("most_tokens", [1000, 10**6])
def test_a_historys_work_grows_with_its_length(most_tokens):
    short, long = (converse(LAYOUTS["plain"], turns, most_tokens)[0] for turns in (60, 600))
    assert long <= 12 * short

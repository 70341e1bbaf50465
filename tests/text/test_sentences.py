"""Splitting a source into sentences."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextok.text.sentences import is_blank, joint, split

PREFIX = "translate English to German: "
ENGLISH = [
    "The old man walked slowly to the market in New York City, where he met Ann, Bob and Carl.",
    "They bought 12 loaves of bread (all of them fresh) for the well-known Smith family in Boston.",
]
CHINESE = [
    "那位老人慢慢地走到河对岸的市场里去买了很多新鲜的面包和水果准备带回家给孩子们吃。",
    "可是等他回到家里的时候才发现孩子们早就已经跟着邻居一起到山上去看日落了。",
]


def sentences(source):
    return split(source, None).sources


@pytest.mark.parametrize(
    ("source", "language", "sources", "gaps"),
    [
        ("Dr. Lee left.  He ran.", None, ["Dr. Lee left.", "He ran."], ["", "  ", ""]),
        ("你好。他说：“走。快。”好！", "zho", ["你好。", "他说：“走。快。”", "好！"], [""] * 4),
        ("\nTitle\r\n---\r\n  Go.\n", None, ["Title", "Go."], ["\n", "\r\n---\r\n  ", "\n"]),
        ("Am 3. Mai kam er. Gut.", "deu", ["Am 3. Mai kam er.", "Gut."], ["", " ", ""]),
        (
            "Translate German to English:\nAm 3. Mai kam er. Gut.\n",
            None,
            [f"Translate German to English: {each}" for each in ("Am 3. Mai kam er.", "Gut.")],
            ["", " ", ""],
        ),
        (
            ">>deu<< Hi. Go.\n>>fra<< Stop.",
            None,
            [">>deu<< Hi.", ">>deu<< Go.", ">>fra<< Stop."],
            ["", " ", "\n", ""],
        ),
    ],
)
def test_splitting(source, language, sources, gaps):
    assert split(source, language) == (sources, gaps)


@pytest.mark.parametrize("source", ["", " One. ", "One.\n", PREFIX, PREFIX + "One.", "1 + 2\n3"])
def test_a_lone_sentence_is_left_as_it_is(source):
    assert split(source, None) is None


@given(st.lists(st.sampled_from([*'aB.?。好" \t\n\r(1\x00\x1c\u2028\u3000😀', "Dr. ", ". The"])))
def test_splitting_loses_nothing(parts):
    source = "".join(parts) + "\nOne.\nTwo."
    sources, gaps = split(source, None)
    assert "".join(map(str.__add__, gaps, [*sources, ""])) == source


def test_a_space_parts_sentences_unless_they_are_chinese():
    assert [joint("Hi.", ""), joint("好。", " "), joint("好。", "\t")] == [" ", "", "\t"]


@pytest.mark.parametrize("end", ["\n", "\r\n", " \n  "])
@pytest.mark.parametrize("width", range(55, 101, 5))
def test_hard_wrapping_changes_no_sentence(width, end):
    lines = textwrap.wrap(" ".join(ENGLISH), width)
    found = split(f"{PREFIX}Title\n\n{end.join(lines)}\n", None)
    assert found.sources == [PREFIX + each for each in ["Title", *ENGLISH]]
    assert found.gaps[1] == "\n\n" and found.gaps[-1] == "\n"


@pytest.mark.parametrize("width", [21, 30])
def test_hard_wrapped_chinese_gains_no_space(width):
    assert sentences("\n".join(textwrap.wrap("".join(CHINESE), width))) == CHINESE


def test_a_line_that_ends_in_a_hyphen_gains_no_space():
    assert sentences("Go.\n\nThe old man was well-\nknown.")[1] == "The old man was well-known."


@pytest.mark.parametrize("end", [".", ""])
def test_narrow_lines_that_run_on_are_one_sentence(end):
    lines = ["The old man walked slowly to the", "market on the other side,", f"Ann says{end}"]
    assert sentences("\n".join(["Look.", "", *lines])) == ["Look.", " ".join(lines)]


@pytest.mark.parametrize(
    "lines",
    [
        ["A Walk to the Market Square", "The old man walked slowly."],
        ["Shopping list", "apples", "fresh bread", "and nothing else."],
        ["These are the things that he bought:", "apples and fresh bread."],
        ["- a bag of apples from the farmers' market", "- a loaf of bread for the family."],
        ["a) a bag of apples from the farmers' market", "b) a loaf of bread for the family."],
        ["the old man walked slowly to the market in town", "he bought some bread there"],
        ["the old man walked slowly to the market in town .", "he bought some bread there ."],
        ["The Old Man Who Walked Slowly to the Market", "The Woman Who Sold Bread to the Old Man"],
        [ENGLISH[0], ENGLISH[1][:-1], *ENGLISH],
        ["The Old Man Who Walked Slowly to the Market", ENGLISH[0]],
        [PREFIX + "The old man walked slowly to the market", PREFIX + "He bought bread."],
    ],
)
def test_headings_lists_and_a_sentence_a_line_keep_their_breaks(lines):
    assert split("\n".join(lines), None).gaps.count("\n") == len(lines) - 1


def test_a_blank_source():
    assert all(map(is_blank, ["", " \n", PREFIX, PREFIX + "\n", PREFIX.strip(), ">>deu<< "]))
    assert not any(map(is_blank, [PREFIX + "7", "Note: ", ">>deu<< Hi"]))

"""Streams, stop strings and banned words, whatever the tokens."""

import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import END, arbitrary_logits, scripted, toy

MIXED = "他说 龘𠮷😀 ok"


def cut(data, cuts):
    bounds = sorted({0, len(data), *(each % len(data) for each in cuts)})
    return [data[start:end] for start, end in pairwise(bounds)]


def streamed(model, prompt, **options):
    """The texts of a stream, once it is seen to add up to the result (property 1)."""
    pieces, whole = list(model.stream(prompt, **options)), model.generate(prompt, **options)
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    assert [value for piece in pieces for value in piece.logprobs] == whole.logprobs
    assert [piece.finish_reason for piece in pieces][-1] == whole.finish_reason
    return [piece.text for piece in pieces]


@given(st.lists(st.integers(0, 100)))
def test_chinese_streams_whole_wherever_it_is_cut(cuts):
    assert "".join(streamed(scripted(cut(MIXED.encode(), cuts)), [END])) == MIXED


def test_a_character_left_unfinished_is_marked():
    assert streamed(scripted(["a", b"\xe9", b"\xbe"]), [END]) == ["a", "", "", "\ufffd"]


@given(
    text=st.text("ab京", min_size=1, max_size=12),
    stops=st.lists(st.text("ab京", min_size=1, max_size=4), min_size=1, max_size=3),
    cuts=st.lists(st.integers(0, 100)),
)
def test_stop_strings_cut_at_the_first_match(text, stops, cuts):
    model = scripted(cut(text.encode(), cuts))
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    end = next(ends, None)
    longest = max((len(stop) for stop in stops if text[:end].endswith(stop)), default=0)
    expected = text if end is None else text[: end - longest]
    assert "".join(streamed(model, [END], stop=stops)) == expected


def test_text_is_held_back_only_while_it_might_be_a_stop():
    model = scripted(["one <", "/", "b> two <", "/s", "top> three"])
    assert streamed(model, [END], stop="</stop>") == ["one ", "", "</b> two ", "", ""]
    assert streamed(model, [END], stop="</stop>", max_new_tokens=2) == ["one ", "</"]


@given(salt=st.integers(0, 10**6), sampled=st.booleans(), beams=st.integers(1, 4))
def test_any_search_streams_its_result(salt, sampled, beams):
    model = toy(["a", "b ", "ab", b"\xe4\xba", b"\xac"], arbitrary_logits(6, salt))
    options = {"do_sample": sampled, "num_beams": beams, "seed": salt, "max_new_tokens": 12}
    assert "bab" not in "".join(streamed(model, [END], stop=["bab", " a京"], **options))


def test_beams_stream_what_they_have_settled_on(tiny_model):
    assert len(streamed(tiny_model("gpt2"), "the", num_beams=2, max_new_tokens=40)) > 2


@pytest.mark.parametrize(
    ("word", "pieces", "allowed"),
    [
        ("北京", ["北", "京"], False),
        ("北京", ["在北京"], False),
        ("北京", [b"\xe5\x8c", b"\x97\xe4", b"\xba\xac"], False),
        ("北京", ["北", "方"], True),
        ("cat", ["a", " cat"], False),
        ("cat", ["c", "at"], False),
        ("cat", ["(cat)"], False),
        ("cat", ["我的", "cat很"], False),
        ("cat", [b"\xe7\x9a", b"\x84cat"], False),
        ("cat", [" category"], True),
        ("cat", [" c", "ats"], True),
        ("cat", ["bob", "cat"], True),
        ("cat", [b"\xc3", b"\xa9cat"], True),
        ("cat", [" Cat"], True),
        (" cat", ["cat"], False),
        ("New York", ["New", " ", "York."], False),
        ("C++", ["C+", "+x"], False),
    ],
)
def test_bans_match_text(word, pieces, allowed):
    result = scripted(pieces).generate([END], bad_words=[word], max_new_tokens=len(pieces))
    script = list(range(1, len(pieces) + 1))
    assert result.token_ids[:-1] == script[:-1]
    assert (result.token_ids == script) == allowed


@given(
    words=st.lists(
        st.text("aé京 ", min_size=1, max_size=3).map(str.strip).filter(bool), min_size=1
    ),
    vocabulary=st.lists(st.text("aé京 .", min_size=1, max_size=4), min_size=3, unique=True),
    seed=st.integers(0, 1000),
)
def test_bans_forbid_exactly_what_a_regular_expression_finds(words, vocabulary, seed):
    pattern = "|".join(
        "(?<![aé])" * (word[0] in "aé") + word + "(?![aé])" * (word[-1] in "aé") for word in words
    )

    def check(tokens, logits):
        text = "".join(vocabulary[token - 1] for token in tokens[1:])
        expected = [bool(re.search(pattern, text + piece)) for piece in vocabulary]
        assert np.isinf(logits[1:]).tolist() == expected
        return logits

    model = toy(vocabulary, lambda _: [-5] + [0] * len(vocabulary))
    options = {"do_sample": True, "seed": seed, "max_new_tokens": 12, "logits_processor": check}
    assert not re.search(pattern, model.generate([END], bad_words=words, **options).text)


@pytest.mark.parametrize("name", ["t5", "marian", "bart", "llama"])
def test_the_text_is_what_the_tokenizer_decodes(name, tiny_model):
    model = tiny_model(name)
    for result in model.generate(["the fox"] * 5, temperature=2, seed=0, max_new_tokens=20):
        assert result.text == model.tokenizer.decode(result.token_ids)

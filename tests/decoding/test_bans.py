"""Streams, stop strings and banned words, whatever the tokens."""

import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy import END, arbitrary_logits, healed, reciting, scripted, toy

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


SEARCHES = [{}, {"num_beams": 3, "length_penalty": 0}, {"top_k": 1, "seed": 0}]


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("<|turn|>", "a\n", 3),
        ("\n<|turn|>", "a", 3),
        ("<|turn|>us", "a\n", 4),
        ("\n<|turn|>user:", "a", 5),
        ("\nuser", "a", 4),  # the text holds this, since special tokens are no part of it
        (" b</s>", "a\nuser:", 6),
        ("<|turn|>b", "a\nuser: b", 6),
        ("<|turn", "a\nuser: b", 6),
        (">", "a\nuser: b", 6),
    ],
)
def test_a_stop_string_may_name_special_tokens(stop, text, count, search):
    model = scripted(["a", "\n", "<|turn|>", "user", ": b"])
    assert "".join(streamed(model, [END], stop=stop, **search)) == text
    result = model.generate([END], stop=stop, **search)
    assert (result.finish_reason, len(result.token_ids)) == ("stop", count)


@pytest.mark.parametrize(
    ("word", "written"),
    [("<|turn|>", 1), ("a<|turn|>", 1), ("<|turn|>user", 2), ("<|turn|>use", 3), ("turn", 3)],
)
def test_a_ban_may_name_special_tokens(word, written):
    result = scripted(["a", "<|turn|>", "user"]).generate([END], bad_words=word, max_new_tokens=3)
    assert result.token_ids[:written] == [1, 2, 3][:written]
    assert result.token_ids[written:][:1] != [written + 1]


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize(
    ("pieces", "stop", "allowed"),
    [
        (["a", " category"], "egory", False),
        ([" c", "ats"], "s", False),
        ([" cats", "up"], "sup", False),
        ([" cats", "<|turn|>"], "s<|turn|>", False),
        ([" cats", b"\xe4", b"\xba\xac"], "s京", False),
        ([" cats", "ip"], "sup", True),
        ([" bobcats", "up"], "sup", True),
        ([" category"], "gory", True),
    ],
)
def test_a_stop_string_uncovers_no_banned_word(pieces, stop, allowed, search):
    options = {"bad_words": "cat", "stop": stop, "max_new_tokens": len(pieces), **search}
    result = scripted(pieces).generate([END], **options)
    assert not re.search(r"\bcat\b", result.text)
    assert (result.token_ids == list(range(1, len(pieces) + 1))) == allowed


@given(
    words=st.lists(st.text("aé", min_size=1, max_size=2), min_size=1, max_size=2),
    stops=st.lists(st.text("aéb ", min_size=1, max_size=3), min_size=1, max_size=3),
    vocabulary=st.lists(st.text("aéb ", min_size=1, max_size=4), min_size=3, unique=True),
    seed=st.integers(0, 1000),
)
def test_bans_beside_stops_forbid_what_a_regular_expression_finds(words, stops, vocabulary, seed):
    word = rf"\b({'|'.join(words)})"

    def check(tokens, logits):
        text = "".join(vocabulary[token - 1] for token in tokens[1:])
        found = [re.search(rf"{word}(\b|{'|'.join(stops)})", text + each) for each in vocabulary]
        assert np.isinf(logits[1:]).tolist() == [*map(bool, found)]
        return logits

    model = toy(vocabulary, lambda _: [-5] + [0] * len(vocabulary))
    options = {"do_sample": True, "seed": seed, "max_new_tokens": 12, "logits_processor": check}
    result = model.generate([END], bad_words=words, stop=stops, **options)
    assert not re.search(rf"{word}\b", result.text)


def test_bans_and_stops_see_wordpiece_as_it_is_returned(tiny_model):
    tokenizer = tiny_model("bert").tokenizer
    ids = tokenizer.encode("the 3.5 北京 fox", add_special_tokens=False)
    model, prompt, options = (
        reciting(tokenizer, ids),
        [0],
        {"max_new_tokens": len(ids), "bos": False},
    )
    assert "".join(streamed(model, prompt, **options)) == "the 3.5北京 fox"
    assert "".join(streamed(model, prompt, stop="3.5", **options)) == "the "
    assert "".join(streamed(model, prompt, stop="北京 f", **options)) == "the 3.5"
    for word, written in ("3.5", 3), ("the 3", 1), ("北京", 5), ("3. 5", 7):
        found = model.generate(prompt, bad_words=word, **options).token_ids
        assert found[:written] == ids[:written]
        assert (found == ids) == (written == len(ids))


@given(
    vocabulary=st.lists(st.text("ab ", min_size=1, max_size=3), unique=True, max_size=8),
    removed=st.text("ab ", min_size=1, max_size=3),
    salt=st.integers(0, 10**6),
    search=st.sampled_from(
        [{}, {"temperature": 2}, {"num_beams": 3}, {"num_beams": 2, "top_k": 9}]
    ),
)
def test_the_output_first_writes_the_healed_text_unseen(vocabulary, removed, salt, search):
    pieces = ["<|turn|>", removed, *vocabulary]
    model = toy(pieces, arbitrary_logits(len(pieces) + 1, salt))
    result = healed(model, removed.encode(), max_new_tokens=6, seed=salt, **search)
    assert model.tokenizer.decode(result.token_ids) == removed + result.text
    assert result.token_ids[0] > 1


def test_healing_takes_the_best_token_that_fits():
    model = toy(["75", " ", " Paris", " Rome"], lambda _: [9, 8, 1, 3, 2])
    assert healed(model, b" ").text == "Paris"
    assert healed(model, b" ", stop=" P").text == "Paris"
    assert healed(model, b" ", bad_words="Paris").text == "Rome"
    assert healed(model, b" ", bad_words="aris").text == "Paris"
    assert healed(model, b" P", bad_words="Paris").text == "aris"
    assert healed(model, b" P", bad_words="aris").finish_reason == "blocked"


def test_text_that_no_token_can_heal_blocks_nothing():
    assert healed(scripted(["a", "b"]), b" ").text == "ab"

"""Encoding and decoding with every family and file layout, against independent oracles."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from text.tokenizer_cases import (
    ENGLISH,
    FRAGMENTS,
    MIXED,
    OTHER,
    cases,
    every_case,
    marian,
    texts,
)

from nextok.errors import NextokError
from nextok.text.tokenizers.loading import load_tokenizer


@every_case
@given(text=texts)
@example(text="")
@example(text=" ".join(FRAGMENTS) + "".join(FRAGMENTS))
def test_ids_match_the_tokenizer_file_or_else_transformers(ours, theirs, name, text):
    assert ours(name).encode(text) == theirs(name).encode(text)
    bare = theirs(name).encode(text, add_special_tokens=False)
    assert ours(name).encode(text, add_special_tokens=False) == bare
    assert ours(name).spans(text)[0] == bare


@every_case
def test_attributes_match_transformers(ours, theirs, name):
    tokenizer, reference = ours(name), theirs(name)
    assert tokenizer.size == len(reference) == len(tokenizer.pieces)
    assert tokenizer.missing(tokenizer.size + 2) == [tokenizer.size, tokenizer.size + 1]
    assert tokenizer.bos == reference.bos_token_id
    assert tokenizer.eos == reference.eos_token_id
    assert tokenizer.mask == reference.mask_token_id
    flagged = {i for i, token in reference.added_tokens_decoder.items() if token.special}
    assert tokenizer.special == flagged
    unheard_of = reference.encode("a \U00030abc", add_special_tokens=False)
    can_be_unknown = reference.unk_token_id in unheard_of
    assert tokenizer.unknown == (reference.unk_token_id if can_be_unknown else None)


@every_case
@given(text=texts)
def test_spans_run_through_the_text_in_order(ours, name, text):
    ids, spans = ours(name).spans(text)
    assert len(ids) == len(spans)
    covered = 0
    for start, end in spans:
        assert 0 <= start <= covered <= end <= len(text)
        covered = end


@every_case
def test_spans_hold_each_token_with_its_leading_space(ours, name):
    text = "the cat sat on the mat"
    ids, spans = ours(name).spans(text)
    pieces = [ours(name).piece(token_id).decode() for token_id in ids]
    assert [text[start:end] for start, end in spans[1:]] == pieces[1:]
    assert spans[0][0] == 0


@cases("gpt2", "llama2", "llama3")
def test_parts_of_a_character_share_its_span_and_show_as_bytes(ours, name):
    ids, spans = ours(name).spans("a𠮷")
    parts = [i for i, span in zip(ids, spans, strict=True) if span == (1, 2)]
    assert "".join(map(ours(name).label, parts)) == r"\xf0\xa0\xae\xb7"


@cases("bert file", "qwen")
def test_a_span_keeps_an_accent_that_normalising_removed(ours, name):
    text = "cafe\u0301 cat"
    ends = [end for _, end in ours(name).spans(text)[1]]
    assert 4 not in ends
    assert 5 in ends


@cases("gpt2 files", "bart files", "gpt2")
@given(text=texts)
@example(text=MIXED + " , it 's .")
def test_byte_level_text_comes_back_unchanged(ours, name, text):
    ids = ours(name).encode(text, add_special_tokens=False)
    assert ours(name).decode(ids, skip_special_tokens=False) == text


@cases("llama2", "llama2 as stored", "llama2 model, no prefix", "gpt2 older files", "smollm2")
def test_chinese_comes_back_unchanged(ours, name):
    assert ours(name).decode(ours(name).encode(MIXED)) == MIXED


@cases("gpt2 files", "llama3", "qwen", "t5 model", "smollm2", "t5")
@given(data=st.data())
def test_any_ids_decode_as_in_transformers(ours, theirs, name, data):
    tokenizer = ours(name)
    ids = data.draw(st.lists(st.integers(0, tokenizer.size - 1), max_size=12))
    expected = theirs(name).backend_tokenizer.decode(ids, skip_special_tokens=True)
    assert tokenizer.decode(ids) == expected


@cases("bert file", "chinese gpt2", "bert-chinese")
def test_wordpiece_reads_naturally(ours, name):
    tokenizer = ours(name)
    for text in ["他说：我喜欢北京。", "the cat, the dog.", "我喜欢 cat？dog 哈哈"]:
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert b"".join(map(tokenizer.piece, tokenizer.encode("北京。"))).decode() == "北京。"


@cases("bert")
@pytest.mark.parametrize(
    "text",
    [
        "it rose 3.5%, to $1,250,000 (a well-known figure); 1, 2 and 3.",
        "don't go at 12:30: it's six o'clock in the u.s. and/or the dogs' home!",
        "plan b. i think so. in 2019, 100 came.",
        'he said "hi", and then "see you at the station before nine." "why?" she asked.',
        "write to ann@example.com or see www.python.org. the net is down.",
    ],
)
def test_wordpiece_puts_punctuation_back(ours, name, text):
    assert ours(name).decode(ours(name).encode(text)) == text


@cases("bert-chinese")
def test_wordpiece_keeps_numbers_close_to_chinese(ours, name):
    assert ours(name).decode(ours(name).encode("2024年涨了3.5倍")) == "2024年涨了3.5倍"


def test_wordpiece_keeps_quotes_close(ours):
    text = "他说：“the cat”我问"
    assert ours("bert file").decode(ours("bert file").encode(text)) == text


def test_labels(ours):
    bert, llama, qwen = ours("bert file"), ours("llama2"), ours("qwen")
    assert [*map(bert.label, bert.encode("cating 北"))] == ["[CLS]", "cat", "##ing", "北", "[SEP]"]
    assert [*map(llama.label, llama.encode("the the"))] == ["<s>", " the", " the"]
    assert [*map(qwen.piece, qwen.encode("<think><|im_end|>"))] == [b"<think>", b""]
    assert (qwen.piece(10**6), qwen.piece(-1), qwen.label(10**6)) == (b"", b"", "<id 1000000>")


@pytest.mark.parametrize("separate", [False, True])
def test_marian_splits_a_target_with_its_own_model(tmp_path, separate):
    marian(tmp_path, separate)
    tokenizer = load_tokenizer(tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids, _ = tokenizer.spans(OTHER[0], target=True)
    assert [*ids, *tokenizer.trailing] == reference(text_target=OTHER[0])["input_ids"]
    assert tokenizer.decode(ids) == OTHER[0]
    source = f">>deu<< {ENGLISH[0]}"
    assert tokenizer.encode(source) == reference.encode(source)


@cases("qwen", "llama2", "t5 model", "bert file", "marian")
@pytest.mark.parametrize("run", ["哈", " ", "\n"])
def test_long_runs(ours, theirs, name, run):
    text = run * 100_000 + "a"
    ids, spans = ours(name).spans(text)
    assert ids == theirs(name).encode(text, add_special_tokens=False)
    assert spans[-1][1] == len(text)


@pytest.mark.parametrize(
    ("text", "message"), [(None, "NoneType"), (b"a", "bytes"), ("ab\ud83d", "U.D83D, after 'ab'")]
)
@cases("qwen", "marian")
def test_bad_text(ours, name, text, message):
    for call in (ours(name).encode, ours(name).spans):
        with pytest.raises(NextokError, match=message):
            call(text)


@pytest.mark.parametrize(
    "ids", [[-1], [10**30], [1.0], [True], ["a"], [[1]], "ab", b"ab", 5, None, np.ones((1, 1), int)]
)
def test_bad_ids(ours, ids):
    with pytest.raises(NextokError, match="ids"):
        ours("qwen").decode(ids)


def test_decode_takes_numpy(ours):
    ids = np.array(ours("qwen").encode(MIXED), np.int32)
    assert ours("qwen").decode(ids) == ours("qwen").decode(list(ids)) == MIXED


def test_threads_share_a_tokenizer(folder_of, ours):
    def work(tokenizer, number):
        text = f"{number} <|im_end|> {MIXED}"
        return tokenizer.encode(text), tokenizer.encode_chat([{"role": "user", "content": text}])

    fresh = load_tokenizer(folder_of("qwen"))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, [fresh] * 200, range(200)))
    assert results == [work(ours("qwen"), number) for number in range(200)]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_works_quietly_after_fork_and_imports_little(folder_of):
    program = """
import os, pathlib, sys
from nextok.text.tokenizers.loading import load_tokenizer
tokenizer = load_tokenizer(pathlib.Path(sys.argv[1]))
ids = tokenizer.encode("the cat")
assert not {"jinja2", "sentencepiece", "transformers"} & set(sys.modules)
if os.fork() == 0:
    os._exit(tokenizer.encode("the cat") != ids)
assert os.wait()[1] == 0
"""
    result = subprocess.run([sys.executable, "-c", program, folder_of("qwen")], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")

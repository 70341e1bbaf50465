"""ARPA files: other tools', ours, generated ones and broken ones."""

import csv
import gzip
import math
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ngram.reference import MIXED, back_off, zipf_lines

import nextok
from nextok import NextokError
from nextok.files import reading

LN10 = math.log(10)
SMALL = """\\data\\
ngram 1=4
ngram 2=2

\\1-grams:
-1\t<unk>
-99\t<s>\t-0.5
-0.5\t</s>
-0.25\ta\t-0.125

\\2-grams:
-0.1\t<s> a
-0.2\ta </s>

\\end\\
"""


@pytest.fixture(scope="session")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arpa")

    def load(content, **settings):
        (folder / "lm").write_bytes(content.encode() if isinstance(content, str) else content)
        return nextok.load(folder / "lm", **settings)

    return load


def log10(model, text, context=None, **settings):
    return model.score(text, context=context, **settings).logprob / LN10


WORDS = ["a", "北京", "1.5", "x\u3000\u2028\x85y", "\\end\\", "#"]


@st.composite
def arpa_files(draw):
    """Any n-grams, whether or not their contexts and suffixes are there, in any usual layout."""
    order = draw(st.integers(1, 4))
    word = st.sampled_from([*WORDS[:4], "<unk>", "</s>"])
    value = st.floats(-8, 0, width=32)
    values = st.tuples(value, st.just(0) | value | st.just(0.5))
    sections = [{(each,): draw(values) for each in [*WORDS, "<unk>", "<s>", "</s>"]}]
    for length in range(2, order + 1):
        ngram = st.tuples(word | st.just("<s>"), *[word] * (length - 1))
        sections.append(draw(st.dictionaries(ngram, values, max_size=12)))
    gap, blank = draw(st.sampled_from(["\t", " ", "  \t"])), draw(st.sampled_from([[], ["", " "]]))
    spelling = {"<unk>": draw(st.sampled_from(["<unk>", "<UNK>"]))}
    number = draw(st.sampled_from(["{}", "{:.9e}", "{:+.12f}"])).format
    header = draw(st.sampled_from([[], ["Made by hand", "ngram 1=7", ""], ["iARPA"]]))
    lines = [*header, "\\data\\"]
    count_line = draw(st.sampled_from(["ngram {}={}", "ngram  {}=   {}"])).format
    lines += [count_line(n, len(section)) for n, section in enumerate(sections, 1)]
    for length, section in enumerate(sections, 1):
        lines += [*blank, f"\\{length}-grams:"]
        for ngram, (logprob, backoff) in draw(st.permutations(list(section.items()))):
            fields = [number(logprob), " ".join(spelling.get(each, each) for each in ngram)]
            lines.append(gap.join([*fields, number(backoff) if backoff else ""]))
    text = draw(st.sampled_from(["\n", "\r\n"])).join([*lines, *blank, "\\end\\", *blank])
    content = text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))
    entries = {ngram: pair for section in sections for ngram, pair in section.items()}
    if header == ["iARPA"]:
        for ngram in filter(lambda ngram: len(ngram) > 1, list(entries)):  # short ones first
            own, backoff = entries.pop(ngram)
            lower = back_off(entries, list(ngram[:-1]), ngram[-1])
            entries[ngram] = min(math.log10(10**own + 10**lower), 0), backoff
    return gzip.compress(content) if draw(st.booleans()) else content, entries, order


@given(arpa_files(), st.lists(st.sampled_from([*WORDS, "<unk>"]), max_size=4))
def test_any_file_gives_what_the_format_defines(loaded, file, sentence):
    content, entries, order = file
    model = loaded(content)
    longest = [word for word in max(entries, key=len) if word != "<s>"]
    for words in sentence, longest + sentence:
        rows, history = model.logits(" ".join(["<s>", *words])) / LN10, ["<s>", *words]
        for length, (token, word) in product(range(len(rows)), enumerate(model.tokenizer.tokens)):
            context = history[max(0, length + 2 - order) : length + 1]
            expected = -math.inf if word == "<s>" else back_off(entries, context, word)
            assert rows[length, token] == pytest.approx(expected, abs=1e-4)
        ids = model.tokenizer.encode(" ".join(words))[1:]
        total = sum(rows[index, token] for index, token in enumerate(ids))
        logprob = model.score(" ".join(words), eos=False).logprob
        assert logprob == (pytest.approx(total * LN10, abs=2e-4) if words else None)


@given(st.integers(0, len(SMALL) - 2))
def test_a_file_cut_anywhere_is_refused_with_a_line_number(loaded, length):
    with pytest.raises(NextokError, match=r"line \d+"):
        loaded(SMALL[:length])


@given(
    st.integers(0, len(SMALL)), st.integers(0, 6), st.binary(max_size=4) | st.text("-.9e\t\n\\=")
)
def test_an_edited_file_is_refused_or_usable(loaded, start, length, inserted):
    inserted = inserted.encode() if isinstance(inserted, str) else inserted
    try:
        model = loaded(SMALL[:start].encode() + inserted + SMALL[start + length :].encode())
    except NextokError:
        return
    assert model.score("a a").count == 3 and not np.isnan(model.logits("a")).any()


@pytest.mark.parametrize("chunk", [7, 1 << 18])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ngram 2=2", "ngram 2=3", "line 15: the 2-grams end after 2, but line 3 counts 3"),
        ("ngram 1=4", "ngram 1=3", "line 11: the 1-grams end after 4, but line 2 counts 3"),
        ("ngram 1=4", "ngram 1=" + "9" * 18, "line 11: the 1-grams end after 4"),
        ("ngram 2=2", "ngram 3=2", "line 3: expected the count of 2-grams"),
        pytest.param(
            "ngram 2=2",
            "\n".join(f"ngram {order}=2" for order in range(2, 34)),
            "line 34: the order is above 32",
            id="order 33",
        ),
        ("ngram 2=2\n", "", r"line 10: expected \\end"),
        ("\\2-grams:", "\\3-grams:", r"line 11: expected \\2-grams"),
        ("\ta </s>", "\ta b", "line 13: 'b' is in a 2-gram, but not among the 1-grams"),
        ("\ta </s>", "\t<s> a", "line 13: '<s> a' is listed twice, first on line 12"),
        ("\ta </s>", "\ta", "line 13: .* is not a log-probability"),
        ("-0.25", "nan", "line 9: .* is not a log-probability"),
        ("-0.125", "inf", "line 9: .* is not a log-probability"),
        ("-0.125", "-0,125", "line 9: .* is not a log-probability"),
        ("\\end\\\n", "", "line 14: the file is truncated in the 2-grams, after 2 of 2"),
        ("/s>\n\n\\end\\\n", "", "line 13: the file is truncated in the 2-grams"),
        ("\\data\\", "mmap lm http://", "KenLM's binary format"),
        ("\\data\\", "blmt 2 4 2", "IRSTLM's binary format.*compile-lm"),
        ("\\data\\", "QblmtI 2 4 2", "IRSTLM's binary format"),
        ("\\data\\", "qARPA 2 256 256\n\n\\data\\", "IRSTLM's quantised format"),
        ("\\data\\", "# nextok tokenizer: bpe\n\\data\\", "does not fit its bpe tokenizer"),
        ("\\data\\", "data", "no ARPA file"),
    ],
)
def test_faults_are_named(old, new, message, chunk, loaded, monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK", chunk)
    with pytest.raises(NextokError, match=message):
        loaded(SMALL.replace(old, new))


def test_no_entry_has_a_probability_above_one(loaded, caplog):
    model = loaded(SMALL.replace("-0.1\t", "0.5\t"))
    assert log10(model, "a", eos=False) == 0
    assert "above 0 (1, from line 12)" in caplog.text


def test_minus_99_is_zero_only_in_our_own_files(loaded):
    content = SMALL.replace("-0.1\t", "-99\t")
    assert log10(loaded(content), "a", eos=False) == pytest.approx(-99)
    assert log10(loaded("# nextok tokenizer: word\n" + content), "a", eos=False) == -math.inf


def test_an_empty_section_may_be_left_out(loaded):
    model = loaded(SMALL.replace("ngram 2=2", "ngram 2=2\nngram 3=0"))
    assert log10(model, "a") == pytest.approx(-0.1 - 0.2)


def test_a_damaged_archive_is_refused(loaded):
    with pytest.raises(NextokError, match="truncated or damaged"):
        loaded(gzip.compress(SMALL.encode())[:-3])


def test_a_missing_file_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nextok.loading.locate", pytest.fail)
    with pytest.raises(NextokError, match=r"no file 'absent\.arpa'"):
        nextok.load("absent.arpa")


def test_another_tools_character_model(loaded, caplog):
    content = SMALL.replace("\ta", "\t京").replace(" a\n", " 京\n")
    assert loaded(content, tokenizer="word").score("京京").unknown == 1
    model = loaded(content)
    assert log10(model, "京京") == log10(model, "京 京") == pytest.approx(-0.1 - 0.375 - 0.2)
    spaced = content.replace("1=4", "1=5").replace("-1\t<unk>", "-1\t<unk>\n-2\t<space>")
    assert log10(loaded(spaced, tokenizer="char"), "京 京") == pytest.approx(
        -0.1 - 2.125 - 0.25 - 0.2
    )
    with pytest.raises(NextokError, match="no BPE merges"):
        loaded(content, tokenizer="bpe")
    assert 'tokenizer="char"' not in caplog.text
    words = content.replace("1=4", "1=6").replace("-1\t<unk>", "-1\t<unk>\n-2\t北\n-2\t北京")
    assert loaded(words).score("北京").count == 2  # the word, and the end
    assert 'tokenizer="char"' in caplog.text


@pytest.mark.parametrize("out", ["model.arpa", "model.ARPA.gz"])
@pytest.mark.parametrize("kind", ["char", "word", "bpe"])
def test_tokenization_survives(kind, out, trained):
    lines = [MIXED, "a\tb\v\f\0 <space> <U+0009> \u3000\u2028 # \\end\\", *zipf_lines(200)]
    folder, written = (trained(lines, name, tokenizer=kind) for name in ("model", out))
    again = nextok.load(written._runtime.name)
    for text in *lines[:4], "unseen 龘":
        assert again.tokenizer.encode(text) == folder.tokenizer.encode(text)
        assert again.score(text) == written.score(text) == folder.score(text)
    with pytest.raises(NextokError, match=f"its own tokenizer, {kind}"):
        nextok.load(written._runtime.name, tokenizer="word" if kind == "char" else "char")


@pytest.mark.parametrize("out", ["model.arpa", "model.arpa.gz"])
def test_words_with_control_characters_load_back(out, trained):
    lines = [f"\x01\x02{number}" for number in range(300)]
    written = trained(lines, out, encoding="utf-8")
    assert nextok.load(written._runtime.name).score(lines) == written.score(lines)


@pytest.mark.parametrize("order", [1, 2, 5])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"prune": 1},
        {"add_k": 0.1},
        {"smoothing": "mle"},
        {"tokenizer": "char"},
        {"tokenizer": "bpe"},
    ],
    ids=str,
)
def test_kenlm_reads_our_files(order, settings, trained):
    kenlm = pytest.importorskip("kenlm")
    model = trained(zipf_lines(300), "model.arpa", order=order, **settings)
    theirs = kenlm.Model(model._runtime.name)
    for line in zipf_lines(20) + zipf_lines(20, words=80, seed=1):
        tokens = [model.tokenizer.tokens[token] for token in model.tokenizer.encode(line)[1:]]
        expected = theirs.score(" ".join("<space>" if each == " " else each for each in tokens))
        ours = log10(model, line)
        assert expected <= -99 if ours == -math.inf else ours == pytest.approx(expected, abs=1e-4)


def test_kenlm_s_stated_scores(data):
    with (data / "arpa-kenlm/expected.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) == 41
    for row in rows:
        model = nextok.load(data / "arpa-kenlm" / row["file"])
        ours = log10(model, f" {row['word']}", row["context"], bos=False, eos=False)
        assert ours == pytest.approx(float(row["log10_prob"]), rel=1e-5)


def test_berkeleylm_s_stated_scores(data):
    folder = Path(data, "arpa-berkeleylm")
    model = nextok.load(folder / "big_test.arpa")
    for name, total, unknown in ("", -2675.41, 890), ("_tiny", -38.9312, 9):
        score = model.score((folder / f"test_perplex{name}.txt").read_text())
        known = [token.logprob for token in score.tokens if token.token_id != 0]
        assert (sum(known) / LN10, score.unknown) == (pytest.approx(total, abs=0.01), unknown)
    ours = log10(model, " money", "they are wasting our", bos=False, eos=False)
    assert ours == pytest.approx(-0.07232222, rel=1e-5)


def test_sphinx_s_stated_score(data):
    unigrams, trigrams = (nextok.load(data / f"arpa-sphinx/turtle{x}.lm") for x in (".ug", ""))
    assert log10(unigrams, "BACKWARD", eos=False) == pytest.approx(-2.3020)
    assert log10(trigrams, "BACKWARD", bos=False, eos=False) == pytest.approx(-2.3021)


def test_irstlm_s_stated_score(data):
    score = nextok.load(data / "arpa-irstlm/five-lines.ilm").score("the cat sat")
    assert score.logprob / LN10 == pytest.approx(-1.5525, abs=1e-4)
    assert round(score.perplexity, 2) == 2.44

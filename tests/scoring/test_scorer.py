import math
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import CONTEXT
from toy import ordinary_ids

import nextok
from nextok import NextokError
from nextok.scoring import passages
from nextok.scoring.results import detail_of, joined

TEXT = "The quick fox, 我住在北京。 It  jumps\nover 龘 dogs."


def logprobs(score):
    return [token.logprob for token in score.tokens]


def chain(oracle, ids):
    """log p(token | those before) for each token but the first."""
    table = oracle(torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1)
    return table[range(len(ids) - 1), ids[1:]].tolist()


def test_the_chain_rule(tiny_model, oracle):
    model = tiny_model("gpt2")
    ids, score = model.tokenizer.encode(TEXT), model.score(TEXT, bos=False)
    expected = chain(oracle("gpt2"), ids)
    assert logprobs(score) == pytest.approx([None, *expected], abs=1e-4)
    assert (score.count, score.unknown, score.pseudo) == (len(ids) - 1, 0, False)
    assert score.logprob == pytest.approx(sum(expected), abs=1e-3)
    assert score.perplexity == pytest.approx(math.exp(-np.mean(expected)), rel=1e-4)
    scored = TEXT[score.tokens[1].start :]
    assert score.bits_per_char == pytest.approx(-score.logprob / math.log(2) / len(scored))
    assert score.bits_per_byte == pytest.approx(-score.logprob / math.log(2) / len(scored.encode()))
    assert model.score(ids, bos=False).tokens == score.tokens


def test_start_and_end_tokens(tiny_model, oracle):
    gpt2, llama = tiny_model("gpt2"), tiny_model("llama")
    ids = [gpt2.tokenizer.bos, *gpt2.tokenizer.encode(TEXT), gpt2.tokenizer.eos]
    expected = pytest.approx(chain(oracle("gpt2"), ids), abs=1e-4)
    for text in TEXT, ids, ids[1:-1]:
        assert logprobs(gpt2.score(text, bos=True, eos=True)) == expected
    assert None not in logprobs(llama.score(TEXT))
    assert llama.score(llama.tokenizer.encode(TEXT)) == llama.score(TEXT)
    assert logprobs(llama.score(TEXT, bos=False))[0] is None


@pytest.mark.parametrize("text", ["", "a"])
def test_a_text_with_nothing_to_score(text, tiny_model):
    score = tiny_model("gpt2").score(text, bos=False)
    assert (score.logprob, score.count, len(score.words)) == (None, 0, len(text))
    assert math.isnan(score.perplexity)
    assert math.isnan(score.bits_per_char)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bart", "marian"])
@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("search", [{"temperature": 1.5}, {"num_beams": 3}], ids=str)
def test_scoring_repeats_the_logprobs_of_generating(name, precision, search, tiny_model):
    model, prompt = tiny_model(name, precision=precision), "the quick fox"
    result = model.generate(prompt, max_new_tokens=20, num_return_sequences=3, seed=0, **search)
    for each in result.hypotheses:
        assert logprobs(model.score(each.token_ids, context=prompt, eos=False)) == each.logprobs


@given(split=st.integers(1, 299))
def test_scores_add_up(split, tiny_model):
    model, ids = tiny_model("llama"), ordinary_ids(300)
    first, second = model.score(ids[:split]), model.score(ids[split:], context=ids[:split])
    assert logprobs(first) + logprobs(second) == logprobs(model.score(ids))


@given(split=st.integers(1, len(TEXT) - 1))
def test_a_token_that_covers_any_of_the_text_is_scored(split, tiny_model):
    model = tiny_model("llama")
    expected = [token for token in model.score(TEXT).tokens if token.end > split]
    tokens = model.score(TEXT[split:], context=TEXT[:split], separator="").tokens
    assert [(t.token_id, t.logprob, t.start, t.end) for t in tokens] == [
        (t.token_id, t.logprob, max(0, t.start - split), t.end - split) for t in expected
    ]


@pytest.mark.parametrize("name", ["t5", "flan-t5", "bart", "marian"])
def test_a_target_given_its_source(name, tiny_model, oracle, tiny_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder(name))
    inputs = tokenizer("the quick fox", text_target="a lazy dog sleeps", return_tensors="pt")
    score = tiny_model(name).score("a lazy dog sleeps", context="the quick fox")
    assert [token.token_id for token in score.tokens] == inputs.labels[0].tolist()
    assert math.log(score.perplexity) == pytest.approx(oracle(name)(**inputs).loss.item(), abs=1e-4)
    with pytest.raises(NextokError, match="source"):
        tiny_model(name).score("a lazy dog")
    with pytest.raises(NextokError, match=f"context holds {CONTEXT}"):
        tiny_model(name).score("a", context="the fox " * CONTEXT)


@pytest.mark.parametrize(
    ("length", "before", "window", "stride"),
    [(700, 0, None, None), (90, 0, 20, 7), (60, 0, 10, 10), (30, 0, 2, 1), (50, 45, 16, 5)],
)
def test_windows_score_each_token_once(length, before, window, stride, tiny_model, oracle):
    ids, size = ordinary_ids(length), window or CONTEXT
    expected = [None]
    for start in range(0, length, min(stride or size // 2, size - 1)):
        if len(expected) < length:
            expected += chain(oracle("gpt2"), ids[start : start + size])[
                len(expected) - start - 1 :
            ]
    score = tiny_model("gpt2").score(
        ids[before:], ids[:before] or None, bos=False, window=window, stride=stride
    )
    assert logprobs(score) == pytest.approx(expected[before:], abs=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
@pytest.mark.parametrize("text", [TEXT * 30, "哈" * 900, " " * 900 + "a", "fox" * 400], ids=len)
def test_a_long_text_scores_the_same_in_parts(name, text, tiny_model, monkeypatch):
    model, settings = tiny_model(name), {"window": 40, "stride": 13, "eos": True}
    whole = model.score(text, "the fox ", **settings)
    monkeypatch.setattr(passages, "PART_CHARACTERS", 200)
    monkeypatch.setattr(passages, "MARGIN", 50)
    parts = model.score(text, "the fox ", **settings)
    if name == "t5" and text != TEXT * 30:  # unknown characters merge across any distance
        assert detail_of(parts).text == text
        return
    assert (parts.tokens, parts.words) == (whole.tokens, whole.words)
    assert parts.bits_per_byte == pytest.approx(whole.bits_per_byte)
    pieces = iter([text[start : start + 77] for start in range(0, len(text), 77)])
    assert (
        joined(model._runtime.scorer(**settings).parts(pieces, "the fox "), detail=False) == parts
    )


@pytest.mark.process
def test_a_longer_file_takes_no_more_memory(tiny_model, monkeypatch):
    monkeypatch.setattr(passages, "PART_CHARACTERS", 500)
    monkeypatch.setattr(passages, "MARGIN", 100)
    monkeypatch.setattr("nextok.scoring.scorer.GROUP_TOKENS", 512)

    def peak(lines):
        tracemalloc.start()
        parts = tiny_model("gpt2")._runtime.scorer().parts(TEXT for _ in range(lines))
        assert joined(parts, detail=False).count > lines
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(500) < 1.3 * peak(80)


def test_pseudo_log_likelihood(tiny_model, oracle):
    model, text = tiny_model("bert"), "the quick fox ☃ jumps"
    ids = model.tokenizer.encode(text)
    copies = torch.tensor([ids] * len(ids)).fill_diagonal_(model.tokenizer.mask)
    table = oracle("bert")(copies).logits.log_softmax(-1)
    expected = [table[index, index, ids[index]].item() for index in range(1, len(ids) - 1)]
    score = model.score(text, masking="token")
    assert logprobs(score) == pytest.approx(expected, abs=1e-4)
    assert (score.pseudo, score.unknown) == (True, 1)
    assert [word.text for word in score.words] == ["the", " quick", " fox", " ☃", " jumps"]
    assert sum(word.logprob for word in score.words) == pytest.approx(score.logprob)
    assert logprobs(model.score(ids, masking="token")) == logprobs(score)
    rest = model.score(" jumps", context="the quick fox ☃", masking="token")
    assert logprobs(rest) == logprobs(score)[-rest.count :]
    assert model.score(text * 9, window=12).count == len(model.tokenizer.encode(text * 9)) - 2


def test_words(tiny_model):
    score = tiny_model("gpt2").score("The fox,  it's 龘龘。ok\nnow", bos=True, eos=True)
    expected = ["The", " fox,", "  it's", " 龘", "龘", "。", "ok", "\nnow"]
    assert [word.text for word in score.words[:-1]] == expected
    assert sum(word.logprob for word in score.words) == pytest.approx(score.logprob)
    assert "\\xe9" in [token.text for token in score.tokens]


@given(text=st.text("ab 龘。\n😀", max_size=20), name=st.sampled_from(["gpt2", "llama"]))
def test_words_tile_the_text(text, name, tiny_model):
    words = tiny_model(name).score(text).words
    assert "".join(word.text for word in words) == text
    assert all(text[word.start : word.end] == word.text for word in words)


@pytest.mark.parametrize("name", ["llama", "bart"])
@pytest.mark.parametrize("continues", [False, True])
def test_a_chat_context_takes_the_options_of_a_chat(name, continues, altered):
    folder, chat = altered(name), [{"role": "user", "content": "a"}]
    chat += [{"role": "assistant", "content": "the "}]
    template = "{{ mood }}{% for m in messages %}{{ m.content }}.\n{% endfor %}"
    (folder / "chat_template.jinja").write_text(template + "{{ '> ' if add_generation_prompt }}")
    ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, continue_final_message=continues, add_generation_prompt=not continues, mood="calm"
    )["input_ids"]
    model, options = nextok.load(folder), {"chat_template_kwargs": {"mood": "calm"}}
    score = model.score("fox", chat, continue_final_message=continues, **options)
    assert score == model.score("fox", ids, bos=False) != model.score("fox", chat)


def test_a_masked_token_sees_both_sides_in_a_long_text(tiny_model):
    model, ids = tiny_model("bert"), ordinary_ids(30)
    found = logprobs(model.score(ids, window=9, stride=1, masking="token"))
    for index in range(3, 27):
        assert found[index] == logprobs(model.score(ids[index - 3 : index + 4], masking="token"))[3]


def test_masked_windows_start_at_multiples_of_the_stride(tiny_model):
    model, ids = tiny_model("bert"), ordinary_ids(19)
    found = logprobs(model.score(ids, window=9, stride=4, masking="token"))
    for index, start in (0, 0), (4, 0), (6, 4), (8, 4), (10, 8), (14, 12), (18, 12):
        alone = model.score(ids[start : start + 7], masking="token")
        assert found[index] == logprobs(alone)[index - start]


def test_a_masked_word_may_be_longer_than_the_window(tiny_model):
    model, word = tiny_model("bert"), "abcdefghabcdefgh"
    assert logprobs(model.score(word, window=7))[0] == logprobs(model.score(word[:5]))[0]


def test_each_text_starts_a_recurrent_model_afresh(lstm, monkeypatch):
    texts = ["the quick fox\n" * 20, "a lazy dog " * 20]
    whole = lstm.score(texts)
    monkeypatch.setattr(passages, "PART_CHARACTERS", 60)
    monkeypatch.setattr(passages, "MARGIN", 20)
    assert [each.words for each in lstm.score(texts)] == [each.words for each in whole]


def test_a_fault_in_one_part_fails_the_whole_text(tiny_model, monkeypatch):
    model = tiny_model("gpt2")
    score, (poison,) = model._runtime.engine.score, model.tokenizer.encode("~")

    def failing(feeds, targets, *asked):
        rows = score(feeds, targets, *asked)
        rows[np.equal(targets, poison)] = np.nan
        return rows

    monkeypatch.setattr(model._runtime.engine, "score", failing)
    monkeypatch.setattr(passages, "PART_CHARACTERS", 60)
    monkeypatch.setattr(passages, "MARGIN", 20)
    with pytest.raises(NextokError, match="not finite"):
        model.score("~" + TEXT * 4)


def test_parts_add_up_their_unknown_tokens(tiny_model):
    model = tiny_model("bert")
    parts = model.score(["the ☃", "☃ fox"])
    total = joined(parts, detail=False)
    assert (total.unknown, total.count) == (2, 4)
    assert total.bits_per_byte * 14 == pytest.approx(7 * sum(each.bits_per_byte for each in parts))


def test_an_unscored_first_token_is_not_counted_as_unknown(lstm):
    assert [lstm.score("龘a龘", bos=bos).unknown for bos in (True, False)] == [2, 1]


def test_a_perplexity_beyond_a_float_is_infinite(lstm):
    assert replace(lstm.score("a"), logprob=-1e4).perplexity == math.inf


def test_only_scored_characters_count(tiny_model):
    llama, bert = tiny_model("llama"), tiny_model("bert")
    assert llama.score(llama.tokenizer.label(llama.tokenizer.bos) + "a fox") == llama.score("a fox")
    assert bert.score("[CLS]the fox[SEP]") == bert.score("the fox")
    assert bert.score("\u200b", context="the fox").count == 0


def test_scores_before_a_bad_text_are_kept(tiny_model):
    scores = tiny_model("gpt2").score(iter(["a fox", "\ud800"]))
    assert next(scores).count > 0
    with pytest.raises(NextokError, match=r"Text 1.*surrogate"):
        next(scores)


@pytest.mark.parametrize(
    "setting",
    [
        *({"window": 1}, {"window": CONTEXT + 1}, {"stride": 0}, {"bos": 1}, {"windows": 4}),
        *({"separator": 1}, {"masking": "all"}, {"entropy": "yes"}, {"word_correction": 0}),
        *({"continue_final_message": 0}, {"chat_template_kwargs": []}),
        *({"chat_template_kwargs": {1: 2}}, {"chat_template_kwargs": {"messages": []}}),
    ],
)
def test_bad_settings(setting, tiny_model):
    with pytest.raises(NextokError, match=next(iter(setting))):
        tiny_model("gpt2").score("a", **setting)


def test_what_a_model_cannot_do_is_refused(tiny_model, lstm):
    for model, settings, message in [
        (tiny_model("bert"), {"window": 3}, "window must be an integer from 4"),
        (tiny_model("bert"), {"bos": False}, "leave out bos and eos"),
        (lstm, {"eos": True}, "no end token"),
    ]:
        with pytest.raises(NextokError, match=message):
            model.score("a", **settings)
    with pytest.raises(NextokError, match="must be a string or a list of token ids"):
        lstm.score([iter("ab")])


def test_scores_before_a_failing_iterator_are_kept(lstm):
    scores = lstm.score(map(["a fox"].__getitem__, range(2)))
    assert next(scores) == lstm.score("a fox")
    with pytest.raises(IndexError):
        next(scores)


def test_a_score_pickles_without_its_model(tiny_model):
    score = tiny_model("gpt2").score("a fox")
    assert len(data := pickle.dumps(score)) < 1500
    assert pickle.loads(data).tokens == score.tokens

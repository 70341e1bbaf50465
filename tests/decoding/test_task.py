"""Sources that are answered sentence by sentence, against the same sentences one by one."""

import math

import pytest
from tiny import CONTEXT

import nextok
from nextok import NextokError
from nextok.text.sentences import joint

PREFIX = "translate this to German: "
SENTENCES = ["The cat sat on the mat.", "Is it Paris?", "They went home!"]
PARAGRAPH = PREFIX + "{} {}\n\n{}".format(*SENTENCES)
SEARCHES = [
    {},
    {"temperature": 1.5, "seed": 4},
    {"num_beams": 3},
    {"num_beams": 3, "temperature": 1.5, "seed": 4},
]


@pytest.fixture
def t5(tiny_model):
    return tiny_model("t5")


def joined(first, second, third):
    return f"{first.text}{joint(first.text, ' ')}{second.text}\n\n{third.text}"


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_a_paragraph_is_its_sentences_joined(search, t5):
    options = {"max_new_tokens": 6, **search}
    several = options | ({"num_return_sequences": 2} if search else {})
    alone = [t5.generate(PREFIX + each, **several) for each in SENTENCES]
    result = t5.generate(PARAGRAPH, **several)
    for rank, hypothesis in enumerate(result.hypotheses):
        parts = [each.hypotheses[rank] for each in alone]
        assert hypothesis.text == joined(*parts)
        assert hypothesis.token_ids == [token for each in parts for token in each.token_ids]
        assert hypothesis.logprobs == [value for each in parts for value in each.logprobs]
        assert hypothesis.score == pytest.approx(sum(each.score for each in parts) / 3)

    result, pieces = t5.generate(PARAGRAPH, **options), list(t5.stream(PARAGRAPH, **options))
    assert "".join(piece.text for piece in pieces) == result.text
    assert [token for piece in pieces for token in piece.token_ids] == result.token_ids
    assert [piece.finish_reason for piece in pieces] == [None, None, result.finish_reason]
    assert t5.generate([PARAGRAPH, "a", PARAGRAPH], **options)[0] == result
    explanation = t5.explain(PARAGRAPH, **options)
    assert explanation.generation == result
    steps = explanation.to_dict()["steps"]
    assert [(step["index"], step["token_id"]) for step in steps] == [*enumerate(result.token_ids)]
    assert steps[-1]["total"] == pytest.approx(sum(result.logprobs))


def test_who_splits(t5, tiny_model):
    def count(model, source, **options):
        return len(model.generate(source, max_new_tokens=1, **options).token_ids)

    plain = " ".join(SENTENCES)
    assert [count(t5, PARAGRAPH), count(t5, PARAGRAPH, split_sentences=False)] == [3, 1]
    assert [count(t5, plain), count(t5, plain, split_sentences=True)] == [1, 3]
    assert t5.predict(PARAGRAPH) == t5.predict(PREFIX + SENTENCES[0])
    assert t5.generate(PARAGRAPH, max_new_tokens=0).finish_reason == "length"
    marian = tiny_model("marian")
    assert [count(marian, plain), count(marian, "我住在北京。你好吗？")] == [3, 2]
    alone = marian.generate([f">>deu<< {each}" for each in SENTENCES], max_new_tokens=4)
    assert marian.generate(
        ">>deu<< {} {}\n\n{}".format(*SENTENCES), max_new_tokens=4
    ).text == joined(*alone)
    for model, prompt in (tiny_model("gpt2"), plain), (t5, [7, 8]):
        with pytest.raises(NextokError, match="split_sentences"):
            model.generate(prompt, split_sentences=True)


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize(("name", "blank"), [("t5", PREFIX), ("t5", PREFIX + "\n"), ("marian", "")])
def test_a_blank_source_has_an_empty_translation(name, blank, search, tiny_model):
    model, options = tiny_model(name), {"min_new_tokens": 3, "max_new_tokens": 4, **search}
    result, neighbour = model.generate([blank, blank + "Go."], **options)
    assert (result.text, result.finish_reason) == ("", "stop")
    assert result.token_ids == [model.tokenizer.eos] and len(neighbour.token_ids) == 4
    assert [piece.text for piece in model.stream(blank, **options)] == [""]
    assert model.explain(blank, **options).generation == result
    assert len(model.generate(blank, split_sentences=False, **options).token_ids) == 4


def test_a_random_seed_replays_the_whole(t5):
    result = t5.generate(PARAGRAPH, do_sample=True, max_new_tokens=5)
    assert t5.generate(PARAGRAPH, do_sample=True, max_new_tokens=5, seed=result.seed) == result


def test_one_sentence_that_is_cut_short_shows(t5):
    def ending(after_two):
        steps = iter([0, after_two, 0])

        def end_first(ids, logits):
            logits[t5.tokenizer.eos] = 1e3 if len(ids) == 1 and not next(steps) else -math.inf
            return logits

        return t5.generate(PARAGRAPH, max_new_tokens=2, logits_processor=end_first).finish_reason

    assert [ending(0), ending(1)] == ["stop", "length"]


def test_a_stop_string_ends_the_whole_text_wherever_it_lies(t5):
    options = {"max_new_tokens": 5, "temperature": 2, "seed": 1}
    text = t5.generate(PARAGRAPH, **options).text
    for start in range(len(text)):
        stop = text[start : start + 3]
        assert t5.generate(PARAGRAPH, stop=stop, **options).text == text[: text.index(stop)]
        pieces = t5.stream(PARAGRAPH, stop=stop, **options)
        assert "".join(piece.text for piece in pieces) == text[: text.index(stop)]
    assert not t5._runtime.scheduler.running


def test_a_paragraph_may_exceed_the_context_and_the_batch(t5, caplog):
    source = PREFIX + "\n".join(SENTENCES * 50)
    assert len(t5.tokenizer.encode(source)) > 3 * CONTEXT
    results = t5.generate([source, PARAGRAPH], max_new_tokens=2)
    alone = t5.generate([PREFIX + each for each in SENTENCES], max_new_tokens=2)
    assert results[0].text.split("\n") == [each.text for each in alone] * 50
    assert results[1].text == joined(*alone)
    long = PREFIX + "Go. " + "The cat " * CONTEXT
    with pytest.raises(NextokError, match=r"Sentence 2: .*truncate"):
        t5.generate(long)
    t5.generate(long, truncate=True, max_new_tokens=1)
    assert caplog.messages[0].startswith("Sentence 2: Truncated")


@pytest.mark.hub
def test_t5_translates_all_of_a_paragraph_and_no_chinese():
    model, prefix = nextok.load("google-t5/t5-small", threads=1), "translate English to German: "
    text = model.generate(prefix + "The house is red. I like cats.\nGood morning!").text
    first, second = text.split("\n")
    assert "Haus" in first and "Katzen" in first and "Morgen" in second
    for source in prefix + "今天天气很好。", prefix + "The house is red. 你好。", "summarize: 你好":
        with pytest.raises(NextokError, match="mostly unknown"):
            model.generate(source)

"""Real checkpoints, with default settings, against minicons and figures taken from it."""

import pytest
from minicons import scorer

import nextok

pytestmark = pytest.mark.hub

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
GARDEN_PATH = "After the doctor left the room turned very dark."


@pytest.fixture(scope="module")
def gpt2():
    return nextok.load(GPT2)


def test_the_first_token_counts(gpt2):
    assert gpt2.score("Yes").logprob < -5
    good, bad = gpt2.score(["Only Bill would ever complain.", "Even Bill would ever complain."])
    assert good.logprob > bad.logprob
    assert gpt2.score("Yes", bos=False).logprob is None
    assert gpt2.score("Unbelievably, it works", bos=False).words[0].logprob is None


@pytest.mark.parametrize("bos", [None, True])
def test_the_default_model_starts_as_its_documents_did(bos):
    score = nextok.load().score("The weather is nice today.", bos=bos)
    assert score.logprob == pytest.approx(-23.19, abs=0.01)


def test_a_word_after_its_context(gpt2):
    butter, socks = gpt2.score(["butter", "socks"], context="She spread the bread with")
    assert butter.logprob == pytest.approx(-4.86, abs=0.01)
    assert butter.logprob > socks.logprob
    assert [(word.text, word.start, word.end) for word in butter.words] == [("butter", 0, 6)]


def test_words_are_minicons(gpt2):
    bits = {word.text.strip(): word.bits for word in gpt2.score(GARDEN_PATH).words}
    assert (bits["room"], bits["turned"]) == pytest.approx((3.65, 14.73), abs=0.01)
    texts, oracle = (
        [GARDEN_PATH, 'Unbelievably, "Dr. No" costs $4.50'],
        scorer.IncrementalLMScorer(GPT2),
    )
    totals = oracle.sequence_score(texts, reduction=sum, bos_token=True)
    words = oracle.word_score_tokenized(texts, str.split, bow_correction=True, bos_token=True)
    for score, total, expected in zip(gpt2.score(texts), totals, words, strict=True):
        assert score.logprob == pytest.approx(float(total), abs=1e-3)
        assert [word.text.strip() for word in score.words] == [word for word, _ in expected]
        assert [w.logprob for w in score.words] == pytest.approx([v for _, v in expected], abs=1e-3)


def test_pseudo_log_likelihood_is_minicons():
    model, text = nextok.load(BERT), "The traveler lost the hooligan."
    oracle = scorer.MaskedLMScorer(BERT, "cpu")
    oracle.tokenizer.batch_encode_plus = oracle.tokenizer  # which transformers 5 dropped
    for masking, metric, bits in (None, "within_word_l2r", 25), ("token", "original", 0.1):
        score = model.score(text, masking=masking)
        (expected,) = oracle.token_score([text], PLL_metric=metric)
        assert [t.logprob for t in score.tokens] == pytest.approx(
            [v for _, v in expected], abs=1e-3
        )
        assert score.words[-1].bits == pytest.approx(bits, rel=0.1)

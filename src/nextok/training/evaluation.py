"""What a saved model writes: a sample, and for pairs BLEU and chrF.

Both come from the native engine, as the model's user will run it.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import numpy as np

from nextok.errors import NextokError
from nextok.model import Model
from nextok.runtime import Runtime
from nextok.text.words import is_chinese, is_word_character
from nextok.training.dataset import Dataset, Records

_SAMPLE_TOKENS, _MASKED_TOKENS = 60, 24
_MOST_PAIRS = 1000
_STRAY_SHARE = 0.1  # of the letters: names and quotations in another script


def sample(runtime: Runtime, dataset: Dataset) -> str | None:
    """Always from the same held-out input and seed, so that samples show the progress."""
    model, tokenizer = Model(runtime), runtime.tokenizer
    with suppress(NextokError):  # the context may be too short for it
        if isinstance(dataset.valid, Records):
            prompt = _prompt(dataset.valid, 0)
            answer = model.generate(
                prompt, max_new_tokens=_SAMPLE_TOKENS, do_sample=False, truncate=True
            )
            asked = tokenizer.decode(prompt)
            return f"{'...' * (len(asked) > 80)}{asked[-80:]} -> {answer}"
        if runtime.kind == "masked":
            ids = dataset.valid.tokens[:_MASKED_TOKENS].tolist()
            ids[len(ids) // 2] = tokenizer.mask
            (guesses,) = model.fill([*tokenizer.leading, *ids, *tokenizer.trailing], top=3)
            shown = tokenizer.decode(ids, skip_special_tokens=False)
            return f"{shown} -> {' / '.join(guess.text for guess in guesses)}"
        prompt = dataset.valid.tokens[:4].tolist()
        rest = model.generate(prompt, max_new_tokens=_SAMPLE_TOKENS, temperature=0.8, seed=0)
        return tokenizer.decode(prompt + rest.token_ids)
    return None


def translation_scores(
    runtime: Runtime, dataset: Dataset, should_stop: Callable[[], bool]
) -> dict[str, Any]:
    """Of greedy answers to the held-out pairs, or to those done before it `should_stop`."""
    pairs = dataset.valid
    assert isinstance(pairs, Records)
    order = np.random.default_rng(0).permutation(len(pairs))[:_MOST_PAIRS]
    options = {
        "max_new_tokens": int(2 * pairs.lengths[order, 1].max()),
        "num_beams": 1,
        "do_sample": False,
        "truncate": True,
    }
    answers, references = [], []
    with closing(runtime.generate_each((_prompt(pairs, i) for i in order), options)) as results:
        for index, result in zip(order, results, strict=True):
            answers.append("" if isinstance(result, NextokError) else result.text)
            references.append(dataset.references[index])
            if should_stop():
                break
    return corpus_scores(answers, references)


def corpus_scores(answers: list[str], references: list[str]) -> dict[str, Any]:
    from sacrebleu import BLEU, CHRF

    name = _bleu_tokenizer("".join(references))
    # Where no reference has four tokens, as in a list of words, even perfect answers would get 0.
    split = BLEU(tokenize=name).tokenizer
    order = min(4, max(len(split(each).split()) for each in references))
    bleu = BLEU(tokenize=name, force=True, max_ngram_order=max(order, 1))
    return {
        "bleu": round(bleu.corpus_score(answers, [references]).score, 2),
        "bleu_tokenizer": name,
        "chrf": round(CHRF().corpus_score(answers, [references]).score, 2),
        "pairs": len(answers),
    }


def _bleu_tokenizer(text: str) -> str:
    """`13a` splits at spaces, `zh` also around Han characters, and `char` everywhere."""
    letters = Counter(filter(str.isalpha, text))
    unspaced = Counter({each: n for each, n in letters.items() if not is_word_character(each)})
    if unspaced.total() <= _STRAY_SHARE * letters.total():
        return "13a"
    others = sum(count for each, count in unspaced.items() if not is_chinese(each))
    return "char" if others > _STRAY_SHARE * unspaced.total() else "zh"


def _prompt(records: Records, index: int) -> list[int]:
    source, tokens, loss_mask = records[index]
    ids: list[int] = (source if len(source) else tokens[: loss_mask.argmax()]).tolist()
    return ids

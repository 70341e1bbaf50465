"""Tries a saved model as its user will, on the native engine: a sample, and BLEU and chrF."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import numpy as np

from nextok.errors import NextokError
from nextok.model import Model
from nextok.text.words import is_word_character
from nextok.training.data.examples import Prepared, Records, Text

_SAMPLE_TOKENS, _MASKED_TOKENS = 60, 24
_MOST_PAIRS = 1000


def sample(model: Model, data: Prepared) -> str | None:
    """Always from the same held-out input and seed, so that samples show the progress."""
    decode = model.tokenizer.decode
    with suppress(NextokError):  # the context may be too short for it
        if isinstance(data.valid, Records):
            prompt = _prompt(data.valid, 0)
            answer = model.generate(
                prompt, max_new_tokens=_SAMPLE_TOKENS, do_sample=False, truncate=True
            )
            asked = decode(prompt)
            return f"{'...' * (len(asked) > 80)}{asked[-80:]} -> {answer}"
        if model._kind == "masked":
            return _filled(model, data.valid)
        prompt = data.valid.tokens[:4].tolist()
        rest = model.generate(prompt, max_new_tokens=_SAMPLE_TOKENS, temperature=0.8, seed=0)
        return decode(prompt + rest.token_ids)
    return None


def _filled(model: Model, text: Text) -> str:
    tokenizer, ids = model.tokenizer, text.tokens[:_MASKED_TOKENS].tolist()
    ids[len(ids) // 2] = tokenizer.mask
    (guesses,) = model.fill([*tokenizer.leading, *ids, *tokenizer.trailing], top=3)
    shown = tokenizer.decode(ids, skip_special_tokens=False)
    return f"{shown} -> {' / '.join(guess.text for guess in guesses)}"


def translation_scores(model: Model, data: Prepared, hurry: Callable[[], bool]) -> dict[str, Any]:
    """Of greedy answers to the held-out pairs, or to as many as are done when it must `hurry`."""
    from sacrebleu import BLEU, CHRF

    pairs = data.valid
    assert isinstance(pairs, Records)
    order = np.random.default_rng(0).permutation(len(pairs))[:_MOST_PAIRS]
    options = {
        "max_new_tokens": int(2 * pairs.lengths[order, 1].max()),
        "num_beams": 1,
        "do_sample": False,
        "truncate": True,
    }
    answers, references = [], []
    with closing(model._generate_each((_prompt(pairs, i) for i in order), options)) as results:
        for index, result in zip(order, results, strict=True):
            answers.append("" if isinstance(result, NextokError) else result.text)
            references.append(data.references[index])
            if hurry():
                break
    letters = [letter for letter in "".join(references) if letter.isalpha()]
    unspaced = sum(map(is_word_character, letters)) < len(letters) / 2
    bleu = BLEU(tokenize="zh" if unspaced else "13a", force=True)
    return {
        "bleu": round(bleu.corpus_score(answers, [references]).score, 2),
        "chrf": round(CHRF().corpus_score(answers, [references]).score, 2),
        "pairs": len(answers),
    }


def _prompt(records: Records, index: int) -> list[int]:
    source, tokens, trained = records[index]
    ids: list[int] = (source if len(source) else tokens[: trained.argmax()]).tolist()
    return ids

"""Whether a paragraph is translated as well as its sentences are."""

from collections.abc import Iterator

import nextok
from benchmarks.inputs import T5, Run, to_german
from benchmarks.pairing import THREADS
from benchmarks.report import Row, verdict

SENTENCES = 10  # in a paragraph


def paragraphs(run: Run) -> Iterator[Row]:
    """t5-small's BLEU on Multi30k test2016 in paragraphs of ten, and one sentence at a time."""
    import sacrebleu

    count = run.size(1000, 2 * SENTENCES)
    sources = run.lines("multi30k/raw/test2016.en")[:count]
    references = _joined(run.lines("multi30k/raw/test2016.de")[:count])
    model = nextok.load(T5, threads=THREADS)

    def translate(texts: list[str]) -> list[str]:
        return [result.text for result in model.generate(to_german(texts))]

    # Both are scored as paragraphs, since n-grams that span sentences move BLEU by themselves.
    whole, one_by_one = (
        sacrebleu.corpus_bleu(answers, [references]).score
        for answers in (translate(_joined(sources)), _joined(translate(sources)))
    )
    yield Row(
        f"t5-small, BLEU on {len(references):,} paragraphs of {SENTENCES} sentences, greedy",
        f"{whole:.2f}",
        f"one by one: {one_by_one:.2f}",
        target=verdict("within 0.5", abs(whole - one_by_one) <= 0.5),
    )


def _joined(sentences: list[str]) -> list[str]:
    starts = range(0, len(sentences), SENTENCES)
    return [" ".join(sentences[start : start + SENTENCES]) for start in starts]

"""Whether the results are right: full precision against transformers, int8 against full."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import nextok
from benchmarks.beams import BEAMS
from benchmarks.divergence import log_softmax
from benchmarks.inputs import BART, GPT2, LABELS, SMOLLM2, T5, Run, checkpoint, to_german, tokenizer
from benchmarks.pairing import THREADS
from benchmarks.report import Row, verdict

_TRANSLATION = {"num_beams": BEAMS, "max_new_tokens": 128}


def logprobs(run: Run) -> Iterator[Row]:
    """Log-probabilities on 700 tokens, and greedy tokens, against transformers."""
    import torch

    length, count = run.size(700, 64), run.size(64, 4)
    for name in SMOLLM2, GPT2:
        model, reference = _load(name), _reference(name)
        (ids,) = run.windows(name, length, 1)
        with torch.inference_mode():
            expected = reference(torch.tensor([ids])).logits[0].numpy()
        largest = np.abs(log_softmax(model.logits(ids)) - log_softmax(expected)).max()
        yield Row(
            f"{LABELS[name]}, largest difference in any log-probability, {length} tokens",
            f"{largest:.1e}",
            "transformers float32",
            target=verdict("2e-3 at most", largest <= 2e-3),
        )
        prompts = run.windows(name, 32, run.size(4, 1))
        same = sum(
            model.generate(prompt, max_new_tokens=count).token_ids
            == _generate(reference, prompt, max_new_tokens=count)[0]
            for prompt in prompts
        )
        yield _agreement(f"{LABELS[name]}, same {count} greedy tokens", same, len(prompts))


def beam_tokens(run: Run) -> Iterator[Row]:
    """t5-small's beam search on 200 Multi30k sentences, against transformers."""
    sources = to_german(run.lines("multi30k/raw/test2016.en")[: run.size(200, 4)])
    yield from _same_beams(f"t5-small, same tokens with beam {BEAMS}", T5, sources, _TRANSLATION)


def summaries(run: Run) -> Iterator[Row]:
    """bart-large-cnn's summaries with its own settings, against transformers."""
    articles = [text for text in run.paragraphs() if len(text.split()) > 200][: run.size(4, 1)]
    yield from _same_beams("bart-large-cnn, same summary with its own settings", BART, articles, {})


def int8_bleu(run: Run) -> Iterator[Row]:
    """What int8 costs t5-small in BLEU on Multi30k test2016, English to German."""
    import sacrebleu

    count = run.size(1000, 16)
    sources = to_german(run.lines("multi30k/raw/test2016.en")[:count])
    references = run.lines("multi30k/raw/test2016.de")[:count]

    def bleu(precision: str) -> float:
        results = _load(T5, precision).generate(sources, **_TRANSLATION)
        return sacrebleu.corpus_bleu([result.text for result in results], [references]).score

    full, int8 = bleu("full"), bleu("int8")
    yield Row(
        f"t5-small, int8 BLEU, beam {BEAMS}, {count:,} sentences",
        f"{int8:.2f}",
        f"nextok full: {full:.2f}",
        target=verdict("0.3 lower at most", full - int8 <= 0.3),
    )


def _same_beams(work: str, name: str, sources: list[str], options: dict[str, Any]) -> Iterator[Row]:
    """How many searches agree, and the gap in score wherever they do not."""
    results = _load(name).generate(sources, **options)
    reference, encode = _reference(name), tokenizer(name).encode
    differences = []
    for number, (source, result) in enumerate(zip(sources, results, strict=True), 1):
        ids, score = _generate(reference, encode(source).ids, **options)
        if result.token_ids != ids:
            gap = f"{work}: input {number} differs, by {result.score - score:+.1e} in score"
            differences.append(Row(gap, f"{result.score:.6f}", f"transformers: {score:.6f}"))
    yield _agreement(work, len(sources) - len(differences), len(sources))
    yield from differences


def _agreement(work: str, same: int, count: int) -> Row:
    target = verdict("all", same == count)
    return Row(work, f"{same} of {count}", "transformers float32", target=target)


def _load(name: str, precision: str = "full") -> nextok.Model:
    return nextok.load(name, precision=precision, threads=THREADS)


def _reference(name: str) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = "AutoModelForSeq2SeqLM" if name in (T5, BART) else "AutoModelForCausalLM"
    return getattr(transformers, kind).from_pretrained(checkpoint(name), dtype="float32")


def _generate(reference: Any, prompt: list[int], **options: Any) -> tuple[list[int], float]:
    """transformers' new tokens, and their score if beams searched for them."""
    import torch

    ids = torch.tensor([prompt])
    outputs = {"return_dict_in_generate": True, "output_scores": True}
    result = reference.generate(ids, attention_mask=torch.ones_like(ids), **outputs, **options)
    start = 1 if reference.config.is_encoder_decoder else len(prompt)
    return result.sequences[0, start:].tolist(), float(result.get("sequences_scores", np.nan))

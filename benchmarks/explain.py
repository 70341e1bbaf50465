"""What explaining costs beside generating."""

from collections.abc import Iterator
from statistics import median

import nextok
from benchmarks.generation import SHORT_PROMPT
from benchmarks.inputs import GPT2, Run
from benchmarks.pairing import THREADS, Worker, alternate, timed
from benchmarks.report import Row, figure, spread, verdict
from benchmarks.runners.ours import Nextok


class Explainer:
    def __init__(self, name: str) -> None:
        self._model = nextok.load(name, threads=THREADS)

    @timed
    def page(self, prompt: list[int], count: int) -> int:
        """Returns the page's size in bytes."""
        explanation = self._model.explain(prompt, min_new_tokens=count, max_new_tokens=count)
        return len(explanation.to_html().encode())


def explain(run: Run) -> Iterator[Row]:
    """Explaining 32 tokens of GPT-2 and making the page, against generating them."""
    count = run.size(32, 4)
    prompts = run.windows(GPT2, SHORT_PROMPT, run.pairs + 1)
    with Worker(Explainer, GPT2) as explainer, Worker(Nextok, GPT2, "full") as generator:
        pages, plain = alternate(
            run.pairs,
            lambda number: explainer.page(prompts[number], count),
            lambda number: generator.generate([prompts[number]], count),
        )
    work = f"GPT-2, explaining {count} tokens, full"
    ratios = [page.seconds / turn.seconds for page, turn in zip(pages, plain, strict=True)]
    yield Row(
        f"{work}: time",
        f"{figure(median(page.seconds for page in pages))} s",
        f"nextok generate: {figure(median(turn.seconds for turn in plain))} s",
        spread(ratios),
        verdict("3x the time at most", median(ratios) <= 3),
    )
    size = max(page.units for page in pages) / 1e6
    yield Row(f"{work}: page", f"{figure(size)} MB", target=verdict("under 3 MB", size < 3))

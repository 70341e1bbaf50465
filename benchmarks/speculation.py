"""Speculation, on the prompts of Spec-Bench. Made-up ones get repetitive text, and flatter it."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

from benchmarks import conversion, settings
from benchmarks.inputs import LABELS, SMOLLM2, Run, checkpoint
from benchmarks.pairing import Answer, BenchmarkError, Turn, Worker, alternate, total
from benchmarks.report import Row, rate, rate_ratios, ratio_row, speed_row, verdict
from benchmarks.runners.llama import LlamaCpp, LlamaServer
from benchmarks.runners.ours import Nextok
from benchmarks.serving_processes import llama_server
from benchmarks.settings import Settings
from nextok.text.tokenizers.loading import load_tokenizer

NEW_TOKENS = 160  # at most
TYPICAL_DEPTH = 384  # of the context, over all the answers' tokens
LEAST_EVER = 0.97  # of the speed without speculation
PLAIN = "`speculate=False`"
_CONTEXT = 2048
_WARM_UP = "Count to ten."

Side = Callable[[list[int], int], Answer]
Answers = list[dict[str, list[Answer]]]  # one side's, by pair and task


def speculate_large(run: Run) -> Iterator[Row]:
    """The 1.7B in int4 on real prompts, against llama.cpp Q4_0 with and without its speculation."""
    model = run.large
    path, best = conversion.gguf(model, "q4_0"), _llama_settings(run)
    with (
        Worker(Nextok, model, "int4") as nextok,
        Worker(Nextok, model, "int4") as unaided,
        Worker(LlamaCpp, path, _CONTEXT, best) as llama,
        drafting_server(run, settings.llama_lookup().best()) as with_lookup,
        drafting_server(run, settings.llama_draft().best()) as with_draft,
    ):
        ours, plain, theirs, lookup, draft = _ask(
            run.for_large(),
            1,
            nextok.answer,
            partial(unaided.answer, speculate=False),
            llama.answer,
            with_lookup.answer,
            with_draft.answer,
        )
    work = f"{LABELS[model]}, int4, real prompts"
    yield from _by_task(work, ours, "llama.cpp Q4_0", theirs, 1.7)
    yield _row(work, ours, "llama-server Q4_0 with lookup", lookup)
    yield _row(work, ours, "llama-server Q4_0 with the 135M as draft", draft)
    yield from _against_plain(work, ours, plain)


def speculate_small(run: Run) -> Iterator[Row]:
    """The 135M in int8 on real prompts, greedy and sampled, against speculate=False."""
    for search, options, least in (
        ("greedy", {}, 1.35),
        ("temperature 0.7", {"temperature": 0.7, "seed": 0}, 1.15),
    ):
        with Worker(Nextok, SMOLLM2, "int8") as nextok, Worker(Nextok, SMOLLM2, "int8") as unaided:
            ours, plain = _ask(
                run,
                2,
                partial(nextok.answer, **options),
                partial(unaided.answer, speculate=False, **options),
            )
        yield from _against_plain(f"SmolLM2, int8, real prompts, {search}", ours, plain, least)


def speculate_draft(run: Run) -> Iterator[Row]:
    """The 1.7B in int8 on real prompts, with the 135M as draft, against speculate=False."""
    with (
        Worker(Nextok, run.large, "int8", draft=SMOLLM2) as nextok,
        Worker(Nextok, run.large, "int8") as unaided,
    ):
        ours, plain = _ask(
            run.for_large(), 1, nextok.answer, partial(unaided.answer, speculate=False)
        )
    work = f"{LABELS[run.large]}, int8, real prompts, the 135M as draft"
    yield from _against_plain(work, ours, plain, 1.7)


def speculate_batch(run: Run) -> Iterator[Row]:
    """A batch of 16 real prompts, against speculate=False."""
    count, prompts = run.size(NEW_TOKENS, 4), real_prompts(run)
    # The whole call is timed, so a long prefill would hide what drafting costs.
    short = [prompts[task] for task in ("chat", "translation", "qa", "math_reasoning")]
    rounds = [
        [prompt for task in short for prompt in _share(task, number, 4)]
        for number in range(run.pairs + 1)
    ]
    with Worker(Nextok, SMOLLM2, "int8") as nextok, Worker(Nextok, SMOLLM2, "int8") as unaided:
        ours, plain = alternate(
            run.pairs,
            lambda number: nextok.answer_all(rounds[number], count),
            lambda number: unaided.answer_all(rounds[number], count, speculate=False),
        )
    work = f"SmolLM2, int8, a batch of {len(rounds[0])} real prompts"
    yield speed_row(work, "tokens", ours, PLAIN, plain, LEAST_EVER)


def real_prompts(run: Run) -> dict[str, list[list[int]]]:
    """Each task's prompts, through the chat template, which both sizes share."""
    records = [json.loads(line) for line in run.lines("spec-bench/prompts.jsonl")]
    texts = [record["text"][: run.size(10**6, 80)] for record in records]
    prompts = defaultdict(list)
    for record, ids in zip(records, _chats(texts), strict=True):
        prompts[record["task"]].append(ids)
    return dict(prompts)


@contextmanager
def drafting_server(run: Run, drafting: Settings) -> Iterator[LlamaServer]:
    """llama-server with the 1.7B in Q4_0."""
    if kind := drafting.get("spec-draft-model"):
        drafting = drafting | {"spec-draft-model": str(conversion.gguf(SMOLLM2, kind))}
    path = conversion.gguf(run.large, "q4_0")
    with llama_server(path, 1, _CONTEXT, _llama_settings(run) | drafting) as url:
        yield LlamaServer(url)


def _llama_settings(run: Run) -> Settings:
    return settings.llama_cpp(run.large, "q4_0", "decode", TYPICAL_DEPTH).best()


def _chats(texts: list[str]) -> list[list[int]]:
    tokenizer = load_tokenizer(checkpoint(SMOLLM2))
    return [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in texts]


def _share(prompts: list[list[int]], number: int, size: int) -> list[list[int]]:
    """A round's prompts. None comes twice, or a drafter could remember its answer."""
    if len(share := prompts[number * size :][:size]) < size:
        raise BenchmarkError(f"A task has only {len(prompts)} prompts; lower --pairs or --prompts.")
    return share


def _ask(run: Run, usual: int, *sides: Side) -> list[Answers]:
    """The sides take turns at every prompt. A pair has `usual` of each task, or `--prompts`."""
    count, size = run.size(NEW_TOKENS, 8), run.prompts or run.size(usual, 1)
    prompts = real_prompts(run)
    pairs = [
        {task: _share(prompts[task], number, size) for task in prompts}
        for number in range(run.pairs)
    ]
    for side in sides:
        side(*_chats([_WARM_UP]), 8)
    answers: list[Answers] = [[{task: [] for task in prompts} for _ in pairs] for _ in sides]
    for number, pair in enumerate(pairs):
        for task, share in pair.items():
            for prompt in share:
                for side, given in zip(sides, answers, strict=True):
                    given[number][task].append(side(prompt, count))
    return answers


def _against_plain(
    work: str, ours: Answers, plain: Answers, least: float | None = None
) -> Iterator[Row]:
    yield _row(work, ours, PLAIN, plain, least=least)
    for task in ours[0]:
        yield _row(work, ours, PLAIN, plain, task)
    worst = min(ours[0], key=lambda task: median(_ratios(ours, plain, task)))
    yield _row(f"{work}, the worst task", ours, PLAIN, plain, worst, LEAST_EVER)
    same = [a.tokens == b.tokens for a, b in zip(_all(ours), _all(plain), strict=True)]
    target = verdict("all", all(same))
    yield Row(f"{work}: same tokens", f"{sum(same)} of {len(same)}", PLAIN, target=target)


def _by_task(work: str, ours: Answers, peer: str, theirs: Answers, least: float) -> Iterator[Row]:
    yield _row(work, ours, peer, theirs, least=least)
    for task in ours[0]:
        yield _row(work, ours, peer, theirs, task)


def _row(
    work: str,
    ours: Answers,
    peer: str,
    theirs: Answers,
    task: str | None = None,
    least: float | None = None,
) -> Row:
    """For one task, or for all. Two engines write different texts, so their rates are compared."""

    def describe(side: Answers) -> str:
        answers = _all(side, task)
        tokens, steps = total([a.turn for a in answers]).units, sum(a.steps for a in answers)
        drafted = f", {tokens / steps:.2f} a step" if tokens > steps else ""
        return rate([turn for turn in _turns(side, task) if turn.units], "tokens") + drafted

    work = f"{work}: {task}" if task else work
    against = f"{peer}: {describe(theirs)}"
    return ratio_row(work, describe(ours), against, _ratios(ours, theirs, task), least)


def _ratios(ours: Answers, theirs: Answers, task: str | None) -> list[float]:
    return rate_ratios(_turns(ours, task), _turns(theirs, task))


def _turns(side: Answers, task: str | None) -> list[Turn]:
    return [total([answer.turn for answer in _all([pair], task)]) for pair in side]


def _all(side: Answers, task: str | None = None) -> list[Answer]:
    return [each for pair in side for name in pair if task in (None, name) for each in pair[name]]

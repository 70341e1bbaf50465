"""Find the peers' fastest settings on this machine, for the other cases to use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from statistics import median

from benchmarks import conversion, settings
from benchmarks.beams import BEAMS, FILE_BATCH
from benchmarks.families import hybrid
from benchmarks.generation import LONG_CONTEXT, SHORT_PROMPT
from benchmarks.inputs import LFM2, QWEN3_5, SMOLLM2, T5, Run, to_german
from benchmarks.pairing import Turn, Worker, alternate, total
from benchmarks.report import Row, figure, rate, rate_ratios, spread
from benchmarks.runners.ctranslate import CTranslate2
from benchmarks.runners.llama import LlamaBench, LlamaCpp
from benchmarks.settings import Choice, Settings, describe
from benchmarks.speculation import TYPICAL_DEPTH, drafting_server, real_prompts

_PAIRS = 3


def tune_llama(run: Run) -> Iterator[Row]:
    """llama.cpp's memory map, flash attention and repacking, and its runner against llama-bench."""
    for model, kind, work, depth, count in (
        (SMOLLM2, "q8_0", "decode", 0, 64),
        (SMOLLM2, "q8_0", "decode", run.size(LONG_CONTEXT, 64), 16),
        (SMOLLM2, "q4_0", "decode", 0, 64),
        (run.large, "q4_0", "decode", 0, 12),
        (run.large, "q4_0", "decode", run.size(TYPICAL_DEPTH, 64), 12),
        (run.large, "q4_0", "prefill", 0, 96),
        (run.large, "q4_k_m", "decode", 0, 12),
        (run.large, "q4_k_m", "prefill", 0, 96),
        (hybrid(LFM2), "q8_0", "decode", 0, 24),
        (hybrid(QWEN3_5), "q8_0", "decode", 0, 12),
    ):
        yield from _tune_llama(run, model, kind, work, depth, run.size(count, 2))


def tune_drafting(run: Run) -> Iterator[Row]:
    """The settings of llama-server's lookup and draft-model speculation, on real prompts."""
    count, prompts = run.size(64, 4), real_prompts(run)
    # The timed cases take a task's prompts from the start.
    chosen = [
        min(prompts[task][-8:], key=len) for task in ("chat", "math_reasoning", "summarization")
    ]
    for choice in settings.llama_lookup(), settings.llama_draft():
        with ExitStack() as stack:
            servers = [stack.enter_context(drafting_server(run, each)) for each in _tried(choice)]
            rounds = [
                [server.answer(prompt, count).turn for server in servers] for prompt in chosen
            ]
        yield from _choose(
            run, choice, "tokens", [[total(side)] for side in zip(*rounds, strict=True)]
        )


def tune_ctranslate2(run: Run) -> Iterator[Row]:
    """CTranslate2's matrix library and instruction set."""
    sentences = to_german(run.lines("multi30k/raw/test2016.en")[: run.size(2 * FILE_BATCH, 2)])
    (prompt,) = run.windows(SMOLLM2, run.size(256, 8), 1)
    jobs: list[tuple[str, str, tuple[int, ...], Callable[[Worker, int], Turn]]] = [
        (T5, "sentences", (2, FILE_BATCH), lambda peer, _: peer.translate([sentences], BEAMS)),
        (SMOLLM2, "tokens", (), lambda peer, _: peer.prefill(prompt)),
    ]
    for model, unit, layout, turn in jobs:
        choice, path = settings.ctranslate(model), conversion.ctranslate2(model)
        with ExitStack() as stack:
            peers = [
                stack.enter_context(Worker(CTranslate2, model, path, *layout, settings=each))
                for each in _tried(choice)
            ]
            turns = alternate(run.size(2, 1), *(partial(turn, peer) for peer in peers))
        yield from _choose(run, choice, unit, turns)


def _tune_llama(
    run: Run, model: str, kind: str, work: str, depth: int, count: int
) -> Iterator[Row]:
    choice, path = settings.llama_cpp(model, kind, work, depth), conversion.gguf(model, kind)
    (prompt,) = run.windows(model, count if work == "prefill" else depth or SHORT_PROMPT, 1)

    def turn(peer: Worker | LlamaBench, _: int) -> Turn:
        return peer.prefill(prompt) if work == "prefill" else peer.decode(prompt, count)

    with ExitStack() as stack:
        runners = [
            stack.enter_context(Worker(LlamaCpp, path, len(prompt) + count, each))
            for each in _tried(choice)
        ]
        turns = alternate(run.size(_PAIRS, 1), *(partial(turn, runner) for runner in runners))
    # llama-bench would have to prefill a long context all over again.
    beside = [] if depth else [turn(LlamaBench(path, each), 0) for each in _tried(choice)]
    notes = [f"llama-bench: {figure(each.rate)} tokens/s" for each in beside]
    yield from _choose(run, choice, "tokens", turns, notes)


def _tried(choice: Choice) -> list[Settings]:
    return [choice.default | change for change in ({}, *choice.changes)]


def _choose(
    run: Run, choice: Choice, unit: str, turns: list[list[Turn]], notes: Sequence[str] = ()
) -> Iterator[Row]:
    """Keep each change that beats the default. Where two conflict, the faster wins."""
    changes = [{}, *choice.changes]
    ratios = [rate_ratios(side, turns[0]) for side in turns]
    best = dict(choice.default)
    for gain, change in sorted(zip(map(median, ratios), changes, strict=True), key=lambda x: x[0]):
        if gain > 1:
            best |= change
    if not run.quick:
        choice.save(best)
    for index, change in enumerate(changes):
        yield Row(
            f"{choice.name}: {describe(change or choice.default)}",
            "",
            "; ".join([rate(turns[index], unit), *notes[index : index + 1]]),
            spread(ratios[index]) if change else "",
        )
    yield Row(f"{choice.name}: the fastest", "", describe(best))

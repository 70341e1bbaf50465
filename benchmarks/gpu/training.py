"""Training on a GPU: against nanoGPT by the clock, and against a published translation model."""

from collections.abc import Iterator
from statistics import median

from benchmarks import training
from benchmarks.gpu.device import empty_caches
from benchmarks.inputs import Run
from benchmarks.pairing import Worker
from benchmarks.report import Row, figure, ratio_row

_GOAL = 1.47  # nats a character
_WARM_UP_STEPS = 20


def gpu_shakespeare(run: Run) -> Iterator[Row]:
    """Tiny Shakespeare to a loss of 1.47, against nanoGPT's GPU recipe."""
    from benchmarks.runners.nanogpt import GPU_RECIPE, NanoGpt, Nextok

    theirs, ours = GPU_RECIPE, {"config": training.RECIPES / "shakespeare-gpu.toml"}
    if run.quick:
        theirs = theirs._replace(layers=1, heads=2, width=32, batch=2, steps=100)
        ours |= {"layers": 1, "width": 64, "batch_size": 2, "steps": 2 * _WARM_UP_STEPS}
    with (
        empty_caches(),
        training.shakespeare_files(run) as files,
        Worker(NanoGpt, *files, theirs, run.device) as peer,
        Worker(Nextok, *files) as nextok,
    ):
        their_set_up, _ = peer.train(_WARM_UP_STEPS, 0)
        # Both sides keep their best weights by the held-out text, and train on all the rest.
        ours |= {"valid": files[1], "device": run.device}
        our_set_up = nextok.train(**ours | {"steps": _WARM_UP_STEPS})
        pairs = [
            (*peer.reach(_GOAL, seed), nextok.train(**ours, seed=seed), nextok.loss_by_score())
            for seed in range(run.pairs)
        ]
    their_seconds, their_loss, their_steps, seconds, loss = map(median, zip(*pairs, strict=True))
    yield ratio_row(
        f"Tiny Shakespeare, time to a loss of {_GOAL}",
        f"{loss:.3f} in {figure(seconds)} s",
        f"nanoGPT: {their_loss:.3f} in {figure(their_seconds)} s, at step {their_steps:,.0f}",
        # A turn that does not reach the goal counts as never getting there.
        [their / our * (our_loss <= _GOAL) for their, _, _, our, our_loss in pairs],
        3,
    )
    yield Row(
        f"Tiny Shakespeare, compilation: a first run of {_WARM_UP_STEPS} steps, empty caches",
        f"{figure(our_set_up)} s",
        f"nanoGPT: {figure(their_set_up)} s",
    )


def gpu_multi30k(run: Run) -> Iterator[Row]:
    """BLEU on Multi30k test2016, English to German, tokenised."""
    files = training.pair_files("multi30k/tok", "val", "en", "de")
    sources, references = (run.lines(f"multi30k/tok/test2016.{side}") for side in ("en", "de"))
    for recipe, label in ("multi30k-en-de", "short"), ("multi30k-en-de-long", "long"):
        trained = training.train(run, recipe, run.device, **files)
        for name, bleu, chrf in training.translations(
            run, trained.model, sources, references, "none"
        ):
            yield Row(
                f"Multi30k, English to German, {label} recipe, {name}",
                f"BLEU {bleu:.2f}, chrF {chrf:.1f}; {trained}",
                "published, beam 5: 41.02",
            )

"""LoRA: its speed and memory beside PEFT, a large model's memory, and a real task."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import nextok
from benchmarks import usage
from benchmarks.inputs import CACHE, SMOLLM2, Run, checkpoint
from benchmarks.pairing import THREADS, Turn, alternate
from benchmarks.report import Row, figure, speed_row, verdict
from benchmarks.runners import TUNED_ALLOCATOR
from benchmarks.training import translations

RANK = 8
_WARM_UP = 2  # steps
_SYSTEM = {"role": "system", "content": "Translate to English."}


class _Measured(NamedTuple):
    turn: Turn
    peak_bytes: int


def lora_speed(run: Run) -> Iterator[Row]:
    """LoRA on SmolLM2-135M, against transformers with PEFT on the same batches."""
    steps, peaks = run.size(14, 3), dict[str, list[int]]()
    with TemporaryDirectory() as scratch:
        corpus = _corpus(run, Path(scratch))

        def side(name: str, tuned: bool = False) -> Turn:
            measured = _in_process(name, SMOLLM2, corpus, steps, 256, tuned=tuned)
            peaks.setdefault(f"{name}, tuned" if tuned else name, []).append(measured.peak_bytes)
            return measured.turn

        side("nextok")  # it leaves its batches for the peer
        best = max(["float32", "bfloat16"], key=lambda name: side(name, tuned=True).rate)
        ours, theirs = alternate(run.pairs, lambda _: side("nextok"), lambda _: side(best, True))
        side(best)  # the tuned allocator keeps what is freed, so memory is measured without it
    work, peer = f"SmolLM2, LoRA of rank {RANK}, 2 x 256 tokens a step", f"PEFT, {best}"
    yield speed_row(work, "tokens", ours, peer, theirs, 1.3)
    share = (own := median(peaks["nextok"])) / peaks[best][0]
    yield Row(
        f"{work}: peak memory",
        f"{figure(own / 1e9)} GB",
        f"{peer}: {figure(peaks[best][0] / 1e9)} GB",
        f"{share:.2f}x",
        verdict("0.6x at most", share <= 0.6),
    )


def lora_large(run: Run) -> Iterator[Row]:
    """The peak memory of a whole LoRA run on SmolLM2-1.7B, at a context of 512."""
    with TemporaryDirectory() as scratch:
        turn, peak = _in_process("nextok", run.large, _corpus(run, Path(scratch)), 4, 512)
    yield Row(
        f"SmolLM2-1.7B, LoRA of rank {RANK}, context 512: peak memory",
        f"{figure(peak / 1e9)} GB, at {figure(turn.rate)} tokens/s",
        target=verdict("under 6 GB", peak < 6e9),
    )


def lora_multi30k(run: Run) -> Iterator[Row]:
    """BLEU on Multi30k, German to English, before and after the tutorial's 20 minutes of LoRA."""

    def chats(part: str) -> list[list[dict[str, str]]]:
        sources = run.lines(f"multi30k/raw/{part}.de")
        return [[_SYSTEM, {"role": "user", "content": each}] for each in sources]

    out = CACHE / ("trained-quick" if run.quick else "trained") / "multi30k-lora"
    with TemporaryDirectory() as scratch:
        files = {part: Path(scratch, f"{part}.jsonl") for part in ("train", "val")}
        for part, path in files.items():
            pairs = zip(chats(part), run.lines(f"multi30k/raw/{part}.en"), strict=True)
            records = (
                {"messages": [*chat, {"role": "assistant", "content": answer}]}
                for chat, answer in pairs
            )
            path.write_text("".join(json.dumps(each) + "\n" for each in records))
        given: dict[str, Any] = {"steps": 3} if run.quick else {"minutes": 20}
        given |= {"resume" if run.reuse else "overwrite": True, "threads": THREADS}
        tuned = nextok.train(
            files["train"], valid=files["val"], from_model=SMOLLM2, lora_rank=RANK, out=out, **given
        )
    tests = chats("test2016"), run.lines("multi30k/raw/test2016.en")
    models = tuned, nextok.load(SMOLLM2)
    after, before = (list(translations(run, model, *tests, "13a")) for model in models)
    for (name, bleu, chrf), (_, old_bleu, old_chrf) in zip(after, before, strict=True):
        yield Row(
            f"SmolLM2, 20 minutes of LoRA on Multi30k, German to English, {name}",
            f"BLEU {bleu:.2f}, chrF {chrf:.1f}",
            f"before: BLEU {old_bleu:.2f}, chrF {old_chrf:.1f}",
        )


def _corpus(run: Run, folder: Path) -> Path:
    (path := folder / "corpus.txt").write_text("\n".join(run.paragraphs()), encoding="utf-8")
    return path


def _in_process(side: str, *arguments: object, tuned: bool = False) -> _Measured:
    settings = [f"{name}={value}" for name, value in TUNED_ALLOCATOR.items() if tuned]
    used = usage.measure("env", *settings, sys.executable, "-m", __name__, side, *arguments)
    return _Measured(Turn(*json.loads(used.output.splitlines()[-1])), used.peak_bytes)


def _ours(model: str, corpus: Path, steps: int, length: int) -> list[tuple[int, float]]:
    """All of `nextok train`, with a clock around each step."""
    import torch

    from nextok.cli.main import main
    from nextok.training.trainer import Trainer

    step, timed, batches = Trainer.step, [], []

    def clocked(trainer: Trainer, batch: Any, *others: Any) -> Any:
        start, loss = time.perf_counter(), step(trainer, batch, *others)
        timed.append((batch.target_count, time.perf_counter() - start))
        batches.append((batch.inputs, batch.targets))
        return loss

    Trainer.step = clocked
    settings = {"from": model, "lora-rank": RANK, "steps": steps, "context-length": length}
    settings |= {"threads": THREADS, "out": corpus.with_name("adapter")}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    if status := main(["train", str(corpus), "--overwrite", *flags]):
        sys.exit(status)
    torch.save(batches, corpus.with_name("batches.pt"))
    return timed


def _peft(model: str, corpus: Path, dtype: str) -> list[tuple[int, float]]:
    """Every linear layer, with SDPA and a fused AdamW, in a bare loop."""
    import peft
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(model), dtype=dtype)
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    adapted = peft.get_peft_model(base, config).train()
    trained = [each for each in adapted.parameters() if each.requires_grad]
    optimizer, timed = torch.optim.AdamW(trained, 1e-3, fused=True), []
    for inputs, targets in torch.load(corpus.with_name("batches.pt")):
        start, labels = time.perf_counter(), targets.contiguous()
        with torch.autocast("cpu", torch.bfloat16, dtype == "bfloat16"):
            loss = adapted(inputs, labels=labels, shift_labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        timed.append((targets.numel(), time.perf_counter() - start))
    return timed


if __name__ == "__main__":
    side, model, corpus, steps, length = sys.argv[1:]
    if side == "nextok":
        clocked = _ours(model, Path(corpus), int(steps), int(length))
    else:
        clocked = _peft(model, Path(corpus), side)
    print(json.dumps([sum(column) for column in zip(*clocked[_WARM_UP:], strict=True)]))

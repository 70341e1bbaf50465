"""nanoGPT's published recipes for Tiny Shakespeare, and nextok's trainer, on the same text."""

import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import nextok
from benchmarks.pairing import THREADS


class Recipe(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    batch: int
    steps: int
    dropout: float
    compiled: bool


CPU_RECIPE = Recipe(4, 4, 128, context=64, batch=12, steps=2000, dropout=0, compiled=False)
GPU_RECIPE = Recipe(6, 6, 384, context=256, batch=64, steps=5000, dropout=0.2, compiled=True)
_PEAK_RATE, _LAST_RATE, _WARM_UP = 1e-3, 1e-4, 100
_JUDGED_EVERY = 50  # steps. nanoGPT's 250 would keep it going for longer than it needs.


def _linear(inputs: int, outputs: int, deviation: float = 0.02) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(linear.weight, std=deviation)
    return linear


class _Block(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        width, small = recipe.width, 0.02 / math.sqrt(2 * recipe.layers)
        self.heads, self.dropout = recipe.heads, nn.Dropout(recipe.dropout)
        self.attention_input = nn.Sequential(
            nn.LayerNorm(width, bias=False), _linear(width, 3 * width)
        )
        self.attention_output = _linear(width, width, small)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width, bias=False),
            _linear(width, 4 * width),
            nn.GELU(),
            _linear(4 * width, width, small),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attention_input(x).chunk(3, -1)
        heads = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            *heads, dropout_p=self.dropout.p if self.training else 0.0, is_causal=True
        )
        x = x + self.dropout(self.attention_output(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.feed_forward(x))


class Gpt(nn.Module):
    def __init__(self, recipe: Recipe, vocab_size: int) -> None:
        super().__init__()
        self.head = _linear(recipe.width, vocab_size)
        self.positions = _linear(recipe.width, recipe.context).weight
        blocks = (_Block(recipe) for _ in range(recipe.layers))
        self.body = nn.Sequential(
            nn.Dropout(recipe.dropout), *blocks, nn.LayerNorm(recipe.width, bias=False)
        )

    def forward(self, windows: Tensor, reduction: str = "mean") -> Tensor:
        """The loss of every token of the windows but their first."""
        ids, targets = windows[:, :-1], windows[:, 1:].flatten()
        x = functional.embedding(ids, self.head.weight) + self.positions[: ids.shape[1]]
        logits = self.head(self.body(x)).flatten(0, 1)
        return functional.cross_entropy(logits, targets, reduction=reduction)

    @torch.no_grad()
    def loss_in_windows(self, ids: Tensor) -> float:
        """nanoGPT's evaluation, over the whole text: windows that share no context."""
        rows = ids.unfold(0, len(self.positions) + 1, len(self.positions))
        return sum(self(part).item() * len(part) for part in rows.split(64)) / len(rows)

    @torch.no_grad()
    def loss_by_score(self, ids: Tensor) -> float:
        """As `score` judges: windows overlap by half, and each scores what no earlier one did."""
        size, half = len(self.positions), len(self.positions) // 2
        rows = functional.pad(ids, (0, half)).unfold(0, size, half)
        losses = torch.cat([self(part, "none") for part in rows.split(256)]).view(len(rows), -1)
        return torch.cat([losses[0], losses[1:, -half:].flatten()])[: len(ids) - 1].mean().item()


class NanoGpt:
    """Only its steps are timed. On a GPU they are in bfloat16, and the text stays on the card."""

    def __init__(
        self, train: Path, held_out: Path, recipe: Recipe = CPU_RECIPE, device: str = "cpu"
    ) -> None:
        if device == "cpu":
            torch.set_num_threads(THREADS)
        else:
            torch.set_float32_matmul_precision("high")
        texts = [path.read_text(encoding="utf-8") for path in (train, held_out)]
        ids = {character: index for index, character in enumerate(sorted(set("".join(texts))))}
        self._recipe, self._device, self._vocab_size = recipe, device, len(ids)
        self._train, self._held_out = (
            torch.tensor([ids[character] for character in text], device=device) for text in texts
        )

    def train(self, steps: int, seed: int) -> tuple[float, float]:
        """Seconds, and the loss in windows."""
        ((model, _, seconds),) = self._stretches(steps, steps, seed)
        return seconds, model.loss_in_windows(self._held_out)

    def reach(self, goal: float, seed: int) -> tuple[float, float, int]:
        """Seconds, loss by `score` and steps, on reaching the goal, or else on coming nearest.

        A run of `train` must come first, to compile the model.
        """
        reached = []
        with torch.compiler.set_stance("fail_on_recompile"):  # that would be timed with the steps
            for model, step, seconds in self._stretches(self._recipe.steps, _JUDGED_EVERY, seed):
                reached.append((seconds, loss := model.loss_by_score(self._held_out), step))
                if loss <= goal:
                    break
        return min(reached, key=lambda figures: figures[1])

    def _stretches(self, steps: int, length: int, seed: int) -> Iterator[tuple[Gpt, int, float]]:
        """After every so many steps the clock stops, and the model can be judged."""
        recipe, device = self._recipe, self._device
        torch.manual_seed(seed)
        model = Gpt(recipe, self._vocab_size).to(device)
        # Compiled code is found again for each new model, so only a process's first run compiles.
        forward = torch.compile(model) if recipe.compiled else model
        windows = self._train.unfold(0, recipe.context + 1, 1)
        groups = [
            {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
            for rank, decay in ((2, 0.1), (1, 0.0))
        ]
        optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
        seconds, started = 0.0, time.perf_counter()
        for step in range(1, steps + 1):
            for group in optimiser.param_groups:
                group["lr"] = _rate(step, steps)
            batch = windows[torch.randint(len(windows), (recipe.batch,), device=device)]
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = forward(batch)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimiser.step()
            optimiser.zero_grad()
            if step % length == 0:
                loss.item()  # waits for all that was queued
                seconds += time.perf_counter() - started
                yield model.eval(), step, seconds
                model.train()
                started = time.perf_counter()


def _rate(step: int, steps: int) -> float:
    if step < _WARM_UP:
        return _PEAK_RATE * step / _WARM_UP
    wave = (1 + math.cos(math.pi * (step - _WARM_UP) / max(steps - _WARM_UP, 1))) / 2
    return _LAST_RATE + wave * (_PEAK_RATE - _LAST_RATE)


class Nextok:
    """The whole call is timed: reading, tokenising, training, evaluating, saving and loading."""

    def __init__(self, train: Path, held_out: Path) -> None:
        logging.getLogger("nextok").disabled = True
        self._train, self._held_out = train, held_out.read_text(encoding="utf-8")
        self._out = train.with_name("model")

    def train(self, **settings: Any) -> float:
        started = time.perf_counter()
        nextok.train(self._train, out=self._out, overwrite=True, **settings)
        return time.perf_counter() - started

    def loss_in_windows(self) -> float:
        """By nanoGPT's evaluation."""
        model, context = nextok.load(self._out), CPU_RECIPE.context
        ids = model.tokenizer.encode(self._held_out)
        windows = [ids[at : at + context + 1] for at in range(0, len(ids) - context, context)]
        scores = model.score(windows, bos=False)
        return -float(np.mean([score.logprob / context for score in scores]))

    def loss_by_score(self) -> float:
        score = nextok.load(self._out).score(self._held_out)
        return -score.logprob / score.count

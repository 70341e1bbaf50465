"""nanoGPT's published CPU recipe for Tiny Shakespeare, and nextok's trainer, on the same text."""

import logging
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import nextok
from benchmarks.pairing import THREADS

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
_PEAK_RATE, _LAST_RATE, _WARM_UP = 1e-3, 1e-4, 100


def _linear(inputs: int, outputs: int, deviation: float = 0.02) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(linear.weight, std=deviation)
    return linear


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        small = 0.02 / math.sqrt(2 * LAYERS)
        self.attention_input = nn.Sequential(
            nn.LayerNorm(WIDTH, bias=False), _linear(WIDTH, 3 * WIDTH)
        )
        self.attention_output = _linear(WIDTH, WIDTH, small)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH, bias=False),
            _linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            _linear(4 * WIDTH, WIDTH, small),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attention_input(x).split(WIDTH, -1)
        heads = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.attention_output(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class _Gpt(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.head, self.positions = _linear(WIDTH, vocab_size), _linear(WIDTH, CONTEXT).weight
        blocks = (_Block() for _ in range(LAYERS))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(WIDTH, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        x = functional.embedding(windows[:, :-1], self.head.weight) + self.positions
        logits = self.head(self.body(x))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class NanoGpt:
    """Only its steps are timed. The loss is over the held-out text in windows of 64, unshared."""

    def __init__(self, train: Path, held_out: Path) -> None:
        torch.set_num_threads(THREADS)
        texts = [path.read_text(encoding="utf-8") for path in (train, held_out)]
        ids = {character: index for index, character in enumerate(sorted(set("".join(texts))))}
        self._vocab_size = len(ids)
        self._train, self._held_out = (torch.tensor([ids[c] for c in text]) for text in texts)

    def train(self, steps: int, seed: int) -> tuple[float, float]:
        """Seconds and loss."""
        torch.manual_seed(seed)
        model, windows = _Gpt(self._vocab_size), self._train.unfold(0, CONTEXT + 1, 1)
        groups = [
            {"params": [p for p in model.parameters() if p.ndim == rank], "weight_decay": decay}
            for rank, decay in ((2, 0.1), (1, 0.0))
        ]
        optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
        started = time.perf_counter()
        for step in range(1, steps + 1):
            wave = (1 + math.cos(math.pi * (step - _WARM_UP) / max(steps - _WARM_UP, 1))) / 2
            rate = _LAST_RATE + wave * (_PEAK_RATE - _LAST_RATE)
            for group in optimiser.param_groups:
                group["lr"] = _PEAK_RATE * step / _WARM_UP if step < _WARM_UP else rate
            model(windows[torch.randint(len(windows), (BATCH,))]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimiser.step()
            optimiser.zero_grad()
        seconds = time.perf_counter() - started
        with torch.no_grad():
            rows = self._held_out.unfold(0, CONTEXT + 1, CONTEXT)
            return seconds, sum(model(part).item() * len(part) for part in rows.split(64)) / len(
                rows
            )


class Nextok:
    """The whole call is timed: reading, tokenising, training, evaluating, saving and loading."""

    def __init__(self, train: Path, held_out: Path) -> None:
        logging.getLogger("nextok").disabled = True
        self._train, self._held_out = train, held_out.read_text(encoding="utf-8")

    def train(self, seconds: float, seed: int) -> float:
        started, out = time.perf_counter(), self._train.with_name("model")
        self._model = nextok.train(
            self._train, out=out, minutes=seconds / 60, seed=seed, threads=THREADS, overwrite=True
        )
        return time.perf_counter() - started

    def loss_in_windows(self) -> float:
        """By nanoGPT's evaluation."""
        ids = self._model.tokenizer.encode(self._held_out)
        windows = [ids[at : at + CONTEXT + 1] for at in range(0, len(ids) - CONTEXT, CONTEXT)]
        return -float(np.mean([score.logprob / CONTEXT for score in self._model.score(windows)]))

    def loss_by_score(self) -> float:
        score = self._model.score(self._held_out)
        return -score.logprob / score.count

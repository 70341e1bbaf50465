"""gpt-fast's method, for a Llama with tied embeddings and plain rotary positions.

One stream has a cache of fixed size, and torch.compile generates the whole step, products and
attention included. gpt-fast then returns to Python for each token. Here the step feeds itself, in
one CUDA graph, and nothing is read until the end, which is faster.
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.pairing import Turn


class _Layer(NamedTuple):
    attention_gain: Tensor
    attention_input: Tensor  # query, key and value
    attention_output: Tensor
    feed_forward_gain: Tensor
    gate_and_up: Tensor
    down: Tensor
    keys: Tensor  # 1 x heads x positions x head width
    values: Tensor


class Llama:
    def __init__(self, folder: Path, device: str, capacity: int, dtype: torch.dtype) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        stored = load_file(folder / "model.safetensors", device)
        self._epsilon, self._heads = config["rms_norm_eps"], config["num_attention_heads"]
        self._shared_heads = config["num_key_value_heads"]
        self._head_width = width = config["hidden_size"] // self._heads

        def joined(prefix: str, *names: str) -> Tensor:
            return torch.cat([stored[f"model.{prefix}{name}.weight"] for name in names]).to(dtype)

        def blank() -> Tensor:
            return torch.zeros(1, self._shared_heads, capacity, width, dtype=dtype, device=device)

        self._embeddings, self._final_gain = joined("", "embed_tokens"), joined("", "norm")
        self._layers = [
            _Layer(
                joined(at, "input_layernorm"),
                joined(f"{at}self_attn.", "q_proj", "k_proj", "v_proj"),
                joined(f"{at}self_attn.", "o_proj"),
                joined(at, "post_attention_layernorm"),
                joined(f"{at}mlp.", "gate_proj", "up_proj"),
                joined(f"{at}mlp.", "down_proj"),
                blank(),
                blank(),
            )
            for at in (f"layers.{index}." for index in range(config["num_hidden_layers"]))
        ]
        self._slots = torch.arange(capacity, device=device)
        rates = config["rope_theta"] ** (-torch.arange(0, width, 2, device=device) / width)
        angles = torch.outer(self._slots, rates)
        self._cosines = angles.cos().repeat(1, 2)
        self._signed_sines = torch.cat([-angles.sin(), angles.sin()], 1)

    def logits(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Those after the last of the ids, whose keys and values enter the cache."""
        x = functional.embedding(ids, self._embeddings)
        for layer in self._layers:
            x = x + self._attend(layer, self._norm(x, layer.attention_gain), positions)
            normed = self._norm(x, layer.feed_forward_gain)
            gate, up = functional.linear(normed, layer.gate_and_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, layer.down)
        return functional.linear(self._norm(x[-1:], self._final_gain), self._embeddings)

    def _attend(self, layer: _Layer, x: Tensor, positions: Tensor) -> Tensor:
        heads = functional.linear(x, layer.attention_input).view(1, len(x), -1, self._head_width)
        counts = [self._heads, self._shared_heads, self._shared_heads]
        query, key, value = heads.transpose(1, 2).split(counts, 1)
        layer.keys[:, :, positions] = self._rotate(key, positions)
        layer.values[:, :, positions] = value
        mixed = functional.scaled_dot_product_attention(
            self._rotate(query, positions),
            layer.keys,
            layer.values,
            self._slots <= positions[:, None],
            enable_gqa=True,
        )
        return functional.linear(mixed.transpose(1, 2).reshape(x.shape), layer.attention_output)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        partners = x.roll(self._head_width // 2, -1)
        return (x * self._cosines[positions] + partners * self._signed_sines[positions]).to(x.dtype)

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + self._epsilon)
        return (wide * scale).to(x.dtype) * gain


class GptFast:
    """Greedy search. `capacity` is the most tokens that the model will read."""

    def __init__(
        self, folder: Path, device: str, capacity: int, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        self._model, self._device = Llama(folder, device, capacity, dtype), device
        self._tokens = torch.zeros(capacity + 1, dtype=torch.long, device=device)
        self._position = torch.zeros(1, dtype=torch.long, device=device)  # of the newest token
        # With this tuning, a product with one row becomes a reduction, which fuses with the rest.
        options = {"coordinate_descent_tuning": True}
        self._step = torch.compile(self._plain_step, fullgraph=True, options=options)
        with sdpa_kernel(SDPBackend.MATH):  # the one that the compiler can see into
            self._step()
            if device == "cuda":
                self._step = captured(self._step)

    def decode(self, prompt: list[int], count: int) -> Turn:
        self._read(prompt)
        start = time.perf_counter()
        steps = len(self._go_on(len(prompt), count)) - 1
        return Turn(steps, time.perf_counter() - start)

    def clock_after(self, prompt: list[int], count: int) -> float:
        self.new_tokens(prompt, count)
        return time.time()

    def new_tokens(self, prompt: list[int], count: int) -> list[int]:
        self._read(prompt)
        return self._go_on(len(prompt), count - 1)

    def _read(self, prompt: list[int]) -> None:
        """Not compiled, as in gpt-fast. Taking the token to the host waits for the work."""
        ids = torch.tensor(prompt, device=self._device)
        logits = self._model.logits(ids, torch.arange(len(ids), device=self._device))
        self._position.fill_(len(ids))
        self._tokens[len(ids)] = logits.argmax().item()

    def _go_on(self, first: int, steps: int) -> list[int]:
        with sdpa_kernel(SDPBackend.MATH):
            for _ in range(steps):
                self._step()
        return self._tokens[first : first + steps + 1].tolist()

    def _plain_step(self) -> None:
        logits = self._model.logits(self._tokens[self._position], self._position)
        self._position.add_(1)
        self._tokens[self._position] = logits.argmax(-1)


def captured(work: Callable[[], None]) -> Callable[[], None]:
    """`work` as one launch. It runs once first, on the stream that then captures it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        work()
    return graph.replay

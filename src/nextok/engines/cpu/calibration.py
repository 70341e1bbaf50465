"""How large each matrix's inputs are, measured on text that the model writes itself.

Four bits are too few to round a weight blindly: its error counts in proportion to its input, and
inputs differ a thousandfold. As in AWQ (Lin et al. 2024), large inputs are scaled down and their
weights up. No outside data is needed.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from nextok.checkpoints.checkpoint import Checkpoint
from nextok.engines.cpu.engine import cpu_engine
from nextok.engines.cpu.weights import Weights
from nextok.engines.protocol import Engine, Feed, Floats, Logits
from nextok.errors import NextokError
from nextok.spec import Transformer
from nextok.text.tokenizers.base import Tokenizer
from nextok.threads import parallel_map

SEQUENCES, TOKENS = 32, 64
_MOST_KV_BYTES = 210 << 20
# Left to itself, a model writes little but English. The other sequences begin at a random token.
_OPENINGS = (
    *("那天下午，我们", "在中国历史上，", "他说：“我不", "研究表明，这种", "这个问题的答案是"),
    *("从前有一个人，", "随着经济的发展，", "我想，人生", "Gestern hat die", "def main("),
)
_QUESTIONS = "Tell me a story.", "How do tides work?", "请介绍一下北京。", "What is 17 times 23?"


def calibrate(
    checkpoint: Checkpoint, tokenizer: Tokenizer, threads: int, advance: Callable[[float], None]
) -> dict[str, Floats]:
    """The `balances` of int4 weights. `advance` is told each further share of the work."""
    spec, weights = checkpoint.spec, Weights(checkpoint.tensors, "int8", threads)
    engine = cpu_engine(spec, weights)
    with weights.loading():
        pass
    matrices = [weights.matrices[name] for name in weights.linears]
    for matrix in matrices:
        matrix.watch()

    random = np.random.default_rng(0)
    length = min(TOKENS, engine.context_length)
    encodes = isinstance(spec, Transformer) and spec.encoder is not None
    prompts = _prompts(tokenizer, engine.vocab_size, length, encodes, random)
    rows = max(1, _MOST_KV_BYTES // max(1, engine.cache_bytes_per_token * length))
    for first in range(0, SEQUENCES, rows):
        batch = prompts[first : first + rows]
        if isinstance(spec, Transformer) and not spec.decoder:
            for prompt in batch:
                engine.embed([prompt])
                advance(1 / SEQUENCES)
            continue
        if encodes:
            start = checkpoint.generation.get("decoder_start_token_id")
            tokens = [start if isinstance(start, int) and 0 <= start < engine.vocab_size else 0]
            feeds = [Feed(engine.open(source), tokens, [0]) for source in batch]
        else:
            feeds = [Feed(engine.open(), prompt, [len(prompt) - 1]) for prompt in batch]
        _generate(engine, feeds, length, random, advance)
        del feeds  # and their KV cache

    balances = parallel_map(lambda m: _balance(m.input_squares(), m.weight_squares()), matrices)
    return dict(zip(weights.linears, balances, strict=True))


def _prompts(
    tokenizer: Tokenizer, vocab_size: int, length: int, encodes: bool, random: np.random.Generator
) -> list[list[int]]:
    """Each starts as real prompts do, since the first position has by far the largest inputs."""
    bodies = [tokenizer.encode(text, add_special_tokens=False) for text in _OPENINGS]
    bodies = [body for body in bodies if body and tokenizer.unknown not in body]
    bodies += random.integers(vocab_size, size=(SEQUENCES, 1)).tolist()
    if encodes:  # an encoder writes nothing, and random tokens serve almost as well
        ends = random.integers(vocab_size, size=(len(bodies), length // 2)).tolist()
        bodies = [
            [*body, *end, *tokenizer.trailing] for body, end in zip(bodies, ends, strict=True)
        ]
    chats: list[list[int]] = []
    with suppress(NextokError):  # it may have no template
        chats = [tokenizer.encode_chat([{"role": "user", "content": each}]) for each in _QUESTIONS]
    prompts = [*chats, *([*tokenizer.leading, *body] for body in bodies)][:SEQUENCES]
    return [[token % vocab_size for token in prompt[:length]] or [0] for prompt in prompts]


def _generate(
    engine: Engine,
    feeds: list[Feed],
    length: int,
    random: np.random.Generator,
    advance: Callable[[float], None],
) -> None:
    """Samples until every sequence has `length` tokens."""
    live = [(feed, len(feed.tokens)) for feed in feeds]
    for _ in range(length):
        rows = engine.step([feed for feed, _ in live]) if live else []
        live = [
            (Feed(feed.state, [_sample(row, random.random())], [0]), size + 1)
            for (feed, size), row in zip(live, rows, strict=True)
            if size < length
        ]
        advance(len(feeds) / SEQUENCES / length)


def _sample(logits: Logits, uniform: float) -> int:
    with np.errstate(all="ignore"):  # a model that is not finite is refused when it is used
        cumulative = np.exp(logits.values - np.float32(logits.normaliser)).cumsum()
    return min(int(cumulative.searchsorted(uniform * cumulative[-1])), len(cumulative) - 1)


def _balance(input_squares: list[float], weight_squares: list[float]) -> Floats:
    """Gives an input and its weights the same size, which makes the product's error least."""
    squares = np.array([input_squares, weight_squares])
    with np.errstate(all="ignore"):  # a matrix that never ran, or is not finite, stays as it is
        inputs, weights = squares / squares.mean(axis=1, keepdims=True) + 1e-4
        return np.array(np.nan_to_num((weights / inputs) ** 0.25, nan=1), np.float32)

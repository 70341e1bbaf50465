"""Tiny specs of the kinds that nextok trains, and random weights for them."""

from dataclasses import replace

import numpy as np

from nextok.checkpoints.writer import write_checkpoint
from nextok.spec import (
    Attention,
    FeedForward,
    Head,
    LearnedPositions,
    Norm,
    Recurrent,
    RelativePositions,
    RotaryPositions,
    SinusoidalPositions,
    Stack,
    Transformer,
    tensor_shapes,
)
from nextok.text.tokenizers import trained

VOCAB, WIDTH, CONTEXT = 37, 12, 48
ALPHABET = " ,.abcdefghijklmnopqrstuvwxyz京住北在我是"


def _transformer(encoder, decoder, head):
    return Transformer(VOCAB, WIDTH, CONTEXT, encoder, decoder, head)


def qwen3(activation="silu", tied=True):
    attention = Attention(4, 2, 6, 6**-0.5, False, False, qk_norm=True)
    layer = FeedForward(20, activation, gated=True, bias=False)
    stack = Stack(2, attention, layer, RotaryPositions(500.0), Norm("rms", 1e-5), True)
    return _transformer(None, stack, Head(tied))


def t5(activation="relu", gated=False, tied=True, scaled=True):
    attention = Attention(2, 2, 5, 1.0, False, False)
    layer = FeedForward(20, activation, gated, bias=False)
    stack = Stack(2, attention, layer, RelativePositions(8, 20), Norm("rms", 1e-5), True)
    head = Head(tied, scale=WIDTH**-0.5 if scaled else 1.0)
    return _transformer(stack, replace(stack, layers=1), head)


def _textbook_stack(activation, positions, **settings):
    attention = Attention(3, 3, 4, 0.5, True, True)
    layer = FeedForward(20, activation, gated=False, bias=True)
    return Stack(2, attention, layer, positions, Norm("layer", 1e-5), False, **settings)


def bert(token_types=2, tied=True):
    stack = _textbook_stack(
        "gelu", LearnedPositions(), embedding_norm=True, token_types=token_types
    )
    return _transformer(stack, None, Head(tied, bias=True, transform="gelu"))


def classic(source=False, tied=True):
    stack = _textbook_stack("relu", SinusoidalPositions(True), embedding_scale=WIDTH**0.5)
    return _transformer(stack if source else None, stack, Head(tied, bias=True))


def recurrent(cell="lstm", tied=True, width=WIDTH, layers=2, vocab_size=VOCAB):
    return Recurrent(vocab_size, width, layers, cell, tied)


def random_tensors(spec, seed=0):
    random = np.random.default_rng(seed)
    return {
        name: np.float32(
            random.normal(float(name.endswith("norm.weight")), shape[-1] ** -0.5, shape)
        )
        for name, shape in tensor_shapes(spec)
    }


def save(folder, spec, seed=0):
    """A whole model with random weights, and a tokenizer of characters. Returns the tensors."""
    source = isinstance(spec, Transformer) and spec.encoder
    specials = trained.DECODER
    generation = {"bos_token_id": 1}  # a line feed
    if source:
        specials = trained.ENCODER_DECODER if spec.decoder else trained.MASKED
        generation = {"pad_token_id": 0}
    if source and spec.decoder:
        generation |= {"decoder_start_token_id": 0, "eos_token_id": 1}
    folder.mkdir(exist_ok=True)
    trained.learn_vocab("char", specials, [ALPHABET], spec.vocab_size).save(folder)
    tensors = random_tensors(spec, seed)
    write_checkpoint(folder, spec, tensors, generation)
    return tensors

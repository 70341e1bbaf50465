"""Tiny specs of the kinds that nextok trains, and random weights for them."""

from dataclasses import is_dataclass, replace

import numpy as np

from nextok.checkpoints.writer import write_checkpoint
from nextok.spec import (
    Attention,
    CrossAttention,
    Embedding,
    FeedForward,
    Head,
    HeadTransform,
    LearnedPositions,
    Norm,
    Recurrent,
    RelativePositions,
    RotaryPositions,
    SinusoidalPositions,
    Stack,
    Transformer,
    make_sublayers,
    tensor_shapes,
)
from nextok.text.tokenizers import trained

VOCAB, WIDTH, CONTEXT = 37, 12, 48
ALPHABET = " ,.abcdefghijklmnopqrstuvwxyz京住北在我是"


RMS, LAYER_NORM = Norm("rms", 1e-5), Norm("layer", 1e-5)


def transformer(encoder, decoder, head):
    return Transformer(VOCAB, WIDTH, CONTEXT, encoder, decoder, head)


def stack(name, layers, norm, norm_first, /, **embedding):
    before, after = (norm, None) if norm_first else (None, norm)
    sublayers = make_sublayers(name, layers, pre_norm=before, post_norm=after)
    return Stack(Embedding(**embedding), sublayers, before)


def qwen3(activation="silu", tied=True):
    attention = Attention(4, 2, 6, 6**-0.5, qk_norm=RMS, positions=RotaryPositions(500.0))
    layer = attention, FeedForward(20, activation, gated=True, bias=False)
    return transformer(None, stack("decoder", [layer] * 2, RMS, True), Head(tied))


def t5(activation="relu", gated=False, tied=True, scaled=True, source=True):
    attention = Attention(2, 2, 5, 1.0, positions=RelativePositions(8, 20))
    feed_forward = FeedForward(20, activation, gated, bias=False)
    encoder = stack("encoder", [(attention, feed_forward)] * 2, RMS, True) if source else None
    layer = attention, *[CrossAttention.like(attention)] * source, feed_forward
    head = Head(tied, scale=WIDTH**-0.5 if scaled else 1.0)
    return transformer(encoder, stack("decoder", [layer], RMS, True), head)


def _textbook_stack(name, activation, cross=False, **embedding):
    attention = Attention(3, 3, 4, 0.5, qkv_bias=True, output_bias=True)
    feed_forward = FeedForward(20, activation, gated=False, bias=True)
    layer = attention, *[CrossAttention.like(attention)] * cross, feed_forward
    return stack(name, [layer] * 2, LAYER_NORM, False, **embedding)


def bert(token_types=2, tied=True):
    embedding = {"positions": LearnedPositions(), "token_types": token_types, "norm": LAYER_NORM}
    head = Head(tied, bias=True, transform=HeadTransform("gelu", LAYER_NORM))
    return transformer(_textbook_stack("encoder", "gelu", **embedding), None, head)


def classic(source=False, tied=True):
    embedding = {"scale": WIDTH**0.5, "positions": SinusoidalPositions(interleaved=True)}
    encoder = _textbook_stack("encoder", "relu", **embedding) if source else None
    decoder = _textbook_stack("decoder", "relu", source, **embedding)
    return transformer(encoder, decoder, Head(tied, bias=True))


def vary(model, kind, **changes):
    """The model with some fields changed in every value of one kind, such as `Attention`."""

    def varied(value):
        if isinstance(value, tuple):
            return tuple(map(varied, value))
        if not is_dataclass(value):
            return value
        inner = {name: varied(each) for name, each in vars(value).items()}
        return replace(value, **inner | (changes if isinstance(value, kind) else {}))

    return varied(model)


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

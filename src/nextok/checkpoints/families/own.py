"""nextok's own family, for models that no other can express. Tensors have the spec's names.

Its config has a schema of its own, which `read_spec` and `write_config` spell out. The keys of a
format version never change, because saved models are read for ever. In version 1, a stack is one
layer repeated, with one kind of norm and one kind of positions.
"""

from dataclasses import replace
from typing import Any

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families.family import Family
from nextok.checkpoints.families.t5 import read_relative
from nextok.errors import NextokError

FORMAT_VERSION = 1

_Json = dict[str, Any]
_Added = spec.LearnedPositions | spec.SinusoidalPositions
_Positions = _Added | spec.RotaryPositions | spec.RelativePositions

_ACTIVATIONS: tuple[spec.Activation, ...] = "relu", "relu_squared", "gelu", "gelu_tanh", "silu"


def read_spec(config: Config) -> spec.Spec:
    if (version := config.size("format_version")) > FORMAT_VERSION:
        raise NextokError(
            f"{config.path} has format_version {version}, and this nextok reads up to "
            f"{FORMAT_VERSION}; upgrade nextok."
        )
    section = config.part("spec")
    recurrent = section.one_of("kind", "transformer", "recurrent") == "recurrent"
    model = _read_recurrent(section) if recurrent else _read_transformer(section)
    _refuse_other_keys(section, write_config(model)["spec"])
    return model


def _refuse_other_keys(config: Config, known: _Json) -> None:
    """A setting that was passed over would give a model that is silently wrong."""
    for key in config.values:
        if key not in known:
            raise config.invalid(key, "left out")
        if isinstance(known[key], dict):
            _refuse_other_keys(config.part(key), known[key])


def _read_recurrent(config: Config) -> spec.Recurrent:
    return spec.Recurrent(
        vocab_size=config.size("vocab_size"),
        width=config.size("width"),
        layers=config.layers("layers"),
        cell=config.one_of("cell", "rnn", "lstm"),
        tied=config.flag("tied", None),
    )


def _read_transformer(config: Config) -> spec.Transformer:
    encoder = decoder = head = None
    if config.get("encoder") is not None:
        encoder = _read_stack(config.part("encoder"), "encoder", cross=False)
    if config.get("decoder") is not None or not encoder:
        decoder = _read_stack(config.part("decoder"), "decoder", cross=bool(encoder))
    if config.get("head") is not None or decoder:
        norm = _read_norm(config.part("decoder" if decoder else "encoder").part("norm"))
        head = _read_head(config.part("head"), norm)
    sizes = config.size("vocab_size"), config.size("width"), config.size("context_length")
    return spec.Transformer(*sizes, encoder, decoder, head)


def _read_stack(config: Config, name: str, cross: bool) -> spec.Stack:
    norm, positions = _read_norm(config.part("norm")), _read_positions(config.part("positions"))
    attention = _read_attention(config.part("attention"), norm)
    embedding = spec.Embedding(
        scale=config.number("embedding_scale"),
        token_types=config.size("token_types", least=0),
        norm=norm if config.flag("embedding_norm", None) else None,
    )
    if isinstance(positions, _Added):
        embedding = replace(embedding, positions=positions)
    elif embedding.token_types:
        raise config.invalid("token_types", "0, unless positions are learned or sinusoidal")
    elif isinstance(positions, spec.RotaryPositions) and attention.head_width % 2:
        raise config.part("attention").invalid("head_width", "even, for rotary positions")
    else:
        attention = replace(attention, positions=positions)

    feed_forward = _read_feed_forward(config.part("feed_forward"))
    layer: list[spec.Body] = [attention, feed_forward]
    if cross:
        layer.insert(1, spec.CrossAttention.like(attention))
    layers = [layer] * config.layers("layers")
    if config.flag("norm_first", None):
        return spec.Stack(embedding, spec.make_sublayers(name, layers, pre_norm=norm), norm)
    return spec.Stack(embedding, spec.make_sublayers(name, layers, post_norm=norm))


def _read_norm(config: Config) -> spec.Norm:
    return spec.Norm(config.one_of("kind", "layer", "rms"), config.number("epsilon"))


def _read_attention(config: Config, norm: spec.Norm) -> spec.Attention:
    config.quotient("heads", "kv_heads")
    return spec.Attention(
        heads=config.size("heads"),
        kv_heads=config.size("kv_heads"),
        head_width=config.size("head_width"),
        scale=config.number("scale"),
        qkv_bias=config.flag("qkv_bias", None),
        output_bias=config.flag("output_bias", None),
        qk_norm=norm if config.flag("qk_norm", None) else None,
    )


def _read_feed_forward(config: Config) -> spec.FeedForward:
    return spec.FeedForward(
        width=config.size("width"),
        activation=config.one_of("activation", *_ACTIVATIONS),
        gated=config.flag("gated", None),
        bias=config.flag("bias", None),
    )


def _read_positions(config: Config) -> _Positions:
    match config.one_of("kind", "learned", "sinusoidal", "rotary", "relative"):
        case "learned":
            return spec.LearnedPositions(config.size("offset", least=0))
        case "sinusoidal":
            return spec.SinusoidalPositions(config.flag("interleaved", None))
        case "rotary":
            return spec.RotaryPositions(config.number("theta"), _read_scaling(config))
    return read_relative(config, "buckets", "max_distance")


def _read_scaling(rotary: Config) -> spec.RotaryScaling | None:
    if rotary.get("scaling") is None:
        return None
    config = rotary.part("scaling")
    match config.get("wavelengths"):
        case None:
            return spec.RotaryScaling(config.number("factor"))
        case [int() | float() as short, int() | float() as long] if 1e-37 < short < long < 1e38:
            return spec.RotaryScaling(config.number("factor"), (float(short), float(long)))
    raise config.invalid("wavelengths", "null, or two positive numbers of which the first is less")


def _read_head(config: Config, norm: spec.Norm) -> spec.Head:
    transform = None
    if config.get("transform") is not None:
        transform = spec.HeadTransform(config.one_of("transform", *_ACTIVATIONS), norm)
    tied, bias = config.flag("tied", None), config.flag("bias", None)
    return spec.Head(tied, bias, config.number("scale"), transform)


def write_config(model: spec.Spec) -> _Json:
    """The nearest config. The writer checks that it reads back as the same spec."""
    if isinstance(model, spec.Recurrent):
        section = _fields(model, "vocab_size", "width", "layers", "cell", "tied")
        return {"format_version": FORMAT_VERSION, "spec": {"kind": "recurrent", **section}}
    section = _fields(model, "vocab_size", "width", "context_length") | {
        "encoder": model.encoder and _write_stack(model.encoder),
        "decoder": model.decoder and _write_stack(model.decoder),
        "head": model.head and _write_head(model.head),
    }
    return {"format_version": FORMAT_VERSION, "spec": {"kind": "transformer", **section}}


def _fields(part: object, *keys: str) -> _Json:
    """The keys that the spec happens to spell as the schema does."""
    return {key: getattr(part, key) for key in keys}


def _write_stack(stack: spec.Stack) -> _Json:
    embedding, first = stack.embedding, stack.sublayers[0]
    attention, feed_forward = stack.bodies(spec.Attention)[0], stack.bodies(spec.FeedForward)[0]
    norm = first.pre_norm or first.post_norm
    return {
        "layers": stack.layers,
        "attention": {
            **_fields(attention, "heads", "kv_heads", "head_width", "scale"),
            **_fields(attention, "qkv_bias", "output_bias"),
            "qk_norm": bool(attention.qk_norm),
        },
        "feed_forward": _fields(feed_forward, "width", "activation", "gated", "bias"),
        "positions": _write_positions(embedding.positions or attention.positions),
        "norm": norm and {"kind": norm.kind, "epsilon": norm.epsilon},
        "norm_first": bool(first.pre_norm),
        "embedding_scale": embedding.scale,
        "embedding_norm": bool(embedding.norm),
        "token_types": embedding.token_types,
    }


def _write_positions(positions: _Positions | None) -> _Json | None:
    match positions:
        case spec.LearnedPositions(offset):
            return {"kind": "learned", "offset": offset}
        case spec.SinusoidalPositions(interleaved):
            return {"kind": "sinusoidal", "interleaved": interleaved}
        case spec.RotaryPositions(theta, spec.RotaryScaling() | None as scaling):
            scaled = scaling and {"factor": scaling.factor, "wavelengths": scaling.wavelengths}
            return {"kind": "rotary", "theta": theta, "scaling": scaled}
        case spec.RelativePositions(buckets, max_distance):
            return {"kind": "relative", "buckets": buckets, "max_distance": max_distance}
    return None


def _write_head(head: spec.Head) -> _Json:
    transform = head.transform and head.transform.activation
    return {"tied": head.tied, "bias": head.bias, "scale": head.scale, "transform": transform}


FAMILY = Family(name="nextok", read_spec=read_spec, defaults={}, names={})

"""nextok's own family, for models that no other can express: the spec as JSON, and its own names.

The keys of a format version never change, because saved models are read for ever.
"""

from collections.abc import Callable, Container
from dataclasses import fields, is_dataclass
from typing import Any, Literal, TypeVar, get_args

from nextok.checkpoints.config import Config
from nextok.checkpoints.families.family import Family
from nextok.checkpoints.families.t5 import relative_positions
from nextok.errors import NextokError
from nextok.spec import (
    Activation,
    Attention,
    FeedForward,
    Head,
    LearnedPositions,
    Norm,
    Positions,
    Recurrent,
    RelativePositions,
    RotaryPositions,
    RotaryScaling,
    SinusoidalPositions,
    Spec,
    Stack,
    Transformer,
)

T = TypeVar("T")

FORMAT_VERSION = 1
_KINDS = {
    Transformer: "transformer",
    Recurrent: "recurrent",
    LearnedPositions: "learned",
    SinusoidalPositions: "sinusoidal",
    RotaryPositions: "rotary",
    RelativePositions: "relative",
}
_ACTIVATIONS: dict[str, Activation] = {name: name for name in get_args(Activation)}
_CELLS: dict[str, Literal["rnn", "lstm"]] = {"rnn": "rnn", "lstm": "lstm"}
_NORMS: dict[str, Literal["layer", "rms"]] = {"layer": "layer", "rms": "rms"}


def write_config(spec: Spec) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "spec": _plain(spec)}


def _plain(value: Any) -> Any:
    if not is_dataclass(value):
        return value
    kind = {"kind": _KINDS[type(value)]} if type(value) in _KINDS else {}
    return kind | {field.name: _plain(getattr(value, field.name)) for field in fields(value)}


def read_spec(config: Config, stored: Container[str]) -> Spec:
    if (version := config.size("format_version")) > FORMAT_VERSION:
        raise NextokError(
            f"{config.path} has format_version {version}, and this nextok reads up to "
            f"{FORMAT_VERSION}; upgrade nextok."
        )
    readers: dict[str, Callable[[Config], Spec]] = {
        "transformer": _transformer,
        "recurrent": _recurrent,
    }
    spec = config.part("spec")
    read = spec.choice("kind", readers)(spec)
    _refuse_other_keys(spec, _plain(read))
    return read


def _refuse_other_keys(config: Config, known: dict[str, Any]) -> None:
    """A setting that was passed over would give a model that is silently wrong."""
    for key in config.values:
        if key not in known:
            raise config.invalid(key, "left out")
        if isinstance(known[key], dict):
            _refuse_other_keys(config.part(key), known[key])


def _recurrent(spec: Config) -> Recurrent:
    return Recurrent(
        vocab_size=spec.size("vocab_size"),
        width=spec.size("width"),
        layers=spec.size("layers"),
        cell=spec.choice("cell", _CELLS),
        tied=spec.flag("tied", None),
    )


def _transformer(spec: Config) -> Transformer:
    encoder = _optional(spec, "encoder", _stack)
    decoder = _optional(spec, "decoder", _stack) if encoder else _stack(spec.part("decoder"))
    return Transformer(
        vocab_size=spec.size("vocab_size"),
        width=spec.size("width"),
        context_length=spec.size("context_length"),
        encoder=encoder,
        decoder=decoder,
        head=_head(spec.part("head")) if decoder else _optional(spec, "head", _head),
    )


def _stack(stack: Config) -> Stack:
    attention, positions = _attention(stack.part("attention")), _positions(stack.part("positions"))
    if isinstance(positions, RotaryPositions) and attention.head_width % 2:
        raise stack.part("attention").invalid("head_width", "even, for rotary positions")
    token_types = stack.size("token_types", least=0)
    if token_types and not isinstance(positions, LearnedPositions | SinusoidalPositions):
        raise stack.invalid("token_types", "0, unless positions are learned or sinusoidal")
    norm = stack.part("norm")
    return Stack(
        layers=stack.size("layers"),
        attention=attention,
        feed_forward=_feed_forward(stack.part("feed_forward")),
        positions=positions,
        norm=Norm(norm.choice("kind", _NORMS), norm.number("epsilon")),
        norm_first=stack.flag("norm_first", None),
        embedding_scale=stack.number("embedding_scale"),
        embedding_norm=stack.flag("embedding_norm", None),
        token_types=token_types,
    )


def _attention(attention: Config) -> Attention:
    attention.quotient("heads", "kv_heads")
    return Attention(
        heads=attention.size("heads"),
        kv_heads=attention.size("kv_heads"),
        head_width=attention.size("head_width"),
        scale=attention.number("scale"),
        qkv_bias=attention.flag("qkv_bias", None),
        output_bias=attention.flag("output_bias", None),
        qk_norm=attention.flag("qk_norm", None),
    )


def _feed_forward(layer: Config) -> FeedForward:
    return FeedForward(
        width=layer.size("width"),
        activation=layer.choice("activation", _ACTIVATIONS),
        gated=layer.flag("gated", None),
        bias=layer.flag("bias", None),
    )


def _positions(positions: Config) -> Positions:
    readers: dict[str, Callable[[], Positions]] = {
        "learned": lambda: LearnedPositions(positions.size("offset", least=0)),
        "sinusoidal": lambda: SinusoidalPositions(positions.flag("interleaved", None)),
        "rotary": lambda: RotaryPositions(
            positions.number("theta"), _optional(positions, "scaling", _scaling)
        ),
        "relative": lambda: relative_positions(positions, "buckets", "max_distance"),
    }
    return positions.choice("kind", readers)()


def _scaling(scaling: Config) -> RotaryScaling:
    match scaling.get("wavelengths"):
        case None:
            return RotaryScaling(scaling.number("factor"))
        case [int() | float() as short, int() | float() as long] if 1e-37 < short < long < 1e38:
            return RotaryScaling(scaling.number("factor"), (float(short), float(long)))
    raise scaling.invalid("wavelengths", "null, or two positive numbers of which the first is less")


def _head(head: Config) -> Head:
    return Head(
        tied=head.flag("tied", None),
        bias=head.flag("bias", None),
        scale=head.number("scale"),
        transform=None if head.get("transform") is None else head.choice("transform", _ACTIVATIONS),
    )


def _optional(config: Config, key: str, read: Callable[[Config], T]) -> T | None:
    return None if config.get(key) is None else read(config.part(key))


FAMILY = Family(name="nextok", read_spec=read_spec, defaults={}, names={})

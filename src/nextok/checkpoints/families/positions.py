"""Settings of positions that several families share."""

from collections.abc import Callable
from dataclasses import replace

from nextok.checkpoints.config import Config
from nextok.spec import RelativePositions, RotaryPositions, RotaryScaling


def read_rotary(config: Config) -> RotaryPositions:
    """As spelt in transformers 4 (rope_theta, rope_scaling) or 5 (rope_parameters)."""
    section = config.section("rope_scaling") or config.section("rope_parameters")
    if any(isinstance(value, dict) for value in section.values()):
        raise config.unsupported("rope_parameters", "the same for every layer")
    rope = replace(config, values={**config.values, **section})
    rope = rope.with_defaults({"rope_type": section.get("type", "default")})
    rope.require(partial_rotary_factor=1.0)
    read_scaling = rope.choice("rope_type", _SCALINGS)
    return RotaryPositions(rope.number("rope_theta", 10000.0), read_scaling(rope))


def _linear(rope: Config) -> RotaryScaling:
    return RotaryScaling(rope.number("factor"))


def _llama3(rope: Config) -> RotaryScaling:
    trained = rope.size("original_max_position_embeddings", rope.size("max_position_embeddings"))
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", f"above low_freq_factor ({low})")
    return RotaryScaling(rope.number("factor"), (trained / high, trained / low))


_SCALINGS: dict[str, Callable[[Config], RotaryScaling | None]] = {
    "default": lambda rope: None,
    "linear": _linear,
    "llama3": _llama3,
}


def read_relative(config: Config, buckets_key: str, distance_key: str) -> RelativePositions:
    buckets, max_distance = config.size(buckets_key), config.size(distance_key)
    # Each direction needs exact buckets and logarithmic ones, which begin at half the count.
    if buckets < 4:
        raise config.invalid(buckets_key, "at least 4")
    if max_distance <= buckets // 2:
        raise config.invalid(distance_key, f"above {buckets // 2}")
    return RelativePositions(buckets, max_distance)

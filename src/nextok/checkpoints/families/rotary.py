"""Rotary positions in a config, as spelt in transformers 4 or 5, with each way to scale them."""

import math
from dataclasses import replace

from nextok import spec
from nextok.checkpoints.config import Config

_KINDS = "default", "linear", "llama3", "yarn", "longrope"
_ORIGINAL = "original_max_position_embeddings"
_MOST_SCALED = 1 << 14  # numbers of a head, since the divisors are listed


def read_rotary(config: Config, head_width: int, partial: bool = False) -> spec.RotaryPositions:
    section = config.section("rope_scaling") or config.section("rope_parameters")
    if any(isinstance(value, dict) for value in section.values()):
        raise config.unsupported("rope_parameters", "the same for every layer")
    outer = {_ORIGINAL: config.get(_ORIGINAL)} if config.get(_ORIGINAL) else {}
    rope = config.with_values(section | outer)
    rope = rope.with_defaults({"rope_type": section.get("type", "default")})
    if not partial:
        rope.require(partial_rotary_factor=1.0)
    width = int(head_width * rope.number("partial_rotary_factor", 1.0))
    if width % 2 or not 0 < width <= head_width:
        raise rope.invalid("partial_rotary_factor", "a share that is an even part of a head")
    theta = rope.number("rope_theta", 10000.0)
    plain = spec.RotaryPositions(theta, width=width if width < head_width else None)
    kind = rope.one_of("rope_type", *_KINDS)
    if kind == "default":
        return plain
    if kind == "linear":
        return replace(plain, scaling=spec.RotaryScaling(rope.number("factor")))

    context = rope.size("max_position_embeddings")
    length = rope.size(_ORIGINAL, context, least=2)
    if kind == "llama3":
        low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        if high <= low:
            raise rope.invalid("high_freq_factor", f"above low_freq_factor ({low})")
        wavelengths = length / high, length / low
        return replace(plain, scaling=spec.RotaryScaling(rope.number("factor"), wavelengths))
    factor = rope.number("factor", context / length)
    if kind == "yarn":
        return _yarn(rope, plain, width, length, factor)
    short, long = (rope.numbers(f"{each}_factor", width // 2) for each in ("short", "long"))
    amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(length))
    scaling = spec.LongRope(length, short, long) if length < context else short
    return replace(plain, scaling=scaling, amplitude=rope.number("attention_factor", amplitude))


def _yarn(
    rope: Config, plain: spec.RotaryPositions, width: int, length: int, factor: float
) -> spec.RotaryPositions:
    """Peng et al. 2023: pairs that turn often within the original length keep their speed."""
    if plain.theta <= 1:
        raise rope.invalid("rope_theta", "above 1")
    if width > _MOST_SCALED:
        raise rope.unsupported("head_dim", f"at most {_MOST_SCALED:,}")

    def pair_that_turns(key: str, times: float) -> float:
        times = rope.number(key) if rope.get(key) else times
        return width / 2 * math.log(length / (2 * math.pi * times), plain.theta)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    ramp = ((pair - first) / (last - first or 0.001) for pair in range(width // 2))
    slowed = (min(max(share, 0), 1) for share in ramp)
    divisors = tuple(1 / (share / factor + 1 - share) for share in slowed)
    amplitude = growth(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = growth(rope.number("mscale")) / growth(rope.number("mscale_all_dim"))
    return replace(plain, scaling=divisors, amplitude=rope.number("attention_factor", amplitude))

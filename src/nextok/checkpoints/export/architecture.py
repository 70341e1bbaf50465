"""A spec as the settings of one of llama.cpp's architectures.

The settings are read back, so whatever a file cannot say shows as a difference, and is refused.
"""

import math
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nextok import spec
from nextok.checkpoints.checkpoint import Checkpoint
from nextok.checkpoints.families import read_config
from nextok.checkpoints.gguf.settings import ARCHITECTURES, Values, read_spec
from nextok.checkpoints.tensors import StoredTensors, Tensor
from nextok.errors import NextokError, Option, notices

_BY_FAMILY = {family: name for name, family in ARCHITECTURES.items()}
_BY_FAMILY |= {"mistral": "llama", "nextok": "qwen3"}
# llama.cpp is stricter than the reader. These are the architectures in which it...
_BIASED = "gpt2", "gptneox", "granite", "llama"  # has a bias for every matrix of a layer
_UNTIED = "gptneox", "olmo2"  # needs the head stored
_SQUARE = "gptneox", "lfm2", "olmo2", "phi3", "qwen2"  # takes the heads together to fill the width
_DIVIDING = "granite", "llama"  # divides each rotary frequency by a number of its own
_SWITCHING = *_DIVIDING, "phi3"  # or by one of two, as LongRoPE does


class Architecture(NamedTuple):
    name: str
    family: str  # that reads it
    model: spec.Transformer  # as llama.cpp runs it: with any tensors that it cannot do without
    metadata: Values
    tensors: dict[str, Tensor]  # those that are settings


def depart(difference: str, remedy: str, inexact: bool) -> None:
    """For a difference that shows only in some texts, which the user may accept."""
    if not inexact:
        raise NextokError(
            f"{difference}; {remedy}, or accept that with ", Option("inexact", True), "."
        )
    notices.warning("%s.", difference)


def describe_architecture(checkpoint: Checkpoint, inexact: bool) -> Architecture:
    model, name = checkpoint.spec, _BY_FAMILY.get(checkpoint.family)
    if not isinstance(model, spec.Transformer) or model.encoder or not model.decoder:
        kind = "recurrent" if isinstance(model, spec.Recurrent) else "built on an encoder"
        raise NextokError(
            f"This model is {kind}, and only a decoder-only Transformer can be exported as GGUF; "
            "choose such a model, or train one with ",
            *(Option("arch", "gpt"), "."),
        )
    if not name:
        raise NextokError(
            f"llama.cpp has no {checkpoint.family} architecture; choose a model of one of the "
            f"families {', '.join(sorted(_BY_FAMILY.keys() - {'nextok'}))}."
        )
    if any(each.post_norm for each in model.decoder.sublayers):
        raise NextokError(
            "llama.cpp has no decoder whose norms follow its sublayers, as in the classic preset; "
            "train the model with ",
            *(Option("preset", "modern"), "."),
        )
    model = _as_run(model, name)
    attention = next(iter(_attentions(model)), None)
    if not attention:
        raise _unlike(name, "it has no attention")
    if name in _SQUARE and attention.heads * attention.head_width != model.width:
        raise _unlike(name, f"its heads together are not as wide as the model ({model.width})")

    rope, tensors = _rotary(checkpoint, name, attention)
    settings = _shape(model, attention) | rope | _particular(model, name, attention)
    metadata = {f"{name}.{key}": value for key, value in settings.items()}
    metadata = {"general.architecture": name} | metadata
    stored: StoredTensors = {**tensors, **_telling_tensors(checkpoint, model, name)}
    family, theirs = read_spec(checkpoint.folder, metadata, stored)
    if name != "gemma3" and (window := max(each.window or 0 for each in _attentions(model))):
        model = _with_bodies(model, spec.Attention, window=None)
    else:
        window = 0
    if difference := next(_differences("", model, theirs), None):
        raise _unlike(name, difference)

    shorten = "set max_position_embeddings to {} in a copy of its config.json"
    if window:
        difference = (
            f"llama.cpp's {name} has no sliding window, so it would run a text of over {window:,} "
            "tokens differently"
        )
        depart(difference, shorten.format(window), inexact)
    if rope_switch := model.long_rope:
        difference = (
            "llama.cpp chooses LongRoPE's factors by the size of its context, not of the text, so "
            f"a context of over {rope_switch.length:,} tokens would run a shorter text differently"
        )
        depart(difference, "choose a model without LongRoPE", inexact)
    return Architecture(name, family.name, model, metadata, tensors)


def _unlike(name: str, reason: str) -> NextokError:
    return NextokError(
        f"llama.cpp's {name} cannot run this model the same way: {reason}; choose another model."
    )


def _attentions(model: spec.Transformer) -> list[spec.Attention]:
    """The most typical first: those with positions, and without a window."""
    bodies = model.stacks["decoder"].bodies(spec.Attention)
    return sorted(bodies, key=lambda each: (not each.positions, bool(each.window)))


def _with_bodies(model: spec.Transformer, kind: Any, **changes: Any) -> spec.Transformer:
    decoder = model.stacks["decoder"]
    sublayers = tuple(
        replace(each, body=replace(each.body, **changes)) if type(each.body) is kind else each
        for each in decoder.sublayers
    )
    return replace(model, decoder=replace(decoder, sublayers=sublayers))


def _as_run(model: spec.Transformer, name: str) -> spec.Transformer:
    """The same function, in the form that llama.cpp has for it."""
    if name in _UNTIED and model.head:
        model = replace(model, head=replace(model.head, tied=False))
    if name == "gptneox":
        model = _with_bodies(model, spec.Attention, qkv_bias=True, output_bias=True)
    match _attentions(model) if name in _DIVIDING else None:
        case [spec.Attention(positions=spec.RotaryPositions() as rope, head_width=width), *_] if (
            isinstance(rope.scaling, spec.RotaryScaling) and rope.scaling.wavelengths
        ):
            waves = 2 * np.pi * rope.theta ** (np.arange(0, width, 2) / width)
            short, long = rope.scaling.wavelengths
            speeds = np.interp(1 / waves, [1 / long, 1 / short], [1 / rope.scaling.factor, 1])
            rope = replace(rope, scaling=tuple((1 / speeds).tolist()))
            model = _with_bodies(model, spec.Attention, positions=rope)
    return model


def _shape(model: spec.Transformer, attention: spec.Attention) -> Values:
    decoder = model.stacks["decoder"]
    feed_forward, norm = decoder.first(spec.FeedForward), decoder.final_norm
    assert feed_forward
    assert norm
    return {
        "block_count": decoder.layers,
        "context_length": model.context_length,
        "embedding_length": model.width,
        "feed_forward_length": feed_forward.width,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_width,
        "attention.value_length": attention.head_width,
        f"attention.layer_norm{'_rms' * (norm.kind == 'rms')}_epsilon": norm.epsilon,
    }


def _rotary(
    checkpoint: Checkpoint, name: str, attention: spec.Attention
) -> tuple[Values, dict[str, Tensor]]:
    if not isinstance(rope := attention.positions, spec.RotaryPositions):
        return {}, {}
    config = read_config(checkpoint.folder)[1]  # a spec has only the outcome of YaRN's settings
    given = config.section("rope_scaling") or config.section("rope_parameters")
    scaling: Values = {}
    divisors: dict[str, spec.Divisors] = {}
    match rope.scaling:
        case spec.RotaryScaling(factor, None):
            scaling = {"type": "linear", "factor": factor}
        case tuple() if name != "phi3" and given.get("rope_type", given.get("type")) == "yarn":
            context, key = (
                config.size("max_position_embeddings"),
                "original_max_position_embeddings",
            )
            length = config.get(key) or given.get(key) or context
            factor = float(given.get("factor") or context / length)
            scaling = {"type": "yarn", "factor": factor, "original_context_length": length}
        case tuple(each) if name in _DIVIDING and rope.amplitude == 1:
            divisors = {"rope_freqs": each}
        case tuple(each) if name in _SWITCHING:
            scaling = {"type": "longrope", "attn_factor": rope.amplitude}
            divisors = {"rope_factors_short": each, "rope_factors_long": each}
        case spec.LongRope(length, short, long) if name in _SWITCHING:
            scaling = {"type": "longrope", "attn_factor": rope.amplitude}
            scaling["original_context_length"] = length
            divisors = {"rope_factors_short": short, "rope_factors_long": long}
    settings = {
        "rope.freq_base": rope.theta,
        "rope.dimension_count": rope.width or attention.head_width,
        **{f"rope.scaling.{key}": value for key, value in scaling.items()},
    }
    return settings, {f"{key}.weight": Tensor.of(np.array(each)) for key, each in divisors.items()}


def _particular(model: spec.Transformer, name: str, attention: spec.Attention) -> Values:
    decoder = model.stacks["decoder"]
    mixers, last = [each.body for each in decoder.sublayers[::2]], decoder.sublayers[-1]
    local = _attentions(model)[-1]
    if name == "gptneox":
        return {"use_parallel_residual": last.parallel}
    if name == "granite" and model.head:
        return {
            "attention.scale": attention.scale,
            "embedding_scale": decoder.embedding.scale,
            "residual_scale": last.residual_scale,
            "logit_scale": 1 / model.head.scale,
        }
    if name == "gemma3" and local.window and isinstance(local.positions, spec.RotaryPositions):
        return {
            "attention.sliding_window": local.window,
            "attention.sliding_window_pattern": [each == local for each in mixers],
            "rope.freq_base_swa": local.positions.theta,
        }
    if name == "lfm2":
        convolution = decoder.first(spec.Convolution)
        return {
            "attention.head_count_kv": [attention.kv_heads * (m == attention) for m in mixers],
            "shortconv.l_cache": convolution.taps if convolution else 3,
        }
    if name == "qwen35":
        linear = decoder.first(spec.LinearAttention)
        if not linear or linear.key_width != linear.value_width:
            raise _unlike(name, "it needs linear attention whose keys are as wide as its values")
        pairs = (getattr(attention.positions, "width", None) or attention.head_width) // 2
        return {
            "ssm.conv_kernel": linear.taps,
            "ssm.inner_size": linear.heads * linear.value_width,
            "ssm.state_size": linear.key_width,
            "ssm.time_step_rank": linear.heads,
            "ssm.group_count": linear.key_heads,
            "attention.recurrent_layers": [each == linear for each in mixers],
            "full_attention_interval": mixers.index(attention) + 1,  # for a reader without that
            # The pairs take turns among an image's three axes, which all run along a text.
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        }
    return {}


def _telling_tensors(
    checkpoint: Checkpoint, model: spec.Transformer, name: str
) -> dict[str, Tensor]:
    """Stand-ins for those from which the reader learns a setting."""
    names = {"token_embd.weight": "tokens", "output.weight": "head.weight"}
    if name in _BIASED:
        names["blk.0.attn_output.bias"] = "decoder.0.attention.output.bias"
        names["blk.0.ffn_down.bias"] = "decoder.0.feed_forward.down.bias"
    present = dict(spec.tensor_shapes(model))
    return {key: checkpoint.tensors["tokens"] for key, ours in names.items() if ours in present}


def _differences(where: str, ours: Any, theirs: Any) -> Iterator[str]:
    if is_dataclass(ours) and type(ours) is type(theirs):
        prefix = f"{ours.name}." if isinstance(ours, spec.Sublayer) else where and f"{where}."
        for key in (each.name for each in fields(ours) if each.name != "alternating"):
            inner = prefix[:-1] if key == "body" else prefix + key
            yield from _differences(inner, getattr(ours, key), getattr(theirs, key))
    elif isinstance(ours, tuple) and isinstance(theirs, tuple):
        for pair in zip(ours, theirs, strict=True):
            yield from _differences(where, *pair)
    elif isinstance(ours, float) and isinstance(theirs, float):
        if not math.isclose(ours, theirs, rel_tol=1e-6):
            yield f"{where} is {ours:.6g}, and would become {theirs:.6g}"
    # llama.cpp's one GELU is the approximation, which is as near as float16's rounding.
    elif ours != theirs and {ours, theirs} != {"gelu", "gelu_tanh"}:
        yield f"{where} is {ours!s:.80}, and would become {theirs!s:.80}"

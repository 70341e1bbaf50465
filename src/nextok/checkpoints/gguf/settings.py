"""A GGUF file's metadata as the config that its model had, so that its family can read it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from nextok import spec
from nextok.checkpoints.config import Config
from nextok.checkpoints.families import FAMILIES
from nextok.checkpoints.families.family import Family
from nextok.checkpoints.families.llama import FULL, SLIDING
from nextok.checkpoints.tensors import StoredTensors, Tensor
from nextok.errors import NextokError
from nextok.text.tokenizers.gguf import ENDS_OF_TURN, is_endless

T = TypeVar("T")
Values = dict[str, Any]

_SAME_NAME = "gpt2", "granite", "lfm2", "llama", "olmo2", "phi3", "qwen2", "qwen3", "smollm3"
ARCHITECTURES = {name: name for name in _SAME_NAME} | {
    "gemma3": "gemma3_text",
    "gptneox": "gpt_neox",
    "qwen35": "qwen3_5_text",
}
# They say nothing about a text model's logits.
_HARMLESS = {"vocab_size", "pooling_type", "tensor_data_layout", "deepstack_mapping"}
_HARMLESS |= {"rope.dimension_sections", "full_attention_interval", "rope.scaling.finetuned"}
SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SAMPLING |= {"penalty_repeat": "repetition_penalty"}
_YARN = {"truncate": "truncate", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}
_YARN |= {"attn_factor": "attention_factor"}
END_KEYS = "eos_token_id", "eot_token_id", "eom_token_id"


class _Settings:
    """Those of the file's architecture. It notes which were read, so that none is passed over."""

    def __init__(self, path: Path, architecture: str, metadata: Mapping[str, Any]) -> None:
        prefix = f"{architecture}."
        own = {
            key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)
        }
        self.config = Config(path, own, within=prefix)
        self.unread = {key for key in own.keys() - _HARMLESS if own[key] not in (0, "")}

    def __contains__(self, key: str) -> bool:
        return key in self.config.values

    def read(self, read: Callable[..., T], key: str, *default: object, **options: object) -> T:
        self.unread.discard(key)
        return read(self.config, key, *default, **options)

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        return self.read(Config.size, key, default, least=least)

    def number(self, key: str, default: float | None = None) -> float:
        return self.read(Config.number, key, default)

    def flags(self, key: str, count: int) -> list[bool]:
        return self.read(Config.each, key, count, Config.flag)

    def require(self, key: str, supported: object) -> None:
        self.unread.discard(key)
        self.config.require(**{key: supported})

    def renamed(self, names: Mapping[str, str], prefix: str = "") -> Values:
        """Those that are there, under transformers' names. The family checks them."""
        present = (key for key in names if prefix + key in self)
        return {names[key]: self.read(Config.get, prefix + key) for key in present}


def read_spec(
    path: Path, metadata: Mapping[str, Any], stored: StoredTensors
) -> tuple[Family, spec.Transformer]:
    """It takes the tensors that are settings out of `stored`."""
    architecture = Config(path, metadata).one_of("general.architecture", *sorted(ARCHITECTURES))
    family, settings = (
        FAMILIES[ARCHITECTURES[architecture]],
        _Settings(path, architecture, metadata),
    )
    settings.require("attention.causal", True)
    tokens = stored.get("token_embd.weight")
    if not isinstance(tokens, Tensor):
        problem = f"stores it as {tokens.dtype}" if tokens else "lacks it"
        raise NextokError(
            f"A model needs token_embd.weight, and {path} {problem}; choose another file."
        )

    blocks = settings.read(Config.layers, "block_count")
    layers = blocks - settings.size("nextn_predict_layers", 0, least=0)  # the rest predict ahead
    spare = tuple(f"blk.{block}." for block in range(max(layers, 0), blocks))
    for name in [name for name in stored if name.startswith(spare)]:
        del stored[name]
    values = _shape(settings, layers, stored) | {"vocab_size": tokens.shape[0]}
    if architecture != "gpt2":
        values |= _rotary(settings, values, stored)
    if particular := _PARTICULAR.get(architecture):
        values |= particular(settings, values)
    if settings.unread:
        raise settings.config.unsupported(min(settings.unread), "absent")

    values |= {key: values[alias] for alias, key in family.aliases.items() if alias in values}
    model = family.read_spec(Config(path, values).with_defaults(family.defaults))
    assert isinstance(model, spec.Transformer)
    return family, _with_alternating_heads(model)


def read_generation(path: Path, metadata: Mapping[str, Any]) -> Values:
    """As generation_config.json has it."""
    tokens = Config(path, metadata)
    named = [f"tokenizer.ggml.{key}" for key in END_KEYS if f"tokenizer.ggml.{key}" in metadata]
    ends = [] if is_endless(metadata) else [tokens.size(key, least=0) for key in named]
    if isinstance(listed := metadata.get("tokenizer.ggml.tokens"), list):
        ends += [index for index, token in enumerate(listed) if token in ENDS_OF_TURN]
    sampling = {name: metadata.get(f"general.sampling.{key}") for key, name in SAMPLING.items()}
    given = {name: value for name, value in sampling.items() if value is not None}
    return given | {"eos_token_id": list(dict.fromkeys(ends))}


def _shape(settings: _Settings, layers: int, stored: StoredTensors) -> Values:
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_width = settings.size("attention.key_length", max(width // heads, 1))
    settings.require("attention.value_length", head_width)
    kv_heads = settings.config.get("attention.head_count_kv")
    is_layer_norm = "attention.layer_norm_rms_epsilon" not in settings
    epsilon = settings.number(f"attention.layer_norm{'' if is_layer_norm else '_rms'}_epsilon")
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": None
        if isinstance(kv_heads, list)
        else settings.size("attention.head_count_kv", heads),
        "head_dim": head_width,
        "max_position_embeddings": settings.size("context_length"),
        **dict.fromkeys(["intermediate_size", "n_inner"], settings.size("feed_forward_length")),
        **dict.fromkeys(
            ["rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon"], epsilon
        ),
        "attention_bias": "blk.0.attn_output.bias" in stored,
        "mlp_bias": "blk.0.ffn_down.bias" in stored,
        "tie_word_embeddings": "output.weight" not in stored,
    }


def _rotary(settings: _Settings, values: Values, stored: StoredTensors) -> Values:
    def divisors(name: str) -> list[float] | None:
        tensor = stored.get(f"{name}.weight")
        if not isinstance(tensor, Tensor) or tensor.shape != (width // 2,):
            return None  # if it is there, it is then refused as unexplained
        del stored[f"{name}.weight"]
        return [*map(float, tensor.values())]

    head_width, context = values["head_dim"], values["max_position_embeddings"]
    width = settings.size("rope.dimension_count", head_width)
    kind = settings.read(Config.get, "rope.scaling.type", "none")
    rope = {"rope_type": "default" if kind == "none" else kind}
    rope |= settings.renamed(_YARN, "rope.scaling.yarn_")
    rope |= settings.renamed(
        {"factor": "factor", "attn_factor": "attention_factor"}, "rope.scaling."
    )
    original = settings.size("rope.scaling.original_context_length", context)
    if baked := divisors("rope_freqs"):  # Llama 3's, which hold for a text of any length
        rope |= {"rope_type": "longrope", "short_factor": baked, "long_factor": baked}
        rope, original = rope | {"attention_factor": 1.0}, context
    elif short := divisors("rope_factors_short"):
        long = divisors("rope_factors_long")
        rope |= {"rope_type": "longrope", "short_factor": short, "long_factor": long}
    return {
        "rope_scaling": rope,
        "rope_theta": settings.number("rope.freq_base", 10000.0),
        # A family rounds the product down.
        "partial_rotary_factor": 1.0 if width == head_width else (width + 0.5) / head_width,
        "original_max_position_embeddings": original,
    }


def _window(settings: _Settings, _: Values) -> Values:
    return {"sliding_window": settings.size("attention.sliding_window", 0, least=0) or None}


def _gemma3(settings: _Settings, values: Values) -> Values:
    layers, pattern = values["num_hidden_layers"], "attention.sliding_window_pattern"
    own = _window(settings, values)
    if not own["sliding_window"]:
        own["sliding_window_pattern"] = 1
    elif isinstance(settings.config.get(pattern), list):
        own["layer_types"] = [SLIDING if each else FULL for each in settings.flags(pattern, layers)]
    else:
        own["sliding_window_pattern"] = settings.size(pattern, 6)
    # The file does not say so, but the 27B model, of 62 layers, scales its scores differently.
    of_27b = values["hidden_size"] / values["num_attention_heads"]
    return own | {
        "query_pre_attn_scalar": of_27b if layers == 62 else values["head_dim"],
        "rope_local_base_freq": settings.number("rope.freq_base_swa", 10000.0),
    }


def _granite(settings: _Settings, values: Values) -> Values:
    settings.require("rope.scaling.finetuned", True)  # or it has no positions
    return {
        "attention_multiplier": settings.number("attention.scale", values["head_dim"] ** -0.5),
        "embedding_multiplier": settings.number("embedding_scale", 1),
        "residual_multiplier": settings.number("residual_scale", 1),
        "logits_scaling": settings.number("logit_scale", 1),
    }


def _smollm3(settings: _Settings, values: Values) -> Values:
    if "attention.rope_pattern" not in settings:
        return {}
    rotates = settings.flags("attention.rope_pattern", values["num_hidden_layers"])
    return {"no_rope_layers": [*map(int, rotates)]}


def _gpt_neox(settings: _Settings, _: Values) -> Values:
    return {"use_parallel_residual": settings.read(Config.flag, "use_parallel_residual", True)}


def _lfm2(settings: _Settings, values: Values) -> Values:
    key, layers = "attention.head_count_kv", values["num_hidden_layers"]
    kv_heads = settings.read(Config.each, key, layers, lambda each, at: each.size(at, least=0))
    return {
        "num_key_value_heads": max(kv_heads) or None,
        "layer_types": [FULL if count else "conv" for count in kv_heads],
        "conv_L_cache": settings.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _qwen3_5(settings: _Settings, values: Values) -> Values:
    heads = settings.size("ssm.time_step_rank")
    own: Values = {
        "linear_num_value_heads": heads,
        "linear_num_key_heads": settings.size("ssm.group_count"),
        "linear_key_head_dim": settings.size("ssm.state_size"),
        "linear_value_head_dim": settings.size("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": settings.size("ssm.conv_kernel"),
        "full_attention_interval": settings.size("full_attention_interval", 4),
    }
    if "attention.recurrent_layers" in settings:
        linear = settings.flags("attention.recurrent_layers", settings.size("block_count"))
        kinds = ["linear_attention" if each else FULL for each in linear]
        own["layer_types"] = kinds[: values["num_hidden_layers"]]
    return own


_PARTICULAR: dict[str, Callable[[_Settings, Values], Values]] = {
    "gemma3": _gemma3,
    "gptneox": _gpt_neox,
    "granite": _granite,
    "lfm2": _lfm2,
    "phi3": _window,
    "qwen35": _qwen3_5,
    "smollm3": _smollm3,
}


def _with_alternating_heads(model: spec.Transformer) -> spec.Transformer:
    """The converter reorders linear attention's heads so."""
    decoder = model.stacks["decoder"]
    sublayers = tuple(
        replace(each, body=replace(each.body, alternating=True))
        if isinstance(each.body, spec.LinearAttention)
        else each
        for each in decoder.sublayers
    )
    return replace(model, decoder=replace(decoder, sublayers=sublayers))

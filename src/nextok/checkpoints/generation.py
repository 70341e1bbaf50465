"""A checkpoint's own decoding settings, under transformers' names."""

from typing import Any

from nextok.checkpoints.config import Config
from nextok.checkpoints.files import read_json

# What older checkpoints keep in config.json, among the model's other settings.
_SETTINGS = {
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "top_h"),
    *("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "guidance_scale", "num_return_sequences"),
    *("num_beams", "num_beam_groups", "diversity_penalty", "length_penalty", "early_stopping"),
    *("repetition_penalty", "encoder_repetition_penalty", "exponential_decay_length_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "renormalize_logits"),
    *("bad_words_ids", "force_words_ids", "sequence_bias"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
}


def read_generation(config: Config) -> dict[str, Any]:
    path = config.path.with_name("generation_config.json")
    if path.exists():
        own = Config(path, read_json(path))
    else:
        own = Config(config.path, {key: config.get(key) for key in sorted(_SETTINGS)})
    settings = {key: config.get(key) for key in ("bos_token_id", "decoder_start_token_id")}
    settings |= {key: value for key, value in own.values.items() if value is not None}
    settings["eos_token_id"] = list(dict.fromkeys(_end_tokens(own) + _end_tokens(config)))
    return {
        key: value
        for key, value in settings.items()
        if value is not None and key != "transformers_version" and not key.startswith("_")
    }


def _end_tokens(config: Config) -> list[int]:
    value = config.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in tokens):
        raise config.invalid("eos_token_id", "a token id or a list of them")
    return tokens

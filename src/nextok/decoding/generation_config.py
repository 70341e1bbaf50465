"""A checkpoint's generation settings, and how a caller's options combine with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nextok.checks import flag, integer, refuse
from nextok.decoding.params import CONSTRAINTS, UNSUPPORTED, DecodingParams, checked
from nextok.errors import NextokError, Option

# Settings that mean the same in generation_config.json.
_SHARED = [
    "max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p",
    "num_return_sequences", "num_beams", "length_penalty", "early_stopping", "repetition_penalty",
    "no_repeat_ngram_size", "source_lang", "target_lang",
]  # fmt: skip


@dataclass(frozen=True)
class TokenConfig:
    """The tokens that a model starts and ends with, must write and may not write."""

    eos: frozenset[int]
    missing: tuple[int, ...]  # ids that the tokenizer lacks
    decoder_start: int | None = None  # set exactly when the prompt is a source
    forced_first: tuple[int, ...] = ()
    forced_last: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    suppressed_runs: tuple[tuple[int, ...], ...] = ()
    renormalise: bool = False  # beams sum log-probabilities that are normalised after the bans


def read_token_config(
    generation: Mapping[str, Any],
    vocab_size: int,
    missing: list[int],
    tokenizer_end: int | None,
    has_source: bool,
    unknown: int | None = None,
) -> TokenConfig:
    def checked_ids(name: str, value: object) -> tuple[int, ...]:
        check = integer(0, vocab_size - 1)
        values = value if isinstance(value, list) else [value]
        return tuple(check(f"The checkpoint's {name}", token) for token in values)

    def ids(name: str) -> tuple[int, ...]:
        return checked_ids(name, generation.get(name, []))

    # Small models often inherit an end token that their vocabulary lacks. It can never be chosen.
    named: list[Any] = [*generation["eos_token_id"], tokenizer_end]
    end = frozenset(token for token in named if token in range(vocab_size))
    bad_runs = generation.get("bad_words_ids", [])
    if not isinstance(bad_runs, list):
        refuse("The checkpoint's bad_words_ids", bad_runs, "a list of lists of token ids")
    runs = [checked_ids("bad_words_ids", run) for run in bad_runs]
    start = (ids("decoder_start_token_id") or ids("bos_token_id")) if has_source else (None,)
    if not start:
        raise NextokError("The checkpoint names no decoder_start_token_id; add it to config.json.")
    # The unknown token stands for text that the model cannot write.
    unwritable = () if unknown is None or unknown in end or unknown >= vocab_size else (unknown,)
    return TokenConfig(
        end,
        tuple(missing),
        decoder_start=start[0],
        forced_first=ids("forced_bos_token_id"),
        forced_last=ids("forced_eos_token_id"),
        suppressed=ids("suppress_tokens")
        + unwritable
        + tuple(run[0] for run in runs if len(run) == 1 and run[0] not in end),
        suppressed_first=ids("begin_suppress_tokens"),
        suppressed_runs=tuple(run for run in runs if len(run) > 1),
        renormalise=flag(
            "The checkpoint's renormalize_logits", generation.get("renormalize_logits", False)
        ),
    )


class GenerationConfig:
    """A value comes from the caller, else from the checkpoint, else from `DecodingParams`."""

    def __init__(self, generation: Mapping[str, Any]) -> None:
        self._generation = generation

    def options(self, overridden: Mapping[str, object] = {}) -> dict[str, Any]:
        """The checkpoint's own values, but for those that a caller overrides."""
        values = {name: self._generation.get(name) for name in _SHARED}
        values["stop"] = self._generation.get("stop_strings")
        values["token_healing"] = self._generation.get("token_healing") or None  # false is unset
        try:
            return checked({name: values[name] for name in values if name not in overridden})
        except NextokError as error:  # as plain text: it names a key of the file, not an option
            raise NextokError(f"In the checkpoint's generation settings, {error}") from None

    def resolve(self, given: Mapping[str, Any], prompt_length: int | None = None) -> DecodingParams:
        """The options in force. `given` is checked; `prompt_length` counts the decoder's tokens."""
        values: dict[str, Any] = self.lengths(prompt_length or 1) | self.options(given)
        values |= given
        asks_to_sample = (
            given.get("temperature") or given.get("top_k") or given.get("min_p")
        ) or given.get("top_p", 1) < 1
        if asks_to_sample and "do_sample" not in given:
            values["do_sample"] = True
        if (asks_to_sample or given.get("do_sample")) and "temperature" not in given:
            values["temperature"] = values.get("temperature") or 1.0  # not the checkpoint's 0
        if values.get("temperature") == 0:
            values["do_sample"] = False
        if "min_new_tokens" in given:
            least = given["min_new_tokens"]
            most = values.get("max_new_tokens", DecodingParams.max_new_tokens)
            if least > most and "max_new_tokens" in given:
                raise NextokError(
                    Option("min_new_tokens"),
                    f" ({least}) exceeds ",
                    Option("max_new_tokens"),
                    f" ({most}); change one of them.",
                )
            values["max_new_tokens"] = max(least, most)
        elif given.keys() & {*CONSTRAINTS}:  # a summariser's least length would leave no answer
            values.pop("min_new_tokens", None)
        options = DecodingParams(**values)
        self._refuse_unsupported(options, given, prompt_length)
        return options

    def origins(self, given: Mapping[str, Any], prompt_length: int) -> dict[str, str]:
        """Where each option's value comes from. It is "implied" if another option decided it."""
        checkpoint = {**self.lengths(prompt_length), **self.options(given)}
        stated = vars(DecodingParams(**checkpoint | dict(given)))
        origins = {
            **dict.fromkeys(stated, "default"),
            **dict.fromkeys(checkpoint, "checkpoint"),
            **dict.fromkeys(given, "caller"),
        }
        in_force = vars(self.resolve(given, prompt_length))
        return origins | {name: "implied" for name in stated if in_force[name] != stated[name]}

    def lengths(self, prompt_length: int) -> dict[str, int]:
        """max_length and min_length count the prompt too. One that it uses up is ignored."""
        lengths = {}
        for name in "max", "min":
            total = self._generation.get(f"{name}_length", 0)
            if (left := integer(0)(f"The checkpoint's {name}_length", total) - prompt_length) > 0:
                lengths[f"{name}_new_tokens"] = left
        return lengths

    def _refuse_unsupported(
        self, options: DecodingParams, given: Mapping[str, Any], prompt_length: int | None
    ) -> None:
        for name, neutral in UNSUPPORTED.items():
            is_set = self._generation.get(name, neutral) != neutral
            is_set = is_set and name not in options.ignore_settings
            if is_set and self._would_act(name, options, given, prompt_length):
                raise NextokError(
                    f"The checkpoint sets {name}, which nextok does not support; go on without it "
                    "with ",
                    Option("ignore_settings", name),
                    ".",
                )
        wanted = options.num_return_sequences
        if wanted > options.num_beams and (options.num_beams > 1 or not options.do_sample):
            raise NextokError(
                Option("num_return_sequences", wanted),
                " needs ",
                Option("num_beams"),
                f" of at least {wanted}, or sampling without beams.",
            )

    def _would_act(
        self,
        name: str,
        options: DecodingParams,
        given: Mapping[str, Any],
        prompt_length: int | None,
    ) -> bool:
        """Whether a setting that nextok lacks bears on this call, as transformers defines it."""
        match name, self._generation[name]:
            case "epsilon_cutoff" | "eta_cutoff" | "top_h" | "typical_p", _:
                return options.do_sample
            case "num_beam_groups", _:
                return options.num_beams > 1
            case "dola_layers", _:
                return options.num_beams == 1
            case "penalty_alpha", _:  # it picks a search, unless the caller has picked one
                top_k = options.top_k if "top_k" in {*given, *self._generation} else 2
                is_default = not given.keys() & {"do_sample", "temperature", "num_beams"}
                return is_default and top_k > 1 and not options.do_sample and options.num_beams == 1
            case "exponential_decay_length_penalty", [int(start), _]:
                return options.max_new_tokens > start + 1
            case "forced_decoder_ids", list(pairs):
                if prompt_length is None:
                    return False
                written = range(prompt_length, prompt_length + options.max_new_tokens)
                first = [1, self._generation.get("forced_bos_token_id")]
                return not all(_has_no_effect(pair, written) or pair == first for pair in pairs)
        return True


def _has_no_effect(forced: object, written: range) -> bool:
    match forced:
        case [int(position), token]:
            return token is None or position not in written
    return False

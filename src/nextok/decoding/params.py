"""The decoding options, declared once. Keyword arguments and command-line flags follow suit."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, Literal, TypeVar

from nextok.checks import Check, flag, integer, number, refuse, suggestion
from nextok.engines.protocol import Floats
from nextok.errors import NextokError, Option
from nextok.text.chat import check_variables
from nextok.text.tokenizers.base import checked_text

MAX_SEQUENCES = 1024
MAX_STRINGS = 100_000
MAX_STRING_LENGTH = 1000
MAX_WORD_LENGTH, MAX_WORD_CHARACTERS = 100, 500_000  # every beginning of a ban is indexed

# Settings of transformers that nextok lacks, each with the value at which it does nothing.
UNSUPPORTED: dict[str, object] = {
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}

T = TypeVar("T")
LogitsProcessor = Callable[[list[int], Floats], Any]


def part_of(preface: str, check: Check[T]) -> Check[T]:
    """A check for a part of an option's value, with an error such as "Each of stop must be"."""

    def check_part(name: str, value: object) -> T:
        try:
            return check(name, value)
        except NextokError as error:
            raise error.prefixed(preface) from None

    return check_part


_fraction = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
_penalty = number("a finite number")
_token_id = part_of("A token id in ", integer(0))
_bias = part_of("A value in ", number("a number or minus infinity", lambda value: value < math.inf))


def _string(name: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= MAX_STRING_LENGTH:
        refuse(name, value, f"a string of 1 to {MAX_STRING_LENGTH:,} characters")
    return value


def _strings(name: str, value: object) -> tuple[str, ...]:
    strings = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if len(strings) > MAX_STRINGS:
        raise NextokError(
            Option(name), f" has {len(strings):,} strings; the limit is {MAX_STRINGS:,}."
        )
    check = part_of("Each of ", _string)
    return tuple(checked_text(check(name, string)) for string in strings)


def _words(name: str, value: object) -> tuple[str, ...]:
    words = tuple(word.strip(" ") or word for word in _strings(name, value))
    lengths = [len(word) for word in words]
    if max(lengths, default=0) > MAX_WORD_LENGTH or sum(lengths) > MAX_WORD_CHARACTERS:
        raise NextokError(
            Option(name),
            f" must be at most {MAX_WORD_LENGTH} characters each and "
            f"{MAX_WORD_CHARACTERS:,} in all; ban fewer or shorter words.",
        )
    return words


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        refuse(name, value, "a mapping from token ids to numbers")
    biases = {}
    for token, bias in value.items():
        if isinstance(token, str) and token.isdecimal() and len(token) < 20:  # as JSON has them
            token = int(token)
        biases[_token_id(name, token)] = _bias(name, bias)
    return biases


def _early_stopping(name: str, value: object) -> object:
    if not isinstance(value, bool | str) or value not in (True, False, "never"):
        refuse(name, value, 'True, False or "never"')
    return value


def _function(name: str, value: object) -> object:
    if not callable(value):
        refuse(name, value, "a function f(token_ids, logits) that returns logits")
    return value


def _variables(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        refuse(name, value, 'a mapping from names to values, such as {"enable_thinking": false}')
    check_variables(value)
    return dict(value)


def _settings(name: str, value: object) -> tuple[str, ...]:
    for setting in (settings := _strings(name, value)):
        if setting not in UNSUPPORTED:
            refuse(name, setting, "settings that nextok lacks, such as max_time")
    return settings


def _option(group: str, default: object, check: Check[object], summary: str) -> Any:
    return field(default=default, metadata={"group": group, "check": check, "summary": summary})


@dataclass(frozen=True)
class DecodingParams:
    max_new_tokens: int = _option("Length", 256, integer(0), "the most tokens to generate")
    min_new_tokens: int = _option("Length", 0, integer(0), "forbid end tokens until this many")
    stop: tuple[str, ...] = _option("Length", (), _strings, "end before this string")

    truncate: bool = _option(
        "Prompt",
        False,
        flag,
        "cut an input that is too long: keep a prompt's end, a source's start",
    )
    bos: bool | None = _option(
        "Prompt", None, flag, "add the start token, or not, whatever the tokenizer does"
    )
    token_healing: bool | None = _option(
        "Prompt", None, flag, "choose the prompt's last token anew; the default after a space"
    )
    split_sentences: bool | None = _option(
        "Prompt", None, flag, "answer a source sentence by sentence; the default for a translator"
    )
    source_lang: str | None = _option(
        "Prompt", None, _string, "the source's language, for a model of many, such as eng_Latn"
    )
    target_lang: str | None = _option("Prompt", None, _string, "the language to translate into")
    continue_final_message: bool | None = _option(
        "Prompt", None, flag, "go on with a chat's last message; the default for the assistant's"
    )
    chat_template_kwargs: Mapping[str, object] | None = _option(
        "Prompt", None, _variables, "variables for the chat template"
    )

    do_sample: bool = _option("Sampling", False, flag, "draw tokens rather than take the best")
    temperature: float = _option(
        "Sampling",
        1.0,
        number("a finite number of at least 0", lambda value: 0 <= value < math.inf),
        "divide the logits by this; 0 is greedy",
    )
    top_k: int = _option("Sampling", 0, integer(0), "keep this many tokens; 0 keeps all")
    top_p: float = _option(
        "Sampling", 1.0, _fraction, "keep the fewest tokens whose probability reaches this"
    )
    min_p: float = _option(
        "Sampling", 0.0, _fraction, "drop tokens below this share of the best one's probability"
    )
    temperature_last: bool = _option(
        "Sampling", False, flag, "apply the temperature after the filters"
    )
    seed: int | None = _option("Sampling", None, integer(0), "make sampling repeatable")
    num_return_sequences: int = _option(
        "Sampling", 1, integer(1, MAX_SEQUENCES), "how many samples or beams to return"
    )

    num_beams: int = _option("Beam search", 1, integer(1, MAX_SEQUENCES), "the width of the search")
    length_penalty: float = _option(
        "Beam search",
        1.0,
        number("a number from -20 to 20", lambda value: abs(value) <= 20),
        "rank by log-probability over length to this power",
    )
    early_stopping: bool | Literal["never"] = _option(
        "Beam search",
        False,
        _early_stopping,
        "once enough beams have ended: stop (true), go on while a better one is likely (false) "
        "or while one is possible (never)",
    )

    repetition_penalty: float = _option(
        "Repetition",
        1.0,
        number("a finite number above 0", lambda value: 0 < value < math.inf),
        "above 1, discourage tokens of the prompt and output",
    )
    repetition_window: int = _option(
        "Repetition", 0, integer(0), "the penalties look at this many last tokens; 0 is all"
    )
    presence_penalty: float = _option(
        "Repetition", 0.0, _penalty, "subtract this from tokens already generated"
    )
    frequency_penalty: float = _option(
        "Repetition", 0.0, _penalty, "subtract this for each time a token was generated"
    )
    no_repeat_ngram_size: int = _option(
        "Repetition", 0, integer(0), "forbid repeating any run of this many tokens"
    )

    bad_words: tuple[str, ...] = _option("Vocabulary", (), _words, "never write this word")
    logit_bias: Mapping[int, float] | None = _option(
        "Vocabulary", None, _biases, "add to the logit of a token id"
    )
    logits_processor: LogitsProcessor | None = _option(
        "Vocabulary", None, _function, "f(token_ids, logits) -> logits"
    )

    speculate: bool = _option(
        "Speed", True, flag, "draft tokens and verify them in one step; it never changes a result"
    )

    ignore_settings: tuple[str, ...] = _option(
        "Checkpoint", (), _settings, "go on without this setting, which nextok lacks"
    )


DECLARATIONS = {option.name: option for option in fields(DecodingParams)}
PROMPT_OPTIONS = [name for name in DECLARATIONS if DECLARATIONS[name].metadata["group"] == "Prompt"]


def checked(given: Mapping[str, object], allowed: Iterable[str] = DECLARATIONS) -> dict[str, Any]:
    """The options that are set, with their values checked. None leaves an option unset."""
    if "ignore_settings" in allowed and (lacking := [*filter(UNSUPPORTED.__contains__, given)]):
        for name in lacking:  # as in transformers, a caller can switch one off under its own name
            check_neutral(name, given[name])
        ignored = [*_strings("ignore_settings", given.get("ignore_settings") or ()), *lacking]
        given = {name: given[name] for name in given if name not in lacking}
        given = given | {"ignore_settings": ignored}
    for name in given:
        if name not in allowed:
            hint = suggestion(name, allowed) or f"the options are {', '.join(allowed)}."
            raise NextokError(f"There is no option {name} here; {hint}")
    return {
        name: DECLARATIONS[name].metadata["check"](name, value)
        for name, value in given.items()
        if value is not None
    }


def check_neutral(name: str, value: object) -> str:
    if value is not None and not (isinstance(value, Real | list) and value == UNSUPPORTED[name]):
        raise NextokError(
            "nextok does not support ", Option(name), "; leave it out, or switch it off."
        )
    return name

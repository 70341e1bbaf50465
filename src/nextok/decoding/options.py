"""The decoding options, declared once. Keyword arguments and command-line flags follow suit."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from nextok.checks import Check, flag, integer, number, refuse
from nextok.engines.protocol import Floats
from nextok.errors import NextokError
from nextok.text.tokenizers.base import checked_text

MOST_SEQUENCES = 1024
MOST_STRINGS = 100_000
MOST_STRING_LENGTH = 1000
MOST_WORD_LENGTH, MOST_WORD_CHARACTERS = 100, 500_000  # every beginning of a ban is indexed

LogitsProcessor = Callable[[list[int], Floats], Any]

_fraction = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
_penalty = number("a finite number")
_bias = number("a number or minus infinity", lambda value: value < math.inf)


def _strings(name: str, value: object) -> tuple[str, ...]:
    strings = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if len(strings) > MOST_STRINGS:
        raise NextokError(f"{name} has {len(strings):,} strings; the limit is {MOST_STRINGS:,}.")
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MOST_STRING_LENGTH:
            refuse(f"Each of {name}", string, f"a string of 1 to {MOST_STRING_LENGTH:,} characters")
    return tuple(map(checked_text, strings))


def _words(name: str, value: object) -> tuple[str, ...]:
    words = tuple(word.strip(" ") or word for word in _strings(name, value))
    lengths = [len(word) for word in words]
    if max(lengths, default=0) > MOST_WORD_LENGTH or sum(lengths) > MOST_WORD_CHARACTERS:
        raise NextokError(
            f"{name} must be at most {MOST_WORD_LENGTH} characters each and "
            f"{MOST_WORD_CHARACTERS:,} in all; ban fewer or shorter words."
        )
    return words


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        refuse(name, value, "a mapping from token ids to numbers")
    biases = {}
    for token, bias in value.items():
        if isinstance(token, str) and token.isdecimal() and len(token) < 20:  # as JSON has them
            token = int(token)
        biases[integer(0)(f"A token id in {name}", token)] = _bias(f"A value in {name}", bias)
    return biases


def _early_stopping(name: str, value: object) -> object:
    if not isinstance(value, bool | str) or value not in (True, False, "never"):
        refuse(name, value, 'True, False or "never"')
    return value


def _function(name: str, value: object) -> object:
    if not callable(value):
        refuse(name, value, "a function f(token_ids, logits) that returns logits")
    return value


def _option(group: str, default: object, check: Check[object], summary: str) -> Any:
    return field(default=default, metadata={"group": group, "check": check, "summary": summary})


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = _option("Length", 256, integer(0), "the most tokens to generate")
    min_new_tokens: int = _option("Length", 0, integer(0), "forbid end tokens until this many")
    stop: tuple[str, ...] = _option("Length", (), _strings, "end before this string")
    truncate: bool = _option(
        "Length",
        False,
        flag,
        "cut an input that is too long: keep a prompt's end, a source's start",
    )
    bos: bool | None = _option(
        "Length", None, flag, "add the start token, or not, whatever the tokenizer does"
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
        "Sampling", 1, integer(1, MOST_SEQUENCES), "how many samples or beams to return"
    )

    num_beams: int = _option(
        "Beam search", 1, integer(1, MOST_SEQUENCES), "the width of the search"
    )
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


DECLARATIONS = {option.name: option for option in fields(Options)}


def checked(given: Mapping[str, object], allowed: Iterable[str] = DECLARATIONS) -> dict[str, Any]:
    """The options that are set, with their values checked. None leaves an option unset."""
    for name in given:
        if name not in allowed:
            from difflib import get_close_matches

            near = get_close_matches(name, allowed, n=1)
            hint = f"did you mean {near[0]}?" if near else f"the options are {', '.join(allowed)}."
            raise NextokError(f"There is no option {name} here; {hint}")
    return {
        name: DECLARATIONS[name].metadata["check"](name, value)
        for name, value in given.items()
        if value is not None
    }

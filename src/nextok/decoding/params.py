"""The decoding options, declared once. Keyword arguments and command-line flags follow suit."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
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
MAX_GRAMMAR_CHARACTERS = 200_000  # of a constraint, or of the tools, as JSON
MAX_TOOLS = 128
_MAX_DEPTH = 100  # llguidance reads no deeper JSON
CONSTRAINTS = "json_schema", "regex", "choices", "grammar"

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
JsonObject = dict[str, Any]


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


def _plain_json(name: str, value: object) -> Any:
    """A copy that holds only what JSON can, and is small enough to compile."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise NextokError(Option(name), f" is not JSON ({error!s:.100}); correct it.") from None
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise NextokError(
            Option(name),
            f" has {len(text):,} characters, and the limit is {MAX_GRAMMAR_CHARACTERS:,}; "
            "shorten it.",
        )
    copy = json.loads(checked_text(text))
    level: list[Any] = [[copy]]
    for _ in range(_MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
    if level:
        raise NextokError(Option(name), f" is over {_MAX_DEPTH} levels deep; flatten it.")
    return copy


def _schema(name: str, value: Any) -> object:
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if not isinstance(value, Mapping):
        refuse(name, value, 'a JSON schema, such as {"type": "integer"}, or a pydantic class')
    return _plain_json(name, dict(value))


def _source(name: str, value: object) -> object:
    if not isinstance(value, str) or not value:
        refuse(name, value, "a string that is not empty")
    return _plain_json(name, value)


def _regex(name: str, value: object) -> object:
    if isinstance(value, str) and (len(value) - len(value.rstrip("\\"))) % 2:  # it would be dropped
        refuse(name, value, "a pattern that does not end in a lone backslash")
    return _source(name, value)


def _choices(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str) or not (choices := _strings(name, value)):
        refuse(name, value, 'a list of one or more texts, such as ["yes", "no"]')
    return tuple(_plain_json(name, [*dict.fromkeys(choices)]))


def _tools(name: str, value: object) -> tuple[JsonObject, ...]:
    if not isinstance(value, list | tuple) or len(value) > MAX_TOOLS:
        refuse(name, value, f"a list of at most {MAX_TOOLS} tools")
    tools, seen = _plain_json(name, value), set()
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str(own)} as function} if (
                re.fullmatch(r"[\w.:-]{1,128}", own) and own not in seen
            ):
                seen.add(own)
            case _:
                example = '{"type": "function", "function": {"name": "add", "parameters": {}}}'
                part_of(
                    "Each of ",
                    partial(
                        refuse, wanted=f"like {example}, with a name of its own that has no spaces"
                    ),
                )(name, tool)
        match {"type": "object", "properties": {}, "required": []} | _parameters(function):
            case {"type": "object", "properties": dict(), "required": list(required)} if all(
                isinstance(each, str) for each in required
            ):
                pass
            case _:
                raise NextokError(
                    Option(name), f" must give the parameters of {own} as the schema of an object."
                )
    return tuple(tools)


def _parameters(function: JsonObject) -> JsonObject:
    given = function.get("parameters") or {"properties": {}}
    return {"type": "object"} | given if isinstance(given, dict) else {"type": None}


def _tool_choice(name: str, value: object) -> object:
    match value:
        case "auto" | "none" | "required":
            pass
        case str(tool) | {"type": "function", "function": {"name": str(tool)}}:
            value = {"type": "function", "function": {"name": tool}}
        case _:
            refuse(name, value, '"auto", "none", "required" or a function of the tools')
    return value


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

    json_schema: JsonObject | None = _option(
        "Structure", None, _schema, "write JSON that is valid under this schema; {} is any JSON"
    )
    regex: str | None = _option("Structure", None, _regex, "write a text that matches this whole")
    choices: tuple[str, ...] = _option("Structure", (), _choices, "write one of these texts")
    grammar: str | None = _option(
        "Structure", None, _source, "write a text of this grammar, in Lark or GBNF"
    )
    tools: tuple[JsonObject, ...] = _option(
        "Structure", (), _tools, "functions that a chat model may call, in OpenAI's form"
    )
    tool_choice: str | JsonObject = _option(
        "Structure", "auto", _tool_choice, "auto, none, required, or the one function to call"
    )
    parallel_tool_calls: bool = _option("Structure", True, flag, "allow several calls in an answer")

    speculate: bool = _option(
        "Speed", True, flag, "draft tokens and verify them in one step; it never changes a result"
    )

    ignore_settings: tuple[str, ...] = _option(
        "Checkpoint", (), _settings, "go on without this setting, which nextok lacks"
    )

    def __post_init__(self) -> None:
        if len(given := self._constraints) > 1:
            raise NextokError(Option(given[1]), " cannot go with ", Option(given[0]), "; keep one.")
        if self.requires_call and not self.callable_tools:
            wanted = f"the tool {self.named_tool!r:.60}" if self.named_tool else "a call"
            raise NextokError(
                Option("tool_choice"), f" asks for {wanted}; list it in ", Option("tools"), "."
            )
        if self.split_sentences and given:
            raise NextokError(
                Option("split_sentences"),
                " would join several answers; drop it or ",
                Option(given[0]),
                ".",
            )

    @property
    def _constraints(self) -> list[str]:
        return [name for name in CONSTRAINTS if getattr(self, name) not in (None, ())]

    @property
    def constraint(self) -> str | None:
        """The option that says what the text must be."""
        return next(iter(self._constraints), None)

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def named_tool(self) -> str | None:
        return None if isinstance(self.tool_choice, str) else self.tool_choice["function"]["name"]

    @property
    def callable_tools(self) -> list[JsonObject]:
        """The functions that the answer may call, each with a schema as its `parameters`."""
        functions = [tool["function"] for tool in self.tools if self.tool_choice != "none"]
        named = (each for each in functions if self.named_tool in (None, each["name"]))
        return [each | {"parameters": _parameters(each)} for each in named]

    @property
    def chat(self) -> tuple[bool | None, Mapping[str, object]]:
        """What a chat template needs: whether to continue the last message, and its variables."""
        tools = {"tools": list(self.tools)} if self.callable_tools else {}
        return self.continue_final_message, {**(self.chat_template_kwargs or {}), **tools}


DECLARATIONS = {option.name: option for option in fields(DecodingParams)}
PROMPT_OPTIONS = [name for name in DECLARATIONS if DECLARATIONS[name].metadata["group"] == "Prompt"]
PROMPT_OPTIONS += ["tools"]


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

"""The flags that several commands share: for the model, for files and for decoding."""

import json
import os
import sys
from argparse import ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from nextok.checkpoints.hub import model_files, ngram_path
from nextok.cli.messages import flag_of, is_terminal
from nextok.cli.parser import FILES_READ, Flags, Parser, text
from nextok.decoding.params import DECLARATIONS, LogitsProcessor, checked
from nextok.errors import NextokError, notices
from nextok.files.output import is_one_of
from nextok.files.reading import Encoding, read_text
from nextok.loading import DEFAULT_MODEL, load_runtime

if TYPE_CHECKING:  # `load_runtime` imports it while the weights are loading
    from nextok.runtime import Runtime


def add_model_flags(
    parser: Parser,
    *,
    several: bool = False,
    default: str | None = DEFAULT_MODEL,
    generates: bool = False,
) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "-m",
        "--model",
        action="append" if several else "store",
        help="a Hub name, a folder, or a GGUF or ARPA file"
        + (f" (default: {default})" if default else "")
        + ("; repeat it to compare models" if several else ""),
    )
    add_revision_flag(group)
    group.add_argument(
        "--precision",
        metavar="NAME",
        help="full (the default), or the faster int8 or int4; cuda has bf16 (its default) or full",
    )
    group.add_argument("--threads", type=int, help="default: the available fast cores")
    group.add_argument("--device", metavar="NAME", help="cpu (the default) or cuda")
    group.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="for another tool's ARPA file: word or char (default: by its vocabulary)",
    )
    if generates:
        summary = "a smaller model of the same vocabulary, to speculate with"
        group.add_argument("--draft", metavar="MODEL", help=summary)


def add_revision_flag(group: Flags) -> None:
    group.add_argument("--revision", metavar="NAME", help="a branch, tag or commit on the Hub")


def add_json_flag(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON object for each result")


def add_file_flags(
    parser: Parser,
    *,
    several_columns: bool = False,
    outputs: str = ".txt, .jsonl, .json, .csv or .tsv, or those with .gz",
) -> None:
    add = parser.add_argument_group("files").add_argument
    summary = "text, JSON, a table or Parquet; - is standard input (repeatable)"
    add("-i", "--input", action="append", metavar="FILE", help=summary)
    add("-o", "--output", metavar="FILE", help=outputs)
    add("--encoding", metavar="NAME", help="of the input (default: detected)")
    summary = "the column or key to read" + " (repeatable)" * several_columns
    action = "append" if several_columns else "store"
    add("--column", action=action, type=text, metavar="NAME", help=summary)
    add("--resume", action="store_true", help="continue an unfinished --output")
    summary = "at a bad record: stop (the default), or report it and write an empty result"
    add("--on-error", choices=["stop", "skip"], help=summary)


def load_model(arguments: Namespace, name: str | None = None) -> "Runtime":
    """The model that `add_model_flags` describes, or another with the same settings."""
    names = "precision", "threads", "device", "revision", "tokenizer", "draft"
    settings = {key: value for key in names if (value := vars(arguments).get(key)) is not None}
    if name is not None and not ((path := ngram_path(name)) and path.is_file()):
        settings.pop("tokenizer", None)  # among several models, it is meant for the ARPA files
    return load_runtime(arguments.model if name is None else name, **settings)


def check_files(arguments: Namespace, typed: str | None) -> None:
    """Before the model is loaded. A `typed` text that names a file may be meant for --input."""
    check_output(arguments.output, arguments, typed)
    if typed not in (None, "-") and os.path.isfile(typed):  # noqa: PTH113 (Path's may raise)
        notices.warning("Taking the name %r itself as the text; --input reads the file.", typed)


def check_output(path: str | None, arguments: Namespace, typed: str | None) -> None:
    """Refuses an output that would overwrite a file of a model, or one that is named besides."""
    if path is None or path == "-" or not os.path.exists(path):  # noqa: PTH110 (Path's may raise)
        return
    if is_one_of(path, filter(None, [typed, *getattr(arguments, FILES_READ, ())])):
        raise NextokError(f"The output ({path}) is also given as an input; choose another name.")
    names = arguments.model if isinstance(arguments.model, list) else [arguments.model]
    models = [(name or DEFAULT_MODEL, arguments.revision) for name in names]
    if draft := getattr(arguments, "draft", None):
        models.append((draft, None))
    for name, revision in models:
        if is_one_of(path, model_files(name, revision)):
            raise NextokError(f"The output ({path}) is a file of the model; choose another name.")


def given_text(argument: str, encoding: Encoding = False) -> str:
    """A text argument. For `-` that is all of standard input, less its last line end."""
    return read_text("-", encoding).removesuffix("\n") if argument == "-" else argument


def input_is_piped() -> bool:
    return sys.stdin is not None and not is_terminal(sys.stdin)


def _bias(word: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if word.lstrip().startswith("{"):
            return dict(json.loads(word))
        token, value = word.split("=")
        return {token.strip(): float(value)}
    raise ArgumentTypeError(
        f'must be ID=VALUE or a JSON object, such as 13=-5 or {{"13": -5}}, not {word!r:.60}'
    )


def _object(word: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(word), dict):
            return value
    raise ArgumentTypeError(
        f'must be a JSON object, such as {{"enable_thinking": false}}, not {word!r:.60}'
    )


def _json(word: str) -> object:
    source = text(word) if word.lstrip().startswith(("{", "[")) else read_text(word)
    try:
        return json.loads(source)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"is not valid JSON ({error!s:.100}); correct it") from None


def _grammar(word: str) -> str:
    """Any rule has a colon, and so has a path on Windows."""
    is_file = ":" not in word or os.path.exists(word)  # noqa: PTH110 (Path's may raise)
    return read_text(word) if is_file else text(word)


_MODES = {"true": True, "false": False, "never": "never"}
_SWITCH = {"action": BooleanOptionalAction}
_MODE = {"type": str.lower, "nargs": "?", "choices": list(_MODES), "const": "true"}
_BIASES = {"type": _bias, "action": "append", "metavar": "ID=VALUE"}
_VARIABLES = {"type": _object, "action": "append", "metavar": "JSON"}
# How each type of option is typed. A function cannot be.
_SYNTAX: dict[object, Mapping[str, Any] | None] = {
    bool: _SWITCH,
    bool | None: _SWITCH,
    int: {"type": int},
    int | None: {"type": int},
    str | None: {"type": text, "metavar": "CODE"},
    float: {"type": float},
    tuple[str, ...]: {"type": text, "action": "append"},
    bool | Literal["never"]: _MODE,
    Mapping[int, float] | None: _BIASES,
    Mapping[str, object] | None: _VARIABLES,
    LogitsProcessor | None: None,
}
_OWN_SYNTAX: dict[str, Mapping[str, Any]] = {
    "json_schema": {"type": _json, "metavar": "JSON|FILE"},
    "regex": {"type": text, "metavar": "PATTERN"},
    "grammar": {"type": _grammar, "metavar": "TEXT|FILE"},
    "tools": {"type": _json, "metavar": "JSON|FILE"},
    "tool_choice": {"type": text, "metavar": "NAME"},
}


def _syntax(name: str) -> Mapping[str, Any] | None:
    return _OWN_SYNTAX.get(name) or _SYNTAX[DECLARATIONS[name].type]


def add_decoding_flags(parser: Parser) -> None:
    """A flag for each field of `DecodingParams`."""
    titles = dict.fromkeys(option.metadata["group"] for option in DECLARATIONS.values())
    groups = {title: parser.add_argument_group(title.lower()) for title in titles}
    for name, option in DECLARATIONS.items():
        add_decoding_flag(groups[option.metadata["group"]], name)
    parser.epilog = (
        "A decoding option that is left out takes the model's own value, if it has one; "
        "`nextok info MODEL` lists them."
    )


def add_decoding_flag(group: Flags, name: str) -> None:
    if syntax := _syntax(name):
        summary = DECLARATIONS[name].metadata["summary"].replace("%", "%%")
        summary += " (repeatable)" if syntax.get("action") == "append" else ""
        group.add_argument(flag_of(name), help=summary, **syntax)


def decoding_options(arguments: Namespace) -> dict[str, Any]:
    """The options that were given, checked."""
    options: dict[str, Any] = {}
    for name in DECLARATIONS:
        if (value := getattr(arguments, name, None)) is None:
            continue
        if _syntax(name) is _MODE:
            value = _MODES[value]
        elif _syntax(name) in (_BIASES, _VARIABLES):
            value = {key: each[key] for each in value for key in each}
        options[name] = value
    if "\\n" in options.get("stop", ()):
        notices.warning("--stop is literal; for a line end, most shells take --stop $'\\n'.")
    if len(choices := options.get("choices", ())) == 1 and {*",|"} & {*choices[0]}:
        notices.warning("Every answer will be the one choice given; repeat --choices for each.")
    return checked(options)

"""Standard error: errors, notices and figures, in the command line's own words."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from nextok.errors import notices
from nextok.files.output import harmless

_PHRASES = {
    "pass a plain prompt, not messages": "use `nextok generate` with a plain prompt",
    "pass that as the context": "give that with --context or --context-column",
    "leave bos and eos unset": "leave out --bos and --eos",
    "leave `bos` unset": "leave out --bos",
    "leave eos unset": "leave out --eos",
    "leave revision out": "leave out --revision",
    "or set truncate": "or pass --truncate",
    'use precision="int8"': "use --precision int8",
    'use precision="full"': "use --precision full",
    " (overwrite=True in Python)": "",
    "add_k belongs": "--add-k belongs",
    "count in prune": "count in --prune",
    "use vocab_size": "use --vocab-size",
}
# The library refuses a value as "name must be ...".
_REFUSED = r"^[a-z_]+(?= must be )"
# Options that are at odds with each other, or with the model.
_IN_CONFLICT = r"(?<!\S)((min|max)_new_tokens|num_return_sequences|num_beams|logit_bias)(?=[ =])"


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def reworded(error: object) -> str:
    """The library's message, naming flags where it names keyword arguments."""
    message = str(error)
    if "he checkpoint" in message:  # these quote generation_config.json
        return message
    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    return re.sub(f"{_REFUSED}|{_IN_CONFLICT}", lambda match: flag_of(match[0]), message)


def is_terminal(stream: IO[str] | None) -> bool:
    return stream is not None and stream.isatty()


def complain(error: object) -> None:
    _say(f"nextok: {reworded(error)}")


def remark(message: str) -> None:
    """A line about the run, fainter than the results where the two share a terminal."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM", "dumb") == "dumb"
    faint = message and is_terminal(sys.stderr) and not plain
    _say(message, "\x1b[2m{}\x1b[0m" if faint else "{}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def speed(tokens: int, seconds: float) -> str:
    rate = tokens / max(seconds, 1e-6)
    return f"{counted(tokens, 'token')} in {seconds:.2f} s, {rate:,.1f} tokens/s"


@contextmanager
def showing_notices() -> Iterator[None]:
    for stream in sys.stdout, sys.stderr:
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(encoding="utf-8", errors="backslashreplace")
    handler = _Notices()
    notices.addHandler(handler)
    try:
        yield
    finally:
        notices.removeHandler(handler)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(f"nextok: {record.getMessage()}")


def _say(message: str, style: str = "{}") -> None:
    if sys.stderr is not None:
        with suppress(OSError):  # results matter more than an unread remark
            print(style.format(harmless(message).replace("\n", "\\n")), file=sys.stderr, flush=True)
